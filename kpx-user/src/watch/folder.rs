//! A job's folder, `DIR/JOB`. It is root's, so its user can put nothing in it, and each file is that user's alone.
//!
//! The service works in `DIR`, and a worker in its job's folder, so no later change of a path above them has any effect.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use kpx_records::Reader;
use kpx_records::observation::{Communicator, StallNote, Wait};

use crate::run_folder::{RECORDING, files_in};

const STALL: &str = "stall";
/// It does nothing here, but tells `watch`'s folders from others, which are never pruned.
const STICKY: u32 = 0o1000;
const FOLDER_MODE: u32 = STICKY | 0o755;
const FILE_MODE: u32 = 0o400;
const WRITABLE_BY_OTHERS: u32 = 0o022;
/// A running job's files are written every few seconds, and a very large one's less often.
pub const FRESH: Duration = Duration::from_secs(90);
/// A note is its user's to change, and root reads it.
const MOST_NOTE_BYTES: u64 = 16 << 20;
const MOST_RANKS: u32 = 1 << 24;

/// Makes `DIR` if need be, and this process's folder.
pub fn enter_root(path: &Path) -> Result<()> {
    let shown = path.display();
    for step in std::path::absolute(path)?.ancestors() {
        let is_users_link = step
            .symlink_metadata()
            .is_ok_and(|it| it.is_symlink() && it.uid() != 0);
        ensure!(
            !is_users_link,
            "{} is a user's link, which root does not follow; give --dir another folder",
            step.display()
        );
    }
    // Users have to reach their jobs, whatever mask the service was started with.
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(WRITABLE_BY_OTHERS));
    let entered = fs::create_dir_all(path).and_then(|()| std::env::set_current_dir(path));
    entered.with_context(|| format!("cannot make the folder {shown}; give --dir another"))
}

pub fn is_job_folder(status: &fs::Metadata) -> bool {
    status.is_dir() && status.uid() == 0 && status.mode() & (STICKY | WRITABLE_BY_OTHERS) == STICKY
}

/// Whether nothing is at a path among `watch`'s folders.
pub fn is_missing_job(path: &Path) -> bool {
    let is_job = |it: fs::DirEntry| it.metadata().is_ok_and(|it| is_job_folder(&it));
    let is_among_jobs = |root: &Path| root.read_dir().is_ok_and(|it| it.flatten().any(is_job));
    let whole = std::path::absolute(path).unwrap_or_default();
    matches!(path.try_exists(), Ok(false)) && whole.parent().is_some_and(is_among_jobs)
}

/// When a file was last written. Its user can set that to the future.
pub fn age(status: &fs::Metadata) -> Duration {
    let since = |time: SystemTime| time.elapsed().unwrap_or_else(|it| it.duration());
    status.modified().map_or(Duration::MAX, since)
}

pub fn is_fresh(status: &fs::Metadata) -> bool {
    age(status) < FRESH
}

pub fn unix_s(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs_f64()
}

/// The hosts' notes in a job's folder. One that cannot be read says nothing.
pub fn stall_notes(folder: &Path) -> Vec<StallNote> {
    let read = |path: PathBuf| {
        let file = OpenOptions::new()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)
            .ok()?;
        let to_s = unix_s(file.metadata().ok()?.modified().ok()?);
        let note: StallNote =
            serde_json::from_reader(BufReader::new(file.take(MOST_NOTE_BYTES))).ok()?;
        let is_sane =
            |it: &Communicator| !matches!(it, Communicator::World { size } if *size > MOST_RANKS);
        let is_sane = note.ranks.iter().all(|it| match &it.1 {
            Some(Wait::Messages(messages)) => messages.iter().all(|it| is_sane(&it.communicator)),
            Some(Wait::Collective { communicator, .. }) => is_sane(communicator),
            None => true,
        });
        is_sane.then_some(StallNote { to_s, ..note })
    };
    files_in(folder, STALL)
        .into_iter()
        .filter_map(read)
        .collect()
}

/// The worker's current folder.
pub struct JobFolder {
    uid: u32,
    host: String,
}

impl JobFolder {
    /// Slurm reuses ids, so another user's folder is passed by.
    pub fn enter(id: &str, uid: u32, host: &str) -> Result<Self> {
        let is_anothers = |it: &PathBuf| {
            it.symlink_metadata()
                .is_ok_and(|it| it.uid() != uid && it.len() > 0)
        };
        let name = match files_in(Path::new(id), RECORDING).iter().any(is_anothers) {
            true => format!("{id}-{uid}"),
            false => id.to_owned(),
        };
        let made = DirBuilder::new().mode(FOLDER_MODE).create(&name);
        made.or_else(|it| {
            if it.kind() == ErrorKind::AlreadyExists {
                Ok(())
            } else {
                Err(it)
            }
        })?;
        let folder = OpenOptions::new()
            .read(true)
            .custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW)
            .open(&name);
        let folder = folder
            .ok()
            .filter(|it| it.metadata().is_ok_and(|it| is_job_folder(&it)));
        nix::unistd::fchdir(folder.with_context(|| {
            format!("{name} is there, and is no folder that root made for it")
        })?)?;
        Ok(Self {
            uid,
            host: host.to_owned(),
        })
    }

    fn create(&self, name: &str) -> io::Result<File> {
        let file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(FILE_MODE)
            .open(name)?;
        let given = fchown(&file, Some(self.uid), None);
        given
            .inspect_err(|_| drop(fs::remove_file(name)))
            .map(|()| file)
    }

    fn recording(&self, part: u32) -> String {
        match part {
            1 => format!("{}.{RECORDING}", self.host),
            _ => format!("{}+{part}.{RECORDING}", self.host),
        }
    }

    /// That of this host's first recording, which the later ones have to keep.
    pub fn sample_period_ns(&self) -> Option<u64> {
        Some(
            Reader::open(BufReader::new(File::open(self.recording(1)).ok()?))
                .ok()?
                .header
                .sample_period_ns,
        )
    }

    /// Root never opens a user's file to write, so a job that is taken up again gets a further one.
    pub fn create_recording(&self) -> io::Result<(File, String)> {
        let is_free = |name: &String| fs::symlink_metadata(name).is_err();
        let name = (1..)
            .map(|it| self.recording(it))
            .find(is_free)
            .unwrap_or_default();
        Ok((self.create(&name)?, name))
    }

    /// The note counts up to the file's time, which the caller keeps setting.
    pub fn write_note(&self, note: &StallNote) -> Result<File> {
        let (name, draft) = (
            format!("{}.{STALL}", self.host),
            format!("{}.draft", self.host),
        );
        fs::remove_file(&draft).ok();
        let mut file = self.create(&draft)?;
        io::Write::write_all(&mut file, &serde_json::to_vec(note)?)?;
        fs::rename(draft, name)?;
        Ok(file)
    }

    pub fn remove_note(&self) {
        fs::remove_file(format!("{}.{STALL}", self.host)).ok();
    }

    pub fn other_hosts_notes(&self) -> Vec<StallNote> {
        let mut notes = stall_notes(Path::new("."));
        notes.retain(|note| {
            note.ranks
                .iter()
                .all(|it| it.0.host.as_ref() != Some(&self.host))
        });
        notes
    }
}
