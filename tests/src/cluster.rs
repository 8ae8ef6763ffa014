//! The two test hosts of `beds/`, with sshd or Slurm on them.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use crate::{Job, Process, Stage, kpx_trace, run};

pub struct Cluster {
    bed: Process,
    /// The bed's folder.
    pub stage: Stage,
}

impl Cluster {
    pub fn bare() -> Self {
        Self::start(&[])
    }

    pub fn with_sshd() -> Self {
        Self::start(&["with-sshd"])
    }

    pub fn with_slurm() -> Self {
        Self::start(&["with-slurm"])
    }

    pub fn with_sshd_and_slurm() -> Self {
        Self::start(&["with-sshd", "with-slurm"])
    }

    fn start(services: &[&str]) -> Self {
        let (stage, beds) = (
            Stage::default(),
            Path::new(env!("CARGO_MANIFEST_DIR")).join("beds"),
        );
        let mut command = Command::new(beds.join("two-hosts"));
        command.arg(stage.folder());
        for service in services {
            command.arg(beds.join(service)).arg(stage.folder());
        }
        let mut bed = stage.spawn(command.args(["sh", "-c", "echo ready; exec sleep 3000"]));
        bed.wait_until("the test hosts", |bed| bed.stdout().contains("ready"));
        Self { bed, stage }
    }

    /// A command on the login node.
    pub fn login(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args([
            "--net",
            "--mount",
            "--wd=.",
            "--target",
            &self.bed.pid().to_string(),
        ]);
        command
            .env("SLURM_CONF", self.stage.path("slurm/slurm.conf"))
            .env("TMPDIR", self.stage.path("tmp"));
        std::fs::create_dir_all(self.stage.path("tmp")).expect("make the hosts' temporary folder");
        command.arg(program);
        command
    }

    pub fn kpx_trace(&self) -> Command {
        self.login(kpx_trace().get_program())
    }

    /// Runs one rank a host, with Open MPI.
    pub fn mpirun(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.login(self.stage.path("mpirun"));
        command.arg(program);
        command
    }

    pub fn start_job(&self, program: &Path, arguments: &[&str]) -> Job {
        Job::start(self.mpirun(program).args(arguments), 2)
    }

    /// Limits what each host sends to a rate such as `1gbit`, or lifts the limit.
    pub fn shape(&self, rate: Option<&str>) {
        let queue = rate.map_or("noqueue".to_owned(), |it| {
            format!("tbf rate {it} burst 32kb latency 100ms")
        });
        for host in ["n01", "n02"] {
            self.on(host, &format!("tc qdisc replace dev eth0 root {queue}"));
        }
    }

    /// A command on a host, whose words reach it as they are.
    pub fn host(&self, host: &str, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        let init = self.stage.read(&format!("{host}.pid"));
        command.args([
            "--net",
            "--uts",
            "--ipc",
            "--mount",
            "--pid",
            "--wd=.",
            "--target",
            init.trim(),
        ]);
        command.arg(program);
        command
    }

    /// The same for a command that has been put together already.
    pub fn on_host(&self, host: &str, command: &Command) -> Command {
        let mut inside = self.host(host, command.get_program());
        let variables = command
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?)));
        inside.args(command.get_args()).envs(variables);
        inside
    }

    /// Runs a script on a host, and gives its output.
    #[track_caller]
    pub fn on(&self, host: &str, script: &str) -> String {
        run(Command::new(self.stage.path("rsh")).args([host, script]))
    }

    /// The pids of the processes of this name on the hosts, as the tests see them.
    pub fn pids_of(&self, name: &str) -> Vec<i32> {
        let is_named = |&pid: &i32| {
            procfs::process::Process::new(pid)
                .and_then(|it| it.stat())
                .is_ok_and(|it| it.comm == name && it.state != 'Z')
        };
        let on_host = |host| {
            crate::descendants(
                self.stage
                    .read(&format!("{host}.pid"))
                    .trim()
                    .parse()
                    .expect("a pid"),
            )
        };
        let mut pids: Vec<i32> = ["n01", "n02"]
            .into_iter()
            .flat_map(on_host)
            .chain(crate::descendants(self.bed.pid()))
            .filter(is_named)
            .collect();
        pids.sort_unstable();
        pids.dedup();
        pids
    }
}
