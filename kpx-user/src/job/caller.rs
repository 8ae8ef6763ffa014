//! The user who called sudo, who owns what kpx writes and runs what it launches.

use std::ffi::CString;
use std::fs::{File, OpenOptions};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt, fchown, lchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{Gid, Uid, User, getgrouplist};

const PRIVATE: u32 = 0o600;

pub struct Caller {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    /// Missing if the user database does not know the uid.
    pub account: Option<User>,
}

fn sudo_id(name: &str) -> Option<u32> {
    std::env::var(name)
        .ok()?
        .parse()
        .ok()
        .filter(|_| Uid::effective().is_root())
}

/// Unlike `Caller`, this does without the user database, which a static binary cannot safely read.
pub fn uid() -> Option<u32> {
    sudo_id("SUDO_UID")
}

impl Caller {
    /// `None` unless kpx runs as root through sudo.
    pub fn find() -> Option<Self> {
        let uid = Uid::from_raw(uid()?);
        let account = User::from_uid(uid).ok().flatten();
        let gid = sudo_id("SUDO_GID")
            .map(Gid::from_raw)
            .or(account.as_ref().map(|user| user.gid))
            .unwrap_or(Gid::from_raw(uid.as_raw()));
        let groups = account
            .as_ref()
            .and_then(|user| getgrouplist(&CString::new(user.name.as_str()).ok()?, gid).ok());
        Some(Self {
            uid,
            gid,
            groups: groups.unwrap_or(vec![gid]),
            account,
        })
    }
}

/// Does some work on files with the caller's rights.
pub fn as_caller<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    let Some(caller) = Caller::find() else {
        return Ok(work());
    };
    let groups: Vec<libc::gid_t> = caller.groups.iter().map(|it| it.as_raw()).collect();
    let (uid, gid) = (caller.uid.as_raw(), caller.gid.as_raw());
    let on_own_thread = move || {
        // SAFETY: `groups` outlives the call. Unlike libc's wrappers, these change this thread alone.
        let failed = unsafe {
            libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) != 0
                || libc::syscall(libc::SYS_setresgid, gid, gid, gid) != 0
                || libc::syscall(libc::SYS_setresuid, uid, uid, uid) != 0
        };
        ensure!(!failed, "cannot act as user {uid}; run this without sudo");
        Ok(work())
    };
    std::thread::scope(|scope| scope.spawn(on_own_thread).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Whether this is `/dev/stdout`, `/dev/null` or the like, which is written to and never replaced.
fn is_stream(path: &Path) -> bool {
    let folders = ["/dev", "/dev/fd", "/proc/self/fd"].map(Path::new);
    path.parent()
        .is_some_and(|folder| folders.contains(&folder))
        && path
            .metadata()
            .is_ok_and(|it| !it.file_type().is_block_device())
}

pub fn check_free(path: &Path, force: bool) -> Result<()> {
    let shown = path.display();
    ensure!(
        force || is_stream(path) || path.symlink_metadata().is_err(),
        "{shown} exists; pass --force to overwrite it, or name another file"
    );
    Ok(())
}

/// The files that a run makes. Unless it gets under way they go again, and those that they replaced
/// come back.
#[derive(Default)]
pub struct Outputs {
    made: Vec<PathBuf>,
    /// Where each is for now, and its own name.
    replaced: Vec<(PathBuf, PathBuf)>,
}

impl Outputs {
    /// Creates a file that only the caller can read. It never follows a user's link, since root is writing.
    pub fn create(&mut self, path: &Path, force: bool) -> Result<File> {
        let shown = path.display();
        let refused = || format!("cannot write to {shown}; name another file");
        let mut options = OpenOptions::new();
        if is_stream(path) {
            return options.append(true).open(path).with_context(refused);
        }
        options
            .write(true)
            .mode(PRIVATE)
            .custom_flags(libc::O_NOFOLLOW);
        match path.symlink_metadata().ok().filter(|_| force) {
            Some(special) if !special.is_file() && !special.is_symlink() => {
                return options.open(path).with_context(refused);
            }
            Some(_) => self.set_aside(path)?,
            None => {}
        }
        let file = options.create_new(true).open(path).with_context(|| {
            format!("cannot create {shown}; name a new file in a folder that root can write to")
        })?;
        self.made.push(path.to_owned());
        // Neither works on every file system, and the file is private either way.
        file.set_permissions(PermissionsExt::from_mode(PRIVATE))
            .ok();
        fchown(&file, uid(), sudo_id("SUDO_GID")).ok();
        Ok(file)
    }

    pub fn set_aside(&mut self, path: &Path) -> Result<()> {
        let aside = path.with_file_name(format!(
            ".kpx-{}-{}",
            std::process::id(),
            self.replaced.len()
        ));
        std::fs::rename(path, &aside)
            .with_context(|| format!("cannot replace {}; name another file", path.display()))?;
        self.replaced.push((aside, path.to_owned()));
        Ok(())
    }

    pub fn create_folder(&mut self, path: &Path) -> Result<()> {
        if !path.is_dir() {
            std::fs::create_dir(path).with_context(|| {
                format!("cannot create the folder {}; name another", path.display())
            })?;
            lchown(path, uid(), sudo_id("SUDO_GID")).ok();
            self.made.push(path.to_owned());
        }
        Ok(())
    }

    pub fn keep(mut self) {
        self.made = self.replaced.drain(..).map(|(aside, _)| aside).collect();
    }
}

impl Drop for Outputs {
    fn drop(&mut self) {
        for path in self.made.iter().rev() {
            std::fs::remove_file(path)
                .or_else(|_| std::fs::remove_dir(path))
                .ok();
        }
        for (aside, path) in self.replaced.iter().rev() {
            std::fs::rename(aside, path).ok();
        }
    }
}
