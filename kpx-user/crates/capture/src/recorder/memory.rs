//! Finds a process's recorder, and maps its memory. The job can change every byte of that at any time.

use std::fs::{File, OpenOptions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use anyhow::{Context, Result, ensure};
use kpx_common::recorder::table::FUNCTIONS;
use kpx_common::recorder::{Control, MEMORY_LINK, SLOTS, Settings, Slot, level, slot_offset};
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{SealFlags, fcntl_get_seals};

use super::library;

pub type Levels = [u8; FUNCTIONS];

/// Dropping it puts the recorder to sleep.
pub struct RecorderMemory {
    /// Locked, as a recorder has one tracer at a time.
    file: File,
    control: MmapRaw,
    slots: Vec<MmapRaw>,
    pub bell: File,
}

/// Opening a device can block or have effects, and the job can change a descriptor between two looks.
fn open_if(
    link: &Path,
    is_wanted: impl Fn(std::fs::FileType) -> bool,
    write: bool,
) -> Result<File> {
    let located = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_PATH)
        .open(link)?;
    ensure!(
        is_wanted(located.metadata()?.file_type()),
        "its descriptor is another file's"
    );
    let own = format!("/proc/self/fd/{}", located.as_raw_fd());
    ensure!(
        !write || is_memory(Path::new(&own)),
        "its descriptor is another file's"
    );
    Ok(OpenOptions::new()
        .read(true)
        .write(write)
        .custom_flags(libc::O_NONBLOCK)
        .open(own)?)
}

fn is_memory(link: &Path) -> bool {
    link.read_link()
        .is_ok_and(|it| it == Path::new(MEMORY_LINK))
}

impl RecorderMemory {
    /// `thread` is one of the process. The error says why its recorder cannot serve.
    pub fn open(thread: i32, library_bias: u64) -> Result<Self> {
        let descriptors = Path::new("/proc").join(thread.to_string()).join("fd");
        let mut links = descriptors.read_dir()?.flatten().map(|it| it.path());
        let link = links
            .find(|it| is_memory(it))
            .context("it has found no shared MPI library to serve")?;
        let file = open_if(&link, |it| it.is_file(), true)?;
        // A mapping of a file that shrinks would kill the tracer.
        ensure!(
            fcntl_get_seals(&file)?.contains(SealFlags::SHRINK)
                && file.metadata()?.len() >= slot_offset(1) as u64,
            "it is still starting"
        );
        let control = MmapOptions::new()
            .len(size_of::<Control>())
            .map_raw(&file)?;
        // SAFETY: as in `control`.
        let shown = unsafe { &*control.as_ptr().cast::<Control>() };
        let checksum = shown.checksum.load(Acquire);
        ensure!(checksum != 0, "it is still starting");
        ensure!(
            checksum == library::checksum(),
            "it is of another version of kpx"
        );
        ensure!(
            shown.library_bias.load(Relaxed) == library_bias,
            "it serves another of the process's MPI libraries"
        );
        let bell = open_if(
            &descriptors.join(shown.bell.load(Relaxed).to_string()),
            |it| it.is_fifo(),
            false,
        )?;
        file.try_lock().ok().context("another tracer has it")?;
        Ok(Self {
            file,
            control,
            slots: Vec::new(),
            bell,
        })
    }

    pub fn control(&self) -> &Control {
        // SAFETY: the mapping is whole and aligned, and the structure has only atomics.
        unsafe { &*self.control.as_ptr().cast() }
    }

    /// Maps those that threads have taken since the last call. Returns how many there are.
    pub fn map_new_slots(&mut self) -> usize {
        while self.slots.len() < SLOTS.min(self.control().slots_used.load(Acquire) as usize)
            && self
                .file
                .metadata()
                .is_ok_and(|it| it.len() >= slot_offset(self.slots.len() + 1) as u64)
            && let Ok(slot) = (MmapOptions::new().offset(slot_offset(self.slots.len()) as u64))
                .len(size_of::<Slot>())
                .map_raw(&self.file)
        {
            self.slots.push(slot);
        }
        self.slots.len()
    }

    #[inline]
    pub fn slot(&self, place: usize) -> &Slot {
        // SAFETY: as in `control`.
        unsafe { &*self.slots[place].as_ptr().cast() }
    }

    /// `is_waking` also has the threads forget their requests.
    pub fn configure(&self, settings: &Settings, is_waking: bool) {
        let control = self.control();
        control.changes.fetch_or(1, AcqRel);
        let words: &[u64] = bytemuck::cast_slice(bytemuck::bytes_of(settings));
        (control.settings.iter().zip(words)).for_each(|(to, &from)| to.store(from, Relaxed));
        control.wakings.fetch_add(is_waking.into(), Relaxed);
        control.changes.fetch_add(1, Release);
    }

    pub fn set_levels(&self, levels: &Levels) {
        (self.control().levels.iter().zip(levels)).for_each(|(to, &from)| to.store(from, Release));
    }
}

impl Drop for RecorderMemory {
    fn drop(&mut self) {
        self.set_levels(&[level::ASLEEP; FUNCTIONS]);
        self.control().cpu_reading_ticks.store(0, Release);
    }
}
