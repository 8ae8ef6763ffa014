//! What the probes keep of a TCP connection. They copy the kernel's running counters, so a span
//! without probes loses nothing once the connection is seen again.

use bytemuck::{Pod, Zeroable};

use crate::events::Header;

pub const MAX_CONNECTIONS: usize = 16384;

/// One direction's progress.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Stream {
    /// What the network has delivered. It is off by what waits in the socket, but does not wrap.
    pub delivered: u64,
    /// The sequence number up to which the program has written or read.
    pub sequence: u32,
    /// Non-zero if the program uses `read` or `write`, which the kernel counts as file I/O too.
    pub as_file: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Reading {
    /// Sending, then receiving.
    pub streams: [Stream; 2],
    pub retransmissions: u32,
    /// In eighths of a microsecond.
    pub smoothed_rtt: u32,
}

/// The addresses are IPv6, or IPv4 mapped into it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Connection {
    /// Whose it is, and when it was first seen.
    pub header: Header,
    pub inode: u64,
    pub local: [u8; 16],
    pub remote: [u8; 16],
    pub local_port: u32,
    pub remote_port: u32,
    pub first: Reading,
    pub last: Reading,
}
