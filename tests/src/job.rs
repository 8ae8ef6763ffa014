//! A running job on a stage of its own.

use std::process::Command;

use crate::{Outcome, Process, Report, Stage, Tracer};

pub struct Job {
    pub launcher: Process,
    /// The ranks' pids, by rank.
    pub pids: Vec<i32>,
    pub stage: Stage,
    pub carries_recorder: bool,
}

impl Job {
    /// Starts a job, and waits until its ranks stand at the gate `start`.
    #[track_caller]
    pub fn start(command: &mut Command, ranks: usize) -> Self {
        Self::start_on(Stage::default(), command, ranks)
    }

    /// The same, on a stage that the test has prepared.
    #[track_caller]
    pub fn start_on(stage: Stage, command: &mut Command, ranks: usize) -> Self {
        let launcher = stage.spawn(command);
        let mut job = Self {
            launcher,
            pids: Vec::new(),
            stage,
            carries_recorder: command.get_envs().any(|it| {
                it.1.is_some_and(|it| it.to_string_lossy().contains("libkpx-recorder"))
            }),
        };
        job.pids = job.await_ranks("start", ranks);
        job
    }

    /// Waits until all ranks have reached a point.
    #[track_caller]
    pub fn reach(&mut self, point: &str) {
        self.await_ranks(point, self.pids.len());
    }

    #[track_caller]
    fn await_ranks(&mut self, point: &str, ranks: usize) -> Vec<i32> {
        self.launcher
            .wait_until(&format!("the ranks to reach {point:?}"), |_| {
                (0..ranks).all(|rank| self.stage.arrival(point, rank).is_some())
            });
        self.stage.await_ranks(point, ranks)
    }

    /// Attaches to the launcher, and returns once the probes are live.
    #[track_caller]
    pub fn attach(&self, options: &[&str]) -> Tracer {
        let mut tracer = Tracer::attach(&self.stage, &[self.launcher.pid()], options);
        tracer.call_source =
            (self.carries_recorder && !options.contains(&"--recorder=never")).then_some("recorder");
        tracer
    }

    /// Traces the job from the gate `start` to its end.
    #[track_caller]
    pub fn trace(&mut self, options: &[&str]) -> Report {
        let mut tracer = self.attach(options);
        self.finish();
        tracer.report()
    }

    /// Opens the gates `start` and `stop`, and checks that the job ends well.
    #[track_caller]
    pub fn finish(&mut self) -> Outcome {
        self.stage.open("start");
        self.stage.open("stop");
        self.launcher.wait().success()
    }
}
