//! A first pass over a recording, for what the merge has to know in advance.

use std::collections::BTreeSet;
use std::io::Read;

use anyhow::Result;

use super::clocks::{SyncSpan, signed};
use crate::reader::Reader;
use crate::{Calls, Clock, Content, Header, Outcome};

/// `Record`'s fields for processes, communicators, coverage, calls, progress and clocks.
const FIELDS: [u32; 6] = [2, 10, 12, 13, 15, 21];
/// No rank leaves these before all have entered, given data.
const SYNCHRONISING: [&str; 4] = [
    "MPI_Barrier",
    "MPI_Allreduce",
    "MPI_Allgather",
    "MPI_Alltoall",
];
/// Too few for a ring to have dropped any.
const FIRST_SYNC_SPANS: usize = 256;
const MOST_SYNC_SPANS: usize = 1 << 20;

#[derive(Default)]
pub struct Prescan {
    pub header: Header,
    pub clocks: Vec<Clock>,
    pub ranks: BTreeSet<u32>,
    /// Of one thread of one rank.
    pub sync_spans: Vec<SyncSpan>,
    /// Up to here every one since the start of the run has been seen, as far as the governor goes.
    shed_from_ns: Option<u64>,
    pub end_ns: u64,
    pub has_calls: bool,
}

impl Prescan {
    pub fn of(source: impl Read) -> Result<Self> {
        let mut reader = Reader::open(source)?;
        reader.wants = |field| FIELDS.contains(&field);
        let mut prescan = Self {
            header: reader.header.clone(),
            end_ns: reader.header.start_ns,
            ..Self::default()
        };
        let (mut world, mut thread) = (None, None);
        while let Some(record) = reader.next_record()? {
            match record {
                Content::Clock(clock) => prescan.clocks.push(clock),
                Content::Process(it) if it.mpi.is_some() => prescan.ranks.extend(it.world_rank),
                Content::Coverage(it) if !it.shed_calls.is_empty() && world.is_some() => {
                    _ = prescan.shed_from_ns.get_or_insert(it.time_ns)
                }
                Content::Progress(it) => prescan.end_ns = it.time_ns,
                Content::Communicator(it) if it.world => {
                    world.get_or_insert((it.process, it.id));
                }
                Content::Calls(calls) => {
                    prescan.has_calls = true;
                    if let Some((process, world)) = world
                        && process == calls.process
                        && *thread.get_or_insert(calls.tid) == calls.tid
                    {
                        prescan.add_sync_spans(&calls, world);
                    }
                }
                _ => {}
            }
        }
        Ok(prescan)
    }

    /// Of a launched run: the first ones, which are the same calls on every host.
    pub fn first_sync_spans(&self) -> &[SyncSpan] {
        let until_ns = if self.header.launched {
            signed(self.shed_from_ns.unwrap_or(u64::MAX))
        } else {
            0
        };
        &self.sync_spans[..self
            .sync_spans
            .iter()
            .take(FIRST_SYNC_SPANS)
            .take_while(|it| it[1] < until_ns)
            .count()]
    }

    fn add_sync_spans(&mut self, calls: &Calls, world: u32) {
        let mut end_ns = calls.start_ns;
        for (row, (gap_ns, duration_ns)) in calls.gap_ns.iter().zip(&calls.duration_ns).enumerate()
        {
            let start_ns = end_ns.saturating_add(*gap_ns);
            end_ns = start_ns.saturating_add(*duration_ns);
            let call = calls
                .call
                .get(row)
                .and_then(|it| (*it as usize).checked_sub(1));
            let name = call
                .and_then(|call| self.header.call_names.get(call))
                .map_or("", String::as_str);
            if calls.communicator.get(row) == Some(&world)
                && calls.outcome.get(row) == Some(&Outcome::Done.into())
                && SYNCHRONISING.contains(&name)
                && (name == "MPI_Barrier" || calls.send_bytes.get(row) > Some(&0))
                && self.sync_spans.len() < MOST_SYNC_SPANS
            {
                self.sync_spans.push([start_ns, end_ns].map(signed));
            }
        }
    }
}
