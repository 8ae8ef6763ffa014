//! Removes the folders of the oldest jobs. Every host does so, and on a shared folder they agree.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::time::ClockId;

use super::folder::{age, is_fresh, is_job_folder};

/// A pass comes no sooner than this, nor so often that it takes more than this share of a core.
const SHORTEST_PAUSE: Duration = Duration::from_secs(60);
const MOST_SHARE: f64 = 0.0001;
const BLOCK_BYTES: u64 = 512;

#[derive(Clone, Copy)]
pub struct Limits {
    pub age: Duration,
    pub bytes: u64,
}

struct StoredJob {
    folder: PathBuf,
    age: Duration,
    bytes: u64,
    may_be_running: bool,
}

/// For a thread of its own, since a shared disk can hang.
pub fn run(limits: Limits) -> ! {
    let cpu_time = || {
        ClockId::CLOCK_THREAD_CPUTIME_ID
            .now()
            .map_or(Duration::ZERO, Duration::from)
    };
    loop {
        let before = cpu_time();
        prune(Path::new("."), limits);
        std::thread::sleep(
            (cpu_time() - before)
                .div_f64(MOST_SHARE)
                .max(SHORTEST_PAUSE),
        );
    }
}

fn prune(root: &Path, limits: Limits) {
    let entries = root.read_dir().into_iter().flatten().flatten();
    let mut jobs = Vec::from_iter(entries.filter_map(|it| measure(it.path())));
    jobs.sort_by_key(|it| std::cmp::Reverse(it.age));
    let mut bytes = jobs.iter().map(|it| it.bytes).fold(0, u64::saturating_add);
    for job in jobs.iter().filter(|it| !it.may_be_running) {
        if (job.age > limits.age || bytes > limits.bytes) && fs::remove_dir_all(&job.folder).is_ok()
        {
            bytes = bytes.saturating_sub(job.bytes);
        }
    }
}

fn measure(folder: PathBuf) -> Option<StoredJob> {
    let own = folder.symlink_metadata().ok().filter(is_job_folder)?;
    let files = folder
        .read_dir()
        .ok()?
        .filter_map(|it| it.ok()?.metadata().ok());
    let all = Vec::from_iter(files.chain([own]));
    Some(StoredJob {
        folder,
        age: all.iter().map(age).min()?,
        bytes: all
            .iter()
            .map(|it| it.blocks().saturating_mul(BLOCK_BYTES))
            .fold(0, u64::saturating_add),
        may_be_running: all.iter().any(is_fresh),
    })
}
