//! The table of calls as the recorder has it. Its committed file has an empty one, which the tracer
//! fills in from the table that the probes use.

use bytemuck::{Pod, Zeroable};

use crate::calls::ARGUMENT_KINDS;

/// At least as many as there are probe ids of MPI's functions.
pub const FUNCTIONS: usize = 512;
/// Stands in the place of the checksum in the committed file.
pub const MARK: u64 = 0x6b70_785f_7461_626c;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CallTable {
    pub checksum: u64,
    pub signatures: [Signature; FUNCTIONS],
    /// Without `MPI_`, and padded with zeroes. An empty one is left alone.
    pub names: [[u8; 32]; FUNCTIONS],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Signature {
    /// One of `action`.
    pub action: u8,
    /// Bits of `traits`.
    pub traits: u8,
    /// Of a collective.
    pub pattern: u8,
    /// Up to the last one of interest.
    pub arguments: u8,
    /// How many of its arguments do not fit in registers.
    pub stack_words: u8,
    /// By meaning, or `ABSENT`.
    pub positions: [u8; ARGUMENT_KINDS],
    pub unused: [u8; 64 - 5 - ARGUMENT_KINDS],
}

/// How a call that has succeeded is counted.
pub mod action {
    pub const OTHER: u8 = 0;
    /// These two start with a buffer, an `int` count, a datatype, a peer, a tag and a communicator,
    /// and do no more than their names say.
    pub const SEND: u8 = 1;
    pub const RECEIVE: u8 = 2;
    pub const MESSAGE: u8 = 3;
    pub const ONE_SIDED: u8 = 4;
    pub const FILE: u8 = 5;
    pub const COLLECTIVE: u8 = 6;
    pub const PROBE: u8 = 7;
    pub const START: u8 = 8;
    pub const COMPLETE: u8 = 9;
    pub const FREE_REQUEST: u8 = 10;
    pub const FREE_COMMUNICATOR: u8 = 11;
    pub const PCONTROL: u8 = 12;
    /// `MPI_Init` or `MPI_Finalize`.
    pub const BOUNDARY: u8 = 13;
}

pub mod traits {
    pub const LARGE_COUNTS: u8 = 1;
    pub const PERSISTENT: u8 = 2;
    /// As `Call::sends` and `Call::receives` say.
    pub const SENDS: u8 = 4;
    pub const RECEIVES: u8 = 8;
    pub const LEAVES_OUT_FIRST: u8 = 16;
    /// It is given handles that it may overwrite.
    pub const USES_UP_HANDLES: u8 = 32;
    /// It writes a handle, a flag, an index or statuses.
    pub const HAS_OUTPUTS: u8 = 64;
    /// As `Call::has_partners` says.
    pub const HAS_PARTNERS: u8 = 128;
}
