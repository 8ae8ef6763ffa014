//! `mpirun kpx-trace -o DIR/ -- COMMAND`. A host's first rank traces for all. The others have it watch them,
//! and then become their command.

use std::ffi::OsString;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use kpx_capture::job::privileges;
use kpx_capture::recorder::greeting::{Listener, SocketName};

use super::say;
use crate::run_folder::RECORDING;

/// Each tracer that goes without an answer has failed, and has said why.
const MOST_TRACERS: usize = 1000;

pub fn is_folder(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(b"/") || path.is_dir()
}

fn host() -> Result<String> {
    Ok(nix::unistd::gethostname()?
        .to_string_lossy()
        .replace('/', "_"))
}

/// Also makes the folder.
pub fn socket_name(folder: &Path) -> Result<SocketName> {
    let made = std::fs::create_dir_all(folder).and_then(|()| folder.canonicalize());
    let folder = made.with_context(|| {
        format!(
            "cannot create the folder {}; name another",
            folder.display()
        )
    })?;
    Ok(SocketName::agreed(
        BuildHasherDefault::<DefaultHasher>::new().hash_one((folder, host()?)),
    ))
}

pub fn hosts_file(folder: &Path) -> Result<PathBuf> {
    Ok(folder.join(host()?).with_added_extension(RECORDING))
}

/// Returns only if this process is to be the host's tracer, or cannot run the command.
pub fn listen_or_run(
    name: &SocketName,
    words: &[OsString],
    variables: &[(String, OsString)],
) -> Result<Listener> {
    for _ in 0..MOST_TRACERS {
        match name.listen() {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            other => return other.context("cannot open a socket"),
        }
        match name.join().map_err(|it| (it.kind(), it)) {
            Ok(()) => break,
            Err((ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset, _)) => {}
            Err((_, error)) => {
                say(&format!(
                    "warning: this rank may not be traced, as its host's tracer does not answer ({error})"
                ));
                break;
            }
        }
    }
    privileges::give_up()?;
    let error = Command::new(&words[0])
        .args(&words[1..])
        .envs(variables.iter().cloned())
        .exec();
    Err(error).with_context(|| {
        format!(
            "cannot run {}; check its name, or give its full path",
            words[0].display()
        )
    })
}
