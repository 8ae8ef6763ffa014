//! Everything that a change has to pass.

use std::env;
use std::path::PathBuf;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{ebpf, lint, setup, workspace};

pub const PACKAGES: &str = "tests/debian-packages.txt";
/// Each MPI's folder in the cache, and its conda-forge package.
const OTHER_MPIS: [(&str, &str); 5] = [
    ("mpi/openmpi4", "openmpi=4"),
    ("mpi/openmpi5", "openmpi=5"),
    ("mpi/mpich4", "mpich=4"),
    ("mpi/mpich5", "mpich=5"),
    ("mpi/impi", "impi_rt"),
];

/// Goes on after a failed step, so that one run shows all that is wrong.
pub fn run(sh: &Shell, all_mpi: bool, filter: Option<&str>) -> Result<()> {
    setup::packages_listed_in(sh, PACKAGES)?;
    let early_build = thread::spawn(build_silently);
    let mut failed = Vec::new();
    let mut step = |name, action: &dyn Fn(&Shell) -> Result<()>| {
        let start = Instant::now();
        match action(sh) {
            Ok(()) => eprintln!("passed: {name} ({} s)\n", start.elapsed().as_secs()),
            Err(error) => {
                eprintln!("FAILED: {name}: {error:#}\n");
                failed.push(name);
            }
        }
    };
    if filter.is_none() {
        step("rustfmt", &lint::rustfmt);
        step("clippy", &lint::clippy);
        step("clippy for BPF", &ebpf::clippy);
        step("Python linters", &lint::python);
        step("JavaScript linters", &lint::javascript);
        step("shellcheck", &lint::shell);
        step("C warnings", &lint::c);
    }
    step("unit tests", &|sh| unit_tests(sh, filter));
    if filter.is_none() {
        step("committed probes", &|sh| ebpf::build(sh, None, true));
    }
    // If it failed, the next step builds again and shows why.
    drop(early_build.join());
    step("end-to-end tests", &|sh| {
        end_to_end_tests(
            sh,
            workspace::build_release(sh)?,
            all_mpi,
            filter.as_slice(),
        )
    });
    ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
    Ok(())
}

/// Uses the core that installing and linting often leave idle.
fn build_silently() -> Result<()> {
    let sh = workspace::shell()?;
    let build = workspace::release_command(&sh);
    Ok(build.quiet().ignore_stderr().run()?)
}

fn unit_tests(sh: &Shell, filter: Option<&str>) -> Result<()> {
    let tests = cmd!(sh, "cargo test --lib --bins --no-fail-fast").args(workspace::EVERYTHING);
    Ok(tests.arg("--").args(filter).run()?)
}

pub fn end_to_end_tests(
    sh: &Shell,
    binary: PathBuf,
    all_mpi: bool,
    filters: &[&str],
) -> Result<()> {
    let mut variables = vec![
        ("KPX_TRACE", binary.into()),
        ("KPX_PYTHON", setup::test_python(sh)?.into()),
        // insta would ask Cargo, which root may not have.
        ("INSTA_WORKSPACE_ROOT", workspace::root().into()),
        ("KPX_CACHE", workspace::cache_dir()?.into()),
    ];
    match env::var_os("KPX_GUEST_KERNEL") {
        Some(kernel) => variables.push(("KPX_GUEST_KERNEL", kernel)),
        // Without it only the guest's tests fail.
        None => setup::guest_kernel(sh).unwrap_or_else(|error| eprintln!("warning: {error:#}")),
    }
    if all_mpi {
        let install = |(folder, package)| setup::conda_prefix(sh, folder, package);
        let prefixes: Result<Vec<_>> = OTHER_MPIS.into_iter().map(install).collect();
        variables.push(("KPX_MPI_PREFIXES", env::join_paths(prefixes?)?));
    }
    let as_root = setup::cargo_runs_as_root(&variables);
    cmd!(sh, "cargo test {as_root...} --test e2e")
        .args(workspace::EVERYTHING)
        .args(["--", "--test-threads=1"])
        .args(filters)
        .run()?;
    Ok(())
}
