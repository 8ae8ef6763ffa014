//! What `doctor` found a host able to do.

use serde::Serialize;

#[derive(Serialize)]
pub struct HostCheck {
    pub schema: u32,
    pub kernel: String,
    pub can_trace: bool,
    /// They end at the first lack that the rest depend on.
    pub checks: Vec<Check>,
    pub cost: Option<Cost>,
    /// From the most rights to the fewest.
    pub levels: Vec<Level>,
}

/// What a trace gives with certain rights.
#[derive(Serialize)]
pub struct Level {
    pub name: &'static str,
    /// Whether it is the one that this user gets here.
    pub in_use: bool,
    pub needs: &'static str,
    pub gives: &'static str,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    /// Tracing works, but gives less or costs more.
    Limited,
    Missing,
}

#[derive(Serialize)]
pub struct Cost {
    pub call_s: f64,
    pub sample_s: f64,
    /// What a thread's probes alone would take of the default budget.
    pub calls_per_s_in_budget: f64,
}
