//! Loads the probes, decides where they go, attaches them and governs their cost.

mod btf;
pub mod calibration;
mod classic;
pub mod governor;
mod kernel;
mod links;
pub mod loader;

pub mod placement;
pub mod placer;
mod programs;
mod sites;

pub use kernel::{Feature, check_privileges};
pub use sites::CounterSite;
