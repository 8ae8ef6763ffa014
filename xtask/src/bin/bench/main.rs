//! The benchmarks. `cargo xtask bench` runs this as root, with `KPX_TRACE` set.
//!
//! They drive jobs and tracers as the end-to-end tests do, so whatever goes wrong is a panic,
//! which ends one benchmark or one of its rows.

mod absence;
mod accuracy;
mod analysis;
mod bpf;
mod call_cost;
mod churn;
mod cluster;
mod comparison;
mod corpus;
mod empty_probe;
mod estimates;
mod files;
mod footprint;
mod generated;
mod job;
mod large_host;
mod memory;
mod other_networks;
mod other_ranks;
mod outside_account;
mod page;
mod peers;
mod prediction;
mod recorder;
mod recovery;
mod ring_replay;
mod sample_cost;
mod slowdown;
mod soak;
mod table;
mod threads;
mod watch;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;
use std::{env, thread};

use clap::{Parser, ValueEnum};
use procfs::{CpuInfo, Current};

use crate::comparison::Comparison;

#[derive(Parser)]
#[command(
    bin_name = "cargo xtask bench",
    about = "Prints kpx's figures as Markdown tables"
)]
struct Options {
    /// The benchmarks to run [default: all]
    names: Vec<Benchmark>,
    /// How often to repeat the measurements that are short
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Measure this kpx-trace too, in turn with ours, and leave out the slowdowns under other tools
    #[arg(long, value_name = "BINARY")]
    against: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    /// Time to attach and to detach
    Attach,
    /// The cost of a probed call, against an empty probe and bpftrace
    CallCost,
    /// The cost of a call to the recorder, asleep, counting and with `--exact`, against EZTrace and mpiP
    RecorderCall,
    /// Slowdown of LAMMPS, a ping-pong and HPCC that carry the recorder
    RecorderJobs,
    /// What is exact on seven real programs that are launched, and whether the probes agree
    RecorderCorpus,
    /// The costs of the findings on files and slow code, against what their cures save
    Wasteful,
    /// What counting file calls costs the job, and an outsider
    SystemCalls,
    /// The cost of a probed call with 64 ranks on the host, against 2
    ManyRanks,
    /// What a sample costs the thread, by the depth of its stack
    SampleCost,
    /// The collector's work for 256 busy ranks, on replayed events
    LargeHost,
    /// Lost events, peak memory and bytes a call
    Footprint,
    /// MPI time and counts, against a PMPI counter
    Counter,
    /// Slowdown from 100 to 1,000,000 calls/s
    Sweep,
    /// Slowdown of LAMMPS with 32,000 and with 500 atoms
    Lammps,
    /// Slowdown of an 8-byte ping-pong
    PingPong,
    /// Slowdown of HPCC
    Hpcc,
    /// How fast probes are shed when a program starts to poll, and restored when it stops
    Recovery,
    /// Slowdown while the tracer is suspended or stopped, and the time that a killed one takes to go
    AbsentTracer,
    /// The MPI share with probes shed, against the planted one
    ShedShare,
    /// Estimated counts and bytes on five real programs, against exact traces
    Estimates,
    /// The highest rate at which every call of a real program stays probed
    ExactRate,
    /// Function shares against perf's, and complete stacks
    Profile,
    /// Time from Ctrl-C to the report of a 60 s run
    ReportDelay,
    /// Speed and memory of the analysis of waits, on generated recordings
    Analysis,
    /// Findings, times and costs on seven real programs, launched and attached late
    Corpus,
    /// The reported cost of the same runs with `--budget 1%`
    CorpusTight,
    /// The top finding's cost, against the time that its cure saves
    Cures,
    /// Predictions of planted programs, against their runs over TCP
    PredictPlanted,
    /// The same for the programs of the corpus that shaped the model
    PredictReal,
    /// And for those that did not
    PredictSetAside,
    /// Two ranks recorded on one core, against their run on two
    PredictDedicated,
    /// A fit on 2 to 8 ranks, against the replay of 32
    PredictRanks,
    /// SimGrid's replay of the export, against the prediction
    Simgrid,
    /// Speed of prediction, on generated recordings
    PredictSpeed,
    /// Slowdown at 100,000 parallel regions, and context switches, a second
    Threads,
    /// Slowdown of programs that start thousands of threads or children a second
    BriefTasks,
    /// Slowdown of launched ranks that load 300 libraries
    Libraries,
    /// Slowdown of LAMMPS, launched with 32 ranks
    CrowdedLaunch,
    /// What a context switch costs a process outside the job
    Outsider,
    /// The report on generated summaries of 1,000 hosts
    Cluster,
    /// The HTML report of 1,000 ranks on 8 hosts and 10 million calls
    Page,
    /// Slowdown with `--memory`
    Memory,
    /// The import and analysis of a million memory samples
    MemoryAnalysis,
    /// Memory with 1,000 threads
    Crowd,
    /// 2,000 attaches to MPI, OpenMP and forking jobs, half of them ended by SIGKILL
    Soak,
    /// Memory over a trace of 20 minutes; runs only if named
    LongTrace,
    /// The service's CPU time and memory with no job
    WatchIdle,
    /// The service's findings and alarms on seven real programs
    WatchCorpus,
    /// A worker's memory while its job makes new stacks and processes for ever
    WatchMemory,
    /// Slowdown, and the service's CPU time and memory, over 30 minutes and 200 jobs; runs only if named
    WatchStream,
}

impl Benchmark {
    fn attempt(self, rounds: usize) {
        table::attempt("The remaining figures", || self.run(rounds));
    }

    fn run(self, rounds: usize) {
        match self {
            Self::Attach => footprint::attach_and_detach(rounds),
            Self::CallCost => call_cost::against_others(rounds),
            Self::RecorderCall => recorder::call(rounds),
            Self::RecorderJobs => recorder::jobs(rounds),
            Self::Wasteful => files::cures(rounds),
            Self::SystemCalls => files::system_calls(rounds),
            Self::RecorderCorpus => recorder::corpus(),
            Self::ManyRanks => call_cost::with_many_ranks(rounds),
            Self::SampleCost => sample_cost::by_stack_size(rounds),
            Self::LargeHost => large_host::busy_ranks(rounds),
            Self::Footprint => footprint::memory_and_recording(),
            Self::Counter => accuracy::against_counter(rounds),
            Self::Sweep => slowdown::sweep(rounds),
            Self::Lammps => slowdown::lammps(rounds),
            Self::PingPong => slowdown::ping_pong(rounds),
            Self::Hpcc => slowdown::hpcc(rounds),
            Self::Recovery => recovery::quiet_polling_quiet(rounds),
            Self::AbsentTracer => absence::absent_tracer(rounds),
            Self::ShedShare => accuracy::shed_share(),
            Self::Estimates => estimates::against_exact(rounds),
            Self::ExactRate => estimates::highest_exact_rate(rounds),
            Self::Profile => accuracy::against_perf(),
            Self::ReportDelay => footprint::report_delay(),
            Self::Analysis => analysis::speed(rounds),
            Self::Corpus => corpus::answers(rounds),
            Self::CorpusTight => corpus::under_tight_budget(rounds),
            Self::Cures => analysis::cures(rounds),
            Self::PredictPlanted => other_networks::accuracy(&other_networks::PLANTED, rounds),
            Self::PredictReal => other_networks::accuracy(&other_networks::CORPUS, rounds),
            Self::PredictSetAside => other_networks::accuracy(&other_networks::SET_ASIDE, rounds),
            Self::PredictDedicated => other_ranks::dedicated(rounds),
            Self::PredictRanks => other_ranks::more_ranks(rounds),
            Self::Simgrid => prediction::against_simgrid(),
            Self::PredictSpeed => prediction::speed(rounds),
            Self::Threads => slowdown::threads(rounds),
            Self::BriefTasks => churn::brief_tasks(rounds),
            Self::Libraries => churn::libraries(rounds),
            Self::CrowdedLaunch => churn::crowded(rounds),
            Self::Outsider => threads::outsider(rounds),
            Self::Cluster => cluster::large_report(),
            Self::Page => page::large(rounds),
            Self::Memory => memory::cost(rounds),
            Self::MemoryAnalysis => memory::analysis(rounds),
            Self::Crowd => threads::crowd(),
            Self::Soak => soak::attach_cycles(),
            Self::LongTrace => soak::long_trace(),
            Self::WatchIdle => watch::idle(),
            Self::WatchCorpus => watch::real_programs(),
            Self::WatchMemory => watch::memory(),
            Self::WatchStream => watch::stream(),
        }
    }
}

fn describe_host() {
    let cpus = CpuInfo::current().expect("read /proc/cpuinfo");
    let system = nix::sys::utsname::uname().expect("name the kernel");
    println!(
        "{} CPUs ({}), Linux {}. Jobs have 2 ranks and use Open MPI.",
        cpus.num_cores(),
        cpus.model_name(0).unwrap_or("unknown model"),
        system.release().display()
    );
}

/// Runs one round with each binary in turn. They take turns at going first, which cancels a drift.
fn compare(benchmark: Benchmark, other: &Path, rounds: usize) {
    let ours = env::var_os("KPX_TRACE").expect("KPX_TRACE names our binary");
    let binaries = [other.as_os_str(), &ours];
    let use_binary = |binary| {
        // SAFETY: between benchmarks this is the only thread.
        unsafe { env::set_var("KPX_TRACE", binary) }
    };
    let mut comparison = Comparison::default();
    for round in 0..rounds {
        for side in [round % 2, 1 - round % 2] {
            use_binary(binaries[side]);
            comparison.add(side, table::collect(|| benchmark.attempt(1)));
        }
    }
    use_binary(&ours);
    print!("{comparison}");
}

fn main() -> ExitCode {
    let Options {
        mut names,
        rounds,
        against,
    } = Options::parse();
    if names.is_empty() {
        names = Benchmark::value_variants().to_vec();
        names.retain(|name| !matches!(name, Benchmark::LongTrace | Benchmark::WatchStream));
    }
    describe_host();
    for benchmark in names {
        let value = benchmark.to_possible_value().expect("none is hidden");
        let about = value.get_help().expect("each is described");
        println!("\n### `{}`: {about}\n", value.get_name());
        let start = Instant::now();
        if let Some(other) = &against {
            compare(benchmark, other, rounds.into());
        } else {
            table::start();
            benchmark.attempt(rounds.into());
        }
        let seconds = start.elapsed().as_secs();
        println!(
            "\n`cargo xtask bench {}` took {seconds} s.",
            value.get_name()
        );
    }
    if table::is_whole() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn pause(seconds: f64) {
    thread::sleep(std::time::Duration::from_secs_f64(seconds));
}
