//! Adds records up as they stream past.
//!
//! Memory grows with the job's processes, threads and code, but not with the run's length: what a
//! run can make for ever has a limit below.
//!
//! The window is known only at the end, and its bounds are marks. So each process keeps one running
//! total for each span between its marks.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::ops::Range;

use kpx_records::merge::{self, HostClock, MergedItem};
use kpx_records::{
    CallSource, Connection, Content, Counter, Coverage, CpuTimes, Header, Interval, Progress,
    Residency, Usage, mark, prefetch,
};

use crate::catalog::Catalog;
use crate::code_history::CodeHistory;
use crate::extrapolation::Extrapolation;
use crate::memory_totals::MemoryTotals;
use crate::observers::ReplayObservers;
use crate::phases::Phases;
use crate::probe_coverage;
use crate::sampled_waits::SampledWaits;
use crate::selection::{IntervalEnds, Selection, Span};
use crate::site_totals::SiteTotals;
use crate::small_map::SmallMap;
use crate::stall::Stall;
use crate::thread_totals::ThreadTotals;
use crate::waits::WaitAnalyzer;
use crate::waits::directory::Route;

/// A real process makes five marks; a script may exec one program after another.
const MOST_SEGMENTS: usize = 64;
/// With three windows of probing in two seconds, this lasts for 12 hours.
const MOST_COVERAGE_CHANGES: usize = 1 << 17;
/// Of one process. The busier half stays, which is as many as a tracer follows at a time.
const MOST_CONNECTIONS: usize = 1 << 15;
const PREFETCHED_SITES: usize = 8;
/// A host that was lost before this share of the trace would make its ranks look idle.
const LEAST_COVERED: f64 = 0.9;

/// By tid. Boxed, since a map keeps room for eleven values and most ranks have one.
pub type Threads = BTreeMap<u32, Box<ThreadTotals>>;

#[derive(Clone)]
pub struct Segment {
    pub from_ns: u64,
    pub to_ns: u64,
    pub threads: Threads,
}

#[derive(Clone, Default)]
pub struct ProcessTotals {
    pub record: kpx_records::Process,
    /// Its place among the hosts.
    pub host: usize,
    /// By what the records call each.
    pub threads: BTreeMap<u32, kpx_records::Thread>,
    pub segments: Vec<Segment>,
    pub segment_closed: bool,
    pub marks: BTreeMap<mark::Kind, u64>,
    /// By call and location.
    pub sites: SmallMap<(u32, u32), SiteTotals>,
    /// `None` if the recording's windows are no fair sample.
    pub extrapolation: Option<Box<Extrapolation<u32>>>,
    pub hits: BTreeMap<u32, u64>,
    pub lost_events: u64,
    /// These three are the recorder's.
    pub(crate) traffic: BTreeMap<Route, kpx_records::Traffic>,
    pub unknown_starts: u64,
    lost_counts: bool,
    /// By region.
    pub forks: BTreeMap<u32, u64>,
    pub cpu_samples: BTreeMap<u32, u64>,
    /// By thread.
    pub allowed_cpus: BTreeMap<u32, Vec<u32>>,
    /// By a futex's address.
    pub variables: BTreeMap<u64, String>,
    /// By inode and start.
    pub connections: BTreeMap<(u64, u64), Connection>,
    /// Some are missing from `connections`.
    pub dropped_connections: bool,
    pub usage: Usage,
    pub missed_file_calls: bool,
    /// The first reading, and the last with the most that was ever swapped out.
    pub residency: Option<[Residency; 2]>,
}

impl ProcessTotals {
    pub fn is_recorded(&self) -> bool {
        self.record.call_source() == CallSource::Recorder
    }

    /// Whether calls may be missing from its counts, apart from those that were shed.
    pub fn has_lost_calls(&self) -> bool {
        if self.is_recorded() {
            self.lost_counts
        } else {
            self.lost_events > 0
        }
    }

    /// A record has running totals, so a dropped connection that is still in use comes back whole.
    fn add_connection(&mut self, connection: Connection) {
        self.connections
            .insert((connection.inode, connection.since_ns), connection);
        if self.connections.len() > MOST_CONNECTIONS {
            let mut all = Vec::from_iter(take(&mut self.connections));
            all.sort_by_key(|(_, it)| it.bytes_sent.saturating_add(it.bytes_received));
            self.connections = all.into_iter().rev().take(MOST_CONNECTIONS / 2).collect();
            self.dropped_connections = true;
        }
    }

    fn first_thread(&self) -> Option<&ThreadTotals> {
        Some(self.segments.last()?.threads.first_key_value()?.1)
    }

    /// A large job's totals do not fit in the cache. These say where the lists of `prefetch_lists` are.
    fn prefetch_totals(&self) {
        self.first_thread().into_iter().for_each(prefetch);
        self.sites.prefetch();
    }

    fn prefetch_lists(&self) {
        self.first_thread()
            .iter()
            .for_each(|it| it.samples.prefetch());
        for site in self.sites.values().take(PREFETCHED_SITES) {
            prefetch(&*site.sizes.0);
            prefetch(&*site.durations.0);
        }
    }

    fn add(&mut self, interval: &Interval) {
        if self.segments.is_empty()
            || take(&mut self.segment_closed) && self.segments.len() < MOST_SEGMENTS
        {
            self.segments.reserve_exact(1);
            self.segments.push(Segment {
                from_ns: interval.from_ns,
                to_ns: interval.from_ns,
                threads: BTreeMap::new(),
            });
        }
        let Some(segment) = self.segments.last_mut() else {
            return;
        };
        segment.to_ns = segment.to_ns.max(interval.to_ns);
        for thread in &interval.threads {
            let totals = segment.threads.entry(thread.tid).or_default();
            totals.add_interval(thread);
            totals.add_life(interval, thread);
            if !thread.allowed_cpus.is_empty() {
                self.allowed_cpus
                    .insert(thread.tid, thread.allowed_cpus.clone());
            }
        }
        if !interval.parts.is_empty() {
            (self.extrapolation.get_or_insert_default()).add_interval(interval);
        }
        for site in &interval.sites {
            self.sites
                .or_default((site.call, site.location))
                .add_interval(site);
        }
        let add = |totals: &mut BTreeMap<u32, u64>, key, more| {
            let total = totals.entry(key).or_default();
            *total = total.saturating_add(more);
        };
        interval
            .hits
            .iter()
            .for_each(|it| add(&mut self.hits, it.counter, it.count));
        interval
            .forks
            .iter()
            .for_each(|it| add(&mut self.forks, it.region, it.count));
        interval
            .cpus
            .iter()
            .for_each(|it| add(&mut self.cpu_samples, it.cpu, it.count.into()));
        self.lost_events = self.lost_events.saturating_add(interval.lost_events);
        self.lost_counts |= interval.lost_counts;
        self.missed_file_calls |= interval.missed_file_calls;
        for &reading in &interval.residency {
            let [_, last] = self.residency.get_or_insert([reading; 2]);
            *last = Residency {
                swapped_bytes: last.swapped_bytes.max(reading.swapped_bytes),
                ..reading
            };
        }
        self.unknown_starts = self.unknown_starts.saturating_add(interval.unknown_starts);
        let fetched = interval.fetched.iter().map(|it| (it, true));
        for (more, is_fetched) in interval.traffic.iter().map(|it| (it, false)).chain(fetched) {
            let add = |it: &mut kpx_records::Traffic| {
                it.messages = it.messages.saturating_add(more.messages);
                it.bytes = it
                    .bytes
                    .zip(more.bytes)
                    .map(|(own, more)| own.saturating_add(more));
            };
            self.traffic
                .entry(Route {
                    world_rank: more.world_rank,
                    is_fetched,
                })
                .and_modify(add)
                .or_insert(*more);
        }
    }
}

#[derive(Default)]
pub struct HostTotals {
    pub header: Header,
    pub clock: HostClock,
    pub progress: Progress,
    /// Where the totals start.
    pub forgotten: Progress,
    /// The first and the last.
    pub cpu_times: Vec<CpuTimes>,
    pub is_torn: bool,
}

impl HostTotals {
    pub fn name(&self) -> &str {
        self.header.host.as_ref().map_or("", |host| &host.name)
    }
    pub fn cpus(&self) -> usize {
        self.header.host.as_ref().map_or(0, |host| host.cpus.len())
    }
    pub fn sample_period_s(&self) -> f64 {
        crate::time::seconds(self.header.sample_period_ns)
    }
    pub fn is_complete(&self) -> bool {
        !self.is_torn && self.progress.finished
    }
}

#[derive(Default)]
pub struct AnalysisState {
    pub(crate) header: Header,
    pub(crate) catalog: Catalog,
    pub(crate) processes: BTreeMap<u32, Box<ProcessTotals>>,
    pub(crate) coverage: Vec<Coverage>,
    /// The changes from then on are folded into one, which sheds what any of them did.
    pub(crate) coverage_folded_ns: Option<u64>,
    pub(crate) counters: Vec<Counter>,
    pub(crate) warnings: BTreeSet<String>,
    pub(crate) progress: Progress,
    /// By the body's location: the site's, or 0.
    pub(crate) regions: BTreeMap<u32, u32>,
    pub(crate) hosts: Vec<HostTotals>,
    /// Hosts without a recording, and why.
    pub(crate) lost_hosts: Vec<(String, String)>,
    /// What the folder of a watched job tells: a stall, whether its notes were written a moment ago, and whether
    /// the recordings were.
    pub stall: Option<Stall>,
    pub is_stall_fresh: bool,
    pub is_fresh: bool,
    pub(crate) sampled_waits: SampledWaits,
    pub(crate) waits: WaitAnalyzer,
    pub(crate) observers: ReplayObservers,
    pub(crate) phases: Phases,
    pub(crate) code: CodeHistory,
    pub(crate) memory: MemoryTotals,
    pub(crate) selection: Selection,
    /// Only while a span is being chosen.
    pub(crate) interval_ends: Option<IntervalEnds>,
    /// The totals hold only what came after this.
    pub(crate) forgotten_ns: u64,
}

impl AnalysisState {
    /// For a first pass, which needs no single events, and after which `nearest_span` answers.
    pub fn for_choosing_a_span() -> Self {
        Self {
            interval_ends: Some(IntervalEnds::default()),
            ..Self::default()
        }
    }

    pub fn of_span(span: Span) -> Self {
        Self {
            selection: Selection::of_span(span),
            forgotten_ns: span.from_ns.unwrap_or(0),
            ..Self::default()
        }
    }

    /// The part of the window that the totals can be given for.
    pub fn nearest_span(self, window_ns: Range<u64>, wanted_ns: Range<u64>) -> Span {
        self.interval_ends
            .unwrap_or_default()
            .nearest(window_ns, wanted_ns)
    }

    /// Takes a record of a run on one host.
    pub fn take(&mut self, record: Content) {
        merge::as_only_host(record, self.hosts.is_empty(), |mut item| {
            self.take_merged(&mut item)
        });
    }

    /// Moves out of the item what it keeps.
    pub fn take_merged(&mut self, item: &mut MergedItem) {
        if self.selection.passes(item) {
            return self.take_selected(item);
        }
        let mut selection = take(&mut self.selection);
        selection.take(item.take(), &mut |mut item| self.take_selected(&mut item));
        self.selection = selection;
    }

    fn take_selected(&mut self, item: &mut MergedItem) {
        match *item {
            MergedItem::Host(ref mut header, clock) => self.hosts.push(HostTotals {
                header: take(header),
                clock,
                ..HostTotals::default()
            }),
            MergedItem::Common(ref mut record) => {
                if let Content::Header(_) = record {
                    self.waits.set_clock_error(self.clock_error_ns());
                }
                self.fold(record);
            }
            MergedItem::End(host, whole) => self.hosts[host].is_torn = !whole,
            MergedItem::Of(host, Content::Progress(progress)) => {
                if let Some(ends) = self.interval_ends.as_mut().filter(|_| host == 0) {
                    ends.add(progress.time_ns);
                }
                self.hosts[host].progress = progress
            }
            MergedItem::Of(host, Content::CpuTimes(ref mut times)) => {
                self.hosts[host].cpu_times.truncate(1);
                self.hosts[host].cpu_times.push(take(times));
            }
            MergedItem::Of(_, Content::Header(_)) => {}
            MergedItem::Of(host, ref mut record) => {
                if let Content::Process(process) = record {
                    self.process(process.id).host = host;
                }
                self.fold(record);
            }
        }
    }

    /// Starts the totals again, but keeps what is known of the processes and their code.
    pub(crate) fn forget_totals(&mut self) {
        self.forgotten_ns = self.progress.time_ns;
        self.coverage.drain(..self.coverage.len().saturating_sub(1));
        self.processes.retain(|_, it| it.record.end.is_none());
        for process in self.processes.values_mut() {
            process.segments.clear();
            (process.sites.values_mut()).for_each(|it| *it = SiteTotals::default());
            process.forks.values_mut().for_each(|it| *it = 0);
            (
                process.lost_events,
                process.extrapolation,
                process.lost_counts,
            ) = (0, None, false);
            process.traffic.clear();
        }
        for host in &mut self.hosts {
            host.forgotten = host.progress;
        }
    }

    /// Keeps only what the threads' next times need: the living processes, and the frames for which `is_kept` holds.
    pub(crate) fn forget_history(&mut self, is_kept: impl Fn(u32) -> bool) {
        self.forget_totals();
        self.catalog.retain_frames(is_kept);
        (self.phases, self.code, self.waits, self.sampled_waits) = Default::default();
    }

    pub fn lose_host(&mut self, name: String, reason: String) {
        self.lost_hosts.push((name, reason));
    }

    pub(crate) fn is_watched(&self) -> bool {
        self.header.job.is_some()
    }

    pub(crate) fn is_complete(&self) -> bool {
        let is_whole =
            |it: &HostTotals| it.is_complete() && (!self.is_watched() || it.progress.job_has_ended);
        self.lost_hosts.is_empty() && self.hosts.iter().all(is_whole)
    }

    pub(crate) fn is_running(&self) -> bool {
        self.is_watched() && self.is_fresh && self.hosts.iter().any(|it| !it.progress.job_has_ended)
    }

    /// Whether a host's ranks are missing from the report. A watched job's hosts come and go with its steps.
    pub(crate) fn is_left_out(&self, place: usize) -> bool {
        let covered = |end_ns: u64| end_ns.saturating_sub(self.header.start_ns) as f64;
        let (host, all) = (&self.hosts[place], covered(self.progress.time_ns));
        let own = match host.is_complete() {
            true => all,
            false => covered(host.progress.time_ns),
        };
        !self.is_watched()
            && own - (self.selection.gaps.missing_ns(place) as f64) < LEAST_COVERED * all
    }

    /// The most by which two hosts' times can be off from each other.
    pub(crate) fn clock_error_ns(&self) -> u64 {
        let mut errors_ns: Vec<u64> = self.hosts.iter().map(|it| it.clock.error_ns).collect();
        errors_ns.sort_unstable();
        errors_ns.iter().rev().take(2).sum()
    }

    fn fold(&mut self, record: &mut Content) {
        let process = match record {
            Content::Interval(it) => self.processes.get_mut(&it.process),
            Content::Timeline(it) => self.processes.get_mut(&it.process),
            _ => None,
        };
        process.iter().for_each(|it| it.prefetch_totals());
        if !self.waits.has_finished {
            let known = (process.as_deref())
                .and_then(|it| Some((&it.record, self.hosts.get(it.host)?.sample_period_s())));
            (self.phases).take(record, known.map_or(0.0, |it| it.1), &self.catalog);
            self.code.take(record, known, &self.catalog);
        }
        process.iter().for_each(|it| it.prefetch_lists());
        (self.sampled_waits).take(record, &self.catalog, &self.waits.coverage.everything);
        self.waits.take(record, &mut self.observers);
        match record {
            Content::Header(header) => {
                self.catalog.call_names.clone_from(&header.call_names);
                self.header = take(header);
            }
            Content::Process(record) => {
                let process = self.process(record.id);
                process.record = take(record);
            }
            Content::Thread(thread) => drop(
                self.process(thread.process)
                    .threads
                    .insert(thread.tid, take(thread)),
            ),
            Content::Object(object) => self.catalog.add_object(take(object)),
            Content::File(file) => self.catalog.add_file(take(file)),
            Content::Location(location) => self.catalog.add_location(*location),
            Content::Source(source) => self.catalog.add_source(take(source)),
            Content::Frame(frame) => self.catalog.add_frame(*frame),
            Content::Interval(interval) => {
                (interval.threads.iter()).for_each(|it| self.catalog.add_samples(it));
                match process {
                    Some(process) => process.add(interval),
                    None => self.process(interval.process).add(interval),
                }
            }
            Content::Mark(mark) => {
                let process = self.process(mark.process);
                process.marks.entry(mark.kind()).or_insert(mark.time_ns);
                process.segment_closed = true;
            }
            Content::Coverage(coverage) => self.add_coverage(take(coverage)),
            Content::Counter(counter) => self.counters.push(take(counter)),
            Content::Warning(warning) => drop(self.warnings.insert(take(&mut warning.text))),
            Content::Progress(progress) => self.progress = *progress,
            Content::Region(region) => {
                let site = self.regions.entry(region.body).or_default();
                *site = region.site.max(*site);
            }
            Content::Variable(it) => drop(
                self.process(it.process)
                    .variables
                    .insert(it.address, take(&mut it.name)),
            ),
            Content::Connection(it) => self.process(it.process).add_connection(take(it)),
            Content::Usage(usage) => self.process(usage.process).usage = *usage,
            Content::MemorySource(source) => self.memory.take_source(take(source)),
            Content::DataObject(object) => self.memory.take_object(take(object)),
            Content::MemorySamples(samples) => self.memory.take_samples(samples),
            Content::CpuTimes(_)
            | Content::Clock(_)
            | Content::Gap(_)
            | Content::Communicator(_)
            | Content::Calls(_)
            | Content::Timeline(_)
            | Content::Membership(_)
            | Content::Birth(_) => {}
        }
    }

    fn add_coverage(&mut self, change: Coverage) {
        match self.coverage.get_mut(MOST_COVERAGE_CHANGES - 1) {
            Some(last) => {
                self.coverage_folded_ns = Some(last.time_ns);
                probe_coverage::absorb(last, change);
            }
            None => self.coverage.push(change),
        }
    }

    fn process(&mut self, id: u32) -> &mut ProcessTotals {
        self.processes.entry(id).or_default()
    }
}
