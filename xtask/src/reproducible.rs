//! A `rustc` wrapper under which the probes and the recorder compile to the same bytes everywhere.
//!
//! Two things tie an object to the machine that built it. BTF holds source paths. And Cargo
//! derives `-C metadata`, which seeds symbol names and so the order of functions, from the
//! host and from where the standard library's source lies. No Cargo setting changes the latter.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use xshell::Cmd;

/// Names the target whose crates are pinned.
const MARKER: &str = "KPX_XTASK_WRAPS_RUSTC";

/// Makes a Cargo command call `rustc` through this program.
pub fn wrap<'a>(cargo: Cmd<'a>, target: &str) -> Result<Cmd<'a>> {
    Ok(cargo
        .env("RUSTC_WRAPPER", env::current_exe()?)
        .env(MARKER, target))
}

pub fn called_as_wrapper() -> bool {
    env::var_os(MARKER).is_some()
}

pub fn exec_rustc() -> Result<()> {
    let mut args = env::args_os().skip(1);
    let mut rustc = Command::new(args.next().context("Cargo named no compiler")?);
    let args: Vec<OsString> = args.collect();
    let target = env::var_os(MARKER).unwrap_or_default();
    match Package::being_compiled() {
        Some(package) if args.contains(&target) => rustc.args(package.pin(args)?),
        _ => rustc.args(args),
    };
    Err(rustc.exec()).context("cannot run rustc")
}

struct Package {
    name_and_version: String,
    folder: String,
}

impl Package {
    fn being_compiled() -> Option<Self> {
        let name = env::var("CARGO_PKG_NAME").ok()?;
        let version = env::var("CARGO_PKG_VERSION").ok()?;
        Some(Self {
            name_and_version: format!("{name}-{version}"),
            folder: env::var("CARGO_MANIFEST_DIR").ok()?,
        })
    }

    fn pin(&self, mut args: Vec<OsString>) -> Result<Vec<OsString>> {
        let id = &self.name_and_version;
        for arg in &mut args {
            if arg.as_encoded_bytes().starts_with(b"metadata=") {
                *arg = format!("metadata={id}").into();
            }
        }
        // The last match wins. Cargo compiles the workspace's members from its root, so their
        // paths stay relative to it, and the linker finds the lines that the verifier quotes.
        let working_dir = env::current_dir()?;
        args.push(format!("--remap-path-prefix={}=.", working_dir.display()).into());
        args.push(format!("--remap-path-prefix={}=/{id}", self.folder).into());
        Ok(args)
    }
}
