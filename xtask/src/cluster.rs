//! `kpx-trace cluster` from a static binary, which runs on hosts whatever their C library.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use xshell::Shell;

use crate::workspace;

pub fn run(sh: &Shell, arguments: &[OsString]) -> Result<()> {
    let binary = workspace::build_static(sh)?;
    Err(Command::new(binary).arg("cluster").args(arguments).exec()).context("cannot run kpx-trace")
}
