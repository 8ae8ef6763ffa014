//! The working threads' times, interval after interval, in memory that does not grow with a watched job's length.
//!
//! A time's part depends only on the runtime in which a stack ends, so no other frame and no code is kept.

use kpx_records::{Content, Frame, WATCHED_FRAMES};
use rustc_hash::FxHashSet;

use crate::efficiency::working_times;
use crate::fold::AnalysisState;
use crate::live::is_interval_over;
use crate::ranks::ranks;
use crate::report::Times;

/// A thread without a sample in an interval would seem to have computed all of it.
const SAMPLES_PER_INTERVAL: u64 = 16;

pub struct IntervalTimes {
    pub elapsed_s: f64,
    /// Each rank's.
    pub programs: Vec<String>,
    /// Summed over the working threads, with the kernel's work on files as `io`.
    pub time_s: Times,
}

#[derive(Default)]
pub struct RunningTimes {
    analysis: AnalysisState,
    last_frame: u32,
    /// Those of this interval's waits, which may have begun long ago.
    waiting_frames: FxHashSet<u32>,
}

impl RunningTimes {
    /// Gives the times when a record ends an interval.
    pub fn take(&mut self, record: Content) -> Option<IntervalTimes> {
        match &record {
            Content::Frame(frame) => self.take_frame(*frame),
            Content::Interval(interval) => {
                let blocks = interval.threads.iter().flat_map(|it| &it.blocks);
                self.waiting_frames.extend(blocks.map(|it| it.frame));
                self.analysis.take(record);
            }
            Content::Header(_)
            | Content::Coverage(_)
            | Content::Process(_)
            | Content::Thread(_)
            | Content::Mark(_) => self.analysis.take(record),
            Content::Progress(_) => {
                self.analysis.take(record);
                let period_ns = self.analysis.header.sample_period_ns;
                return is_interval_over(&self.analysis, SAMPLES_PER_INTERVAL * period_ns)
                    .then(|| self.end_interval());
            }
            _ => {}
        }
        None
    }

    fn take_frame(&mut self, frame: Frame) {
        self.last_frame = frame.id;
        if frame.call != 0 || frame.openmp != 0 {
            (self.analysis.catalog).add_frame(Frame { caller: 0, ..frame });
        }
    }

    fn end_interval(&mut self) -> IntervalTimes {
        let (ranks, window) = ranks(&self.analysis);
        let times = IntervalTimes {
            elapsed_s: window.seconds(),
            programs: Vec::from_iter(ranks.iter().map(|it| it.process.record.name.clone())),
            time_s: Times::sum(&working_times(&ranks, &self.analysis.catalog)),
        };
        let waiting = std::mem::take(&mut self.waiting_frames);
        let oldest = self.last_frame.saturating_sub(WATCHED_FRAMES);
        (self.analysis).forget_history(|it| it > oldest || waiting.contains(&it));
        times
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::{Act, Script, milliseconds};

    #[test]
    fn an_interval_has_its_own_times_however_much_is_forgotten() {
        let acts: Vec<Act> = [(); 30]
            .iter()
            .flat_map(|()| [Act::Compute(1, 75), Act::Call("MPI_Barrier", 2, 25)])
            .collect();
        let script = Script {
            ranks: vec![acts; 2],
            is_attach: true,
            window_ms: Some(0),
        };
        let mut running = RunningTimes::default();
        let all = Vec::from_iter(
            script
                .record()
                .into_iter()
                .filter_map(|it| running.take(it)),
        );
        // The first names the programs at once, and has no length.
        assert_eq!((all.len(), all[0].programs.len()), (4, 2));
        for times in &all[1..] {
            let found = [times.elapsed_s, times.time_s.compute, times.time_s.mpi];
            assert_eq!(found.map(milliseconds), [1000, 1500, 500]);
        }
        assert!(running.analysis.phases.bins.is_empty());
    }

    #[test]
    fn only_the_runtimes_recent_frames_and_those_of_waits_are_kept() {
        let mut running = RunningTimes::default();
        running.take(Content::Header(Default::default()));
        let last = 3 * WATCHED_FRAMES;
        for id in 1..=last {
            running.take(Content::Frame(Frame {
                id,
                caller: id - 1,
                call: id % 2,
                ..Frame::default()
            }));
        }
        running.waiting_frames.insert(3);
        running.take(Content::Progress(Default::default()));
        let kept = (1..=last).filter(|&it| running.analysis.catalog.frame(it).is_some());
        let recent = (last - WATCHED_FRAMES + 1..=last).filter(|it| it % 2 == 1);
        assert!(kept.eq([3].into_iter().chain(recent)));
    }
}
