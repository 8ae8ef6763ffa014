//! The user who called sudo, who owns what kpx writes and runs what it launches.

use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use kpx_binary::process::Credentials;
use nix::unistd::{Gid, Uid};

pub struct SudoUser {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    /// Missing if the user database does not know the uid.
    pub account: Option<Account>,
}

pub struct Account {
    pub name: String,
    pub home: String,
}

fn sudo_id(name: &str) -> Option<u32> {
    std::env::var(name)
        .ok()?
        .parse()
        .ok()
        .filter(|_| Uid::effective().is_root())
}

pub fn uid() -> Option<u32> {
    sudo_id("SUDO_UID")
}

pub fn gid() -> Option<u32> {
    sudo_id("SUDO_GID")
}

/// A static binary cannot load the modules of the host's user database, so the host's tools ask it.
fn ask(tool: &str, arguments: &[&str]) -> String {
    let answer = Command::new(tool).args(arguments).output();
    String::from_utf8_lossy(&answer.map(|it| it.stdout).unwrap_or_default()).into_owned()
}

/// Its number, if the user database does not know it.
pub fn user_name(uid: u32) -> String {
    let entry = passwd_entry(uid);
    entry
        .split_once(':')
        .map_or_else(|| uid.to_string(), |it| it.0.to_owned())
}

fn passwd_entry(uid: u32) -> String {
    ask("/usr/bin/getent", &["passwd", &uid.to_string()])
}

impl SudoUser {
    /// `None` unless kpx runs as root through sudo.
    pub fn find() -> Option<&'static Self> {
        static CALLER: LazyLock<Option<SudoUser>> = LazyLock::new(|| uid().map(SudoUser::look_up));
        CALLER.as_ref()
    }

    fn look_up(uid: u32) -> Self {
        let entry = passwd_entry(uid);
        let (account, own_gid) = match entry.split(':').collect::<Vec<_>>()[..] {
            [name, _, _, gid, _, home, ..] => {
                let (name, home) = (name.to_owned(), home.to_owned());
                (Some(Account { name, home }), gid.parse().ok())
            }
            _ => (None, None),
        };
        let gid = Gid::from_raw(gid().or(own_gid).unwrap_or(uid));
        let listed = (account.as_ref()).map(|it| ask("/usr/bin/id", &["-G", "--", &it.name]));
        let listed = listed.iter().flat_map(|it| it.split_whitespace());
        let others = listed.filter_map(|it| it.parse().ok().map(Gid::from_raw));
        Self {
            uid: Uid::from_raw(uid),
            gid,
            groups: others.filter(|it| *it != gid).chain([gid]).collect(),
            account,
        }
    }
}

/// Does some work, and runs any commands, with the caller's rights.
pub fn as_caller<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    let Some(caller) = SudoUser::find() else {
        return Ok(work());
    };
    let (uid, gid) = (caller.uid.as_raw(), caller.gid.as_raw());
    let groups = caller.groups.iter().map(|it| it.as_raw()).collect();
    (Credentials { uid, gid, groups }.act(work))
        .with_context(|| format!("cannot act as user {uid}; run this without sudo"))
}
