//! Compiles the probes into the objects that `kpx-trace` embeds.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use xshell::{Cmd, Shell, cmd};

use crate::{reproducible, setup, workspace};

pub const TARGET: &str = "bpfel-unknown-none";

/// The architecture whose registers the probes read.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Arch {
    #[value(name = "x86_64")]
    X86_64,
    Aarch64,
}

impl Arch {
    fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }
}

/// An object's architecture, and whether it is the one for kernels without cookies.
type Variant = (Arch, bool);
const VARIANTS: [Variant; 3] = [
    (Arch::X86_64, false),
    (Arch::X86_64, true),
    (Arch::Aarch64, false),
];

pub fn build(sh: &Shell, only: Option<Arch>, check: bool) -> Result<()> {
    let toolchain = Toolchain::install(sh)?;
    for (arch, basic) in VARIANTS {
        if only.is_some_and(|only| only != arch) {
            continue;
        }
        let built = toolchain.compile(sh, (arch, basic))?;
        let suffix = if basic { "-basic" } else { "" };
        let name = format!("kpx-user/bpf/{}{suffix}.o", arch.name());
        let path = workspace::root().join(&name);
        if fs::read(&path).is_ok_and(|present| present == built) {
            eprintln!("{name} matches its source");
            continue;
        }
        ensure!(
            !check,
            "{name} differs from its source; run `cargo xtask build-ebpf` and commit it"
        );
        sh.write_file(path, &built)?;
        eprintln!("Wrote {name} ({} bytes)", built.len());
    }
    Ok(())
}

/// The probes' code is compiled only for BPF, so the host's clippy never sees it.
pub fn clippy(sh: &Shell) -> Result<()> {
    let toolchain = Toolchain::install(sh)?;
    for variant in VARIANTS {
        let clippy = toolchain.cargo(sh, "clippy", variant)?;
        clippy.args(["--", "-D", "warnings"]).run()?;
    }
    Ok(())
}

struct Toolchain {
    linker: PathBuf,
    rust_library: PathBuf,
    target_dir: PathBuf,
}

impl Toolchain {
    fn install(sh: &Shell) -> Result<Self> {
        Ok(Self {
            linker: setup::bpf_linker(sh)?,
            rust_library: setup::rust_library_source(sh)?,
            target_dir: workspace::target_dir().join("ebpf"),
        })
    }

    fn cargo<'a>(
        &self,
        sh: &'a Shell,
        subcommand: &str,
        (arch, basic): Variant,
    ) -> Result<Cmd<'a>> {
        let flags = [
            &format!("--cfg=bpf_target_arch=\"{}\"", arch.name()),
            &format!("-Clinker={}", self.linker.display()),
            "-Cdebuginfo=2",
            "-Clink-arg=--btf",
        ];
        let cargo = cmd!(sh, "cargo {subcommand} --package kpx-ebpf --profile bpf")
            .args(["--target", TARGET, "-Zbuild-std=core", "--target-dir"])
            .arg(&self.target_dir)
            .args(basic.then_some("--features=basic"))
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            .env("CARGO_INCREMENTAL", "0")
            // No `core` is shipped for BPF, and building it is an unstable feature.
            .env("RUSTC_BOOTSTRAP", "1")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.rust_library);
        reproducible::wrap(cargo)
    }

    /// Returns the object without its DWARF, which only served to derive the BTF.
    fn compile(&self, sh: &Shell, variant: Variant) -> Result<Vec<u8>> {
        self.cargo(sh, "build", variant)?.run()?;
        let linked = self.target_dir.join(TARGET).join("bpf/kpx-probes");
        let objcopy = setup::llvm_bin().join("llvm-objcopy");
        let stripped = cmd!(sh, "{objcopy} --strip-debug {linked} -").output()?;
        Ok(stripped.stdout)
    }
}
