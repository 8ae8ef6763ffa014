//! File calls and the names of their files. A file goes by a key, whose name is sent once.

use bytemuck::{Pod, Zeroable};

use crate::events::Header;

/// More than any architecture has.
pub const SYSTEM_CALLS: usize = 512;
/// A name is sent again once another key has had its key's slot.
pub const NAME_SLOTS: u64 = 16384;
pub const GIVEN_BYTES: usize = 256;
pub const PARTS_BYTES: usize = 768;
pub const PART_BYTES: usize = 256;
/// In `SystemCall::mode`: each write waits for the storage.
pub const SYNCHRONOUS: u32 = 1 << 31;

/// Where a system call has its file.
pub mod subject {
    /// It is no file call.
    pub const NONE: u8 = 0;
    /// It concerns no one file, or one that is gone by its end.
    pub const NAMELESS: u8 = 1;
    /// In the first argument.
    pub const DESCRIPTOR: u8 = 2;
    /// The same, and the kernel counts it as a read or a write even on a pipe or a socket.
    pub const TRANSFER: u8 = 3;
    /// In the fifth argument, unless the mapping is anonymous.
    pub const MAPPING: u8 = 4;
    /// In the first argument; and in the second, after a folder's descriptor.
    pub const PATH: u8 = 5;
    pub const PATH_AT: u8 = 6;
    pub const MASK: u8 = 7;
    /// Beside those: it returns the file's descriptor.
    pub const OPENS: u8 = 8;
}

/// `subject` is the call's number, and `detail` its stack's fingerprint.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FileCall {
    pub header: Header,
    pub file: u64,
    /// What it returned or, for a mapping, its length.
    pub amount: i64,
    /// As in `SystemCall`.
    pub mode: u64,
}

/// `detail` is the length of `parts`, and `subject` is 1 if they reach the root.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FileName {
    pub header: Header,
    pub file: u64,
    /// The path that the program gave, if the file is not open.
    pub given: [u8; GIVEN_BYTES],
    /// Of the open file, or of the folder in which that path starts: the innermost first, each ended by a 0.
    pub parts: [[u8; PART_BYTES]; PARTS_BYTES / PART_BYTES + 1],
}
