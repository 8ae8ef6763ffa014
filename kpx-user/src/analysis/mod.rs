//! Records in, results out. Nothing here does I/O or needs root.

mod calls;
pub mod catalog;
pub mod deadlock;
mod efficiency;
mod findings;
mod fold;
pub mod profile;
mod ranks;
pub mod report;
mod shed;
mod summary;
mod time;

pub use fold::Analysis;
