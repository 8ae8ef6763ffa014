//! Reads programs: their ELF files, address spaces, symbols, stacks and machine code. All of it is
//! untrusted input.

pub mod accessors;
pub mod address_space;
pub mod callee;
pub mod computation;
pub mod debug_folders;
#[cfg(any(test, feature = "fixture"))]
pub mod fixture;
pub mod function_starts;
pub mod image;
pub mod instruction;
pub mod loops;
#[cfg(test)]
mod mapping_tests;
pub mod objects;
pub mod perf_map;
pub mod placement;
pub mod process;
pub mod ranges;
pub mod source;
pub mod symbols;
pub mod unwind;
