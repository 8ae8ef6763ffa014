//! Fuzzes what reads other people's bytes.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::{setup, workspace};

const CARGO_FUZZ: &str = "0.13.2";

#[derive(Clone, Copy, ValueEnum)]
pub enum Target {
    /// Recordings, through the commands that read them
    Recording,
    /// perf.data files, through `import` and `report`
    PerfData,
    /// ELF files, with their DWARF and machine code
    Code,
}

impl Target {
    fn plant_seeds(self, sh: &Shell, corpus: &Path) -> Result<()> {
        match self {
            Self::Recording => {
                for file in cmd!(sh, "git ls-files tests/data/*.kpx").read()?.lines() {
                    sh.copy_file(file, corpus)?;
                }
            }
            Self::PerfData => {
                setup::packages(sh, &["linux-perf"])?;
                let record = "record -q -d -W --sample-cpu --no-bpf-event -e page-faults:u";
                for (name, output) in [("file", "seed"), ("pipe", "- >seed")] {
                    let script = format!("perf {record} -c 4 -o {output} true && mv seed {name}");
                    let _inside = sh.push_dir(corpus);
                    cmd!(sh, "sh -c {script}").run()?;
                }
            }
            Self::Code => {
                let small = "-Wl,-z,noseparate-code,-z,norelro";
                for level in ["-O0", "-O2"] {
                    let seed = corpus.join(format!("library{level}"));
                    cmd!(
                        sh,
                        "cc {level} -g -shared -fPIC -nostdlib {small} fuzz/library.c -o {seed}"
                    )
                    .run()?;
                }
            }
        }
        Ok(())
    }
}

pub fn run(sh: &Shell, targets: &[Target], seconds: u32) -> Result<()> {
    let (cargo_fuzz, seconds) = (cargo_fuzz(sh)?, seconds.to_string());
    sh.copy_file("Cargo.lock", "fuzz/Cargo.lock")?;
    let targets = Some(targets).filter(|it| !it.is_empty());
    for target in targets.unwrap_or(Target::value_variants()) {
        let value = target.to_possible_value().expect("none is hidden");
        let name = value.get_name();
        let corpus = sh.create_dir(format!("fuzz/corpus/{name}"))?;
        target.plant_seeds(sh, &corpus)?;
        // As it is shipped, where an overflow wraps. The sanitizers would need a nightly compiler.
        cmd!(
            sh,
            "{cargo_fuzz} run --release --sanitizer none --codegen-units 16 {name} --"
        )
        .arg(format!("-max_total_time={seconds}"))
        .args([
            "-timeout=20",
            "-rss_limit_mb=2048",
            "-max_len=65536",
            "-close_fd_mask=1",
        ])
        .run()?;
    }
    Ok(())
}

fn cargo_fuzz(sh: &Shell) -> Result<PathBuf> {
    setup::packages(sh, &["g++"])?;
    let root = workspace::cache_dir()?.join("cargo-fuzz");
    cmd!(
        sh,
        "cargo install --quiet --locked --debug cargo-fuzz@{CARGO_FUZZ} --root {root}"
    )
    .run()?;
    Ok(root.join("bin/cargo-fuzz"))
}
