//! Numbers that say how far they can be trusted.
//!
//! The report's types keep the shape of the JSON. The modules below read them as figures, and are
//! the only place that decides what is exact.

pub mod calls;
pub mod character;
pub mod compare;
pub mod files;
pub mod jobs;
pub mod memory;
pub mod prediction;
pub mod profile;
pub mod stages;
pub mod system;
pub mod threads;
pub mod time;
pub mod waits;

use crate::report::{Basis, Estimate, Method, Report};

/// An estimate with a larger relative error says less than its lower bound does.
const MOST_ERROR: f64 = 0.5;

/// Other crates can read a figure but not make one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Figure {
    /// Zero, if it is unknown.
    pub value: f64,
    pub unit: Unit,
    pub certainty: Certainty,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Seconds,
    /// One is the whole.
    Share,
    Count,
    Bytes,
    Ratio,
    Money,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Certainty {
    Exact,
    Estimated {
        /// Half the 95% interval, in the figure's unit.
        error: Option<f64>,
    },
    AtLeast,
    AtMost,
    Unknown,
}

const ESTIMATED: Certainty = Certainty::Estimated { error: None };

impl Figure {
    pub fn known(self) -> Option<f64> {
        (self.certainty != Certainty::Unknown).then_some(self.value)
    }

    pub fn is_exact(self) -> bool {
        self.certainty == Certainty::Exact
    }

    /// `whole` is in the figure's unit.
    pub fn share_of(self, whole: f64) -> Self {
        self.divided(whole, Unit::Share)
    }

    pub fn per_second(self, window_s: f64) -> Self {
        self.divided(window_s, self.unit)
    }

    /// Puts an estimate of the whole in the place of this lower bound, if it says more.
    fn completed(self, whole: Estimate) -> Self {
        match (whole.value, whole.error) {
            (Some(value @ 1..), Some(0)) => Certainty::Exact.figure(self.unit, Some(value as f64)),
            (Some(value @ 1..), Some(error)) if error as f64 <= MOST_ERROR * value as f64 => {
                let error = Some(error as f64);
                Certainty::Estimated { error }.figure(self.unit, Some(value as f64))
            }
            _ => self,
        }
    }

    /// An error is stated once, with the figure that it was worked out for.
    fn divided(self, by: f64, unit: Unit) -> Self {
        let certainty = match self.certainty {
            Certainty::Estimated { .. } => ESTIMATED,
            other => other,
        };
        certainty.figure(unit, (by > 0.0).then(|| self.value / by))
    }
}

impl Certainty {
    fn of(basis: Option<Basis>) -> Self {
        ESTIMATED.unless(basis.is_some_and(|it| it.method == Method::Exact))
    }

    fn unless(self, is_exact: bool) -> Self {
        if is_exact { Self::Exact } else { self }
    }

    /// Of the counts that go with such times: what was not probed was not counted.
    fn counted(self) -> Self {
        Self::AtLeast.unless(self == Self::Exact)
    }

    fn figure(self, unit: Unit, value: Option<f64>) -> Figure {
        Figure {
            value: value.unwrap_or(0.0),
            unit,
            certainty: value.map_or(Self::Unknown, |_| self),
        }
    }

    fn seconds(self, time_s: impl Into<Option<f64>>) -> Figure {
        self.figure(Unit::Seconds, time_s.into())
    }

    fn share(self, share: impl Into<Option<f64>>) -> Figure {
        self.figure(Unit::Share, share.into())
    }

    fn count(self, number: impl Into<Option<u64>>) -> Figure {
        self.figure(Unit::Count, number.into().map(|it| it as f64))
    }

    fn bytes(self, amount: impl Into<Option<u64>>) -> Figure {
        self.figure(Unit::Bytes, amount.into().map(|it| it as f64))
    }
}

/// A part of the report that has a basis of its own.
#[derive(Clone, Copy)]
pub enum ReportPart {
    Blocked,
    CallSites,
    Calls,
    CallTree,
    Characterization,
    Computation,
    Counts,
    CriticalPath,
    Efficiency,
    Files,
    Findings,
    Functions,
    Lines,
    Locks,
    Loops,
    Memory,
    Network,
    OpenMp,
    Ranks,
    RootCauses,
    Scheduler,
    Traffic,
    WaitSites,
    WaitStates,
}

impl ReportPart {
    /// `None` if it was not measured.
    pub fn basis(self, report: &Report) -> Option<Basis> {
        let key = match self {
            Self::Blocked => "blocked",
            Self::CallSites => "call_sites",
            Self::Calls => "calls",
            Self::CallTree => "call_tree",
            Self::Characterization => "characterization",
            Self::Computation => "computation",
            Self::Files => "files",
            Self::Counts => "counts",
            Self::CriticalPath => "critical_path",
            Self::Efficiency => "efficiency",
            Self::Findings => "findings",
            Self::Functions => "functions",
            Self::Lines => "lines",
            Self::Locks => "locks",
            Self::Loops => "loops",
            Self::Memory => "memory",
            Self::Network => "network",
            Self::OpenMp => "openmp",
            Self::Ranks => "ranks",
            Self::RootCauses => "root_causes",
            Self::Scheduler => "scheduler",
            Self::Traffic => "traffic",
            Self::WaitSites => "wait_sites",
            Self::WaitStates => "wait_states",
        };
        report.basis.get(key).copied().flatten()
    }

    /// Of its times.
    fn certainty(self, report: &Report) -> Certainty {
        Certainty::of(self.basis(report))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_derived_figure_is_no_surer_than_its_source() {
        let time = Certainty::Estimated { error: Some(0.1) }.seconds(2.0);
        assert_eq!(time.share_of(8.0), ESTIMATED.share(0.25));
        let calls = Certainty::AtLeast.count(30);
        assert_eq!(calls.per_second(3.0), Certainty::AtLeast.count(10));
        assert_eq!(Certainty::Exact.bytes(None).per_second(3.0).known(), None);
        assert_eq!(Certainty::Exact.seconds(1.0).share_of(0.0).known(), None);
    }
}
