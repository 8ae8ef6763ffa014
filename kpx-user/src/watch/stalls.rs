//! Follows a job on this host from its last sign of progress to an alarm.
//!
//! Samples only raise the suspicion. `stuck`'s look then leaves a hardware breakpoint where each blocked
//! call returns to, so the note that none has returned is no guess.

use std::fs::File;
use std::time::{Duration, SystemTime};

use kpx_analysis::stall::{self, QUIET_SHARE, Stall};
use kpx_capture::collect::monotonic_ns;
use kpx_capture::collect::sampler::JobSampler;
use kpx_capture::inspect::{self, PendingReturns, RankInspector};
use kpx_capture::job::discovery::ProcessTree;
use kpx_records::observation::{StallNote, State};

use super::folder::{JobFolder, unix_s};

const LOOK: Duration = Duration::from_millis(200);
/// A quiet job that proved healthy is looked at ever less often, down to this many times the patience.
const LONGEST_PAUSE: f64 = 10.0;

struct Suspicion {
    note: StallNote,
    file: Option<File>,
    returns: PendingReturns,
    /// Some of the ranks are not held by a call, so only samples can show that they go on.
    needs_quiet: bool,
    quiet_since_ns: u64,
}

pub struct StallDetector {
    patience: Duration,
    host: String,
    suspicion: Option<Suspicion>,
    /// When the ranks were last found healthy.
    cleared_ns: u64,
    pub stall: Option<Stall>,
}

impl StallDetector {
    pub fn new(patience: Duration, host: String) -> Self {
        Self {
            patience,
            host,
            suspicion: None,
            cleared_ns: 0,
            stall: None,
        }
    }

    pub fn waiting_ranks(&self) -> usize {
        self.suspicion
            .as_ref()
            .map_or(0, |it| stall::waiting_ranks(&it.note))
    }

    /// For each tick.
    pub fn review(&mut self, sampler: &mut JobSampler, folder: Option<&JobFolder>) {
        let has_gone_on = |it: &mut Suspicion| {
            it.returns.has_any_returned()
                || it.needs_quiet && it.quiet_since_ns != sampler.quiet_since_ns
        };
        if self.suspicion.take_if(has_gone_on).is_some() {
            (self.cleared_ns, self.stall) = (monotonic_ns(), None);
            folder.into_iter().for_each(JobFolder::remove_note);
        }
        let pids = sampler.pids();
        // A job that is killed keeps its note.
        let has_ended = |it: &mut Suspicion| {
            it.note
                .ranks
                .iter()
                .any(|it| !pids.contains(&(it.0.pid as u32)))
        };
        if self.suspicion.take_if(has_ended).is_some() {
            (self.cleared_ns, self.stall) = (monotonic_ns(), None);
        }
        if self.suspicion.is_none() && self.is_due(sampler) {
            self.suspicion = self.inspect(sampler, &pids, folder);
            self.cleared_ns = monotonic_ns();
        }
        let Some(Suspicion { note, file, .. }) = &mut self.suspicion else {
            return;
        };
        let now = SystemTime::now();
        note.to_s = unix_s(now);
        file.iter().for_each(|it| drop(it.set_modified(now)));
        if sampler.allows_one_off_work() || note.world_ranks == Some(note.ranks.len() as u32) {
            let mut notes = folder.map(JobFolder::other_hosts_notes).unwrap_or_default();
            notes.retain(|it| it.to_s > note.to_s - 3.0 * self.patience.as_secs_f64());
            notes.push(note.clone());
            self.stall = stall::find(&notes);
        }
    }

    fn is_due(&self, sampler: &JobSampler) -> bool {
        let (patience_ns, quiet_ns) = (self.patience.as_nanos() as f64, sampler.quiet_since_ns);
        let healthy_ns = self.cleared_ns.saturating_sub(quiet_ns) as f64;
        let pause_ns = healthy_ns.clamp(QUIET_SHARE * patience_ns, LONGEST_PAUSE * patience_ns);
        monotonic_ns().saturating_sub(quiet_ns.max(self.cleared_ns)) as f64 >= pause_ns
            && sampler.allows_one_off_work()
    }

    fn inspect(
        &self,
        sampler: &mut JobSampler,
        pids: &[u32],
        folder: Option<&JobFolder>,
    ) -> Option<Suspicion> {
        let (mut seen, returns) = sampler.inspect(|| {
            let ranks = RankInspector::among(pids, &ProcessTree::read().ok()?).ok()?;
            inspect::observe_and_follow(&ranks, LOOK)
                .ok()
                .filter(|it| stall::is_noteworthy(&it.0))
        })?;
        let (now_s, quiet_since_ns) = (unix_s(SystemTime::now()), sampler.quiet_since_ns);
        let needs_quiet = seen.iter().any(|it| it.state != State::Blocked);
        seen.iter_mut()
            .for_each(|it| it.host = Some(self.host.clone()));
        let note = StallNote {
            quiet_s: now_s - (monotonic_ns() - quiet_since_ns) as f64 / 1e9,
            from_s: now_s,
            to_s: now_s,
            patience_s: self.patience.as_secs_f64(),
            world_ranks: sampler.world_ranks(),
            ranks: seen
                .iter()
                .map(|it| (it.clone(), it.wait.clone()))
                .collect(),
        };
        let file = folder.and_then(|it| it.write_note(&note).ok());
        Some(Suspicion {
            note,
            file,
            returns,
            needs_quiet,
            quiet_since_ns,
        })
    }
}
