//! `cargo xtask`: the project's development tasks. Each installs what it needs.

mod bench;
mod cluster;
mod committed;
mod demo;
mod dist;
mod ebpf;
mod end_to_end;
mod fuzz;
mod layers;
mod lint;
mod module_graph;
mod recorder;
mod reproducible;
mod schedule;
mod setup;
mod steps;
mod test;
mod test_build;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Build kpx-trace, start an imbalanced MPI job and attach to it
    Demo,
    /// Run the linters, the unit tests and, as root, the end-to-end tests
    Test(test::Options),
    /// Measure speed, memory and accuracy, as root; `bench --help` lists the benchmarks
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Build a static kpx-trace, and run its `cluster` command with these options
    #[command(disable_help_flag = true)]
    Cluster {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<std::ffi::OsString>,
    },
    /// Make a static tarball and a .deb in target/dist
    Dist {
        /// Also trace jobs with each, and with a `cargo install` of the last commit
        #[arg(long)]
        check: bool,
    },
    /// Fuzz what reads other people's bytes
    Fuzz {
        /// [default: all]
        targets: Vec<fuzz::Target>,
        /// For each target
        #[arg(long, default_value_t = 600)]
        seconds: u32,
    },
    /// Compile the probes into kpx-user/bpf
    BuildEbpf {
        /// Only this architecture
        #[arg(long)]
        arch: Option<ebpf::Arch>,
        /// Write nothing, and fail if the objects there differ from their source
        #[arg(long)]
        check: bool,
    },
    /// Compile the recorder into kpx-user/recorder
    BuildRecorder {
        /// Write nothing, and fail if the object there differs from its source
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
        Task::Demo => demo::run(&sh),
        Task::Test(options) => test::run(&options),
        Task::Bench { arguments } => bench::run(&sh, &arguments),
        Task::Cluster { arguments } => cluster::run(&sh, &arguments),
        Task::Dist { check } => dist::run(&sh, check),
        Task::Fuzz { targets, seconds } => fuzz::run(&sh, &targets, seconds),
        Task::BuildEbpf { arch, check } => ebpf::build(&sh, arch, check),
        Task::BuildRecorder { check } => recorder::build(&sh, check),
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
