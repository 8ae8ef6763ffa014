//! Where things are.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

pub fn root() -> PathBuf {
    // Checkouts that share a target folder share this binary, so Cargo's word at run time counts.
    let xtask = env::var_os("CARGO_MANIFEST_DIR");
    let mut folder = PathBuf::from(xtask.unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into()));
    folder.pop();
    folder
}

pub fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Holds the tools that are too slow to fetch or build for each checkout.
pub fn cache_dir() -> Result<PathBuf> {
    let home = env::home_dir().context("cannot find the home folder; set HOME")?;
    Ok(home.join(".cache/kpx-dev"))
}

/// A shell in the workspace's root.
pub fn shell() -> Result<Shell> {
    let sh = Shell::new()?;
    sh.change_dir(root());
    Ok(sh)
}

/// What the checks cover. Cargo compiles the libraries again for any other choice.
pub const EVERYTHING: [&str; 2] = ["--workspace", "--all-features"];

pub fn release_command(sh: &Shell) -> Cmd<'_> {
    let target_dir = target_dir();
    cmd!(
        sh,
        "cargo build --release --package kpx-user --target-dir {target_dir}"
    )
}

/// Builds `kpx-trace` as users get it, and says where it is.
pub fn build_release(sh: &Shell) -> Result<PathBuf> {
    release_command(sh).run()?;
    Ok(target_dir().join("release/kpx-trace"))
}

/// The same for hosts with any C library.
pub fn build_static(sh: &Shell) -> Result<PathBuf> {
    let folder = target_dir();
    // Only the last step of the build differs, so the libraries of an ordinary one serve.
    let output = folder.join("release/kpx-trace-static");
    cmd!(sh, "cargo rustc --release --package kpx-user --bin kpx-trace --target-dir {folder} -- -Ctarget-feature=+crt-static").quiet().run()?;
    sh.copy_file(folder.join("release/kpx-trace"), &output)?;
    Ok(output)
}
