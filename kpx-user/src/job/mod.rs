//! Finds a job's processes, and what they have loaded.

pub mod address_space;
pub mod caller;
pub mod cgroup;
pub mod discovery;
pub mod identity;
pub mod image;
pub mod launch;
pub mod objects;
pub mod outputs;
pub mod privileges;
pub mod source;
