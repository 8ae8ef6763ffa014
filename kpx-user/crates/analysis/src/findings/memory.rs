//! What the findings on memory have in common.

use kpx_records::wording::list_text;

use super::candidate::{Candidate, Description};
use super::claims::{Cost, remote_accesses_s};
use crate::memory::results::Impact;
use crate::report::FindingKind;

/// For a problem that keeps all of its time, remote or not.
pub fn whole_cost(impact: &Impact) -> Cost {
    Cost::Measured {
        time_s: impact.cost_s,
        overlaps_s: remote_accesses_s(impact).collect(),
    }
}

/// The memory section lists only what has enough of the time, so there is no further threshold.
pub fn candidate<'a>(
    kind: FindingKind,
    impact: &'a Impact,
    cost: Cost,
    describe: impl FnOnce() -> Description + 'a,
) -> Candidate<'a> {
    let with_owners = || {
        let mut description = describe();
        description.ranks = impact.ranks.iter().copied().collect();
        if impact.ranks.is_empty() {
            let pids = Vec::from_iter(impact.pids.iter().copied());
            description.message += &format!(" This is in {}.", list_text("pid", &pids));
        }
        description
    };
    Candidate {
        has_own_samples: true,
        is_sampled: true,
        is_work: true,
        ..Candidate::new(kind, cost, 0.0, with_owners)
    }
}
