//! Starts one agent a host through ssh or Slurm, and gathers what they send.

pub mod agent;
pub mod front_end;
pub mod hosts;
mod link;
pub mod protocol;
pub mod selection;
pub mod slurm;
pub mod transport;
