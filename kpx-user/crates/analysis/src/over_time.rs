//! The working threads' times in each phase of the window, and the efficiencies that follow, so that a
//! slow phase is not averaged away.

use std::collections::BTreeMap;

use crate::efficiency::{efficiency, times_with_files};
use crate::fold::AnalysisState;
use crate::phases::{Parts, ThreadPhases, add, parts, times};
use crate::ranks::RankTotals;
use crate::stats::{ratio, total};
use crate::time::{Times, seconds};
use crate::waits::results::EfficiencyPhase;
use crate::window::Window;

/// A phase that is this much shorter than the longest is joined to its neighbour.
const LEAST_LENGTH: f64 = 0.3;
/// Phases stand for the steady part if this share of each is in it or, failing any, that share.
const LEAST_STEADY: [f64; 2] = [0.97, 0.8];
const SHORTEST_STEADY_S: f64 = 0.1;
/// Phases that differ from their totals by a smaller share agree with them.
const LEAST_LACKING: f64 = 0.005;

#[derive(Clone)]
struct Phase {
    span: Window,
    /// By working thread, in the order of the ranks.
    spent: Vec<Parts>,
}

impl Phase {
    fn join(&mut self, later: &Self) {
        self.span.to_ns = later.span.to_ns;
        (self.spent.iter_mut().zip(&later.spent)).for_each(|(sums, more)| add(sums, more));
    }

    fn times(&self) -> Vec<Times> {
        self.spent.iter().map(times).collect()
    }
}

pub struct OverTime {
    window: Window,
    phases: Vec<Phase>,
}

impl OverTime {
    pub fn new(analysis: &AnalysisState, ranks: &[RankTotals], window: Window) -> Self {
        let (catalog, bins) = (&analysis.catalog, &analysis.phases.bins);
        let spans = bins.iter().map(|&it| window.clip(it)).enumerate();
        let spans = Vec::from_iter(spans.filter(|it| it.1.seconds() > 0.0));
        let workers = ranks.iter().map(|it| it.workers.len()).sum();
        let mut phases = Vec::from_iter(spans.iter().map(|&(_, span)| Phase {
            span,
            spent: Vec::with_capacity(workers),
        }));
        for rank in ranks {
            // A thread is in the records of two processes if its watching was taken up again.
            let mut by_tid = BTreeMap::<u32, Vec<&ThreadPhases>>::new();
            for (&tid, phases) in rank
                .processes
                .iter()
                .flat_map(|it| analysis.phases.of_process(it.record.id))
            {
                by_tid.entry(tid).or_default().push(phases);
            }
            for (worker, totals) in rank.workers.iter().zip(rank.working_threads()) {
                let threads = Vec::from_iter(worker.tids.iter().map(|tid| by_tid.get(tid)));
                let whole = totals.times(catalog);
                let mut spent = Vec::from_iter(spans.iter().map(|&(bin, span)| {
                    let in_bin = |place: usize| {
                        let all = threads[place]?.iter().filter_map(|it| it.in_bin(bin));
                        all.map(times).reduce(|sum, more| Times::sum(&[sum, more]))
                    };
                    parts(
                        &worker
                            .times_in(span.seconds(), &whole, |it| in_bin(it).unwrap_or_default()),
                    )
                }));
                reconcile(&mut spent, times_with_files(rank, totals, catalog));
                (phases.iter_mut().zip(spent)).for_each(|(phase, parts)| phase.spent.push(parts));
            }
        }
        Self { window, phases }
    }

    pub fn efficiencies(self) -> Vec<EfficiencyPhase> {
        let lengths_s = self.phases.iter().map(|it| it.span.seconds());
        let least_s = LEAST_LENGTH * lengths_s.fold(0.0, f64::max);
        let mut phases: Vec<Phase> = Vec::new();
        for phase in self.phases {
            match phases.last_mut() {
                Some(last) if last.span.seconds().min(phase.span.seconds()) < least_s => {
                    last.join(&phase)
                }
                _ => phases.push(phase),
            }
        }
        let row = |phase: &Phase| {
            let found = efficiency(&phase.times(), phase.span.seconds());
            EfficiencyPhase {
                from_s: seconds(phase.span.from_ns - self.window.from_ns),
                to_s: seconds(phase.span.to_ns - self.window.from_ns),
                overall: found.overall,
                parallel: found.parallel,
                load_balance: found.load_balance,
                communication: found.communication,
            }
        };
        phases.iter().map(row).collect()
    }

    /// The times before, in and after the steady part. In a phase that has more than that, its time is
    /// taken to have gone as in the phases that have little else; `None` if there are none.
    pub fn by_stage(&self, steady: Window) -> Option<[Vec<Times>; 3]> {
        let (usual, usual_s) = LEAST_STEADY
            .into_iter()
            .find_map(|least| self.mostly_in(steady, least))?;
        let mut stages = [(); 3].map(|()| vec![Times::default(); usual.len()]);
        for phase in &self.phases {
            let (span, inside) = (phase.span, phase.span.clip(steady));
            let outside_ns = [inside.from_ns - span.from_ns, span.to_ns - inside.to_ns];
            let shares =
                outside_ns.map(|it| ratio(it as f64, (outside_ns[0] + outside_ns[1]) as f64));
            for (place, (all, usual)) in phase.times().into_iter().zip(&usual).enumerate() {
                let own = match inside == span {
                    true => all,
                    false => Times::by_part(|part| {
                        part(&all).min(part(usual) * inside.seconds() / usual_s)
                    }),
                };
                let [before, after] =
                    shares.map(|share| Times::by_part(|part| share * (part(&all) - part(&own))));
                for (stage, more) in stages.iter_mut().zip([before, own, after]) {
                    stage[place] = Times::sum(&[stage[place], more]);
                }
            }
        }
        Some(stages)
    }

    /// The times and the length of the phases that have the `least` share in a span.
    fn mostly_in(&self, span: Window, least: f64) -> Option<(Vec<Times>, f64)> {
        let such =
            (self.phases.iter()).filter(|it| span.overlap(it.span.from_ns, it.span.to_ns) >= least);
        let length_s: f64 = such.clone().map(|it| it.span.seconds()).sum();
        let sum = such.cloned().reduce(|mut sum, phase| {
            sum.join(&phase);
            sum
        });
        Some((
            sum.filter(|_| length_s >= SHORTEST_STEADY_S)?.times(),
            length_s,
        ))
    }
}

/// Only a thread's totals tell what some of its time was, such as that off a CPU while the scheduler's
/// probes were shed. So what the phases have too much of goes to the parts of which they have too little.
fn reconcile(phases: &mut [Parts], whole: Times) {
    let total_s = |times: &Times| total(Times::PARTS.map(|part| (part.of)(times)));
    let sums = Times::sum(&Vec::from_iter(phases.iter().map(times)));
    let lacking = Times::by_part(|part| (part(&whole) - part(&sums)).max(0.0));
    if total_s(&lacking) <= LEAST_LACKING * total_s(&whole) {
        return;
    }
    for spent in phases {
        let own = times(spent);
        let kept = Times::by_part(|part| part(&own) * ratio(part(&whole), part(&sums)).min(1.0));
        let moved = (total_s(&own) - total_s(&kept)) / total_s(&lacking);
        let mut found = Times::by_part(|part| part(&kept) + moved * part(&lacking));
        found.idle = (found.io + found.sleep) * ratio(whole.idle, whole.io + whole.sleep);
        *spent = parts(&found);
    }
}
