//! Finds a job's processes, launches it, and acts with its user's rights.

pub mod caller;
pub mod cgroup;
pub mod discovery;
pub(crate) mod file_calls;
mod holder;
pub mod identity;
pub mod launch;
pub(crate) mod launcher;
pub mod outputs;
pub mod privileges;
pub(crate) mod system_call;
