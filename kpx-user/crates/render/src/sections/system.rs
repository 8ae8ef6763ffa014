//! What the kernel saw: the scheduler, files and the network.

use kpx_analysis::figure::files::FootprintFigures;
use kpx_analysis::figure::system::{ConnectionFigures, FileIoFigures, SchedulerFigures};
use kpx_analysis::figure::{Figure, ReportPart};
use kpx_analysis::network::{Connection, Network};
use kpx_analysis::report::{Rank, Report};
use kpx_analysis::scheduler::Scheduler;

use crate::document::rich_text::{Heading, HeadingLevel};
use crate::document::table::{BRIEF_ROWS, TableBuilder, id_cell};
use crate::document::{Block, Section, Tone};
use crate::inputs::SectionInputs;

/// A time below this share of the window is detail.
const LEAST_BRIEF: f64 = 0.005;
const WORST_RANKS: usize = 4;

pub fn section(SectionInputs { report, .. }: SectionInputs) -> Option<Section> {
    let mut blocks = vec![scheduler(report), files(report), memory(report)];
    if !report.network.transports.is_empty() {
        blocks.extend([Block::Gap, transport(&report.network)]);
    }
    blocks.push(connections(report));
    Some(Section::new("system", "System", blocks))
}

fn worst_first(report: &Report, time_s: impl Fn(&Rank) -> f64) -> Vec<&Rank> {
    let mut ranks = Vec::from_iter(&report.ranks);
    ranks.sort_by(|a, b| time_s(b).total_cmp(&time_s(a)));
    ranks
}

fn preemptor(scheduler: &Scheduler) -> &str {
    match scheduler.preempted_by.first() {
        _ if scheduler.throttled_s > scheduler.runqueue_s / 2.0 => "its CPU quota",
        Some(it) if it.own => "the job itself",
        Some(it) => &it.name,
        None => "-",
    }
}

fn scheduler(report: &Report) -> Block {
    let figures = |rank: &Rank| SchedulerFigures::of(report, &rank.scheduler);
    let matters = |time: fn(SchedulerFigures) -> Figure| {
        let mut times = report.ranks.iter().map(|it| time(figures(it)).value);
        times.any(|it| it > LEAST_BRIEF * report.elapsed_s)
    };
    let is_queued = matters(|it| it.run_queue);
    let heading = Heading::new("Scheduler, summed over a rank's threads");
    TableBuilder::new(worst_first(report, |it| it.scheduler.runqueue_s))
        .heading(heading.basis(ReportPart::Scheduler.basis(report)))
        .brief_top(WORST_RANKS, "dearest")
        .left("rank", |it| id_cell(it.rank))
        .left("CPU taken by", |it| preemptor(&it.scheduler))
        .detail_if(!is_queued)
        .right("run queue", |it| figures(it).run_queue)
        .detail_if(!is_queued)
        .right("throttled", |it| figures(it).throttled)
        .detail_if(!matters(|it| it.throttled))
        .right("switches", |it| figures(it).switches)
        .right("migrations", |it| figures(it).migrations)
        .right("interrupts", |it| figures(it).interrupts)
        .detail_if(!matters(|it| it.interrupts))
        .right("faults", |it| figures(it).minor_faults)
        .right("major", |it| figures(it).major_faults)
        .into()
}

fn files(report: &Report) -> Block {
    let figures = |rank: &Rank| FileIoFigures::of(&rank.file_io);
    TableBuilder::new(worst_first(report, |it| it.file_io.time_s))
        .heading(Heading::new(
            "File I/O of the ranks that spend the most on it",
        ))
        .brief_if(|it| it.file_io.time_s > LEAST_BRIEF * report.elapsed_s)
        .brief_first(WORST_RANKS)
        .left("rank", |it| id_cell(it.rank))
        .right("time", |it| figures(it).time)
        .right("read", |it| figures(it).read)
        .right("written", |it| figures(it).written)
        .right("from storage", |it| figures(it).from_storage)
        .right("to storage", |it| figures(it).to_storage)
        .into()
}

fn memory(report: &Report) -> Block {
    let figures = |rank: &Rank| FootprintFigures::of(&rank.memory);
    let mut ranks = worst_first(report, |it| it.memory.peak_bytes.unwrap_or(0) as f64);
    ranks.retain(|it| it.memory.peak_bytes.is_some());
    let has_swapped = ranks.iter().any(|it| it.memory.swapped_bytes > Some(0));
    TableBuilder::new(ranks)
        .heading(Heading::new("Memory of the ranks that have the most"))
        .brief_first(WORST_RANKS)
        .left("rank", |it| id_cell(it.rank))
        .right("high-water mark", |it| figures(it).peak)
        .right("growth", |it| figures(it).growth)
        .right("swapped out", |it| figures(it).swapped)
        .only_if(has_swapped)
        .right("waiting for that", |it| figures(it).swapping)
        .only_if(has_swapped)
        .into()
}

fn transport(network: &Network) -> Block {
    let describe = |transport: &&str| match *transport {
        "shared_memory" => "shared memory",
        "tcp" => "TCP",
        _ => "RDMA",
    };
    let transports = Vec::from_iter(network.transports.iter().map(describe)).join(" and ");
    let rdma = if network.transports.contains(&"rdma") {
        " RDMA traffic bypasses the kernel's tracepoints, so it is not measured here."
    } else {
        ""
    };
    Block::labelled(Tone::Normal, "Transport: ", format!("{transports}.{rdma}"))
}

fn peer(connection: &Connection) -> String {
    let rank = connection.peer.map(|it| format!("rank {it}"));
    let place = if connection.within_host {
        " (this host)"
    } else {
        ""
    };
    rank.unwrap_or_else(|| connection.remote.clone()) + place
}

fn connections(report: &Report) -> Block {
    let figures = |it: &Connection| ConnectionFigures::of(report, it);
    let heading = Heading::new("TCP connections").level(HeadingLevel::Minor);
    TableBuilder::new(report.network.known_connections())
        .heading(heading.basis_as_detail(ReportPart::Network.basis(report)))
        .brief_if(|_| report.network.transports.contains(&"tcp"))
        .brief_top(BRIEF_ROWS, "dearest")
        .left("of", |it| format!("rank {}", it.rank))
        .left("to", |it| peer(it))
        .right("sent", |it| figures(it).sent)
        .right("received", |it| figures(it).received)
        .right("retransmitted", |it| figures(it).retransmissions)
        .right("round trip", |it| figures(it).round_trip)
        .right("blocked", |it| figures(it).blocked)
        .into()
}
