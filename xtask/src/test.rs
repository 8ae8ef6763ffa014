//! Everything that a change has to pass.

use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::Result;
use nix::unistd::gettid;
use xshell::{Shell, cmd};

use crate::end_to_end::{self, EndToEndTests, Tools};
use crate::schedule::Company;
use crate::steps::{Steps, in_parallel};
use crate::test_build::TestBuild;
use crate::{ebpf, layers, lint, recorder, setup, workspace};

#[derive(clap::Args)]
pub struct Options {
    /// Only Rust's linters, the unit tests, and the quick end-to-end tests of tests/schedule.txt
    #[arg(long, conflicts_with_all = ["all_mpi", "long", "filter"])]
    quick: bool,
    /// Also run the long tests of tests/schedule.txt
    #[arg(long)]
    long: bool,
    /// Also test with conda-forge's Open MPI 4 and 5, MPICH 4 and 5, and Intel MPI
    #[arg(long)]
    all_mpi: bool,
    /// Only run the tests whose names contain this
    filter: Option<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let steps = Steps::start();
    if options.quick {
        quick(&steps);
    } else {
        full(&steps, options);
    }
    steps.finish()
}

/// Gives up, with `None`, where a failed step leaves nothing to test.
fn quick(steps: &Steps) -> Option<()> {
    let build = &steps.run("settings", TestBuild::soonest)?;
    let (built, ()) = in_parallel(
        || compile_and_lint(steps, build),
        || {
            steps.run("Debian packages", install_packages);
            lint_rust_sources(steps);
        },
    );
    built?;
    let end_to_end_tests = |sh: &Shell| {
        let tests = EndToEndTests {
            executable: &build.end_to_end_tests(sh)?,
            kpx_trace: &build.unoptimised_binary(),
            tools: &Tools::new(),
        };
        tests.run_scheduled(sh, &[Company::Quick])
    };
    in_parallel(
        || steps.run("quick end-to-end tests", end_to_end_tests),
        || steps.run("unit tests", |sh| unit_tests(sh, build, None)),
    );
    Some(())
}

/// First makes what the end-to-end tests need, and no more: all else fits into the time that is left idle.
fn full(steps: &Steps, options: &Options) -> Option<()> {
    let build = &steps.run("settings", TestBuild::with_release_libraries)?;
    let (compiled, tools) = (OnceLock::new(), OnceLock::new());
    let tests = || {
        let (kpx_trace, executable) = compiled.get_or_init(|| compile(steps, build)).as_ref()?;
        Some(EndToEndTests {
            executable,
            kpx_trace,
            tools: Option::as_ref(tools.wait())?,
        })
    };
    let install = || {
        tools.get_or_init(|| {
            steps.run("Debian packages", install_packages);
            steps.run("the tests' tools", |sh| {
                end_to_end::install_tools(sh, options.all_mpi)
            })
        });
    };
    if let Some(filter) = options.filter.as_deref() {
        let tests = in_parallel(tests, install).0?;
        steps.run("unit tests", |sh| unit_tests(sh, build, Some(filter)));
        return steps.run("end-to-end tests", |sh| tests.run_matching(sh, &[filter]));
    }
    let run = |name, kinds| {
        let tests = tests()?;
        steps.run(name, |sh| tests.run_scheduled(sh, kinds))
    };
    in_parallel(
        || {
            run("end-to-end tests beside builds", &[Company::Builds]);
            run(
                "end-to-end tests in parallel",
                &[Company::Parallel, Company::Quick],
            );
        },
        || {
            install();
            lint_in_idle_time(steps, || {
                // Cargo builds one thing at a time in a folder, and the release comes first.
                compiled.wait();
                compile_and_lint(steps, build);
            });
        },
    );
    steps.run("unit tests", |sh| unit_tests(sh, build, None));
    let alone = [Company::Nothing, Company::Long];
    run(
        "end-to-end tests alone",
        &alone[..=usize::from(options.long)],
    )
}

/// Gives `kpx-trace`, and the executable of the end-to-end tests.
fn compile(steps: &Steps, build: &TestBuild) -> Option<(PathBuf, PathBuf)> {
    let kpx_trace = steps.run("release build", workspace::build_release)?;
    let executable = steps.run("end-to-end tests' build", |sh| build.end_to_end_tests(sh))?;
    Some((kpx_trace, executable))
}

fn install_packages(sh: &Shell) -> Result<()> {
    setup::packages_listed_in(sh, end_to_end::PACKAGES)
}

/// From here on this thread, and all that it starts, gets only the CPU time that nothing else wants.
fn lint_in_idle_time(steps: &Steps, meanwhile: impl FnOnce()) {
    let thread = gettid().to_string();
    steps.run("idle priority", |sh| {
        Ok(cmd!(sh, "chrt --idle --pid 0 {thread}").run()?)
    });
    in_parallel(meanwhile, || {
        lint_rust_sources(steps);
        lint_other_languages(steps);
        steps.run("clippy for BPF", ebpf::clippy);
        steps.run("committed probes", ebpf::check_committed);
        steps.run("committed recorder", recorder::check_committed);
    });
}

fn compile_and_lint(steps: &Steps, build: &TestBuild) -> Option<()> {
    steps.run("unit tests' build", |sh| build.compile(sh))?;
    steps.run("clippy", |sh| {
        build.deny_warnings(sh)?;
        lint::clippy_on_programs(sh)
    });
    Some(())
}

fn lint_rust_sources(steps: &Steps) {
    steps.run("rustfmt", lint::rustfmt);
    steps.run("layers", layers::check);
}

fn lint_other_languages(steps: &Steps) {
    steps.run("Python linters", lint::python);
    steps.run("JavaScript linters", lint::javascript);
    steps.run("shellcheck", lint::shell);
    steps.run("C warnings", lint::c);
}

fn unit_tests(sh: &Shell, build: &TestBuild, filter: Option<&str>) -> Result<()> {
    let tests = build.cargo(sh, "test");
    let options = ["--quiet", "--lib", "--bins", "--no-fail-fast", "--"];
    Ok(tests.args(options).args(filter).run()?)
}
