//! Loads the probes, decides where they go, attaches them and governs their cost.

pub(crate) mod allocators;
mod btf;
pub(crate) mod calibration;
mod classic;
pub(crate) mod costs;
mod file_versions;
pub(crate) mod governor;
pub(crate) mod kernel;
pub(crate) mod link_manager;
mod link_plan;
mod links;
pub(crate) mod loader;
mod map_trial;
pub(crate) mod paces;
mod placement_log;
pub(crate) mod pmu;
mod programs;
pub(crate) mod rings;
mod sites;
pub(crate) mod target;
pub(crate) mod timers;
pub(crate) mod usercopy_bug;
pub(crate) mod watchpoint;

pub use kernel::Feature;
pub(crate) use sites::CounterSite;
