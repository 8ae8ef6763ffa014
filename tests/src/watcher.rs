//! `kpx-trace watch` on a test host, where it can see no process but the test's.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::{Cluster, Json, Process, descendants, kpx_trace, run, signal};

/// Before each question. Tests ask until the answer changes, which it does at most once a second.
const PAUSE: Duration = Duration::from_millis(100);

pub struct Watcher {
    pub process: Process,
    /// As the tests see it.
    pub pid: i32,
    init: String,
}

impl Watcher {
    pub const PORT: u16 = 9779;

    /// It records into `jobs` on the bed's stage, and is ready when this returns.
    #[track_caller]
    pub fn start(cluster: &Cluster, host: &str, options: &[&str]) -> Self {
        let mut command = cluster.host(host, kpx_trace().get_program());
        command.args([
            "watch",
            &format!("--listen=0.0.0.0:{}", Self::PORT),
            "--dir",
        ]);
        command.arg(cluster.stage.path("jobs"));
        let mut process = cluster.stage.spawn(command.args(options));
        process.wait_until("the service", |it| {
            it.stderr().lines().any(|it| it.starts_with("Watching "))
        });
        let init = cluster.stage.read(&format!("{host}.pid")).trim().to_owned();
        Self {
            pid: descendants(process.pid())[0],
            process,
            init,
        }
    }

    pub fn workers(&self) -> Vec<i32> {
        descendants(self.pid)
    }

    #[track_caller]
    pub fn stop(mut self) -> String {
        signal(self.pid, Signal::SIGTERM);
        self.process.wait().success().stderr
    }

    #[track_caller]
    pub fn metrics(&self) -> String {
        sleep(PAUSE);
        let url = format!("http://127.0.0.1:{}/metrics", Self::PORT);
        run(Command::new("nsenter").args([
            "--net", "--target", &self.init, "busybox", "wget", "-qO-", &url,
        ]))
    }

    /// The value of the series of a name whose labels include these.
    pub fn metric(&self, name: &str, labels: &[&str]) -> Option<f64> {
        let is_it =
            |line: &&str| line.starts_with(name) && labels.iter().all(|it| line.contains(it));
        self.metrics()
            .lines()
            .find(is_it)?
            .rsplit(' ')
            .next()?
            .parse()
            .ok()
    }

    /// What `jobs` lists, for a command that is `kpx-trace` as some user.
    #[track_caller]
    pub fn jobs(mut command: Command, folder: &Path) -> Vec<Value> {
        sleep(PAUSE);
        let list: Value =
            serde_json::from_str(&run(command.args(["jobs", "--format=json"]).arg(folder)))
                .expect("parse the list");
        assert_eq!(list["schema"], 1);
        list["jobs"].items().to_vec()
    }
}

pub fn prometheus_tool(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("KPX_PROMETHEUS").unwrap_or_default()).join(name)
}
