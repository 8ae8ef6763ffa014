//! Reads the rings' records.

use bytemuck::Pod;
use kpx_common::events::Array;

/// An event's structure; the fields that the probe left off are zero.
pub fn decode<T: Pod>(bytes: &[u8]) -> T {
    let mut event = T::zeroed();
    let length = bytes.len().min(size_of::<T>());
    bytemuck::bytes_of_mut(&mut event)[..length].copy_from_slice(&bytes[..length]);
    event
}

/// What follows an event's structure.
pub fn payload<T>(bytes: &[u8]) -> &[u8] {
    bytes.get(size_of::<T>()..).unwrap_or_default()
}

pub fn array_payload(bytes: &[u8]) -> &[u8] {
    payload::<Array>(bytes)
        .get(..decode::<Array>(bytes).length as usize)
        .unwrap_or_default()
}

/// A task's name.
pub fn text(name: &[u8; 16]) -> String {
    String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

pub fn monotonic_ns() -> u64 {
    clock_ns(nix::time::ClockId::CLOCK_MONOTONIC)
}

pub fn clock_ns(clock: nix::time::ClockId) -> u64 {
    clock
        .now()
        .map_or(0, |time| std::time::Duration::from(time).as_nanos() as u64)
}
