//! One call's arguments and results, by their meaning.

use kpx_common::calls::Volume;
use kpx_common::events::{Enter, Exit, STATUS_WORDS, slot};
use kpx_common::status::Status;
use kpx_records::calls::{Argument, Call, ProbeId};
use kpx_records::{ANY, NO_PEER, UNKNOWN_PEER};

use crate::collect::event::decode;
use crate::runtimes::abi::Abi;
use crate::runtimes::loaded_library::PredefinedHandles;

/// The arrays that came with a thread's latest call.
#[derive(Default)]
pub struct Arrays([(u32, Vec<u8>); slot::COUNT]);

impl Arrays {
    pub fn store(&mut self, slot: u16, call_number: u32, bytes: &[u8]) {
        if let Some(stored) = self.for_call(slot, call_number) {
            bytes.clone_into(stored);
        }
    }

    /// The room for an array of that call.
    pub fn for_call(&mut self, slot: u16, call_number: u32) -> Option<&mut Vec<u8>> {
        let (number, stored) = self.0.get_mut(usize::from(slot))?;
        *number = call_number;
        Some(stored)
    }

    /// Empty if the array is left over from another call.
    pub fn get(&self, slot: u16, call_number: u32) -> &[u8] {
        let (number, bytes) = &self.0[usize::from(slot)];
        if *number == call_number { bytes } else { &[] }
    }
}

pub struct Invocation<'a> {
    pub call: &'static Call,
    pub abi: Option<&'static Abi>,
    pub predefined: &'a PredefinedHandles,
    pub enter: &'a Enter,
    /// `None` if the exit was not seen.
    pub exit: Option<&'a Exit>,
    pub arrays: &'a Arrays,
    /// As the recorder has measured it.
    pub volume: Option<Volume>,
}

impl Invocation<'_> {
    pub fn raw(&self, argument: Argument) -> Option<u64> {
        self.enter
            .arguments
            .get(self.call.position(argument)?)
            .copied()
    }

    pub fn int(&self, argument: Argument) -> Option<i32> {
        self.raw(argument).map(|value| value as i32)
    }

    pub fn count(&self, argument: Argument) -> Option<u64> {
        let partitions = self.int(Argument::Partitions);
        if ProbeId(self.enter.header.subject).is_large() || partitions.is_some() {
            let count = u64::try_from(self.raw(argument)? as i64).ok()?;
            count.checked_mul(partitions.unwrap_or(1).try_into().ok()?)
        } else {
            self.int(argument)?.try_into().ok()
        }
    }

    pub fn handle(&self, argument: Argument) -> Option<u64> {
        let value = self.raw(argument)?;
        Some(if self.abi?.handle_bytes == 4 {
            u64::from(value as u32)
        } else {
            value
        })
    }

    /// A window's or a file's handle, as the library takes it.
    #[inline]
    pub fn object(&self) -> Option<u64> {
        // A file's is a pointer in every ABI.
        self.handle(Argument::Window)
            .or_else(|| self.abi.and(self.raw(Argument::File)))
    }

    /// What it sends with, or else how it locks or fences.
    pub fn send_tag(&self) -> i32 {
        match self.int(Argument::Manner) {
            None => self.tag(Argument::SendTag),
            Some(kind) if self.call.has(Argument::Dest) => {
                self.abi.is_some_and(|it| it.exclusive_lock == kind).into()
            }
            Some(assertions) => (assertions != 0).into(),
        }
    }

    /// How many it marks as ready.
    pub fn ready_partitions(&self) -> u64 {
        let range = self
            .int(Argument::FirstPartition)
            .zip(self.int(Argument::LastPartition));
        let count = range.map(|(first, last)| last.saturating_sub(first).saturating_add(1));
        count.or(self.int(Argument::Length)).unwrap_or(1).max(0) as u64
    }

    /// A rank argument, as a recording stores it.
    pub fn peer(&self, argument: Argument) -> i32 {
        self.int(argument)
            .map_or(NO_PEER, |rank| self.translate_peer(rank))
    }

    pub fn translate_peer(&self, rank: i32) -> i32 {
        match self.abi {
            _ if rank >= 0 => rank,
            Some(abi) if rank == abi.any_source => ANY,
            Some(abi) if rank == abi.proc_null => NO_PEER,
            _ => UNKNOWN_PEER,
        }
    }

    pub fn tag(&self, argument: Argument) -> i32 {
        self.int(argument).map_or(ANY, |tag| tag.max(ANY))
    }

    pub fn is_in_place(&self, buffer: Argument) -> bool {
        self.abi
            .is_some_and(|abi| self.raw(buffer) == Some(abi.in_place))
    }

    pub fn array(&self, slot: u16) -> &[u8] {
        self.arrays.get(slot, self.enter.header.detail)
    }

    /// The requests that the call was given; fewer, if the array was too long to copy.
    pub fn request(&self, index: usize) -> Option<u64> {
        let width = usize::from(self.abi?.handle_bytes);
        if self.call.has(Argument::HandleIn) {
            return (index == 0).then_some(self.enter.handle_in);
        }
        self.array(slot::REQUESTS)
            .chunks_exact(width)
            .nth(index)
            .map(decode)
    }

    /// The request or other handle that the call has made.
    pub fn made(&self, argument: Argument) -> Option<u64> {
        let width = usize::from(self.abi?.handle_bytes);
        let exit = self.exit.filter(|_| self.call.has(argument))?;
        match argument {
            Argument::RequestOut => {
                (exit.has_status != 0).then(|| decode(&bytemuck::bytes_of(&exit.status)[..width]))
            }
            _ => Some(exit.handle),
        }
    }

    /// The call's one status, or an element of its array of them.
    pub fn status(&self, index: usize) -> Option<Status> {
        let abi = self.abi?;
        if self.call.has(Argument::Statuses) {
            let words: [u32; STATUS_WORDS] = decode(
                self.array(slot::STATUSES)
                    .chunks_exact(abi.status_bytes.into())
                    .nth(index)?,
            );
            return abi.status.read(&words);
        }
        abi.status
            .read(&self.exit.filter(|exit| exit.has_status != 0)?.status)
    }

    /// For a Wait or Test: the position of each completed request, and of its status.
    pub fn completed(&self) -> impl Iterator<Item = (usize, usize)> {
        let index = self.exit.map_or(-1, |exit| exit.index);
        let listed = self
            .array(slot::INDICES)
            .chunks_exact(4)
            .map(decode::<u32>)
            .take(index.max(0) as usize);
        let range = match usize::try_from(index) {
            _ if self.call.has(Argument::Indices) => 0..0,
            _ if !self.call.has(Argument::Index) => {
                0..self.int(Argument::Length).unwrap_or(1).max(0) as usize
            }
            Ok(index) => index..index + 1,
            Err(_) => 0..0,
        };
        listed
            .map(|position| position as usize)
            .chain(range)
            .zip(0..)
    }
}
