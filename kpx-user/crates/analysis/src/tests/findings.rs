//! Jobs of one second on one host, whose threads' times are given in milliseconds.

use kpx_records::preemption::Holder;
use kpx_records::{
    Block, Cause, Content, Coverage, Cpu, GpuRuntime, Header, Host, Interval, Launch, Launcher,
    Preemption, Process, Progress, SiteInterval, ThreadInterval,
};

use crate::fixture::MS;
use crate::fold::AnalysisState;
use crate::report::{Grade, Report};
use crate::report_builder::build_report;

const SECOND: u64 = 1000 * MS;

/// A thread's time, of which the rest is in MPI.
#[derive(Clone, Copy, Default)]
struct Thread {
    work: u64,
    blocked: Option<(Cause, u64)>,
    /// Behind the job's own threads.
    queued: u64,
    /// In the kernel, on files; a part of the work.
    files: u32,
}

fn works(work: u64) -> Thread {
    Thread {
        work,
        ..Thread::default()
    }
}

impl Thread {
    fn blocks(self, cause: Cause, time: u64) -> Self {
        Self {
            blocked: Some((cause, time)),
            ..self
        }
    }

    fn queues(self, queued: u64) -> Self {
        Self { queued, ..self }
    }

    fn interval(self, tid: u32, cpus: &[u32]) -> ThreadInterval {
        let (cause, blocked) = self.blocked.unwrap_or_default();
        let mut interval = ThreadInterval {
            tid,
            running_outside_ns: self.work * MS,
            preempted_outside_ns: self.queued * MS,
            running_inside_ns: SECOND - (self.work + self.queued + blocked) * MS,
            file_samples: self.files,
            blocks: vec![Block {
                cause: cause.into(),
                time_ns: blocked * MS,
                count: 1,
                ..Block::default()
            }],
            preemptions: vec![Preemption {
                by: "app".to_owned(),
                holder: Holder::Watched.into(),
                time_ns: self.queued * MS,
                inside: false,
            }],
            allowed_cpus: cpus.to_vec(),
            ..ThreadInterval::default()
        };
        *match cause {
            Cause::Sleep => &mut interval.sleep_ns,
            Cause::File | Cause::Socket | Cause::OtherIo => &mut interval.io_ns,
            _ => &mut interval.lock_ns,
        } = blocked * MS;
        interval
    }
}

struct Job {
    host_cpus: u32,
    allowed_cpus: Vec<u32>,
    launch: Launch,
    gpu: GpuRuntime,
    is_blind: bool,
}

fn job() -> Job {
    Job {
        host_cpus: 4,
        allowed_cpus: vec![0, 1, 2, 3],
        launch: Launch::default(),
        gpu: GpuRuntime::None,
        is_blind: false,
    }
}

impl Job {
    fn by(mut self, launcher: Launcher) -> Self {
        self.launch.set_launcher(launcher);
        self
    }

    /// Each rank has one thread.
    fn report(&self, ranks: &[Thread]) -> Report {
        let host = Host {
            cpus: Vec::from_iter((0..self.host_cpus).map(|id| Cpu {
                id,
                ..Cpu::default()
            })),
            ..Host::default()
        };
        let mut analysis = AnalysisState::default();
        analysis.take(Content::Header(Header {
            host: Some(host),
            call_names: vec!["MPI_Barrier".to_owned()],
            sample_period_ns: MS,
            ..Header::default()
        }));
        analysis.take(Content::Coverage(Coverage {
            shed_scheduler: self.is_blind,
            ..Coverage::default()
        }));
        for (id, thread) in (1..).zip(ranks) {
            analysis.take(Content::Process(Process {
                id,
                pid: id,
                name: "app".to_owned(),
                world_rank: Some(id - 1),
                mpi: Some("MPI".to_owned()),
                launch: Some(self.launch),
                gpu: self.gpu.into(),
                ..Process::default()
            }));
            let thread = thread.interval(id, &self.allowed_cpus);
            analysis.take(Content::Interval(Interval {
                process: id,
                to_ns: SECOND,
                sites: vec![SiteInterval {
                    call: 1,
                    count: 1,
                    time_ns: thread.running_inside_ns,
                    ..SiteInterval::default()
                }],
                threads: vec![thread],
                ..Interval::default()
            }));
        }
        analysis.take(Content::Progress(Progress {
            time_ns: SECOND,
            finished: true,
            ..Progress::default()
        }));
        build_report(&analysis)
    }
}

fn costs_ms(report: &Report) -> Vec<(&str, u64)> {
    Vec::from_iter(
        report
            .findings
            .iter()
            .map(|it| (it.kind.key, (it.cost_s * 1e3).round() as u64)),
    )
}

fn overall_percent(report: &Report) -> u64 {
    (report.efficiency.overall.unwrap() * 100.0).round() as u64
}

#[test]
fn a_rank_that_blocks_is_not_told_to_spread_its_work() {
    for (cause, words) in [
        (Cause::Sleep, "asleep"),
        (Cause::File, "in file calls"),
        (Cause::Socket, "blocked on a socket"),
        (Cause::Semaphore, "waiting for another thread or process"),
    ] {
        // The other rank works more, but that holds nobody up.
        let report = job().report(&[works(200).blocks(cause, 800), works(300)]);
        assert_eq!(costs_ms(&report), [("blocked", 700)]);
        let message = &report.findings[0].message;
        assert!(
            message.starts_with(&format!(
                "Rank 0 spends ~800 ms {words}; the others wait in MPI_Barrier"
            )),
            "{message}"
        );
        assert_eq!(
            (overall_percent(&report), report.verdict),
            (25, Some(Grade::Poor))
        );
    }
}

#[test]
fn a_rank_that_sleeps_while_it_waits_for_a_busy_one_is_an_imbalance() {
    let report = job().report(&[works(1000), works(400).blocks(Cause::Sleep, 600)]);
    assert_eq!(costs_ms(&report), [("load_imbalance", 300)]);
}

#[test]
fn the_kernels_work_on_files_is_not_the_programs() {
    let report = job().report(&[Thread {
        files: 400,
        ..works(1000)
    }]);
    assert_eq!(
        (report.efficiency.parallel, overall_percent(&report)),
        (Some(1.0), 60)
    );
    assert_eq!(costs_ms(&report), [("file_work", 400)]);

    let writer = Thread {
        files: 200,
        ..works(700).blocks(Cause::File, 300)
    };
    let report = job().report(&[writer, works(500)]);
    assert_eq!(costs_ms(&report), [("blocked", 300), ("file_work", 200)]);
    let message = &report.findings[0].message;
    assert!(
        message.starts_with("Rank 0 spends ~300 ms in file calls;"),
        "{message}"
    );
}

#[test]
fn small_causes_are_findings_once_they_add_up() {
    let report = job().report(&[
        works(930).blocks(Cause::Sleep, 30),
        works(870).blocks(Cause::Sleep, 30),
    ]);
    assert_eq!(
        (costs_ms(&report), report.verdict),
        (vec![], Some(Grade::Good))
    );

    let rank = |work| works(work).blocks(Cause::Sleep, 70);
    let report = job().report(&[rank(840), rank(720)]);
    assert_eq!(overall_percent(&report), 78);
    assert_eq!(
        costs_ms(&report),
        [
            ("communication", 90),
            ("blocked", 70),
            ("load_imbalance", 60)
        ]
    );
}

#[test]
fn the_findings_account_for_most_of_any_large_loss() {
    let times = [0, 60, 150, 300];
    let threads = times.into_iter().flat_map(|blocked| {
        times.into_iter().flat_map(move |queued| {
            times.map(|in_mpi| {
                works(1000 - blocked - queued - in_mpi)
                    .blocks(Cause::Sleep, blocked)
                    .queues(queued)
            })
        })
    });
    for first in threads.clone() {
        for second in threads.clone() {
            let report = job().report(&[first, second]);
            let loss = 1.0 - report.efficiency.overall.unwrap();
            let cost_s: f64 = report.findings.iter().map(|it| it.cost_s).sum();
            assert!(
                loss <= 0.15 || cost_s > 0.5 * loss,
                "{:?} of {loss}",
                costs_ms(&report)
            );
            assert!(cost_s < 0.1 || report.verdict != Some(Grade::Good));
        }
    }
}

#[test]
fn a_costly_finding_is_never_good() {
    let report = job().report(&[works(1000), works(760)]);
    assert_eq!(
        (overall_percent(&report), report.verdict),
        (88, Some(Grade::Fair))
    );
}

#[test]
fn too_many_ranks_come_first_with_this_launchers_option() {
    for (launcher, option) in [
        (Launcher::OpenMpi, ": mpirun -np 4."),
        (Launcher::Hydra, ": mpiexec -n 4."),
        (Launcher::Srun, ": srun --ntasks-per-node=4."),
        (Launcher::None, "than CPUs."),
    ] {
        let report = job().by(launcher).report(&[works(200).queues(750); 16]);
        assert_eq!(
            costs_ms(&report),
            [("cpu_contention", 200), ("too_few_cpus", 600)]
        );
        let [first, second] = [0, 1].map(|it| &report.findings[it]);
        assert!(
            first
                .message
                .starts_with("16 ranks are busy, and the host has 4 CPUs")
        );
        assert!(second.advice.contains("keep the ranks"));
        assert!(first.advice.ends_with(option), "{}", first.advice);
        assert_eq!([first.cost_at_most, second.cost_at_most], [false, true]);
    }
}

#[test]
fn too_many_ranks_are_found_where_their_waits_pass_for_sleep() {
    let job = Job {
        is_blind: true,
        ..job()
    };
    let report = job.report(&[works(100).blocks(Cause::Sleep, 875); 32]);
    assert_eq!(
        costs_ms(&report),
        [("cpu_contention", 200), ("too_few_cpus", 700)]
    );
    // Ranks that leave the CPUs idle do sleep.
    let report = job.report(&[works(50).blocks(Cause::Sleep, 950); 32]);
    assert_eq!(costs_ms(&report), [("blocked", 950)]);
}

#[test]
fn ranks_that_spin_on_one_cpu_are_told_to_bind_and_not_to_communicate_less() {
    let job = Job {
        allowed_cpus: vec![2],
        ..job()
    };
    let report = job.by(Launcher::Hydra).report(&[works(100).queues(500); 2]);
    assert_eq!(costs_ms(&report), [("cpu_contention", 900)]);
    assert!(
        report.findings[0]
            .message
            .starts_with("2 busy threads are bound to CPU 2,")
    );
    assert!(report.findings[0].advice.contains("mpiexec -bind-to core."));
}

#[test]
fn the_wait_of_a_part_of_a_job_is_for_the_rest() {
    let mut job = job();
    let ranks = [works(350); 2];
    job.launch.ranks = Some(2);
    assert_eq!(costs_ms(&job.report(&ranks)), [("communication", 650)]);
    (job.launch.ranks, job.launch.slurm_job) = (Some(8), Some(1234));
    let report = job.report(&ranks);
    assert_eq!(costs_ms(&report), [("untraced_ranks", 650)]);
    assert!(
        report.findings[0]
            .message
            .contains("2 of the job's 8 ranks")
    );
    assert!(
        report.findings[0]
            .advice
            .ends_with("kpx-trace cluster --slurm-job 1234")
    );
}

#[test]
fn a_job_with_a_gpu_gets_no_verdict_and_only_bounds() {
    let job = Job {
        gpu: GpuRuntime::Hip,
        ..job()
    };
    let report = job.report(&[works(100).blocks(Cause::OtherIo, 600); 2]);
    assert_eq!((report.job.gpu, report.verdict), (Some("HIP"), None));
    assert_eq!(costs_ms(&report), [("communication", 300)]);
    assert!(report.findings[0].cost_at_most && report.findings[0].advice.contains("GPU"));
}
