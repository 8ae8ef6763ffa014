//! The ranks that a call names through a topology or a group. The recorder lists them; for the probes they are
//! read from the rank's memory afterwards.

use kpx_common::calls::Partner;
use kpx_common::events::slot;
use kpx_records::calls::Argument;
use rustc_hash::FxHashMap;

use super::communicator_reader::ask;
use super::communicators::Communicators;
use super::invocation::Invocation;
use super::log::CallLog;
use super::volume;
use crate::collect::code::ProcessCode;
use crate::collect::event::decode;

/// Bounds the tracer's work in an interval.
const MOST_GROUPS: usize = 256;

#[derive(Default)]
struct Reading {
    ranks: Option<Vec<u32>>,
    is_fresh: bool,
}

/// By the handles of a group and a window. Frees of groups are not probed, so each is read again in each interval.
#[derive(Default)]
pub struct GroupReadings(FxHashMap<[u64; 2], Reading>);

impl GroupReadings {
    pub fn end_interval(&mut self) {
        self.0.retain(|_, it| std::mem::take(&mut it.is_fresh));
    }

    fn ranks(&mut self, handles @ [group, window]: [u64; 2], code: &ProcessCode) -> Option<&[u32]> {
        (self.0.len() < MOST_GROUPS || self.0.contains_key(&handles)).then_some(())?;
        let reading = self.0.entry(handles).or_default();
        if !std::mem::replace(&mut reading.is_fresh, true) {
            // The rank may have ended since the call.
            reading.ranks =
                ask(code, |it| it.ranks_in_window(group, window)).or(reading.ranks.take());
        }
        reading.ranks.as_deref()
    }

    /// Logs nothing if they are not known.
    pub fn log_partners(
        &mut self,
        call: &Invocation,
        communicators: &mut Communicators,
        code: &ProcessCode,
        log: &mut CallLog,
    ) -> Option<()> {
        let add = |it| log.add_partner(it);
        if call.volume.is_some() {
            call.array(slot::PARTNERS)
                .chunks_exact(size_of::<Partner>())
                .map(decode)
                .for_each(add);
        } else if let Some(group) = call.handle(Argument::Group) {
            let ranks = self.ranks([group, call.object()?], code)?.iter();
            ranks
                .map(|&it| Partner::in_group(it as i32))
                .chain([Partner::END])
                .for_each(add);
        } else if !call.call.is_among_neighbours() {
            [volume::own_block(call)?, Partner::END]
                .into_iter()
                .for_each(add);
        } else {
            let [sources, destinations] =
                communicators.neighbour_ranks(call.handle(Argument::Comm)?, code)?;
            let block = |is_source, place| volume::of_neighbour(call, is_source, place);
            Partner::among_neighbours([sources, destinations], block)
                .chain([Partner::END])
                .for_each(add);
        }
        Some(())
    }
}
