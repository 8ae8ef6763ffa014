//! The recorder's file: where it is kept, and the variable that preloads it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, ensure};
use kpx_common::recorder::table::MARK;
use kpx_records::calls::recorders_table;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::Uid;

use crate::job::caller::{SudoUser, as_caller};
use crate::runtimes::library::RECORDER_PREFIX;

pub const PRELOAD: &str = "LD_PRELOAD";
const PACKAGED: &str = "/usr/lib/kpx";
const ROOTS_CACHE: &str = "/var/cache/kpx";
const WRITABLE_BY_OTHERS: u32 = 0o022;

static COMMITTED: &[u8] = include_bytes!("../../../../recorder/x86_64.so");

/// The file with its table of calls, and its checksum.
static FILLED: LazyLock<(Vec<u8>, u64)> = LazyLock::new(|| {
    let (mut bytes, mut table) = (COMMITTED.to_vec(), recorders_table());
    table.checksum = u64::from(crc32fast::hash(COMMITTED)) << 32
        | u64::from(crc32fast::hash(bytemuck::bytes_of(&*table)));
    if let Some(word) = bytes
        .as_chunks()
        .0
        .iter()
        .position(|&it| it == MARK.to_le_bytes())
    {
        bytes[8 * word..][..size_of_val(&*table)].copy_from_slice(bytemuck::bytes_of(&*table));
    }
    (bytes, table.checksum)
});

pub(crate) fn checksum() -> u64 {
    FILLED.1
}

/// The file for the jobs that this process's user starts.
pub fn for_own_jobs() -> Result<PathBuf> {
    let home = std::env::home_dir().map(|it| it.join(".cache"));
    let cache = std::env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|it| it.is_absolute());
    find_or_unpack(cache.or(home))
}

/// The same for a command that kpx launches, which under sudo runs as the caller.
pub fn for_launch() -> Result<PathBuf> {
    match SudoUser::find() {
        Some(caller) => as_caller(|| {
            find_or_unpack(
                caller
                    .account
                    .as_ref()
                    .map(|it| Path::new(&it.home).join(".cache")),
            )
        })?,
        None => for_own_jobs(),
    }
}

/// A home folder comes before `/tmp`, since a job's other hosts usually share it.
fn find_or_unpack(cache: Option<PathBuf>) -> Result<PathBuf> {
    let user = Uid::effective();
    let own = if user.is_root() {
        Some(ROOTS_CACHE.into())
    } else {
        cache.map(|it| it.join("kpx"))
    };
    let mut outcome = check(&file_in(Path::new(PACKAGED)));
    for folder in own.into_iter().chain([format!("/tmp/kpx-{user}").into()]) {
        outcome = outcome.or_else(|_| unpack_into(&folder));
    }
    outcome
}

fn file_in(folder: &Path) -> PathBuf {
    folder.join(format!("{RECORDER_PREFIX}-{:016x}.so", checksum()))
}

/// Leaves a file that is there and whole. Anyone may read it, as a job may change its user.
pub fn unpack_into(folder: &Path) -> Result<PathBuf> {
    let path = file_in(&std::path::absolute(folder)?);
    let write = || {
        if !folder.exists() {
            fs::create_dir_all(folder)?;
            fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        }
        check_owners(&folder.canonicalize()?)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&FILLED.0)?;
        file.as_file()
            .set_permissions(Permissions::from_mode(0o644))?;
        file.persist(&path)?;
        check(&path)
    };
    check(&path)
        .or_else(|_| write())
        .with_context(|| format!("cannot keep the recorder in {}", folder.display()))
}

fn check(path: &Path) -> Result<PathBuf> {
    ensure!(cfg!(target_arch = "x86_64"), "it is for x86-64");
    let path = path.canonicalize()?;
    let name = path.to_str().filter(|it| !it.contains([' ', ':', '$']));
    name.ok_or_else(|| anyhow!("the loader takes no path with a space, a colon or a dollar sign"))?;
    check_owners(&path)?;
    ensure!(
        !statvfs(&path)?.flags().contains(FsFlags::ST_NOEXEC),
        "it is mounted noexec"
    );
    ensure!(
        path.metadata()?.len() == FILLED.0.len() as u64 && fs::read(&path)? == FILLED.0,
        "the file is damaged"
    );
    Ok(path)
}

/// Whoever can replace the file can run code in the job. A user answers for the folders above their own.
fn check_owners(path: &Path) -> Result<()> {
    let user = Uid::effective();
    let depth = if user.is_root() {
        usize::MAX
    } else {
        1 + usize::from(path.is_file())
    };
    for part in path.ancestors().take(depth) {
        let status = part.symlink_metadata()?;
        let is_guarded = status.mode() & WRITABLE_BY_OTHERS == 0
            || status.is_dir() && status.mode() & libc::S_ISVTX != 0;
        ensure!(
            [0, user.as_raw()].contains(&status.uid()) && is_guarded,
            "another user can write to {}",
            part.display()
        );
    }
    Ok(())
}

/// What `LD_PRELOAD` has to be for a command. The recorder comes last, and replaces any other version.
pub(crate) fn preload_with(recorder: &Path) -> OsString {
    use std::os::unix::ffi::OsStrExt;
    let present = std::env::var_os(PRELOAD).unwrap_or_default();
    let files = present
        .as_bytes()
        .split(|it| b" :".contains(it))
        .map(OsStr::from_bytes);
    let is_other = |it: &&OsStr| {
        Path::new(it)
            .file_name()
            .is_some_and(|it| !it.as_bytes().starts_with(RECORDER_PREFIX.as_bytes()))
    };
    Vec::from_iter(files.filter(is_other).chain([recorder.as_os_str()])).join(OsStr::new(":"))
}
