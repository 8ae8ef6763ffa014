//! `kpx-trace cluster` from a static binary, which runs on hosts whatever their C library.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::workspace;

pub fn run(sh: &Shell, arguments: &[OsString]) -> Result<()> {
    let folder = workspace::target_dir();
    // Only the last step of the build differs, so the libraries of an ordinary one serve.
    let output = folder.join("release/kpx-trace-static");
    cmd!(sh, "cargo rustc --release --package kpx-user --target-dir {folder} -- -Ctarget-feature=+crt-static").quiet().run()?;
    sh.copy_file(folder.join("release/kpx-trace"), &output)?;
    Err(Command::new(&output).arg("cluster").args(arguments).exec()).context("cannot run kpx-trace")
}
