//! End-to-end tests: the real `kpx-trace` loads its probes into the real kernel and traces real jobs.
//! They need root. See the `kpx_tests` library for the variables that they read.

mod attach;
mod bad_input;
mod budget;
mod calls;
mod checks;
mod clocks;
mod cluster;
mod command_line;
mod compare;
mod counts;
mod efficiency;
mod endings;
mod export;
mod harmless;
mod hostile_names;
mod import;
mod kernels;
mod lammps;
mod languages;
mod launch;
mod libraries;
mod locks;
mod memory;
mod network;
mod off_cpu;
mod openmp;
mod page;
mod profile;
mod recording;
mod scheduler;
mod stuck;
mod terminal;
mod traffic;
mod waits;
