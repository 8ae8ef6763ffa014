//! Takes the single calls from a recorder's rings, in the order of their times.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bytemuck::Zeroable;
use kpx_common::calls::Volume;
use kpx_common::events::{self, SideBytes, UNKNOWN_BYTES};
use kpx_common::handles::Shape;
use kpx_common::recorder::Slot;
use kpx_common::recorder::ring::{ARRAY_WORDS, Enter, Exit, Header, WORDS, kind};
use kpx_common::recorder::table::FUNCTIONS;
use kpx_records::CallGap;
use kpx_records::calls::ProbeId;

use super::Recorded;
use crate::collect::event::monotonic_ns;
use crate::collect::process::{PcontrolUse, WatchedProcess};
use crate::collect::thread::WatchedThread;
use crate::collect::writer::RecordWriter;
use crate::probes::costs::CallCost;

/// A job could make up any number of them.
const MOST_MET_THREADS: usize = 4096;
/// A record that claims a time so far ahead would hold up its ring.
const FURTHEST_AHEAD_NS: u64 = 10_000_000_000;

#[derive(Default)]
pub struct RingReader {
    read: u64,
    /// As of the last look.
    written: u64,
    /// When the ring filled, until it has been emptied.
    full_since_ns: Option<u64>,
    /// The tracker has no arrays but of the call with this number.
    calls: u32,
}

impl RingReader {
    pub fn skip_all(&mut self, slot: &Slot) {
        self.written = slot.ring.written.0.load(Acquire);
        (self.read, self.full_since_ns) = (self.written, None);
        slot.ring.read.0.store(self.read, Release);
    }

    pub fn is_dropping(&self) -> bool {
        self.full_since_ns.is_some()
    }

    fn look(&mut self, slot: &Slot) {
        self.written = slot.ring.written.0.load(Acquire);
        if self.written.wrapping_sub(self.read) > WORDS as u64 {
            self.skip_all(slot);
        }
    }

    /// Copies the next record's first words. Those that it does not have stay as they are.
    #[inline]
    fn copy(&self, slot: &Slot, skipped: usize, to: &mut [u64]) {
        let from = &slot.ring.words[self.read as usize % WORDS + skipped..];
        to.iter_mut()
            .zip(from)
            .for_each(|(to, from)| *to = from.load(Relaxed));
    }

    #[inline]
    fn header(&self, slot: &Slot) -> Option<Header> {
        let mut words = [0; 2];
        (self.read != self.written).then(|| self.copy(slot, 0, &mut words))?;
        Some(bytemuck::cast(words))
    }

    #[inline]
    fn record<T: bytemuck::Pod>(&self, slot: &Slot, header: &Header) -> T {
        let mut record = T::zeroed();
        let words: &mut [u64] = bytemuck::cast_slice_mut(bytemuck::bytes_of_mut(&mut record));
        let length = words.len().min(header.words.into());
        self.copy(slot, 0, &mut words[..length]);
        record
    }

    fn array(&self, slot: &Slot, header: &Header, to: &mut Vec<u8>) {
        let bytes = array_bytes(header);
        let words = &slot.ring.words[self.read as usize % WORDS + 2..][..bytes.div_ceil(8)];
        to.clear();
        to.extend(words.iter().flat_map(|it| it.load(Relaxed).to_ne_bytes()));
        to.truncate(bytes);
    }

    #[inline]
    fn pass(&mut self, header: &Header) {
        let words = u64::from(header.words.max(2)) + array_bytes(header).div_ceil(8) as u64;
        self.read = self
            .read
            .wrapping_add(words.min(self.written.wrapping_sub(self.read)));
    }
}

#[inline]
fn is_array(header: &Header) -> bool {
    matches!(header.kind, kind::ARRAY | kind::MEMBERS)
}

#[inline]
fn array_bytes(header: &Header) -> usize {
    if is_array(header) {
        header.ticks.min(8 * ARRAY_WORDS as u64) as usize
    } else {
        0
    }
}

impl Recorded {
    /// The ring's next record and its time; 0 for an array, which belongs to the record after it.
    #[inline]
    fn next(&self, place: usize) -> Option<(u64, Header)> {
        let header = self.rings[place].header(self.memory.slot(place))?;
        let time_ns = if is_array(&header) {
            0
        } else {
            self.clock.time_ns(header.ticks)
        };
        let now_ns = self.clock.now_ns();
        Some((
            if time_ns > now_ns + FURTHEST_AHEAD_NS {
                now_ns
            } else {
                time_ns
            },
            header,
        ))
    }

    /// The ring whose record comes first, and the time at which another's does.
    fn earliest(&self) -> Option<(usize, u64)> {
        let heads = (0..self.rings.len()).filter_map(|place| Some((self.next(place)?.0, place)));
        let (_, first) = heads.clone().min()?;
        Some((
            first,
            heads
                .filter(|it| it.1 != first)
                .map(|it| it.0)
                .min()
                .unwrap_or(u64::MAX),
        ))
    }

    /// Gives the threads their room back. One whose ring was full goes on with events from here.
    fn release(&mut self) {
        for (place, ring) in self.rings.iter_mut().enumerate() {
            let position = &self.memory.slot(place).ring.read.0;
            if position.load(Relaxed) != ring.read {
                position.store(ring.read, Release);
            }
            if let Some(from_ns) = ring.full_since_ns.take_if(|_| ring.read == ring.written) {
                self.dropped = Some(
                    CallGap {
                        from_ns,
                        to_ns: monotonic_ns(),
                    }
                    .hull(self.dropped),
                );
            }
        }
    }

    fn cost(&self) -> CallCost {
        CallCost {
            inside_ns: self.costs.clock as u32,
            outside_ns: (self.costs.with_events - self.costs.clock) as u32,
        }
    }
}

impl WatchedProcess {
    /// Takes up to `most` records from up to a time. Returns whether there are more.
    pub fn take_recorded(
        &mut self,
        until_ns: u64,
        mut most: usize,
        pcontrol: &mut PcontrolUse,
        out: &mut RecordWriter,
    ) -> bool {
        let Some(recorded) = &mut self.recorded else {
            return false;
        };
        (recorded.rings.iter_mut().enumerate())
            .for_each(|(place, it)| it.look(recorded.memory.slot(place)));
        'rings: while let Some((place, others_ns)) =
            self.recorded.as_ref().and_then(|it| it.earliest())
        {
            while let Some((time_ns, header)) =
                (self.recorded.as_ref().and_then(|it| it.next(place)))
                    .filter(|it| it.0 <= others_ns)
            {
                if time_ns > until_ns || most == 0 {
                    break 'rings;
                }
                self.take_record(place, (time_ns, &header), pcontrol, out);
                self.recorded
                    .iter_mut()
                    .for_each(|it| it.rings[place].pass(&header));
                most -= 1;
            }
        }
        self.recorded.iter_mut().for_each(|it| it.release());
        most == 0
    }

    #[inline]
    fn take_record(
        &mut self,
        place: usize,
        (time_ns, header): (u64, &Header),
        pcontrol: &mut PcontrolUse,
        out: &mut RecordWriter,
    ) -> Option<()> {
        let (pid, recorded) = (self.record.pid, self.recorded.as_mut()?);
        let tid = recorded.tracers_tid(pid, header.tid)?;
        let number = recorded.rings[place].calls;
        let event = events::Header {
            kind: 0,
            subject: header.subject % FUNCTIONS as u16,
            detail: number,
            pid,
            tid,
            time_ns,
        };
        let Some(thread) = self.threads.get_mut(&tid) else {
            (recorded.met.len() < MOST_MET_THREADS).then(|| recorded.met.push(tid))?;
            self.meet_thread(
                &events::Header {
                    time_ns: time_ns.max(self.forked_ns),
                    ..event
                },
                out,
            );
            return self.take_record(place, (time_ns, header), pcontrol, out);
        };
        let (ring, slot) = (&recorded.rings[place], recorded.memory.slot(place));
        let (calls, code) = (&mut self.calls, &mut self.code);
        let mark = match header.kind {
            kind::ENTER => {
                let record: Enter = ring.record(slot, header);
                let enter = entry(
                    &record,
                    events::Header {
                        detail: number.wrapping_add(1),
                        ..event
                    },
                );
                recorded.rings[place].calls = enter.header.detail;
                let count = &mut recorded.event_counts[usize::from(event.subject)];
                *count = count.saturating_add(1);
                recorded.has_had_events = true;
                if ProbeId(event.subject).is_pcontrol() {
                    return self.follow_pcontrol(&enter, pcontrol, out).then_some(());
                }
                let location = code.recorded_site(record.site, out);
                calls.enter(&enter, location, recorded.cost(), thread, code, out)
            }
            kind::EXIT => {
                let record: Exit = ring.record(slot, header);
                let (cost, has_status) = (
                    recorded.cost(),
                    usize::from(header.words) * 8 > offset_of!(Exit, status),
                );
                let exit = complete(&record, event, has_status, thread)?;
                let rank = calls.first_world_rank(&thread.open.as_ref()?.enter, code);
                let mark = calls.exit(&exit, |_| cost, thread, code, out);
                self.is_initialised = true;
                rank.into_iter()
                    .for_each(|it| self.learn_world_rank(it, record.shape, out));
                mark
            }
            kind::ARRAY => {
                let owner = number.wrapping_add((header.subject == events::slot::REQUESTS).into());
                ring.array(slot, header, thread.arrays.for_call(header.subject, owner)?);
                None
            }
            kind::MEMBERS => {
                let mut bytes = Vec::new();
                ring.array(slot, header, &mut bytes);
                calls.tracker.communicators.take_members(&bytes);
                None
            }
            kind::FULL => {
                recorded.rings[place].full_since_ns.get_or_insert(time_ns);
                calls.tracker.lose_track(true);
                calls.tracker.communicators.lose_track();
                None
            }
            _ => None,
        };
        self.mark(mark?, time_ns, out);
        Some(())
    }
}

/// The event that a probe would have sent, but for the sizes and the shape, which come with the exit.
#[inline]
fn entry(record: &Enter, header: events::Header) -> events::Enter {
    events::Enter {
        header,
        return_address: record.site[0],
        stack_pointer: record.stack_pointer,
        handle_in: record.handle_in,
        sides: [SideBytes {
            bytes: UNKNOWN_BYTES,
            own: UNKNOWN_BYTES,
        }; 2],
        shape: Shape::UNKNOWN,
        timed: 1,
        arguments: record.arguments,
        ..Zeroable::zeroed()
    }
}

/// Adds those to the thread's open call, and returns its exit.
#[inline]
fn complete(
    record: &Exit,
    header: events::Header,
    has_status: bool,
    thread: &mut WatchedThread,
) -> Option<events::Exit> {
    let open = thread
        .open
        .as_mut()
        .filter(|it| it.enter.header.subject == header.subject)?;
    let known = |bytes| Some(bytes).filter(|&it| it != UNKNOWN_BYTES);
    open.volume = Some(Volume {
        sent: known(record.sent),
        received: known(record.received),
    });
    open.enter.shape = record.shape;
    Some(events::Exit {
        header,
        handle: record.handle,
        flag: record.flag,
        index: record.index,
        result: record.result,
        has_status: has_status.into(),
        status: record.status,
    })
}
