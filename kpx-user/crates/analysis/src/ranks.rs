//! Decides which of the watched processes are ranks, and what the window is.

mod chains;
mod process;
mod tree;
mod with_mpi;
mod without_mpi;
mod workers;

use std::collections::{BTreeMap, BTreeSet};

use kpx_records::OpenMpState;
use kpx_records::mark::Kind;
use kpx_records::wording::{plain, seconds};
use rustc_hash::FxHashMap;

use self::process::RankProcess;
use self::tree::{Members, Node, tree};
use self::workers::{RankThreads, Worker};
use crate::catalog::Catalog;
use crate::fold::{AnalysisState, HostTotals, ProcessTotals, Threads};
use crate::stats::{ranked, total};
use crate::thread_totals::{PeerWaits, ThreadTotals, own_queueing};
use crate::window::Window;

/// The work of processes outside the ranks is worth a warning from this share of the ranks' own.
const LEAST_LEFT_OUT: f64 = 0.1;
/// Any shell or interpreter may take this long to start.
const LEAST_WARNED_S: f64 = 0.25;

/// A rank's totals, clipped to the window.
pub struct RankTotals<'a> {
    pub number: u32,
    /// 0, or that of a spawned job.
    pub world: u32,
    /// Its leading process, with the counters of the others.
    pub process: RankProcess<'a>,
    /// The leading one first.
    pub processes: Vec<&'a ProcessTotals>,
    pub host: &'a HostTotals,
    /// Of all its processes.
    pub threads: Threads,
    /// The OpenMP team, with its leader; empty if there is none, or one of a single thread.
    pub team: BTreeSet<u32>,
    /// What the efficiencies are about: the working threads, of which those that replace each other are one.
    pub workers: Vec<Worker>,
    /// Its processes replace each other.
    pub is_chain: bool,
}

pub(crate) struct RankSamples {
    pub rank: u32,
    /// Seconds on a CPU, of all threads, by the stack's leaf.
    pub seconds_by_frame: FxHashMap<u32, f64>,
}

impl<'a> RankTotals<'a> {
    fn new(
        (world, number): (u32, u32),
        (members, tree): (&Members, &[Node<'a>]),
        threads: Threads,
        window: Window,
        analysis: &'a AnalysisState,
    ) -> Self {
        let (catalog, lead) = (&analysis.catalog, tree[members.lead].process);
        let others = members.all.iter().filter(|&&it| it != members.lead);
        let processes =
            Vec::from_iter([lead].into_iter().chain(others.map(|&it| tree[it].process)));
        let mut team = team(&threads, lead.record.pid, catalog);
        let workers = RankThreads {
            threads: &threads,
            main: lead.record.pid,
            starters: members.starters(tree),
            team: &team,
            window,
            catalog,
        }
        .workers();
        let is_in_team = |worker: &&Worker| worker.tids.iter().any(|tid| team.contains(tid));
        if workers.iter().filter(is_in_team).count() < 2 {
            team.clear();
        }
        Self {
            number,
            world,
            process: RankProcess::of(&processes),
            processes,
            host: &analysis.hosts[lead.host],
            threads,
            team,
            workers,
            is_chain: members.is_chain,
        }
    }

    /// Whether the trace covers it from its start to its end.
    pub fn is_whole(&self) -> bool {
        let process = &self.process;
        let marks = [Kind::InitReturn, Kind::FinalizeEntry];
        marks.iter().all(|it| process.marks.contains_key(it))
            || self.host.header.launched && process.record.end.is_some()
    }

    /// The totals of each of its workers.
    pub fn working_threads(&self) -> impl Iterator<Item = &ThreadTotals> + Clone {
        self.workers.iter().map(|it| it.totals(&self.threads))
    }

    /// The same, with the tid of each one's first thread.
    pub fn workers_by_tid(&self) -> impl Iterator<Item = (u32, &ThreadTotals)> + Clone {
        (self.workers.iter()).map(|it| (it.tids[0], it.totals(&self.threads)))
    }

    /// The process of each of its threads.
    pub fn process_by_thread(&self) -> BTreeMap<u32, &'a ProcessTotals> {
        let of_process = |&process: &&'a ProcessTotals| {
            let threads = process.segments.iter().flat_map(|it| it.threads.keys());
            threads.map(move |&tid| (tid, process))
        };
        self.processes.iter().flat_map(of_process).collect()
    }

    /// Of processes that replace each other, their first worker.
    pub fn main_thread(&self) -> &ThreadTotals {
        let first = self.working_threads().next().filter(|_| self.is_chain);
        first.unwrap_or(&self.threads[&self.process.record.pid])
    }

    /// Whether it waits for other processes through the kernel, and not only in MPI.
    pub fn has_peer_waits(&self) -> bool {
        self.main_thread().peer_waits != PeerWaits::None
    }

    pub fn samples(&self) -> RankSamples {
        let mut samples = RankSamples {
            rank: self.number,
            seconds_by_frame: Default::default(),
        };
        for (&frame, count) in self.threads.values().flat_map(|thread| &thread.samples) {
            *samples.seconds_by_frame.entry(frame).or_default() +=
                (count.outside + count.inside) * self.host.sample_period_s();
        }
        samples
    }

    /// 0 if unknown.
    pub fn vector_bits(&self) -> u32 {
        self.host
            .header
            .host
            .as_ref()
            .map_or(0, |it| it.vector_bits)
    }

    pub fn thread_name(&self, tid: u32) -> String {
        (self.process.threads.get(&tid)).map_or_else(String::new, |it| it.name.clone())
    }

    /// The id by which the user knows a thread.
    pub fn kernel_tid(&self, tid: u32) -> u32 {
        (self.process.threads.get(&tid).and_then(|it| it.kernel_tid)).unwrap_or(tid)
    }
}

pub fn ranks(analysis: &AnalysisState) -> (Vec<RankTotals<'_>>, Window) {
    let (tree, is_attach) = (
        tree(analysis),
        !analysis.header.launched && !analysis.is_watched(),
    );
    let is_mpi_job = with_mpi::is_mpi_job(&tree);
    let mut all = match is_mpi_job {
        true => Vec::new(),
        false => without_mpi::ranks(&tree, is_attach),
    };
    if all.is_empty() {
        all = with_mpi::ranks(&tree, analysis.is_watched());
    }
    if all.is_empty() {
        all = without_mpi::idle_ranks(&tree, is_attach);
    }
    all.retain(|members| !analysis.is_left_out(tree[members.lead].process.host));
    let bounding = all
        .iter()
        .flat_map(|members| match is_mpi_job && !members.is_chain {
            true => std::slice::from_ref(&members.lead),
            false => &members.all,
        });
    let window = common_window(
        &Vec::from_iter(bounding.map(|&it| tree[it].process)),
        analysis,
    );

    let mut threads = Vec::from_iter(all.iter().map(|members| {
        let has_peers = match is_mpi_job {
            true => members.all.len() > 1 && !members.is_chain,
            false => all.len() > 1,
        };
        clipped_threads(members, &tree, has_peers, window)
    }));
    let own_queueing = own_queueing(threads.iter().flat_map(Threads::values).map(Box::as_ref));
    for (members, threads) in all.iter().zip(&mut threads) {
        let period_s = analysis.hosts[tree[members.lead].process.host].sample_period_s();
        (threads.values_mut())
            .for_each(|it| it.share_out_blind(period_s, own_queueing, &analysis.catalog));
    }
    let taken = BTreeSet::from_iter(all.iter().filter_map(|members| members.number));
    let mut free = (0..).filter(|number| !taken.contains(number));
    let worlds = analysis.waits.processes.worlds();
    let mut ranks = Vec::from_iter(all.iter().zip(threads).map(|(members, threads)| {
        let number = members.number.or_else(|| free.next()).unwrap_or(0);
        let world = worlds
            .get(&tree[members.lead].process.record.job)
            .copied()
            .unwrap_or(0);
        RankTotals::new((world, number), (members, &tree), threads, window, analysis)
    }));
    ranks.sort_by_key(|rank| (rank.world, rank.number));
    (ranks, window)
}

fn clipped_threads(members: &Members, tree: &[Node], has_peers: bool, window: Window) -> Threads {
    let mut threads = Threads::new();
    for segment in members
        .all
        .iter()
        .flat_map(|&it| &tree[it].process.segments)
    {
        let weight = window.overlap(segment.from_ns, segment.to_ns);
        for (&tid, totals) in segment.threads.iter().filter(|_| weight > 0.0) {
            threads.entry(tid).or_default().add(totals, weight);
        }
    }
    let main = tree[members.lead].process.record.pid;
    threads.entry(main).or_default();
    for (&tid, thread) in threads.iter_mut().filter(|_| has_peers) {
        thread.peer_waits = match members.awaits_children && tid == main {
            true => PeerWaits::ChannelsAndSleep,
            false => PeerWaits::Channels,
        };
    }
    threads
}

/// Without a launcher: says so if processes that are in no rank do much.
pub fn left_out_warning(analysis: &AnalysisState, ranks: &[RankTotals]) -> Option<String> {
    let tree = tree(analysis);
    if ranks.is_empty() || with_mpi::is_mpi_job(&tree) || without_mpi::is_numbered(&tree) {
        return None;
    }
    let processes = ranks.iter().flat_map(|rank| &rank.processes);
    let ids = BTreeSet::from_iter(processes.map(|it| it.record.id));
    let (own, others): (Vec<&Node>, Vec<&Node>) =
        (tree.iter()).partition(|it| ids.contains(&it.process.record.id));
    let by_name = ranked(others.iter().map(|it| (&it.process.record.name, it.work_s)));
    let work_s = total(by_name.iter().map(|it| it.1));
    let least_s = LEAST_LEFT_OUT * total(own.iter().map(|it| it.work_s));
    let (name, _) = by_name
        .first()
        .filter(|_| work_s > least_s.max(LEAST_WARNED_S))?;
    Some(format!(
        "processes that are no ranks, mostly {}, worked for {}, which is left out",
        plain(name),
        seconds(work_s)
    ))
}

/// Each host's ranks, as places in `ranks`.
pub fn by_host(ranks: &[RankTotals]) -> BTreeMap<usize, Vec<usize>> {
    let mut places = BTreeMap::<usize, Vec<usize>>::new();
    for (place, rank) in ranks.iter().enumerate() {
        places.entry(rank.process.host).or_default().push(place);
    }
    places
}

/// The threads of OpenMP's teams; none unless some thread has worked in another's region.
fn team(threads: &Threads, main: u32, catalog: &Catalog) -> BTreeSet<u32> {
    let is_idle = |&frame: &u32| {
        catalog
            .frame(frame)
            .is_some_and(|it| it.openmp() == OpenMpState::Idle)
    };
    let (mut team, mut has_leader, mut has_worker) = (BTreeSet::new(), false, false);
    for (&tid, thread) in threads {
        let waits = || thread.off_cpu.waits.keys();
        let roles = || (thread.team_samples.keys().map(|it| it.1)).chain(waits().map(|it| it.team));
        let leads = roles().any(|(_, leads)| leads);
        let works = roles().any(|(region, leads)| region != 0 && !leads)
            || (thread.samples.keys().chain(waits().map(|it| &it.frame))).any(is_idle);
        team.extend((leads || works).then_some(tid));
        (has_leader, has_worker) = (has_leader || leads, has_worker || works);
    }
    team.extend((!has_leader).then_some(main));
    if has_worker { team } else { BTreeSet::new() }
}

/// With several hosts: from when the last began to trace, to when the first stopped.
fn common_window(ranks: &[&ProcessTotals], analysis: &AnalysisState) -> Window {
    let Window {
        mut from_ns,
        mut to_ns,
    } = window(ranks, analysis);
    from_ns = from_ns.max(analysis.forgotten_ns);
    if analysis.hosts.len() > 1 {
        let mut by_host = BTreeMap::<usize, Vec<&ProcessTotals>>::new();
        ranks
            .iter()
            .for_each(|it| by_host.entry(it.host).or_default().push(it));
        for ranks in by_host.values() {
            let own = window(ranks, analysis);
            from_ns = from_ns.max(own.from_ns);
            if ranks.iter().any(|it| it.record.end.is_none()) {
                to_ns = to_ns.min(own.to_ns);
            }
        }
    }
    Window {
        from_ns,
        to_ns: to_ns.max(from_ns),
    }
}

/// From the first return of `MPI_Init` to the last entry of `MPI_Finalize`, as far as they were seen.
fn window(ranks: &[&ProcessTotals], analysis: &AnalysisState) -> Window {
    let start = |process: &&ProcessTotals| {
        let marked = [Kind::InitReturn, Kind::InitEntry, Kind::MpiProbed]
            .iter()
            .find_map(|kind| process.marks.get(kind));
        marked
            .copied()
            .or(process.segments.first().map(|segment| segment.from_ns))
    };
    let end = |process: &&ProcessTotals| {
        process
            .marks
            .get(&Kind::FinalizeEntry)
            .copied()
            .or(process.segments.last().map(|segment| segment.to_ns))
    };
    let initialised = ranks.iter().filter(|process| {
        process.marks.contains_key(&Kind::InitReturn)
            || !process.marks.contains_key(&Kind::InitEntry)
    });
    let from_ns = initialised
        .filter_map(start)
        .min()
        .or_else(|| ranks.iter().filter_map(start).min())
        .unwrap_or(analysis.header.start_ns);
    Window {
        from_ns,
        to_ns: ranks.iter().filter_map(end).max().unwrap_or(0).max(from_ns),
    }
}
