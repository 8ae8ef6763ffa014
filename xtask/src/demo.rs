//! Starts an imbalanced MPI job with the recorder and attaches to it, as a user would. That needs no root;
//! with it, the probes see the rest.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use xshell::{Shell, cmd};

use crate::{setup, workspace};

pub fn run(sh: &Shell) -> Result<()> {
    setup::packages(sh, &["gcc", "libopenmpi-dev", "openmpi-bin"])?;
    let kpx_trace = workspace::build_release(sh)?;
    let folder = sh.create_dir(workspace::target_dir().join("demo"))?;
    let (program, recording) = (folder.join("heat"), folder.join("heat.kpx"));
    let mpicc = setup::open_mpi_tool("mpicc");
    cmd!(sh, "{mpicc} -O2 -g demo/heat.c -lm -o {program}").run()?;

    let mpirun = setup::open_mpi_tool("mpirun");
    let script = r#"eval "$("$0" env)" && exec "$@""#;
    let job = Job::start(
        cmd!(sh, "sh -c {script} {kpx_trace} {mpirun} -np 2 {program}")
            // Unlike flags, these mean nothing to another MPI.
            .env("OMPI_ALLOW_RUN_AS_ROOT", "1")
            .env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
            .env("OMPI_MCA_rmaps_base_oversubscribe", "1")
            .env("OMPI_MCA_pml", "ob1")
            .env("OMPI_MCA_btl", "self,vader")
            .into(),
    )?;
    let pid = job.launcher.id().to_string();
    let has_sudo = cmd!(sh, "sudo -n true")
        .quiet()
        .ignore_stderr()
        .run()
        .is_ok();
    (if has_sudo {
        setup::as_root(sh).arg(&kpx_trace)
    } else {
        sh.cmd(&kpx_trace)
    })
    .args(["-p", &pid, "-d", "4s", "--force", "-o"])
    .arg(&recording)
    .run()?;
    eprintln!(
        "To see it again: {} report {}",
        kpx_trace.display(),
        recording.display()
    );
    Ok(())
}

/// A running job, which ends when this is dropped.
struct Job {
    launcher: Child,
}

impl Job {
    /// Returns once the job has printed its first line.
    fn start(mut mpirun: Command) -> Result<Self> {
        let launcher = mpirun.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
        let mut job = Self {
            launcher: launcher.context("cannot start mpirun")?,
        };
        let output = job.launcher.stdout.as_mut().expect("stdout is piped");
        let mut line = String::new();
        BufReader::new(output).read_line(&mut line)?;
        ensure!(!line.is_empty(), "the demo's job ended before it began");
        eprint!("{line}");
        Ok(job)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // SIGKILL would orphan the ranks.
        let pid = Pid::from_raw(self.launcher.id().cast_signed());
        if kill(pid, Signal::SIGTERM).is_ok() {
            let _ = self.launcher.wait();
        }
    }
}
