//! Runs the binary under test.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs};

use nix::unistd::geteuid;

use crate::{Process, Report, Signal, Stage, signal};

/// Numbers the files of tracers that share a stage.
static TRACERS: AtomicU32 = AtomicU32::new(0);

/// A command line for `kpx-trace`, as root runs it without sudo.
pub fn kpx_trace() -> Command {
    assert!(geteuid().is_root(), "the end-to-end tests need root");
    let binary = env::var_os("KPX_TRACE").expect("KPX_TRACE names the kpx-trace binary to test");
    let mut command = Command::new(fs::canonicalize(binary).expect("KPX_TRACE names a file"));
    command
        .env_remove("SUDO_UID")
        .env_remove("SUDO_GID")
        .env_remove("SUDO_USER");
    command
}

/// The library that `kpx-trace env` preloads.
pub fn recorder() -> &'static str {
    static PATH: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
        let script = r#"eval "$("$0" env)" && printf %s "$LD_PRELOAD""#;
        crate::run(
            Command::new("sh")
                .args(["-c", script])
                .arg(kpx_trace().get_program())
                .env_remove("LD_PRELOAD"),
        )
    });
    &PATH
}

/// A `kpx-trace` that records to a file and reports as JSON.
pub struct Tracer {
    pub process: Process,
    pub recording: PathBuf,
    /// Where a launching tracer reports, since its stdout is the job's.
    report_file: Option<PathBuf>,
    /// What every rank's calls have to be seen by.
    pub call_source: Option<&'static str>,
}

impl Tracer {
    /// Attaches, and returns once the probes are live.
    #[track_caller]
    pub fn attach(stage: &Stage, pids: &[i32], options: &[&str]) -> Self {
        let pids: Vec<_> = pids.iter().map(i32::to_string).collect();
        let (mut command, recording) = Self::command(stage, options);
        // As a shell starts it. The kernel drops SIGTSTP in a group that has no parent outside it.
        command.process_group(0);
        let mut process = stage.spawn(command.arg("-p").arg(pids.join(",")));
        Self::await_probes(&mut process);
        Self {
            process,
            recording,
            report_file: None,
            call_source: None,
        }
    }

    /// Has `kpx-trace` start the job itself.
    pub fn launch(stage: &Stage, job: &Command, options: &[&str]) -> Self {
        let (mut command, recording) = Self::command(stage, options);
        let report_file = recording.with_extension("json");
        command.arg("--report").arg(&report_file);
        command
            .arg("--")
            .arg(job.get_program())
            .args(job.get_args());
        command.envs(
            job.get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        );
        Self {
            process: stage.spawn(&mut command),
            recording,
            report_file: Some(report_file),
            call_source: None,
        }
    }

    fn command(stage: &Stage, options: &[&str]) -> (Command, PathBuf) {
        let recording = stage.path(&format!(
            "run-{}.kpx",
            TRACERS.fetch_add(1, Ordering::Relaxed)
        ));
        let mut command = kpx_trace();
        command
            .args(["--format", "json", "-o"])
            .arg(&recording)
            .args(options);
        (command, recording)
    }

    /// Waits for the line by which any `kpx-trace` says that its probes are live.
    #[track_caller]
    pub fn await_probes(process: &mut Process) {
        process.wait_until("the `Tracing ` line", |process| {
            process
                .stderr()
                .lines()
                .any(|line| line.starts_with("Tracing "))
        });
    }

    /// Waits until the tracer ends by itself, and well.
    #[track_caller]
    pub fn report(&mut self) -> Report {
        self.report_with_status(0)
    }

    #[track_caller]
    pub fn report_with_status(&mut self, status: i32) -> Report {
        let outcome = self.process.wait();
        assert_eq!(outcome.status.code(), Some(status), "{}", outcome.stderr);
        let text = match &self.report_file {
            Some(file) => fs::read_to_string(file).expect("read the report"),
            None => outcome.stdout,
        };
        let report = Report::parse(&text);
        for (rank, source) in report
            .ranks()
            .iter()
            .zip(self.call_source.into_iter().cycle())
        {
            assert_eq!(rank["call_source"], source);
        }
        report
    }

    /// Presses Ctrl-C.
    #[track_caller]
    pub fn interrupt(&mut self) -> Report {
        signal(self.process.pid(), Signal::SIGINT);
        self.report()
    }
}
