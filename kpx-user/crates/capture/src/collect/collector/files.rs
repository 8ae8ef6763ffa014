//! Places the system calls' tracepoint while the job uses files.

use log::info;

use super::Collector;
use crate::collect::event::monotonic_ns;
use crate::probes::loader::Probes;

impl Collector {
    pub(super) fn review_file_calls(&mut self) {
        let is_wanted =
            self.header.budget.is_none() || self.table.file_demand.is_wanted(monotonic_ns());
        if let Some(probes) = &mut self.control.probes
            && std::mem::replace(&mut probes.wants_file_calls, is_wanted) != is_wanted
        {
            info!(
                "{}",
                match is_wanted {
                    true => "file calls are counted, as the job may use files",
                    false => "file calls are only sampled, as the job has stopped using files",
                }
            );
            self.sync_tracepoints();
        }
    }

    pub(super) fn sync_tracepoints(&mut self) {
        self.control.sync_tracepoints(&mut self.out);
        self.note_file_counting(
            (self.control.probes.as_ref()).is_some_and(Probes::count_file_calls),
        );
    }

    pub(super) fn note_file_counting(&mut self, is_on: bool) {
        if std::mem::replace(&mut self.table.counts_file_calls, is_on) != is_on {
            (self.table.iter_mut()).for_each(|it| it.scheduling.files.set_probed(is_on));
        }
    }
}
