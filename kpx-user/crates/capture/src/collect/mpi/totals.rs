//! Counts, times, bytes and histograms by call site, for the current interval.

use kpx_common::recorder::row;
use kpx_records::calls::CallId;
use kpx_records::{Bucket, SiteInterval};
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SiteIndex(usize);

struct Histogram([u32; u64::BITS as usize + 1]);

impl Histogram {
    const EMPTY: Self = Self([0; u64::BITS as usize + 1]);

    fn add(&mut self, value: u64) {
        self.0[(u64::BITS - value.leading_zeros()) as usize] += 1;
    }

    fn buckets(&self) -> Vec<Bucket> {
        (0..)
            .zip(self.0)
            .filter(|&(_, count)| count > 0)
            .map(|(bits, count)| Bucket {
                bits,
                count: count.into(),
            })
            .collect()
    }
}

pub struct SiteTotals {
    pub totals: SiteInterval,
    sizes: Histogram,
    durations: Histogram,
    touched: bool,
}

impl SiteTotals {
    fn new(call: u32, location: u32) -> Self {
        let totals = SiteInterval {
            call,
            location,
            ..SiteInterval::default()
        };
        Self {
            totals,
            sizes: Histogram::EMPTY,
            durations: Histogram::EMPTY,
            touched: false,
        }
    }

    pub fn add_sent(&mut self, bytes: Option<u64>) {
        self.totals.bytes_sent = self.totals.bytes_sent.saturating_add(bytes.unwrap_or(0));
        self.totals.sent_unknown |= bytes.is_none();
    }

    pub fn add_received(&mut self, bytes: Option<u64>, at_most: bool) {
        self.totals.bytes_received = self
            .totals
            .bytes_received
            .saturating_add(bytes.unwrap_or(0));
        self.totals.received_unknown |= bytes.is_none();
        self.totals.received_at_most |= at_most && bytes.is_some_and(|bytes| bytes > 0);
    }

    pub fn add_size(&mut self, bytes: Option<u64>) {
        if let Some(bytes) = bytes {
            self.sizes.add(bytes);
        }
    }

    /// Takes calls, time, bytes sent and received, and messages from a row of the recorder's.
    pub fn add_counted(&mut self, kind: u64, [calls, time_ns, sent, received, sized]: [u64; 5]) {
        let (totals, is) = (&mut self.totals, |flag| kind & flag != 0);
        let add = |total: &mut u64, more| *total = total.saturating_add(more);
        add(&mut totals.count, calls);
        add(&mut totals.time_ns, time_ns);
        add(&mut totals.bytes_sent, sent);
        add(&mut totals.bytes_received, received);
        add(
            &mut totals.unfinished,
            if is(row::UNFINISHED) { calls } else { 0 },
        );
        totals.sent_unknown |= is(row::SENT_UNKNOWN);
        totals.received_unknown |= is(row::RECEIVED_UNKNOWN);
        totals.received_at_most |= is(row::RECEIVED_AT_MOST);
        if let Some(count) = self
            .sizes
            .0
            .get_mut((kind >> row::SIZE_SHIFT & row::SIZE_MASK) as usize)
        {
            *count = count.saturating_add(sized.try_into().unwrap_or(u32::MAX));
        }
    }

    pub fn add_duration(&mut self, duration_ns: u64) {
        self.durations.add(duration_ns);
    }
}

#[derive(Default)]
pub struct SiteTable {
    indices: FxHashMap<(CallId, u32), SiteIndex>,
    sites: Vec<SiteTotals>,
}

impl SiteTable {
    #[inline]
    pub fn index(&mut self, call: CallId, location: u32) -> SiteIndex {
        self.indices
            .get(&(call, location))
            .copied()
            .unwrap_or_else(|| self.add(call, location))
    }

    #[cold]
    fn add(&mut self, call: CallId, location: u32) -> SiteIndex {
        self.sites.push(SiteTotals::new(call.number(), location));
        *self
            .indices
            .entry((call, location))
            .or_insert(SiteIndex(self.sites.len() - 1))
    }

    pub fn at(&mut self, index: SiteIndex) -> &mut SiteTotals {
        let site = &mut self.sites[index.0];
        site.touched = true;
        site
    }

    pub fn take(&mut self) -> Vec<SiteInterval> {
        let take = |site: &mut SiteTotals| {
            let done = std::mem::replace(
                site,
                SiteTotals::new(site.totals.call, site.totals.location),
            );
            SiteInterval {
                sizes: done.sizes.buckets(),
                durations_ns: done.durations.buckets(),
                ..done.totals
            }
        };
        self.sites
            .iter_mut()
            .filter(|site| site.touched)
            .map(take)
            .collect()
    }
}
