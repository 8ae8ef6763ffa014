//! The report's sections, one in each file. The full text, the page and `top` show those in
//! `SECTIONS`, in that order.

pub mod about;
mod blocked;
mod call_sites;
pub mod call_tree;
pub mod calls;
mod character;
mod computation;
mod files;
mod flames;
mod locks;
pub mod memory;
mod openmp;
mod phases;
pub mod prediction;
pub mod profile;
pub mod ranks;
mod source;
mod stages;
mod stall;
pub mod summary;
mod system;
mod timeline;
mod traffic;
mod waits;

use crate::document::Section;
use crate::inputs::SectionInputs;

pub const SECTIONS: &[fn(SectionInputs) -> Option<Section>] = &[
    summary::section,
    stall::section,
    call_tree::section,
    ranks::section,
    phases::section,
    timeline::section,
    waits::section,
    traffic::section,
    character::section,
    prediction::section,
    calls::section,
    call_sites::section,
    openmp::section,
    locks::section,
    blocked::section,
    files::section,
    system::section,
    memory::section,
    flames::section,
    profile::section,
    computation::section,
    source::section,
    about::section,
];
