//! Sets the benchmarks up, and runs them as root. They are the program in `bin/bench`.

use std::{env, path};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{setup, workspace};

pub fn run(sh: &Shell, arguments: &[String]) -> Result<()> {
    setup::packages_listed_in(sh, "bench/debian-packages.txt")?;
    let kpx_trace = match env::var_os("KPX_TRACE") {
        Some(binary) => path::absolute(binary)?,
        None => workspace::build_release(sh)?,
    };
    let mut variables = vec![
        ("KPX_TRACE", kpx_trace.into()),
        ("KPX_PYTHON", setup::test_python(sh)?.into()),
    ];
    if let Some(library) = env::var_os("KPX_MPIP") {
        variables.push(("KPX_MPIP", path::absolute(library)?.into()));
    }
    let as_root = setup::cargo_runs_as_root(&variables);
    cmd!(sh, "cargo run --quiet {as_root...} --package xtask --features bench --bin bench -- {arguments...}").run()?;
    Ok(())
}
