//! `cargo xtask`: the project's development tasks. Each installs what it needs.

mod ebpf;
mod reproducible;
mod setup;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Compile the probes into kpx-user/bpf
    BuildEbpf {
        /// Only this architecture
        #[arg(long)]
        arch: Option<ebpf::Arch>,
        /// Write nothing, and fail if the objects there differ from their source
        #[arg(long)]
        check: bool,
    },
}

fn run() -> anyhow::Result<()> {
    if reproducible::called_as_wrapper() {
        return reproducible::exec_rustc();
    }
    let task = Task::parse();
    let sh = workspace::shell()?;
    match task {
        Task::BuildEbpf { arch, check } => ebpf::build(&sh, arch, check),
    }
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
