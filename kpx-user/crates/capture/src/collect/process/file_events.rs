//! Takes one process's events from the system calls' tracepoint.

use kpx_common::events::{Header, decode, kind};
use kpx_common::files::FileCall;
use kpx_records::Frame;
use kpx_records::calls::ProbeId;

use super::WatchedProcess;
use crate::collect::file_demand::FileDemand;
use crate::collect::time_account::CostSource;
use crate::collect::writer::RecordWriter;
use crate::probes::costs::ProbeCosts;

impl WatchedProcess {
    /// For the governor. A launcher and `MPI_Init` read thousands of files, which says nothing of the job's own use.
    pub fn charge_for_files(&self, cost_ns: u64) -> Option<(ProbeId, u64)> {
        let is_start_up = self.hold.is_launcher || self.hold.expects_mpi && !self.is_initialised;
        (!is_start_up).then_some((ProbeId::FILES, cost_ns))
    }

    /// Returns what it has cost the job, with the collector's work.
    pub fn take_file_event(
        &mut self,
        header: &Header,
        bytes: &[u8],
        costs: &ProbeCosts,
        demand: &mut FileDemand,
        out: &mut RecordWriter,
    ) -> u64 {
        let cost_ns = match header.kind {
            kind::FILE_CALL => {
                match self.count_file_call(&decode(bytes), out) {
                    Some(true) => demand.note_use(header.time_ns),
                    _ => demand.note_other_calls(1),
                }
                costs.file_call_ns()
            }
            kind::FILE_NAME => {
                self.scheduling.files.take_name(&decode(bytes), out);
                costs.file_name_ns()
            }
            _ => {
                demand.note_other_calls(header.detail);
                costs.other_system_calls_ns(header.detail)
            }
        };
        self.owe(header.tid, CostSource::Probe, cost_ns);
        match header.kind {
            kind::OTHER_CALLS => cost_ns,
            _ => 2 * cost_ns,
        }
    }

    /// Returns whether it was on a stored file.
    fn count_file_call(&mut self, event: &FileCall, out: &mut RecordWriter) -> Option<bool> {
        let (access, bytes) = self.scheduling.files.counted(event)?;
        // A thread that was too brief to be announced counts for the main one.
        let tid = Some(event.header.tid).filter(|it| self.threads.contains_key(it));
        let thread = self.threads.get_mut(&tid.unwrap_or(self.record.pid))?;
        let frame = match thread
            .open
            .as_ref()
            .filter(|_| tid.is_some() && !access.not_stored)
        {
            Some(open) => {
                let caller = out.frame(Frame {
                    location: open.location,
                    cut_short: true,
                    ..Frame::default()
                });
                out.frame(Frame {
                    caller,
                    call: open.id.number(),
                    ..Frame::default()
                })
            }
            None => self.scheduling.frame_of(event.header.detail),
        };
        thread.add_file_use(access, frame, [1, bytes, 0]);
        Some(!access.not_stored)
    }
}
