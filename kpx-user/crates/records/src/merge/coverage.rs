//! Joins the hosts' records of what was shed: whatever any host lacks, the job lacks.

use std::collections::BTreeMap;

use crate::Coverage;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ShedProbe {
    Call(u32),
    Timing(u32),
    Counter(u32),
    Scheduler,
    Network,
    Forks,
    SocketTracepoints,
    Allocations,
}

#[derive(Default)]
pub struct MergedCoverage {
    /// With their hosts.
    pending: Vec<(usize, Coverage)>,
    by_host: BTreeMap<usize, Vec<ShedProbe>>,
    /// How many hosts have shed each.
    shed: BTreeMap<ShedProbe, usize>,
    last: Coverage,
}

fn probes(change: &Coverage) -> Vec<ShedProbe> {
    let families = [
        (change.shed_scheduler, ShedProbe::Scheduler),
        (change.shed_network, ShedProbe::Network),
        (change.shed_forks, ShedProbe::Forks),
        (change.lacks_network, ShedProbe::SocketTracepoints),
        (change.shed_allocations, ShedProbe::Allocations),
    ];
    (change.shed_calls.iter().copied().map(ShedProbe::Call))
        .chain(change.untimed_calls.iter().copied().map(ShedProbe::Timing))
        .chain(change.shed_counters.iter().copied().map(ShedProbe::Counter))
        .chain(families.into_iter().filter(|it| it.0).map(|it| it.1))
        .collect()
}

impl MergedCoverage {
    pub fn add(&mut self, host: usize, change: Coverage) {
        self.pending.push((host, change));
    }

    /// The changes up to a time before which no host will report another.
    pub fn changes_until(&mut self, time_ns: u64) -> Vec<Coverage> {
        self.pending.sort_by_key(|it| it.1.time_ns);
        let due = self.pending.partition_point(|it| it.1.time_ns <= time_ns);
        let mut changes = Vec::new();
        for (host, change) in self.pending.drain(..due) {
            let now = probes(&change);
            now.iter()
                .for_each(|&probe| *self.shed.entry(probe).or_default() += 1);
            for probe in self.by_host.insert(host, now).into_iter().flatten() {
                *self.shed.entry(probe).or_default() -= 1;
            }
            let mut all = Coverage::default();
            for (probe, _) in self.shed.iter().filter(|it| *it.1 > 0) {
                match *probe {
                    ShedProbe::Call(call) => all.shed_calls.push(call),
                    ShedProbe::Timing(call) => all.untimed_calls.push(call),
                    ShedProbe::Counter(counter) => all.shed_counters.push(counter),
                    ShedProbe::Scheduler => all.shed_scheduler = true,
                    ShedProbe::Network => all.shed_network = true,
                    ShedProbe::Forks => all.shed_forks = true,
                    ShedProbe::SocketTracepoints => all.lacks_network = true,
                    ShedProbe::Allocations => all.shed_allocations = true,
                }
            }
            if all != self.last {
                changes.push(Coverage {
                    time_ns: change.time_ns,
                    ..all.clone()
                });
                self.last = all;
            }
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_is_where_all_hosts_have_theirs() {
        let change = |time_ns, shed: bool| Coverage {
            time_ns,
            shed_calls: Vec::from_iter(shed.then_some(7)),
            ..Coverage::default()
        };
        let mut union = MergedCoverage::default();
        for (host, times) in [[1, 10, 15], [2, 11, 13]].into_iter().enumerate() {
            for (time_ns, shed) in times.into_iter().zip([true, false, true]) {
                union.add(host, change(time_ns, shed));
            }
        }
        assert_eq!(
            union.changes_until(12),
            [change(1, true), change(11, false)]
        );
        assert_eq!(union.changes_until(99), [change(13, true)]);
    }
}
