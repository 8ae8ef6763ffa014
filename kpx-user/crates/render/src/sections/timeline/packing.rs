//! The data from which the page's script draws the timeline.

use std::collections::BTreeMap;

use kpx_analysis::events::Event;
use kpx_records::absence::Reason;
use kpx_records::calls::{CallId, LinkGroup};
use kpx_records::wording::{self, plain};
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::html::flame::{PackedStacks, whole_name};
use crate::inputs::PageInputs;

/// Events of one kind, by row and then by time: the `gap` from the start of the one before, the `length`,
/// and the fields that `events.js` describes. Like values stand together, which compresses well.
type Columns = BTreeMap<&'static str, Vec<i64>>;

#[derive(Serialize)]
pub struct PackedRow {
    label: String,
    rank: u32,
    /// The percentage of each slice that is in calls.
    busy: Vec<u8>,
}

#[derive(Serialize)]
struct PackedSite {
    call: String,
    caller: String,
    /// As the flame graph names it.
    function: Option<String>,
    collective: bool,
}

/// `events.js` has the same type. Times are in nanoseconds from the window's start.
#[derive(Serialize)]
pub struct PackedRun {
    length: u64,
    pub detail: [i64; 2],
    pub rows: Vec<PackedRow>,
    sites: Vec<PackedSite>,
    texts: Vec<String>,
    events: BTreeMap<&'static str, Columns>,
}

/// Its track, its times and its other fields.
type Unpacked = (u32, [u64; 2], Vec<i64>);

struct Packer<'a> {
    page: &'a PageInputs<'a>,
    /// By track.
    rows: Vec<Option<i64>>,
    run: PackedRun,
    text_numbers: FxHashMap<String, i64>,
}

pub fn pack(page: &PageInputs, has_path: bool) -> PackedRun {
    let mut packer = Packer::new(page);
    packer.add_calls();
    packer.add_waits_and_absences();
    packer.add_samples();
    let (index, end_ns) = (page.event_index, page.timeline.span_ns.end);
    let messages = index
        .messages
        .iter()
        .filter(|it| it.sent_ns < end_ns)
        .filter_map(|it| {
            let fields = vec![packer.rows[it.receiver as usize]?, it.bytes, it.tag.into()];
            Some((it.sender, [it.sent_ns, it.received_ns], fields))
        });
    packer.add(
        "messages",
        &["receiver", "bytes", "tag"],
        messages.collect(),
    );
    let path = index
        .path
        .iter()
        .filter(|it| has_path && it.from_ns < end_ns);
    packer.add(
        "path",
        &[],
        path.map(|it| (it.thread, [it.from_ns, it.to_ns], Vec::new()))
            .collect(),
    );
    let any_track = packer.rows.iter().position(Option::is_some).unwrap_or(0) as u32;
    let unseen = index
        .unseen_ns
        .iter()
        .map(|it| (any_track, [it.start, it.end], Vec::new()));
    packer.add("unseen", &[], unseen.collect());
    packer.run
}

impl<'a> Packer<'a> {
    fn new(page: &'a PageInputs<'a>) -> Self {
        let (timeline, window) = (page.timeline, &page.event_index.window_ns);
        let (mut rows, mut row_of) = (Vec::new(), Vec::new());
        for (track, busy_ns) in page.event_index.tracks.iter().zip(&timeline.busy_ns) {
            row_of.push((!busy_ns.is_empty()).then_some(rows.len() as i64));
            let share = |&it: &f32| (100.0 * f64::from(it) / timeline.slice_ns()).round() as u8;
            rows.extend((!busy_ns.is_empty()).then(|| PackedRow {
                label: match track.is_main {
                    true => format!("rank {}", track.rank),
                    false => format!("tid {}", track.tid),
                },
                rank: track.rank,
                busy: busy_ns.iter().map(share).collect(),
            }));
        }
        let run = PackedRun {
            length: window.end - window.start,
            detail: [timeline.span_ns.start, timeline.span_ns.end]
                .map(|it| it.wrapping_sub(window.start) as i64),
            rows,
            sites: Vec::new(),
            texts: Vec::new(),
            events: BTreeMap::new(),
        };
        Self {
            page,
            rows: row_of,
            run,
            text_numbers: FxHashMap::default(),
        }
    }

    fn text(&mut self, text: String) -> i64 {
        *self.text_numbers.entry(text).or_insert_with_key(|text| {
            self.run.texts.push(text.clone());
            self.run.texts.len() as i64 - 1
        })
    }

    fn add(&mut self, kind: &'static str, fields: &[&'static str], mut events: Vec<Unpacked>) {
        events.sort_unstable();
        let names = Vec::from_iter(["row", "gap", "length"].iter().chain(fields).copied());
        let mut columns = vec![Vec::new(); names.len()];
        let mut last_ns = self.page.event_index.window_ns.start;
        for (track, [from_ns, to_ns], values) in events {
            let Some(row) = self.rows[track as usize] else {
                continue;
            };
            let gap_ns = from_ns.wrapping_sub(std::mem::replace(&mut last_ns, from_ns));
            let first = [row, gap_ns as i64, to_ns.wrapping_sub(from_ns) as i64];
            (columns.iter_mut().zip(first.into_iter().chain(values)))
                .for_each(|(column, it)| column.push(it));
        }
        self.run
            .events
            .insert(kind, names.into_iter().zip(columns).collect());
    }

    fn add_calls(&mut self) {
        let (timeline, catalog) = (self.page.timeline, self.page.event_index.catalog);
        let mut sites = FxHashMap::default();
        let calls = timeline
            .calls
            .iter()
            .filter(|it| it.times_ns[0] < timeline.span_ns.end)
            .map(|it| {
                let site = *sites.entry((it.call, it.location)).or_insert_with(|| {
                    let (name, site) = (catalog.call_name(it.call), catalog.site(it.location));
                    self.run.sites.push(PackedSite {
                        call: plain(name),
                        caller: wording::site(&site),
                        function: site.function.as_deref().map(whole_name),
                        collective: CallId::of_symbol(name)
                            .is_some_and(|it| it.call().group() == LinkGroup::Collective),
                    });
                    self.run.sites.len() as i64 - 1
                });
                let [destination, source] = it.peers.map(|it| it.map_or(-1, i64::from));
                (
                    it.track,
                    it.times_ns,
                    vec![
                        site,
                        destination,
                        source,
                        it.bytes[0],
                        it.bytes[1],
                        it.has_status.into(),
                    ],
                )
            });
        let calls = calls.collect();
        self.add(
            "calls",
            &[
                "site",
                "destination",
                "source",
                "sent",
                "received",
                "status",
            ],
            calls,
        );
    }

    fn add_waits_and_absences(&mut self) {
        let (timeline, tracks) = (self.page.timeline, &self.page.event_index.tracks);
        let waits = timeline
            .waits
            .iter()
            .filter(|it| it.from_ns < timeline.span_ns.end)
            .map(|it| {
                let fields = vec![
                    self.text(it.kind.name().to_owned()),
                    tracks[it.peer as usize].rank.into(),
                ];
                (it.thread, [it.from_ns, it.to_ns], fields)
            });
        let waits = waits.collect();
        self.add("waits", &["kind", "late"], waits);
        let absences = timeline
            .absences
            .iter()
            .filter(|it| it.1.from_ns < timeline.span_ns.end)
            .map(|(track, it)| {
                let is_preempted = matches!(it.reason(), Reason::Preempted | Reason::Tracer);
                (
                    *track,
                    Event::Absence(*track, it).times_ns(),
                    vec![
                        self.text(wording::absence(it)),
                        is_preempted.into(),
                        it.is_sum.into(),
                    ],
                )
            });
        let absences = absences.collect();
        self.add("absences", &["reason", "preempted", "summed"], absences);
    }

    fn add_samples(&mut self) {
        let (flames, tracks) = (self.page.flames, &self.page.event_index.tracks);
        let places = PackedStacks::new((&flames.on_cpu, 1.0), None).places;
        // A sample that stands for several is repeated.
        let mut weights_s = FxHashMap::<_, f64>::default();
        for (it, count) in self.page.timeline.samples() {
            if let Some(&node) = flames.node_of_frame.get(&it.frame) {
                *weights_s
                    .entry((it.track, it.time_ns, places[node]))
                    .or_default() += f64::from(count) * tracks[it.track as usize].sample_period_s;
            }
        }
        let samples = weights_s
            .into_iter()
            .map(|((track, time_ns, node), weight_s)| {
                (
                    track,
                    [time_ns; 2],
                    vec![node as i64, (weight_s * 1e6) as i64],
                )
            });
        self.add("samples", &["node", "weight"], samples.collect());
    }
}
