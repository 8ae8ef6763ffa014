//! Compiles the recorder into the shared object that `kpx-trace` embeds.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::committed::Committed;
use crate::{reproducible, workspace};

const TARGET: &str = "x86_64-unknown-linux-gnu";
const OBJECT: &str = "kpx-user/recorder/x86_64.so";
const LINKER: &str = "rust-lld";

const COMMITTED: Committed = Committed {
    package: "kpx-recorder",
    target: TARGET,
    profile: "recorder",
    task: "build-recorder",
    provenance: "kpx-user/recorder/provenance.txt",
    files: &[OBJECT, "kpx-recorder", "xtask/src/recorder.rs"],
};

pub fn build(sh: &Shell, check: bool) -> Result<()> {
    let folder = sh.create_dir(workspace::target_dir().join("recorder"))?;
    // An empty stand-in for the C library, so that the object needs no version of it, and nothing of the host's.
    let (nothing, libc) = (folder.join("nothing.a"), folder.join("libc.so"));
    sh.write_file(&nothing, "!<arch>\n")?;
    let libraries = cmd!(sh, "rustc --print target-libdir").read()?;
    cmd!(sh, "{libraries}/../bin/{LINKER} -flavor gnu -shared -m elf_x86_64 --soname libc.so.6 -o {libc} {nothing}").run()?;
    let flags = [
        &format!("-Clinker={LINKER}"),
        "-Clinker-flavor=ld.lld",
        "-Cforce-unwind-tables",
        "-Clink-arg=-Bsymbolic",
        "-Clink-arg=--soname=libkpx-recorder.so",
        "-Clink-arg=--no-as-needed",
        &format!("-Clink-arg={}", libc.display()),
    ];
    let build = cmd!(sh, "cargo rustc --package kpx-recorder --crate-type cdylib --profile recorder --target {TARGET} --target-dir {folder}")
        .env("CARGO_INCREMENTAL", "0")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    reproducible::wrap(build, TARGET)?.run()?;
    let built = sh.read_binary_file(folder.join(TARGET).join("recorder/libkpx_recorder.so"))?;
    COMMITTED.put(sh, OBJECT, &built, check)?;
    if check {
        Ok(())
    } else {
        COMMITTED.note_provenance(sh, LINKER)
    }
}

/// Fails if the object differs from its source.
pub fn check_committed(sh: &Shell) -> Result<()> {
    COMMITTED.check(sh, LINKER, || build(sh, true))
}
