//! Words that several kinds of finding use.

use std::collections::BTreeMap;

use kpx_records::library::Library;
use kpx_records::site::Site;
use kpx_records::wording;

use super::candidate::Description;
use super::inputs::RankInputs;
use crate::openmp::{OpenMp, Region};
use crate::waits::results::WaitSite;

/// A call with less of the time in MPI is not where the ranks wait.
const LEAST_NAMED: f64 = 0.05;
const FEWER_THREADS_FOR_LIBRARY: &str =
    "Call the library with larger problems, or with a smaller OMP_NUM_THREADS.";
const MORE_RANKS_FOR_LIBRARY: &str =
    "Call the library with larger problems, or run more ranks with a smaller OMP_NUM_THREADS.";

/// A finding's times rest on samples, on windows or on a model, and are marked as estimates like its cost.
pub fn about(time_s: f64) -> String {
    format!("~{}", wording::seconds(time_s))
}

pub fn about_share(share: f64) -> String {
    format!("~{}", wording::percent(share))
}

/// `Rank 0 spends`, or `Ranks 0-3 spend`.
pub fn ranks_spend(ranks: &[u32]) -> String {
    let verb = if ranks.len() == 1 { "spends" } else { "spend" };
    format!(
        "{} {verb}",
        wording::capitalised(&wording::ranks_text(ranks))
    )
}

/// `; the others wait in` the call of `site`. Without one it is that in which these ranks spend the
/// most time, or nothing if that is little of their time in MPI.
pub fn others_wait<'a>(
    site: Option<&WaitSite>,
    others: impl Iterator<Item = &'a RankInputs<'a>>,
) -> String {
    let (mut waits, mut mpi_s) = (BTreeMap::<(&str, &Site), f64>::new(), 0.0);
    for rank in others {
        mpi_s += rank.row.time_s.mpi;
        for site in &rank.row.call_sites {
            *waits.entry((&site.call, &site.site)).or_default() += site.totals.time_s;
        }
    }
    let by_waits = site.map(|it| ((it.call.as_str(), &it.site), it.time.total_s()));
    let longest = waits.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
    // Waits that were followed only in windows can single out a call that matters little.
    let by_waits = by_waits.filter(|it| longest.is_none_or(|most| it.1 >= most.1 / 2.0));
    let named = by_waits
        .into_iter()
        .chain(longest)
        .find(|it| mpi_s > 0.0 && it.1 >= LEAST_NAMED * mpi_s);
    named
        .map(|((call, site), _)| wait_in(call, site))
        .unwrap_or_default()
}

/// The same, for a site that is known to be the one.
pub fn others_wait_at(site: &WaitSite) -> String {
    wait_in(&site.call, &site.site)
}

fn wait_in(call: &str, site: &Site) -> String {
    format!("; the others wait in {}", wording::call_at(call, site))
}

/// ` in solve (solve.c:42)`, or nothing.
pub fn inside(site: Option<&Site>) -> String {
    site.map(|site| format!(" in {}", wording::site(site)))
        .unwrap_or_default()
}

/// `message` takes the region's name.
pub fn about_region(
    openmp: &OpenMp,
    region: &Region,
    message: impl FnOnce(&str) -> String,
    advice: &'static str,
) -> Description {
    Description {
        ranks: openmp.ranks.clone(),
        message: message(&format!(
            "the parallel region in {}",
            wording::site(&region.site)
        )),
        advice: match region.site.library() {
            Some(Library::Maths) => FEWER_THREADS_FOR_LIBRARY,
            _ => advice,
        }
        .into(),
        advice_for_more_ranks: (region.site.library() == Some(Library::Maths))
            .then(|| MORE_RANKS_FOR_LIBRARY.into()),
        site: Some(region.site.clone()),
        ..Description::default()
    }
}
