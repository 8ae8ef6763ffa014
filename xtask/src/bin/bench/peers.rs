//! The tools that kpx is measured beside.

use std::env;
use std::fmt::Write;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use kpx_tests::{Job, Process, Signal, signal};

use crate::job::{Metered, Workload};

/// A profiler that has to be there from the job's start.
pub struct Preloaded {
    pub name: &'static str,
    pub libraries: Vec<PathBuf>,
    pub variables: &'static [&'static str],
}

/// Debian's EZTrace, and mpiP if `KPX_MPIP` names its library.
pub fn preloaded() -> Vec<Preloaded> {
    let eztrace = Preloaded {
        name: "EZTrace",
        libraries: vec!["libeztrace-lib.so".into(), "libeztrace-openmpi.so".into()],
        variables: &["EZTRACE_TRACE=openmpi"],
    };
    let mpip = env::var_os("KPX_MPIP").map(|path| Preloaded {
        name: "mpiP",
        libraries: vec![fs::canonicalize(path).expect("KPX_MPIP names a file")],
        variables: &[],
    });
    [eztrace].into_iter().chain(mpip).collect()
}

/// kpx's own, asleep.
pub fn recorder() -> Preloaded {
    Preloaded {
        name: "the recorder",
        libraries: vec![kpx_tests::recorder().into()],
        variables: &[],
    }
}

/// bpftrace, counting and timing a workload's calls.
pub struct Bpftrace(Process);

impl Bpftrace {
    pub fn attach(job: &Job, workload: Workload) -> Self {
        // Timers print only once every probe is live.
        let mut script = String::from(r#"interval:ms:50 /!@up/ { @up = 1; printf("ready\n"); }"#);
        for call in workload.calls().split(' ') {
            let function = format!("{}:PMPI_{call}", job.libmpi().display());
            let _ = write!(
                script,
                "uprobe:{function} {{ @start[tid] = nsecs; }}
                 uretprobe:{function} {{ @{call}[pid] = stats(nsecs - @start[tid]); }}"
            );
        }
        // It needs tracefs, which the host need not have mounted.
        let shell = r#"mountpoint -q /sys/kernel/tracing || mount -t tracefs none /sys/kernel/tracing
            exec bpftrace -B line -e "$0""#;
        let mut process = job
            .stage
            .spawn(Command::new("unshare").args(["--mount", "sh", "-c", shell, &script]));
        process.wait_until("bpftrace's probes", |process| {
            process.stdout().contains("ready")
        });
        Self(process)
    }

    /// Returns once the probes are gone, and checks that they fired.
    pub fn detach(mut self) {
        signal(self.0.pid(), Signal::SIGINT);
        let output = self.0.wait().success().stdout;
        assert!(output.contains("average"), "bpftrace saw no call: {output}");
    }
}
