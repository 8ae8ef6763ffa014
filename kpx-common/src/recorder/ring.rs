//! One thread's events. A record begins at its position modulo `WORDS`, and runs on past the end
//! instead of wrapping.

use core::sync::atomic::AtomicU64;

use bytemuck::{Pod, Zeroable};

use super::Site;
use crate::capture::MAX_ARGUMENTS;
use crate::events::STATUS_WORDS;
use crate::handles::Shape;

pub const WORDS: usize = 1 << 20;
/// A longer array is cut short.
pub const ARRAY_WORDS: usize = 1 << 14;
/// A call begins only if this much is free, so its other records always fit.
pub const CALL_WORDS: usize = 4 * ARRAY_WORDS;
/// A communicator with more peers is not listed.
pub const MOST_MEMBERS: usize = 64;

#[repr(C, align(64))]
pub struct Position(pub AtomicU64);

#[repr(C)]
pub struct Ring {
    /// In words: how far the thread has written, and the tracer has read.
    pub written: Position,
    pub read: Position,
    pub words: [AtomicU64; WORDS + CALL_WORDS],
}

pub mod kind {
    pub const ENTER: u8 = 1;
    pub const EXIT: u8 = 2;
    /// `subject` is its `events::slot`, and `ticks` the number of bytes that follow.
    pub const ARRAY: u8 = 3;
    /// An array too: a communicator's handle, its fields ahead of the rank, and then as `i32`s the world ranks
    /// of its rank 0 and of its peers.
    pub const MEMBERS: u8 = 4;
    /// The ring is full. Calls have no events until it has been read to its end.
    pub const FULL: u8 = 5;
    /// With a `subject` of 1 it follows an exit, and else it precedes an entry.
    pub const CPU_READING: u8 = 6;
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Header {
    pub kind: u8,
    /// Of the record, without an array's bytes.
    pub words: u8,
    /// The function.
    pub subject: u16,
    pub tid: u32,
    pub ticks: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CpuReading {
    pub header: Header,
    pub cpu_ns: u64,
    /// How often the thread has blocked.
    pub sleeps: u64,
}

/// Written without the arguments that are of no interest.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Enter {
    pub header: Header,
    pub site: Site,
    pub stack_pointer: u64,
    pub handle_in: u64,
    pub arguments: [u64; MAX_ARGUMENTS],
}

/// Written without the fields from `handle` on, or without `status`, where they would be 0.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Exit {
    pub header: Header,
    /// `UNKNOWN_BYTES` if they are.
    pub sent: u64,
    pub received: u64,
    pub shape: Shape,
    pub result: i32,
    pub handle: u64,
    pub flag: i32,
    pub index: i32,
    pub status: [u32; STATUS_WORDS],
}
