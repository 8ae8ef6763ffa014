//! Threads stall on a cache line that they share, for the same bytes or for different ones.

use kpx_records::wording::{self, plain};

use crate::findings::candidate::{Candidate, Description};
use crate::findings::inputs::FindingInputs;
use crate::findings::memory;
use crate::memory::results::{EvidenceSource, LineAccess, Sharing, SharingKind};
use crate::report::{FindingKind, Symptom};

const FALSE_SHARING: FindingKind = FindingKind {
    key: "false_sharing",
    title: "False sharing",
    sections: &["memory"],
    symptom: Symptom::Code,
};
const TRUE_SHARING: FindingKind = FindingKind {
    key: "true_sharing",
    title: "True sharing",
    sections: &["memory"],
    symptom: Symptom::Code,
};
const MOST_THREADS: usize = 4;

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    // No watchpoint can confirm what an imported file shows, so there the samples have to do.
    let is_proven = |it: &&Sharing| it.confirmed_by.is_some() || inputs.report.is_imported();
    let rows = inputs.report.memory.iter().flat_map(|it| &it.sharing);
    let candidates = rows.filter(is_proven).map(|row| {
        let kind = match row.kind {
            SharingKind::FalseSharing => FALSE_SHARING,
            SharingKind::TrueSharing => TRUE_SHARING,
        };
        memory::candidate(kind, &row.impact, memory::whole_cost(&row.impact), || {
            describe(row)
        })
    });
    candidates.collect()
}

fn describe(it: &Sharing) -> Description {
    let names: Vec<&str> = it.objects.iter().map(|it| it.name.as_str()).collect();
    let mut object = names.join(" and ");
    let place = match (it.within_object, names.len()) {
        (Some(true), _) => format!("within {object}"),
        (Some(false), 1) => format!("between one {object} and the next"),
        (Some(false), _) => format!("between {object}"),
        (None, _) => {
            let offset = it.threads.iter().map(|it| it.offset).min().unwrap_or(0);
            object = format!("{object}+{offset:#x}");
            let formerly = it.objects.iter().find_map(|it| it.formerly.as_ref());
            let hint = formerly.map(|site| {
                format!(
                    ", where the last block seen was from {}",
                    wording::site(site)
                )
            });
            format!("at {object}{}", hint.unwrap_or_default())
        }
    };
    let shown = it.threads.iter().take(MOST_THREADS);
    let mut touches: Vec<String> = shown.map(|it| touch_text(it, names.len() > 1)).collect();
    touches.extend(
        (it.threads.len() > MOST_THREADS)
            .then(|| format!("and {} more", it.threads.len() - MOST_THREADS)),
    );
    let evidence = match it.confirmed_by {
        Some(EvidenceSource::Watchpoints) => "Watchpoints confirm it.",
        Some(EvidenceSource::ModifiedHits) => {
            "Loads found the line modified in another core's cache."
        }
        None => "Only the samples' times show this.",
    };
    let message = format!(
        "{} stalls on a cache line that threads share {}: {}. {evidence}",
        wording::site(&it.site),
        plain(&place),
        touches.join(", ")
    );
    let is_allocated = it.objects.iter().all(|it| it.kind == "heap");
    let advice = match (it.kind, it.within_object) {
        (SharingKind::TrueSharing, _) => {
            "The threads use the same bytes, so padding will not help. Give each a private copy and combine them at the end, as a reduction does, or write less often."
        }
        (_, Some(false)) if is_allocated => {
            "Allocate each block on lines of its own, with aligned_alloc(64, …) and a size rounded up to 64, or let each thread allocate its own."
        }
        (_, Some(false)) => "Put each on a line of its own, with alignas(64).",
        _ => {
            "Keep each thread's data 64 bytes from the others', by padding or alignas(64), or work in a local variable and store it once."
        }
    };
    Description {
        message,
        advice: advice.into(),
        site: Some(it.site.clone()),
        object: Some(object),
        ..Description::default()
    }
}

fn touch_text(touch: &LineAccess, names_object: bool) -> String {
    let verb = if touch.writes { "writes" } else { "reads" };
    let bytes = match touch.bytes {
        Some(bytes @ 2..) => format!("bytes {}-{}", touch.offset, touch.offset + (bytes - 1)),
        _ => format!("byte {}", touch.offset),
    };
    let whose = if names_object {
        format!(" of {}", plain(&touch.object))
    } else {
        String::new()
    };
    format!("thread {} {verb} {bytes}{whose}", touch.tid)
}
