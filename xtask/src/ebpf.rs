//! Compiles the probes into the objects that `kpx-trace` embeds.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;
use xshell::{Cmd, Shell, cmd};

use crate::committed::Committed;
use crate::{reproducible, setup, workspace};

const TARGET: &str = "bpfel-unknown-none";
const COMMITTED: Committed = Committed {
    package: "kpx-ebpf",
    target: TARGET,
    profile: "bpf",
    task: "build-ebpf",
    provenance: "kpx-user/bpf/provenance.txt",
    files: &["kpx-user/bpf/*.o", "kpx-ebpf", "xtask/src/ebpf.rs"],
};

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

    fn cfg_flag(self) -> String {
        format!("--cfg=bpf_target_arch=\"{}\"", self.name())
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
    let linker = setup::bpf_linker(sh)?;
    for (arch, basic) in VARIANTS {
        if only.is_some_and(|only| only != arch) {
            continue;
        }
        let built = compile(sh, &linker, (arch, basic))?;
        let suffix = if basic { "-basic" } else { "" };
        let name = format!("kpx-user/bpf/{}{suffix}.o", arch.name());
        COMMITTED.put(sh, &name, &built, check)?;
    }
    if only.is_none() && !check {
        COMMITTED.note_provenance(sh, &linker_version())?;
    }
    Ok(())
}

/// Fails if the objects differ from their source.
pub fn check_committed(sh: &Shell) -> Result<()> {
    COMMITTED.check(sh, &linker_version(), || build(sh, None, true))
}

fn linker_version() -> String {
    format!("bpf-linker {} with LLVM {}", setup::BPF_LINKER, setup::LLVM)
}

/// The probes' code is compiled only for BPF, so the host's clippy never sees it.
pub fn clippy(sh: &Shell) -> Result<()> {
    setup::cargo_component(sh, "clippy", "clippy")?;
    for (arch, basic) in VARIANTS {
        // Flags for every crate would have `core` checked again for each architecture.
        cargo(sh, "clippy", basic)?
            .env("AYA_BPF_TARGET_ARCH", arch.name())
            .args(["--quiet", "--", "-Dwarnings", &arch.cfg_flag()])
            .run()?;
    }
    Ok(())
}

fn target_dir() -> PathBuf {
    workspace::target_dir().join("ebpf")
}

fn cargo<'a>(sh: &'a Shell, subcommand: &str, basic: bool) -> Result<Cmd<'a>> {
    let cargo = cmd!(sh, "cargo {subcommand} --package kpx-ebpf --profile bpf")
        .args(["--target", TARGET, "-Zbuild-std=core", "--target-dir"])
        .arg(target_dir())
        .args(basic.then_some("--features=basic"))
        .env("CARGO_INCREMENTAL", "0")
        // No `core` is shipped for BPF, and building it is an unstable feature.
        .env("RUSTC_BOOTSTRAP", "1");
    Ok(cargo.env(
        "__CARGO_TESTS_ONLY_SRC_ROOT",
        setup::rust_library_source(sh)?,
    ))
}

/// Returns the object without its DWARF, which only served to derive the BTF.
fn compile(sh: &Shell, linker: &Path, (arch, basic): Variant) -> Result<Vec<u8>> {
    let flags = [
        &arch.cfg_flag(),
        &format!("-Clinker={}", linker.display()),
        "-Cdebuginfo=2",
        "-Clink-arg=--btf",
    ];
    let build = cargo(sh, "build", basic)?.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    reproducible::wrap(build, TARGET)?.run()?;
    let linked = target_dir().join(TARGET).join("bpf/kpx-probes");
    let objcopy = setup::llvm_bin().join("llvm-objcopy");
    let stripped = cmd!(sh, "{objcopy} --strip-debug {linked} -").output()?;
    Ok(stripped.stdout)
}
