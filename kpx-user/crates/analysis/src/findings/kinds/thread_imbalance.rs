//! Some threads of a rank have more work than the others, which wait for them.

use kpx_records::Cause;
use kpx_records::wording::plain;

use crate::efficiency::times_with_files;
use crate::findings::advice;
use crate::findings::candidate::{Candidate, Description, WHEN_NEEDED, of_places};
use crate::findings::claims::Cost;
use crate::findings::inputs::FindingInputs;
use crate::findings::load::{has_team, is_own};
use crate::findings::phrases::{about, about_region, inside};
use crate::off_cpu::WaitKey;
use crate::openmp::{OpenMp, Region, hottest_site};
use crate::ranks::RankTotals;
use crate::report::{FindingKind, Symptom};
use crate::stats::{max, mean, total};
use crate::thread_totals::ThreadTotals;

pub const KIND: FindingKind = FindingKind {
    key: "thread_imbalance",
    title: "Imbalance among threads",
    sections: &["regions", "ranks", "flames"],
    symptom: Symptom::Code,
};
/// Less is the normal price of threads.
const LEAST_SHARE: f64 = 0.06;
/// Threads of which none lives this much of the window may simply belong to different phases.
const LONG_LIFE: f64 = 0.8;

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let waited_s = total(inputs.regions().map(|it| it.1.unexplained_s));
    let for_work = (1.0 - for_sleepers_s(inputs) / waited_s).max(0.0);
    let regions = (inputs.regions())
        .map(|(openmp, it)| (for_work * it.unexplained_s, || describe_region(openmp, it)));
    let mut candidates = of_places(KIND, regions, LEAST_SHARE, inputs.window_s);
    let worst_rank = (inputs.ranks.iter())
        .filter_map(|rank| unequal_threads(rank.totals, inputs))
        .max_by(|a, b| a.0.total_cmp(&b.0));
    candidates.extend(worst_rank.map(|it| it.1));
    candidates
}

/// The teams' mean wait for a thread that is asleep or in I/O within a region, which is `blocked`.
fn for_sleepers_s(inputs: &FindingInputs) -> f64 {
    let counts =
        |it: &WaitKey| it.team.0 != 0 && it.cause < Cause::Mutex && is_own(it, inputs.catalog);
    let teams = inputs.ranks.iter().filter(|it| has_team(it.totals));
    mean(teams.map(|rank| {
        let asleep_s = rank
            .totals
            .working_threads()
            .map(|it| it.off_cpu.blocked_s(counts));
        max(asleep_s.clone()) - mean(asleep_s)
    }))
}

fn describe_region(openmp: &OpenMp, region: &Region) -> Description {
    let why = if region.imbalance_s > region.barrier_s / 2.0 {
        format!(
            "the busiest works {:.1}× as long as the mean",
            1.0 + region.imbalance_s / region.work_s
        )
    } else {
        "they take turns at being last, or the barriers are too many".to_owned()
    };
    let waited = about(region.barrier_s);
    let message =
        |name: &str| format!("Threads wait {waited} each at the barriers of {name}: {why}.");
    let advice = "Spread the iterations more evenly, for instance with schedule(dynamic).";
    about_region(openmp, region, message, advice)
}

/// Without OpenMP: threads that wait, or end early, while another still works. Gives the cost too.
fn unequal_threads<'a>(
    rank: &'a RankTotals,
    inputs: &'a FindingInputs,
) -> Option<(f64, Candidate<'a>)> {
    let (catalog, window_s) = (inputs.catalog, inputs.window_s);
    if has_team(rank) {
        return None;
    }
    let workers = || rank.workers_by_tid();
    let longest_s = max(workers().map(|(_, it)| it.life_s()));
    let work: Vec<_> = workers()
        .map(|(tid, it)| (tid, it, times_with_files(rank, it, catalog).compute))
        .collect();
    let &(tid, busiest, most_s) = work.iter().max_by(|a, b| a.2.total_cmp(&b.2))?;
    let mean_s = mean(work.iter().map(|it| it.2));
    let cost_s = |waited_s: &dyn Fn(&ThreadTotals) -> f64| {
        let idle_s = mean(workers().map(|(_, it)| waited_s(it) + longest_s - it.life_s()));
        idle_s.min(most_s - mean_s)
    };
    let meeting_s = cost_s(&|it| {
        it.off_cpu
            .blocked_s(|wait| matches!(wait.cause, Cause::Barrier | Cause::Join))
    });
    // Threads that wait in other ways may have different roles, and ones without a CPU cannot help.
    let is_plain = meeting_s >= LEAST_SHARE * window_s
        && longest_s >= LONG_LIFE * window_s
        && work.len() <= rank.host.cpus();
    let (cost_s, least_share) = match is_plain {
        true => (meeting_s, LEAST_SHARE),
        false => (
            cost_s(&|it| {
                it.off_cpu
                    .blocked_s(|wait| wait.cause > Cause::Mutex && is_own(wait, catalog))
                    + it.times(catalog).mpi
            }),
            WHEN_NEEDED,
        ),
    };
    let describe = move || {
        let site = hottest_site(
            catalog,
            busiest
                .samples
                .iter()
                .map(|(&frame, it)| (frame, it.outside)),
        );
        let message = format!(
            "Thread {} ({}) works {:.1}× as long as the mean of {}{}.",
            rank.kernel_tid(tid),
            plain(&rank.thread_name(tid)),
            most_s / mean_s,
            work.len(),
            inside(site.as_ref())
        );
        let idlest = work.iter().min_by(|a, b| a.2.total_cmp(&b.2));
        let variable = idlest.and_then(|it| advice::thread_variable(it.1, false, catalog));
        let advice = match variable {
            Some(it) => {
                format!("The idle threads are a library's. Start fewer, with a smaller {it}.")
            }
            None => "Spread the work more evenly over the threads.".into(),
        };
        Description {
            ranks: vec![rank.number],
            message,
            advice,
            advice_for_more_ranks: variable.map(|it| {
                format!("The idle threads are a library's. Run more ranks with a smaller {it}.")
            }),
            site,
            ..Description::default()
        }
    };
    let candidate = Candidate::new(KIND, Cost::measured(cost_s), least_share, describe);
    Some((cost_s, candidate.bound_if(!is_plain)))
}
