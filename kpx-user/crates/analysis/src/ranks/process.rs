//! A rank's leading process, with the counters of its others.

use std::collections::BTreeMap;
use std::ops::Deref;

use kpx_records::Usage;

use crate::fold::ProcessTotals;

/// Unlike a `Cow`, it has no room for a copy that most ranks do not need.
pub enum RankProcess<'a> {
    Alone(&'a ProcessTotals),
    Summed(Box<ProcessTotals>),
}

impl<'a> RankProcess<'a> {
    /// The leading one comes first.
    pub fn of(processes: &[&'a ProcessTotals]) -> Self {
        match (processes[0], &processes[1..]) {
            (lead, []) => Self::Alone(lead),
            (lead, others) => Self::Summed(Box::new(with_counters_of_all(lead, others))),
        }
    }
}

impl Deref for RankProcess<'_> {
    type Target = ProcessTotals;

    fn deref(&self) -> &ProcessTotals {
        match self {
            Self::Alone(process) => process,
            Self::Summed(process) => process,
        }
    }
}

fn with_counters_of_all(lead: &ProcessTotals, others: &[&ProcessTotals]) -> ProcessTotals {
    let mut all = lead.clone();
    let add = |totals: &mut BTreeMap<u32, u64>, more: &BTreeMap<u32, u64>| {
        for (&key, &count) in more {
            let total = totals.entry(key).or_default();
            *total = total.saturating_add(count);
        }
    };
    for other in others {
        add(&mut all.hits, &other.hits);
        add(&mut all.forks, &other.forks);
        add(&mut all.cpu_samples, &other.cpu_samples);
        all.threads.extend(other.threads.clone());
        all.allowed_cpus.extend(other.allowed_cpus.clone());
        all.variables.extend(other.variables.clone());
        all.connections.extend(other.connections.clone());
        all.dropped_connections |= other.dropped_connections;
        all.lost_events = all.lost_events.saturating_add(other.lost_events);
        all.record.openmp = all.record.openmp.take().or(other.record.openmp.clone());
        all.record.gpu = all.record.gpu.max(other.record.gpu);
        let sum =
            |of: fn(&Usage) -> Option<u64>| Some(of(&all.usage)?.saturating_add(of(&other.usage)?));
        all.usage = Usage {
            process: all.usage.process,
            reads: sum(|it| it.reads),
            writes: sum(|it| it.writes),
            peak_bytes: None,
            minor_faults: sum(|it| it.minor_faults),
            major_faults: sum(|it| it.major_faults),
            bytes_read: sum(|it| it.bytes_read),
            bytes_written: sum(|it| it.bytes_written),
            storage_bytes_read: sum(|it| it.storage_bytes_read),
            storage_bytes_written: sum(|it| it.storage_bytes_written),
        };
    }
    all
}
