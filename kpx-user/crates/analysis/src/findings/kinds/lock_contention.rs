//! Threads wait for a mutex, or for OpenMP's critical sections and locks.

use kpx_records::wording::plain;

use crate::findings::candidate::{Candidate, Description, of_places};
use crate::findings::inputs::FindingInputs;
use crate::findings::phrases::{about, about_region, inside};
use crate::locks::Lock;
use crate::openmp::{OpenMp, Region};
use crate::report::{FindingKind, Symptom};

pub const KIND: FindingKind = FindingKind {
    key: "lock_contention",
    title: "Contention for a lock",
    sections: &["locks", "regions", "flames"],
    symptom: Symptom::Blocking,
};
/// Less is the normal price of threads.
const LEAST_SHARE: f64 = 0.06;

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let mutexes = (inputs.report.locks.iter().filter(|it| !it.is_gil()))
        .map(|lock| (lock.cost_s, || describe_mutex(lock)));
    let regions =
        (inputs.regions()).map(|(openmp, it)| (it.critical_s, || describe_region(openmp, it)));
    let mut candidates = of_places(KIND, mutexes, LEAST_SHARE, inputs.window_s);
    candidates.extend(of_places(KIND, regions, LEAST_SHARE, inputs.window_s));
    candidates
}

fn describe_mutex(lock: &Lock) -> Description {
    let waiting = lock.waiters.first().and_then(|it| it.stack.first());
    let releaser = lock.releasers.first();
    let site = releaser.and_then(|it| it.site.as_ref());
    let name = lock
        .name
        .as_deref()
        .map_or_else(|| format!("at {}", lock.address), plain);
    let holder = releaser.map(|it| {
        format!(
            "; thread {} ({}) released it{}",
            it.tid,
            plain(&it.thread),
            inside(site)
        )
    });
    let message = format!(
        "Threads waited {} for the mutex {name}{}{}.",
        about(lock.wait_s),
        inside(waiting),
        holder.unwrap_or_default()
    );
    Description {
        ranks: lock.ranks.clone(),
        message,
        advice: "Do less while holding it, or give each thread its own data.".into(),
        site: site.or(waiting).cloned(),
        waiting_site: waiting.cloned(),
        object: Some(lock.name.clone().unwrap_or_else(|| lock.address.clone())),
        ..Description::default()
    }
}

fn describe_region(openmp: &OpenMp, region: &Region) -> Description {
    let waited = about(region.critical_s);
    let message = |name: &str| {
        format!("Threads wait {waited} each for critical sections or OpenMP locks of {name}.")
    };
    let advice = "Do less inside them, or use a reduction or private data.";
    about_region(openmp, region, message, advice)
}
