//! What the findings on waiting for a CPU have in common.
//!
//! Totals over the run miss what ranks lose inside MPI, or lose in turn. The critical path has both.

use super::claims::{ContestedTime, Cost, MPI};
use super::inputs::{FindingInputs, RankInputs};
use crate::report::{FindingKind, Symptom};
use crate::stats::{max, total};
use crate::time::Times;
use crate::waits::results::{Activity, PathPart};

pub const CONTENTION: FindingKind = FindingKind {
    key: "cpu_contention",
    title: "Contention for CPUs",
    sections: &["system", "ranks"],
    symptom: Symptom::Preemption,
};
/// The share of the window below which waiting for a CPU is noise.
pub const LEAST_RUNQUEUE_SHARE: f64 = 0.08;

pub fn runqueue_s(rank: &RankInputs) -> f64 {
    rank.worst_thread(|thread| thread.off_cpu.runqueue_s())
}

/// The longest first. A path that was seen in windows only has none.
pub fn preempted_on_path<'a>(inputs: &FindingInputs<'a>) -> Vec<&'a PathPart> {
    let path = inputs.report.waits.critical_path.as_ref();
    let parts = path
        .filter(|_| inputs.mpi.is_exact)
        .into_iter()
        .flat_map(|it| &it.parts);
    parts
        .filter(|it| it.rank_activity.activity == Activity::Preempted)
        .collect()
}

/// How long a rank's main thread waited for a CPU inside MPI.
pub fn queued_in_mpi_s(rank: &RankInputs) -> f64 {
    let queued = rank.totals.main_thread().off_cpu.queued_s.iter();
    total(queued.filter(|it| it.0.inside).map(|it| *it.1))
}

/// All the preemption on the critical path, or what the totals show if that is more. Of that,
/// `in_mpi_s` lies in the busiest rank's time in MPI.
pub fn cost(inputs: &FindingInputs, in_totals_s: f64, in_mpi_s: f64) -> Cost {
    let on_path = preempted_on_path(inputs);
    let on_path_s = total(on_path.iter().map(|part| part.time_s));
    if on_path.is_empty() || on_path_s < in_mpi_s {
        return Cost::Straddling {
            least_s: 0.0,
            outside_s: in_totals_s,
            inside_s: in_mpi_s,
            limits_s: Vec::from_iter(MPI.iter().map(|&it| (it, f64::INFINITY))),
        };
    }
    // So much of it has lengthened the busiest rank's work, and is no part of its time in MPI.
    let busiest_s =
        |part: fn(&Times) -> f64| max(inputs.ranks.iter().map(|it| part(&it.row.time_s)));
    let in_work_s = busiest_s(Times::useful) - busiest_s(Times::undisturbed);
    Cost::Straddling {
        least_s: in_totals_s,
        outside_s: in_work_s,
        inside_s: on_path_s - in_work_s,
        limits_s: vec![
            (ContestedTime::Transfer, inputs.mpi.preempted_in_calls_s),
            (ContestedTime::Serialization, f64::INFINITY),
        ],
    }
}
