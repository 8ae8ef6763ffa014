//! Reads the status of a receive, which every ABI lays out in its own way.

use bytemuck::{Pod, Zeroable};

/// What a completed receive's status says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub source: i32,
    pub tag: i32,
    pub bytes: u64,
    pub cancelled: bool,
}

impl Status {
    /// Not every library fills in the size for a read, or for a combined send and receive.
    #[inline]
    pub fn bytes_within(self, buffer_bytes: Option<u64>) -> Option<u64> {
        buffer_bytes
            .is_none_or(|buffer| self.bytes <= buffer)
            .then_some(self.bytes)
    }
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct StatusLayout(u32);

impl StatusLayout {
    pub const UNKNOWN: Self = Self(0);
    pub const OPEN_MPI: Self = Self(1);
    pub const MPICH: Self = Self(2);
    /// MPICH's, under the standard ABI.
    pub const STANDARD_MPICH: Self = Self(3);

    /// Takes a status as 32-bit words.
    #[inline]
    pub fn read(self, words: &[u32]) -> Option<Status> {
        let (source, tag, low, high, cancelled) = match (self, words) {
            // MPI-IO leaves the flag uninitialised.
            (Self::OPEN_MPI, &[source, tag, _error, cancelled, low, high, ..]) => {
                (source, tag, low, high, cancelled != 0 && low | high == 0)
            }
            (Self::MPICH, &[low, high, source, tag, ..])
            | (Self::STANDARD_MPICH, &[source, tag, _, low, high, ..]) => {
                (source, tag, low, high >> 1, high & 1 != 0)
            }
            _ => return None,
        };
        Some(Status {
            source: source as i32,
            tag: tag as i32,
            bytes: u64::from(high) << 32 | u64::from(low),
            cancelled,
        })
    }
}
