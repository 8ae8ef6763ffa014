//! Takes events from the rings in turn, and hands each to whom it concerns.

use kpx_common::events::{Header, kind};

use super::budget_meter::BudgetMeter;
use super::event;
use super::kernel_events::KernelEvents;
use super::probe_control::ProbeControl;
use super::process_table::ProcessTable;
use super::scanner::{LibraryScanner, note_hazards};
use super::writer::RecordWriter;
use crate::lease;
use crate::recorder::clock::TickClock;
use crate::runtimes::screening::Hazard;

/// Events taken from one ring before the others, and the governor, get their turn. They are few, so
/// that a collector that has fallen behind sheds where the allowance ends, not where the backlog does.
const TURN_EVENTS: usize = 1_000;

/// The same for a recorder, whose calls take less time.
const TURN_RECORDS: usize = 8_000;

pub struct EventPump {
    pub kernel: KernelEvents,
    pub clock: TickClock,
    /// Events after this are not taken.
    pub end_ns: u64,
}

impl EventPump {
    pub fn new(kernel: KernelEvents, clock: TickClock) -> Self {
        Self {
            kernel,
            clock,
            end_ns: u64::MAX,
        }
    }

    /// Returns whether a ring has more.
    pub fn take_turn(
        &mut self,
        (table, scanner): (&mut ProcessTable, &mut LibraryScanner),
        control: &mut ProbeControl,
        meter: &mut BudgetMeter,
        out: &mut RecordWriter,
    ) -> bool {
        let more = self.kernel.take(TURN_EVENTS, |bytes| {
            let header: Header = event::decode(bytes);
            if header.time_ns <= self.end_ns {
                scanner.prepare_for((&header, bytes), table, out);
                table.take_recorded(header.pid, lease::observed(header.time_ns), usize::MAX, out);
                route(&header, bytes, table, control, meter, out);
            }
        });
        // The kernel has no earlier event left, so the recorders' calls up to the turn's start are next.
        let until_ns = lease::observed(self.clock.now_ns().min(self.end_ns));
        more || table.recorded_pids().into_iter().fold(false, |more, pid| {
            if let Some(process) = table.get_mut(pid).filter(|it| it.is_stale()) {
                scanner.examine(process, out);
            }
            more | table.take_recorded(pid, until_ns, TURN_RECORDS, out)
        })
    }
}

fn route(
    header: &Header,
    bytes: &[u8],
    table: &mut ProcessTable,
    control: &mut ProbeControl,
    meter: &mut BudgetMeter,
    out: &mut RecordWriter,
) {
    let Header { pid, time_ns, .. } = *header;
    if header.kind == kind::THREAD_START && pid == header.tid && !table.contains(pid) {
        table.add_child(header, &control.shedding, out);
    }
    // The new program may be one that the old one's links would harm.
    control.probes_stale |=
        header.kind == kind::EXEC && table.get_mut(pid).is_some_and(|it| it.target.has_probes());
    if let Some((function, cost_ns)) = table.take_event(header, bytes, out) {
        meter.charge(function, cost_ns);
    }
    control.probes_stale |= match header.kind {
        kind::STRAY => control.links.note_stray(header.subject),
        kind::OUTSIDER => control.links.stop_sharing(),
        kind::ERROR_HANDLER => table.get_mut(pid).is_some_and(|process| {
            note_hazards(
                process,
                vec![Hazard::everywhere("it made an MPI error handler")],
            );
            process.write_record(out);
            true
        }),
        kind::PROCESS_END if table.contains(pid) => {
            let status = (bytes.len() > size_of::<Header>()).then_some(header.detail as i32);
            table.end(pid, status, time_ns, &mut control.probes, out)
        }
        _ => false,
    };
}
