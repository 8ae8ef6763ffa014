//! The user who called sudo, who owns what kpx writes and runs what it launches.

use std::ffi::CString;
use std::fs::{File, OpenOptions};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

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

impl Caller {
    /// `None` unless kpx runs as root through sudo.
    pub fn find() -> Option<Self> {
        let id = |name| std::env::var(name).ok()?.parse::<u32>().ok();
        let uid = Uid::from_raw(id("SUDO_UID").filter(|_| Uid::effective().is_root())?);
        let account = User::from_uid(uid).ok().flatten();
        let gid = id("SUDO_GID")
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

pub fn check_free(path: &Path, force: bool) -> Result<()> {
    let shown = path.display();
    ensure!(
        force || path.symlink_metadata().is_err(),
        "{shown} exists; pass --force to overwrite it, or name another file"
    );
    Ok(())
}

/// Creates a file that only the caller can read. It never follows a link, since root is writing.
pub fn create_private(path: &Path, force: bool) -> Result<File> {
    let shown = path.display();
    let mut options = OpenOptions::new();
    options
        .write(true)
        .mode(PRIVATE)
        .custom_flags(libc::O_NOFOLLOW);
    let existing = path.symlink_metadata().ok().filter(|_| force);
    match &existing {
        Some(special) if !special.is_file() && !special.is_symlink() => {
            return options
                .open(path)
                .with_context(|| format!("cannot write to {shown}; name another file"));
        }
        Some(_) => std::fs::remove_file(path)
            .with_context(|| format!("cannot replace {shown}; name another file"))?,
        None => {}
    }
    let file = options.create_new(true).open(path).with_context(|| {
        format!("cannot create {shown}; name a new file in a folder that root can write to")
    })?;
    // Neither works on every file system, and the file is private either way.
    file.set_permissions(PermissionsExt::from_mode(PRIVATE))
        .ok();
    if let Some(caller) = Caller::find() {
        fchown(&file, Some(caller.uid.as_raw()), Some(caller.gid.as_raw())).ok();
    }
    Ok(file)
}
