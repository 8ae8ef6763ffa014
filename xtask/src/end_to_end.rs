//! Runs the end-to-end tests as root.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::schedule::{self, Company};
use crate::{setup, workspace};

pub const PACKAGES: &str = "tests/debian-packages.txt";
/// The parallel tests mostly wait for jobs and tracers to come and go, so two cores can carry more than two.
const AT_ONCE: usize = 4;

/// Each MPI's folder in the cache, and its conda-forge package.
const OTHER_MPIS: [(&str, &str); 5] = [
    ("mpi/openmpi4", "openmpi=4"),
    ("mpi/openmpi5", "openmpi=5"),
    ("mpi/mpich4", "mpich=4"),
    ("mpi/mpich5", "mpich=5"),
    ("mpi/impi", "impi_rt"),
];

/// The variables that tell the tests where their tools are.
pub type Tools = Vec<(&'static str, OsString)>;

pub fn install_tools(sh: &Shell, all_mpi: bool) -> Result<Tools> {
    let mut tools = vec![("KPX_PYTHON", setup::test_python(sh)?.into())];
    match env::var_os("KPX_GUEST_KERNEL") {
        Some(kernel) => tools.push(("KPX_GUEST_KERNEL", kernel)),
        // Without it only the guest's tests fail.
        None => setup::guest_kernel(sh).unwrap_or_else(|error| eprintln!("warning: {error:#}")),
    }
    match setup::prometheus(sh) {
        Ok(folder) => tools.push(("KPX_PROMETHEUS", folder.into())),
        Err(error) => eprintln!("warning: {error:#}"),
    }
    if all_mpi {
        let install = |(folder, package)| setup::conda_prefix(sh, folder, package);
        let prefixes: Result<Vec<_>> = OTHER_MPIS.into_iter().map(install).collect();
        tools.push(("KPX_MPI_PREFIXES", env::join_paths(prefixes?)?));
    }
    Ok(tools)
}

pub struct EndToEndTests<'a> {
    /// Run without Cargo, which would wait for any build that is under way.
    pub executable: &'a Path,
    pub kpx_trace: &'a Path,
    pub tools: &'a Tools,
}

impl EndToEndTests<'_> {
    pub fn run_matching(&self, sh: &Shell, filters: &[&str]) -> Result<()> {
        run(self.command(sh, 1, false)?.args(filters))
    }

    /// Runs the tests that the schedule allows one of these kinds of company.
    pub fn run_scheduled(&self, sh: &Shell, kinds: &[Company]) -> Result<()> {
        let executable = self.executable;
        let listing = cmd!(sh, "{executable} --list").read()?;
        let names = listing.lines().filter_map(|it| it.strip_suffix(": test"));
        let mut tests = schedule::assign(names, &sh.read_file(schedule::FILE)?)?;
        tests.retain(|_, company| kinds.contains(company));
        // Without a name, all would run.
        ensure!(
            !tests.is_empty(),
            "{} has none of {kinds:?}",
            schedule::FILE
        );
        let is_parallel = |it: &Company| matches!(it, Company::Parallel | Company::Quick);
        let threads = if kinds.iter().all(is_parallel) {
            AT_ONCE
        } else {
            1
        };
        let is_shared = !kinds.contains(&Company::Nothing);
        run(self
            .command(sh, threads, is_shared)?
            .arg("--exact")
            .args(tests.keys()))
    }

    fn command<'a>(&self, sh: &'a Shell, threads: usize, is_shared: bool) -> Result<Cmd<'a>> {
        let mut variables = self.tools.clone();
        variables.extend([
            ("KPX_TRACE", self.kpx_trace.into()),
            // insta would ask Cargo, which root may not have.
            ("INSTA_WORKSPACE_ROOT", workspace::root().into()),
            ("KPX_CACHE", workspace::cache_dir()?.into()),
        ]);
        variables.extend(is_shared.then(|| ("KPX_SHARE_MACHINE", "1".into())));
        let settings = variables
            .iter()
            .map(|(name, value)| format!("{name}={}", value.display()));
        Ok(setup::as_root(sh)
            .args(settings)
            .arg(self.executable)
            .arg(format!("--test-threads={threads}")))
    }
}

/// Unlike the shell's, the error does not quote all the tests' names.
fn run(tests: Cmd) -> Result<()> {
    let status = Command::from(tests)
        .current_dir(workspace::root().join("tests"))
        .status()?;
    ensure!(status.success(), "see the failures above");
    Ok(())
}
