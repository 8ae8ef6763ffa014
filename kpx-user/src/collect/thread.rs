//! What the collector keeps for one thread.

use super::blocking;
use super::event::decode;
use super::ledger::{Cpu, Instrument, Ledger};
use super::mpi::{Arrays, CallLog, OpenCall};
use crate::probes::calibration::Costs;
use crate::recording::{Samples, ThreadInterval};
use kpx_common::events::{Blocked, Header, Named, kind};
use std::collections::BTreeMap;

pub struct Thread {
    pub ledger: Ledger,
    pub open: Option<OpenCall>,
    pub arrays: Arrays,
    pub log: CallLog,
    /// By leaf frame.
    pub samples: BTreeMap<u32, Samples>,
    /// Whether the stack of its present wait has been looked at.
    pub wait_examined: bool,
    pub has_entered_mpi: bool,
}

impl Thread {
    pub fn new(ledger: Ledger) -> Self {
        Self {
            ledger,
            open: None,
            arrays: Arrays::default(),
            log: CallLog::default(),
            samples: BTreeMap::new(),
            wait_examined: false,
            has_entered_mpi: false,
        }
    }

    /// Takes a scheduler event.
    pub fn schedule(&mut self, header: &Header, bytes: &[u8], costs: &Costs) {
        let (ledger, time_ns) = (&mut self.ledger, header.time_ns);
        match header.kind {
            kind::SWITCH_IN => {
                ledger.switch_in(time_ns);
                ledger.owe(Instrument::Switch, 2 * costs.switch_ns);
            }
            kind::WAKEUP => ledger.wake(time_ns),
            kind::PREEMPTED if header.detail != 0 => ledger.change(time_ns, Cpu::Displaced),
            kind::PREEMPTED => {
                ledger.change(time_ns, Cpu::Runnable(Some(decode::<Named>(bytes).name)))
            }
            // The thread may have moved to another CPU meanwhile.
            kind::DISPLACED if ledger.cpu() == Cpu::Displaced => {
                ledger.change(time_ns, Cpu::Runnable(None))
            }
            kind::BLOCKED => {
                let blocked: Blocked = decode(bytes);
                ledger.change(
                    time_ns,
                    Cpu::Blocked(blocking::wait_of(blocked.syscall, blocked.arguments)),
                );
                self.wait_examined = false;
            }
            _ => {}
        }
    }

    pub fn close(&mut self, tid: u32, time_ns: u64) -> ThreadInterval {
        ThreadInterval {
            tid,
            samples: std::mem::take(&mut self.samples).into_values().collect(),
            ..self.ledger.close(time_ns)
        }
    }

    /// The link through which its present call came.
    pub fn link(&self) -> Option<u16> {
        self.open.as_ref().map(|open| open.enter.link)
    }
}
