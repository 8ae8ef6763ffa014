//! What the probes cost on this host, as calibration measured it.

use kpx_common::events::BriefSums;

/// First steps slower than this, against the cold calibration's, were interrupted.
const COLDEST: f32 = 2.0;

/// A probed call's cost, split at the timestamps that the probes take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallCost {
    pub inside_ns: u32,
    pub outside_ns: u32,
}

impl CallCost {
    fn times(self, factor: f32) -> Self {
        let scale = |cost_ns: u32| (cost_ns as f32 * factor) as u32;
        Self {
            inside_ns: scale(self.inside_ns),
            outside_ns: scale(self.outside_ns),
        }
    }

    pub fn total_ns(self) -> u64 {
        u64::from(self.inside_ns) + u64::from(self.outside_ns)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ProbeCosts {
    /// Entry and return, on an instruction that the kernel emulates.
    pub call: CallCost,
    /// One such probe alone.
    pub entry_ns: u32,
    /// What single-stepping an instruction adds.
    pub step_ns: u32,
    pub sample_ns: u64,
    /// One run of a scheduler's probe, and of a socket's.
    pub tracepoint_ns: u64,
    pub(super) cold: ColdCacheModel,
}

/// A probe that the program has pushed out of the caches costs several times what it does in a
/// loop. The probe times its own first steps, and the rest is taken to have slowed in proportion,
/// between what calibration found with warm and with cold caches.
#[derive(Clone, Copy, Debug)]
pub(super) struct ColdCacheModel {
    pub warm_steps_ns: f32,
    pub cold_steps_ns: f32,
    /// A cold call's cost over a warm one's.
    pub ratio: f32,
}

/// What the probes on a task's life cost, in runs of a scheduler's probe. One that is announced has
/// its events, and a process also its entries in the maps and its copy of the parent's breakpoints.
const BRIEF_TASK_RUNS: u64 = 1;
const THREAD_RUNS: u64 = 4;
const BRIEF_PROCESS_RUNS: u64 = 5;
const PROCESS_RUNS: u64 = 20;
const EXEC_RUNS: u64 = 5;
const FILE_NAME_RUNS: u64 = 3;
const OTHER_CALLS_PER_RUN: u64 = 4;

/// Perf's work at a switch takes no interrupt, and copies no stack.
const SAMPLE_TO_SWITCH: u64 = 40;

impl ProbeCosts {
    /// For a tracer that has at most perf events.
    pub fn of_samples(sample_ns: u64) -> Self {
        Self {
            call: CallCost::default(),
            entry_ns: 0,
            step_ns: 0,
            sample_ns,
            tracepoint_ns: sample_ns / SAMPLE_TO_SWITCH,
            cold: ColdCacheModel {
                warm_steps_ns: 1.0,
                cold_steps_ns: 1.0,
                ratio: 1.0,
            },
        }
    }
    /// From the start of an announced thread or process to its end.
    pub fn life_ns(&self, is_process: bool) -> u64 {
        self.tracepoint_ns
            * if is_process {
                PROCESS_RUNS
            } else {
                THREAD_RUNS
            }
    }

    /// The collector's work is not in these.
    pub fn file_call_ns(&self) -> u64 {
        self.tracepoint_ns
    }

    pub fn other_system_calls_ns(&self, calls: u32) -> u64 {
        self.tracepoint_ns * u64::from(calls) / OTHER_CALLS_PER_RUN
    }

    pub fn file_name_ns(&self) -> u64 {
        self.tracepoint_ns * FILE_NAME_RUNS
    }

    pub fn exec_ns(&self) -> u64 {
        self.tracepoint_ns * EXEC_RUNS
    }

    /// The same for those that were not announced.
    pub fn brief_ns(&self, sums: &BriefSums) -> u64 {
        let runs = sums.tasks * BRIEF_TASK_RUNS + sums.processes * BRIEF_PROCESS_RUNS;
        self.tracepoint_ns * runs + sums.execs * self.exec_ns()
    }

    /// The loader's hook is a lone `ret`, which runs twice for a load, and with cold caches.
    pub fn load_ns(&self) -> u64 {
        (2.0 * (self.entry_ns + self.step_ns) as f32 * self.cold.ratio.max(1.0)) as u64
    }

    /// What a call cost whose probe took `warm_up_ns` for its first steps.
    pub fn adjusted(&self, warm: CallCost, warm_up_ns: u64) -> CallCost {
        let ColdCacheModel {
            warm_steps_ns,
            cold_steps_ns,
            ratio,
        } = self.cold;
        let coldness = (warm_up_ns as f32 - warm_steps_ns)
            / (cold_steps_ns - warm_steps_ns).max(warm_steps_ns);
        warm.times(1.0 + (ratio - 1.0).max(0.0) * coldness.clamp(0.0, COLDEST))
    }
}
