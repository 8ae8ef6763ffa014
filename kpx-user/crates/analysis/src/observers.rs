//! The analyses that follow the wait analysis call by call.

use crate::call_patterns::CallPatternStats;
use crate::replay_trace::builder::ReplayTraceBuilder;
use crate::waits::matching::{OperationId, Operations, Side};
use crate::waits::observer::{Access, CallEnd, CallStart, PostedOperation, ReplayObserver};
use crate::waits::replay::{Replay, ReplayThread, WaitedStep};

#[derive(Clone, Default)]
pub struct ReplayObservers {
    pub patterns: CallPatternStats,
    /// Only for a prediction, since it keeps every call.
    pub trace: Option<Box<ReplayTraceBuilder>>,
}

impl ReplayObservers {
    pub fn for_prediction() -> Self {
        let mut patterns = CallPatternStats::default();
        patterns.sequences.keeps_runs = true;
        Self {
            patterns,
            trace: Some(Box::default()),
        }
    }
}

impl ReplayObserver for ReplayObservers {
    #[inline]
    fn hidden_wildcards(&mut self, count: u32) {
        if let Some(trace) = &mut self.trace {
            trace.hidden_wildcards(count);
        }
    }

    #[inline]
    fn begin_call(&mut self, call: CallStart) {
        if let Some(trace) = &mut self.trace {
            trace.begin_call(call);
        }
    }

    #[inline]
    fn send_bytes(&mut self, bytes: u64) {
        self.patterns.send_bytes(bytes);
    }

    #[inline]
    fn post(&mut self, id: OperationId, operation: PostedOperation) {
        if let Some(trace) = &mut self.trace {
            trace.post(id, operation);
        }
    }

    fn keep_bytes(&mut self, bytes: i64) {
        if let Some(trace) = &mut self.trace {
            trace.keep_bytes(bytes);
        }
    }

    fn access(&mut self, access: Access) {
        if let Some(trace) = &mut self.trace {
            trace.access(access);
        }
    }

    #[inline]
    fn complete(&mut self, id: OperationId, side: Side) {
        if let Some(trace) = &mut self.trace {
            trace.complete(id, side);
        }
    }

    #[inline]
    fn end_call(&mut self, call: &CallEnd) {
        self.patterns.end_call(call);
        if let Some(trace) = &mut self.trace {
            trace.end_call(call);
        }
    }

    fn wants_matches(&self) -> bool {
        self.trace.is_some()
    }

    #[inline]
    fn take_matches(&mut self, operations: &Operations) {
        if let Some(trace) = &mut self.trace {
            trace.take_matches(operations);
        }
    }

    #[inline]
    fn wait(&mut self, waited: WaitedStep) {
        if let Some(trace) = &mut self.trace {
            trace.wait(waited);
        }
    }

    #[inline]
    fn finish(&mut self, replay: &Replay, until_ns: &impl Fn(&ReplayThread) -> u64) {
        self.patterns.finish(replay, until_ns);
        if let Some(trace) = &mut self.trace {
            trace.finish(replay, until_ns);
        }
    }
}
