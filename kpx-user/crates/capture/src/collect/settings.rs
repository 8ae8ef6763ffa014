//! What the user asks of a trace.

use crate::probes::Feature;

/// How to trace.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct TraceSettings {
    /// A fraction of the run time; `None` never sheds a probe.
    pub budget: Option<f64>,
    pub count: Vec<String>,
    pub memory: bool,
    /// Whether `MPI_Pcontrol` pauses the recording.
    pub pcontrol: bool,
    pub no_paths: bool,
    pub never_return_probes: bool,
    pub never_recorder: bool,
    /// The size at which the recording stops taking single calls.
    pub max_bytes: u64,
    /// Whether to sample even if that may freeze the host.
    pub allow_unsafe_kernel: bool,
    pub without: Vec<Feature>,
}
