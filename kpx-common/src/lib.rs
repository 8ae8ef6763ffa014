//! What the probes, the recorder and the tracer share. Internal to kpx: nothing here is a stable interface.
#![cfg_attr(not(test), no_std)]

pub mod calls;
pub mod capture;
pub mod events;
pub mod files;
pub mod handles;
pub mod network;
pub mod pace;
pub mod python;
#[cfg(not(target_arch = "bpf"))]
pub mod recorder;
pub mod sampling;
pub mod settings;
pub mod status;
