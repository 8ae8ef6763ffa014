//! Tells the governor what tracing has cost, and carries out what it decides.

use super::Collector;
use crate::collect::event::monotonic_ns;
use crate::probes::governor::{Shedding, Spending, Verdict};
use crate::recording::{Content, Coverage};
use crate::runtimes::calls::{FunctionId, Group, Mode, Operation};

impl Collector {
    pub(super) fn govern(&mut self) {
        let now_ns = self.unix_ns();
        let Some(governor) = &mut self.governor else {
            return;
        };
        let (mut worst_ns, mut total_ns, mut displaced_ns) = (0, 0, 0);
        for thread in self
            .processes
            .values()
            .flat_map(|process| process.threads.values())
        {
            worst_ns = thread.ledger.spent_ns.max(worst_ns);
            total_ns += thread.ledger.spent_ns;
            displaced_ns += thread.ledger.displaced_ns;
        }
        // Threads that share a CPU delay each other, and any displaced rank can delay all.
        let cpus = self.header.host.as_ref().map_or(1, |host| host.cpus.len()) as u64;
        let own_ns = worst_ns.max(total_ns / cpus);
        let spending = Spending {
            delay_ns: own_ns + displaced_ns.saturating_sub(self.setup_ns),
            concentration: own_ns as f64 / total_ns.max(1) as f64,
        };
        let before = governor.shedding.clone();
        if governor.review(now_ns, spending) == Verdict::NewPeriod {
            self.setup_ns = 0;
            for thread in self
                .processes
                .values_mut()
                .flat_map(|process| process.threads.values_mut())
            {
                (thread.ledger.spent_ns, thread.ledger.displaced_ns) = (0, 0);
            }
        }
        if governor.shedding != before {
            let after = governor.shedding.clone();
            self.change_coverage(&before, &after);
        }
    }

    /// Records the change so that the span said to be probed was so in every process.
    pub(super) fn change_coverage(&mut self, before: &Shedding, after: &Shedding) {
        let shutting_ns = monotonic_ns();
        self.arrange();
        let time_ns = if after.shut {
            shutting_ns
        } else {
            monotonic_ns()
        };
        let mut shed_calls: Vec<u32> = after
            .shed()
            .filter_map(|function| Some(function.call_id()?.number()))
            .collect();
        shed_calls.dedup();
        self.tools.sink.put(Content::Coverage(Coverage {
            time_ns,
            shed_calls,
            shed_counters: after.shed().filter_map(FunctionId::counter).collect(),
        }));

        let unseen = || {
            before
                .shed()
                .chain(after.shed())
                .filter_map(FunctionId::call)
        };
        if unseen().any(|call| {
            call.mode != Mode::Blocking && call.operation != Operation::Probe
                || call.group() == Group::PointToPoint
        }) {
            let of_persistent_too = unseen().any(|call| call.mode == Mode::Persistent);
            self.processes
                .values_mut()
                .for_each(|process| process.books.calls.lose_track(of_persistent_too));
        }
    }
}
