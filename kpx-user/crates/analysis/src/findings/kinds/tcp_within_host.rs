//! Ranks of one host talk over TCP, and not through shared memory.

use std::collections::BTreeSet;

use kpx_records::wording::{self, capitalised, ranks_text};

use crate::findings::advice;
use crate::findings::candidate::{Candidate, Description};
use crate::findings::claims::{ContestedTime, Cost};
use crate::findings::inputs::{FindingInputs, RankInputs, distinct};
use crate::network::Connection;
use crate::report::{FindingKind, Symptom};
use crate::scheduler::counter;
use crate::stats::max;
use crate::thread_totals::ThreadCounter;

const KIND: FindingKind = FindingKind {
    key: "tcp_within_host",
    title: "TCP within a host",
    sections: &["system", "ranks"],
    symptom: Symptom::Call,
};

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let ranks = distinct(local_connections(inputs).map(|it| it.rank));
    // Only MPI has another way to offer.
    if ranks.is_empty() || inputs.ranks.iter().all(|it| it.row.calls.is_empty()) {
        return Vec::new();
    }
    let time_s = max(socket_times_s(inputs)).min(inputs.window_s);
    let cost = Cost::Measured {
        time_s,
        overlaps_s: vec![(ContestedTime::Transfer, time_s)],
    };
    let describe = move || {
        let library = inputs.ranks.iter().find_map(|it| it.row.mpi.as_deref());
        let bytes =
            local_connections(inputs).fold(0, |sum: u64, it| sum.saturating_add(it.bytes_sent));
        Description {
            message: format!(
                "{} share a host, but sent each other {} over TCP.",
                capitalised(&ranks_text(&ranks)),
                wording::bytes(bytes)
            ),
            ranks,
            advice: advice::use_shared_memory(library.unwrap_or_default()),
            ..Description::default()
        }
    };
    vec![Candidate::new(KIND, cost, 0.0, describe)]
}

fn local_connections<'a>(inputs: &FindingInputs<'a>) -> impl Iterator<Item = &'a Connection> {
    let all = inputs.report.network.known_connections();
    all.filter(|it| it.joins_ranks_of_a_host())
}

/// By rank: the kernel's time on the sockets, which shared memory would not take.
pub fn socket_times_s(inputs: &FindingInputs) -> Vec<f64> {
    let local = BTreeSet::from_iter(local_connections(inputs).map(|it| it.rank));
    let socket_s = |rank: &RankInputs| match local.contains(&rank.row.rank) {
        true => {
            counter(rank.totals, ThreadCounter::SocketSamples) * rank.totals.host.sample_period_s()
        }
        false => 0.0,
    };
    inputs.ranks.iter().map(socket_s).collect()
}
