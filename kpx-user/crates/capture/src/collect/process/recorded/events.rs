//! Takes the single calls from a recorder's rings, in the order of their times.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bytemuck::Zeroable;
use kpx_common::calls::Volume;
use kpx_common::events::{self, SideBytes, UNKNOWN_BYTES};
use kpx_common::handles::Shape;
use kpx_common::recorder::Slot;
use kpx_common::recorder::ring::{ARRAY_WORDS, CpuReading, Enter, Exit, Header, WORDS, kind};
use kpx_common::recorder::table::FUNCTIONS;
use kpx_records::calls::ProbeId;
use kpx_records::prefetch;
use kpx_records::{CallGap, mark};

use super::Recorded;
use super::cpu_readings::{COST_IN_CALLS, CpuReadings};
use crate::collect::event::monotonic_ns;
use crate::collect::mpi::OpenCall;
use crate::collect::process::{PcontrolUse, WatchedProcess};
use crate::collect::thread::WatchedThread;
use crate::collect::time_account::CostSource;
use crate::collect::writer::RecordWriter;
use crate::probes::costs::CallCost;
use crate::recorder::clock::TickClock;
use crate::recorder::timing::RecorderCosts;

const AHEAD_WORDS: usize = 128;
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
    cpu: CpuReadings,
    last_function: u16,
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

    /// The next record, and whatever follows it up to the type's length.
    #[inline(always)]
    fn peek<T: bytemuck::Pod, const COUNT: usize>(&self, slot: &Slot) -> T {
        let words = &slot.ring.words[self.read as usize % WORDS..][..COUNT];
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&std::array::from_fn::<u64, COUNT, _>(
            |place| words[place].load(Relaxed),
        )))
    }

    #[inline(always)]
    fn header(&self, slot: &Slot) -> Option<Header> {
        // The words are in the cache of the rank's CPU.
        prefetch(&slot.ring.words[self.read as usize % WORDS + AHEAD_WORDS..][..16]);
        (self.read != self.written).then(|| self.peek::<_, 2>(slot))
    }

    fn array(&self, slot: &Slot, header: &Header, to: &mut Vec<u8>) {
        let bytes = array_bytes(header);
        let words = &slot.ring.words[self.read as usize % WORDS + 2..][..bytes.div_ceil(8)];
        to.clear();
        to.extend(words.iter().flat_map(|it| it.load(Relaxed).to_ne_bytes()));
        to.truncate(bytes);
    }

    /// The next record and its time; 0 for an array, which belongs to the record after it.
    #[inline(always)]
    fn next(&self, slot: &Slot, clock: &TickClock) -> Option<(u64, Header)> {
        let header = self.header(slot)?;
        let time_ns = if is_array(&header) {
            0
        } else {
            clock.time_ns(header.ticks)
        };
        Some((
            if time_ns > clock.now_ns() + FURTHEST_AHEAD_NS {
                clock.now_ns()
            } else {
                time_ns
            },
            header,
        ))
    }

    #[cold]
    fn take_cpu_reading(
        &mut self,
        slot: &Slot,
        time_ns: u64,
        (costs, event_counts): (&RecorderCosts, &mut [u32; FUNCTIONS]),
        thread: &mut WatchedThread,
    ) {
        let reading = self.peek::<CpuReading, { size_of::<CpuReading>() / 8 }>(slot);
        if let Some(absence) = self
            .cpu
            .take(time_ns, reading)
            .filter(|it| thread.account.was_blind_since(it.from_ns))
        {
            thread.timeline.replace_absences(absence);
        }
        let count = &mut event_counts[usize::from(self.last_function)];
        *count = count.saturating_add(COST_IN_CALLS);
        thread.account.owe(
            CostSource::Probe,
            u64::from(COST_IN_CALLS) * costs.collector as u64,
        );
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
    /// The ring whose record comes first, and the time at which another's does.
    fn earliest(&self) -> Option<(usize, u64)> {
        let heads = (0..self.rings.len()).filter_map(|place| {
            Some((
                self.rings[place]
                    .next(self.memory.slot(place), &self.clock)?
                    .0,
                place,
            ))
        });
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

/// What ends a run of one thread's records, as it concerns the whole process.
enum Interruption {
    Mark(mark::Kind, u64),
    Pcontrol { level: i32, time_ns: u64 },
    WorldRank(u32, Shape),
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
        while let Some((place, others_ns)) = self.recorded.as_ref().and_then(|it| it.earliest()) {
            let before = most;
            match self.take_run(place, until_ns.min(others_ns), &mut most, out) {
                Some(Interruption::Mark(kind, time_ns)) => self.mark(kind, time_ns, out),
                Some(Interruption::Pcontrol { level, time_ns }) => {
                    self.follow_pcontrol_within_limit(level, time_ns, pcontrol, out);
                }
                Some(Interruption::WorldRank(rank, shape)) => {
                    self.learn_world_rank(rank, shape, out)
                }
                None if most == before => break,
                None => {}
            }
        }
        self.recorded.iter_mut().for_each(|it| it.release());
        most == 0
    }

    /// The tid of the thread that has written a ring's next record. A record that can have none is dropped.
    fn meet_writer(
        &mut self,
        place: usize,
        until_ns: u64,
        out: &mut RecordWriter,
    ) -> Option<(u32, Option<u32>)> {
        let (pid, recorded) = (self.record.pid, self.recorded.as_mut()?);
        let (time_ns, header) = recorded.rings[place]
            .next(recorded.memory.slot(place), &recorded.clock)
            .filter(|it| it.0 <= until_ns)?;
        let tid = recorded.tracers_tid(pid, header.tid);
        if let Some(tid) =
            tid.filter(|it| !self.threads.contains_key(it) && recorded.met.len() < MOST_MET_THREADS)
        {
            recorded.met.push(tid);
            let time_ns = if time_ns == 0 {
                recorded.clock.now_ns().min(until_ns)
            } else {
                time_ns
            };
            self.meet_thread(
                &events::Header {
                    pid,
                    tid,
                    time_ns,
                    ..Zeroable::zeroed()
                },
                out,
            );
        }
        Some((header.tid, tid))
    }

    /// Takes a ring's records for as long as they are of one thread.
    fn take_run(
        &mut self,
        place: usize,
        until_ns: u64,
        most: &mut usize,
        out: &mut RecordWriter,
    ) -> Option<Interruption> {
        let (own_tid, tid) = self.meet_writer(place, until_ns, out)?;
        let recorded = &mut **self.recorded.as_mut()?;
        let (cost, mut thread) = (
            recorded.cost(),
            tid.and_then(|it| self.threads.get_mut(&it)),
        );
        let (ring, slot) = (&mut recorded.rings[place], recorded.memory.slot(place));
        let (calls, code) = (&mut self.calls, &mut self.code);
        let mut interruption = None;
        while interruption.is_none()
            && *most > 0
            && let Some((time_ns, header)) = ring.next(slot, &recorded.clock)
            && time_ns <= until_ns
            && header.tid == own_tid
        {
            let subject = header.subject % FUNCTIONS as u16;
            let event = events::Header {
                subject,
                detail: ring.calls,
                time_ns,
                ..Zeroable::zeroed()
            };
            match (header.kind, thread.as_deref_mut()) {
                (kind::ENTER, Some(thread)) => {
                    let record = ring.peek::<Enter, { size_of::<Enter>() / 8 }>(slot);
                    let count = &mut recorded.event_counts[usize::from(subject)];
                    (*count, recorded.has_had_events) = (count.saturating_add(1), true);
                    ring.calls = ring.calls.wrapping_add(1);
                    interruption = if ProbeId(subject).is_pcontrol() {
                        Some(Interruption::Pcontrol {
                            level: record.arguments[0] as i32,
                            time_ns,
                        })
                    } else {
                        let (location, enter) = (
                            code.recorded_site(record.site, out),
                            entry(
                                &record,
                                events::Header {
                                    detail: ring.calls,
                                    ..event
                                },
                            ),
                        );
                        calls
                            .enter(&enter, location, cost, thread, code, out)
                            .map(|it| Interruption::Mark(it, time_ns))
                    };
                }
                (kind::CPU_READING, Some(thread)) => ring.take_cpu_reading(
                    slot,
                    time_ns,
                    (&recorded.costs, &mut recorded.event_counts),
                    thread,
                ),
                (kind::EXIT, Some(thread)) => {
                    (ring.cpu.last_exit_ns, ring.last_function) = (time_ns, subject);
                    let record = ring.peek::<Exit, { size_of::<Exit>() / 8 }>(slot);
                    if let Some(open) = thread
                        .open
                        .as_mut()
                        .filter(|it| it.enter.header.subject == subject)
                    {
                        let exit = complete(&record, event, open);
                        let rank = calls
                            .first_world_rank(&open.enter, code)
                            .map(|it| Interruption::WorldRank(it, record.shape));
                        interruption = calls
                            .exit(&exit, |_| cost, thread, code, out)
                            .map(|it| Interruption::Mark(it, time_ns))
                            .or(rank);
                        self.is_initialised = true;
                    }
                }
                (kind::ARRAY, Some(thread)) => {
                    let owner = ring
                        .calls
                        .wrapping_add((subject == events::slot::REQUESTS).into());
                    (thread.arrays.for_call(subject, owner).into_iter())
                        .for_each(|it| ring.array(slot, &header, it));
                }
                (kind::MEMBERS, _) => {
                    let mut bytes = Vec::new();
                    ring.array(slot, &header, &mut bytes);
                    calls.tracker.communicators.take_members(&bytes);
                }
                (kind::FULL, _) => {
                    ring.full_since_ns.get_or_insert(time_ns);
                    calls.tracker.lose_track(true);
                    calls.tracker.communicators.lose_track();
                }
                _ => {}
            }
            ring.pass(&header);
            *most -= 1;
        }
        interruption
    }
}

/// The event that a probe would have sent, but for the sizes and the shape, which come with the exit.
#[inline(always)]
fn entry(record: &Enter, header: events::Header) -> events::Enter {
    events::Enter {
        header,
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

/// Adds those to the open call, and returns its exit. The fields that the record lacks are ones that the call has not.
#[inline(always)]
fn complete(record: &Exit, header: events::Header, open: &mut OpenCall) -> events::Exit {
    let known = |bytes| Some(bytes).filter(|&it| it != UNKNOWN_BYTES);
    open.volume = Some(Volume {
        sent: known(record.sent),
        received: known(record.received),
    });
    open.enter.shape = record.shape;

    events::Exit {
        header,
        handle: record.handle,
        flag: record.flag,
        index: record.index,
        result: record.result,
        has_status: (usize::from(record.header.words) * 8 > offset_of!(Exit, status)).into(),
        status: record.status,
    }
}
