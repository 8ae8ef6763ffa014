//! The report's sections on messages and waits. Their JSON form is a public interface.

use kpx_records::absence::Reason;
use kpx_records::site::Site;
use kpx_records::wording::{self, plain};
use serde::Serialize;

use crate::estimate::TrafficEstimate;

#[derive(Default, Serialize)]
pub struct WaitReport {
    /// `None` if no single calls were kept.
    pub traffic: Option<Vec<Traffic>>,
    /// These are `None` if no call's time could be explained.
    pub wait_states: Option<Vec<WaitState>>,
    pub root_causes: Option<Vec<RootCause>>,
    pub critical_path: Option<CriticalPath>,
    pub mpi_time: MpiTime,
    pub wait_sites: Vec<WaitSite>,
    pub matching: Matching,
    pub efficiency_over_time: Vec<EfficiencyPhase>,
    /// The share of the window for which the ranks' main threads waited for a CPU, if it is so
    /// large that the time of a call says little about its messages.
    #[serde(skip)]
    pub without_cpu: Option<f64>,
}

impl WaitReport {
    /// The site with the most waiting for such causes.
    pub(crate) fn longest_wait_for(
        &self,
        counts: impl Fn(&RankActivity) -> bool,
    ) -> Option<&WaitSite> {
        let caused_s = |site: &WaitSite| {
            let causes = site.causes.iter().filter(|it| counts(&it.rank_activity));
            causes.map(|it| it.time_s).sum::<f64>()
        };
        let sites = self.wait_sites.iter().map(|it| (it, caused_s(it)));
        let longest = sites
            .filter(|it| it.1 > 0.0)
            .max_by(|a, b| a.1.total_cmp(&b.1));
        longest.map(|it| it.0)
    }
}

#[derive(Default, Serialize)]
pub struct Traffic {
    pub from: u32,
    pub to: Option<u32>,
    /// As `Rank::world`, for a spawned rank.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_world: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to_world: Option<u32>,
    /// `None` for persistent requests that were made before the attach, and may be sends.
    pub messages: Option<u64>,
    pub bytes: Option<u64>,
    /// For the whole window, if messages were seen in a part of it only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimate: Option<Box<TrafficEstimate>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitKind {
    LateSender,
    LateReceiver,
    WaitAtCollective,
    LateBroadcast,
    EarlyReduce,
    LatePost,
    LateComplete,
    LateUnlock,
    LateTarget,
}

impl WaitKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::LateSender => "late sender",
            Self::LateReceiver => "late receiver",
            Self::WaitAtCollective => "wait at collective",
            Self::LateBroadcast => "late broadcast",
            Self::EarlyReduce => "early reduce",
            Self::LatePost => "late post",
            Self::LateComplete => "late complete",
            Self::LateUnlock => "late unlock",
            Self::LateTarget => "late target",
        }
    }
}

#[derive(Debug, Serialize)]
pub struct WaitState {
    pub kind: WaitKind,
    pub rank: u32,
    /// The rank at which the delay began; `None` sums many small causes.
    pub caused_by: Option<u32>,
    /// The partners through which it arrived.
    pub waited_for: Vec<u32>,
    pub time_s: f64,
}

/// The parts of the time in calls, summed over the ranks.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct MpiTime {
    pub waiting_s: f64,
    pub transfer_s: f64,
    /// In tests and probes that found nothing, and were not a wait for a known partner.
    pub polling_s: f64,
    pub unknown_s: f64,
}

impl std::ops::AddAssign for MpiTime {
    fn add_assign(&mut self, other: Self) {
        self.waiting_s += other.waiting_s;
        self.transfer_s += other.transfer_s;
        self.polling_s += other.polling_s;
        self.unknown_s += other.unknown_s;
    }
}

impl MpiTime {
    pub fn total_s(&self) -> f64 {
        self.waiting_s + self.transfer_s + self.polling_s + self.unknown_s
    }
}

#[derive(Serialize)]
pub struct WaitSite {
    pub call: String,
    pub site: Site,
    pub ranks: Vec<u32>,
    #[serde(flatten)]
    pub time: MpiTime,
    /// The kind of most of the waiting.
    pub kind: Option<WaitKind>,
    /// The largest root causes of the waiting.
    pub causes: Vec<SiteCause>,
}

#[derive(Serialize)]
pub struct SiteCause {
    #[serde(flatten)]
    pub rank_activity: RankActivity,
    pub time_s: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    Compute,
    /// In MPI, but not waiting.
    Mpi,
    Preempted,
    Tracing,
    Lock,
    Io,
    Sleep,
}

impl From<Reason> for Activity {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::Preempted => Self::Preempted,
            Reason::Tracer => Self::Tracing,
            Reason::Lock => Self::Lock,
            Reason::Io => Self::Io,
            Reason::Sleep => Self::Sleep,
        }
    }
}

/// What a rank was doing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct RankActivity {
    pub rank: u32,
    pub activity: Activity,
    /// The function, for computing.
    pub site: Option<Site>,
    /// The process that had the CPU, for being preempted.
    pub process: Option<String>,
}

impl RankActivity {
    /// `in solve (solve.c:42)`, or `preempted by "rsync"`.
    pub fn text(&self) -> String {
        match (self.activity, &self.site, &self.process) {
            (Activity::Compute, Some(site), _) => format!("in {}", wording::site(site)),
            (Activity::Compute, ..) => "computing".to_owned(),
            (Activity::Preempted, _, Some(name)) => format!("preempted by \"{}\"", plain(name)),
            (Activity::Preempted, ..) => "waiting for a CPU".to_owned(),
            (Activity::Mpi, ..) => "moving data in MPI".to_owned(),
            (Activity::Tracing, ..) => "preempted by kpx".to_owned(),
            (Activity::Lock, ..) => "blocked on a lock".to_owned(),
            (Activity::Io, ..) => "blocked on I/O".to_owned(),
            (Activity::Sleep, ..) => "asleep".to_owned(),
        }
    }
}

#[derive(Debug, Serialize)]
pub struct RootCause {
    #[serde(flatten)]
    pub rank_activity: RankActivity,
    /// For computing of which no function stands out against the waiting ranks': where most of it was.
    pub mostly_in: Option<Site>,
    /// The call to which it came late most.
    pub late_at: Option<LateCall>,
    /// The waiting that it caused, summed over these ranks.
    pub time_s: f64,
    pub waiting_ranks: Vec<u32>,
}

#[derive(Debug, Serialize)]
pub struct LateCall {
    pub call: String,
    pub site: Site,
}

#[derive(Serialize)]
pub struct CriticalPath {
    pub ranks: Vec<RankOnPath>,
    pub parts: Vec<PathPart>,
}

#[derive(Serialize)]
pub struct RankOnPath {
    pub rank: u32,
    pub time_s: f64,
}

#[derive(Serialize)]
pub struct PathPart {
    #[serde(flatten)]
    pub rank_activity: RankActivity,
    pub time_s: f64,
}

#[derive(Default, Serialize)]
pub struct Matching {
    /// Sends and receives, each on its own.
    pub messages: MatchRate,
    /// Each member's call on its own.
    pub collectives: MatchRate,
}

#[derive(Default, Serialize)]
pub struct MatchRate {
    pub seen: u64,
    pub matched: u64,
    /// Those of the matched that rest on evidence, not proof.
    pub inferred: u64,
    pub share: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct EfficiencyPhase {
    pub from_s: f64,
    pub to_s: f64,
    pub overall: Option<f64>,
    pub parallel: Option<f64>,
    pub load_balance: Option<f64>,
    pub communication: Option<f64>,
}
