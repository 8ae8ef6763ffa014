//! Loads the probes, decides where they go, attaches them and governs their cost.

mod btf;
pub mod calibration;
pub mod governor;
mod kernel;
mod links;
pub mod loader;
mod multi;
pub mod placement;
pub mod placer;
mod sites;

pub use kernel::{Feature, check_privileges};
pub use sites::CounterSite;
