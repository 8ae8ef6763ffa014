//! Reads the rings' records.

use std::sync::LazyLock;

use kpx_binary::instruction::GeneralRegisters;
pub use kpx_common::events::decode;
use kpx_common::events::{Array, Sample};

/// The `length` bytes that follow an event's structure.
fn payload<T>(bytes: &[u8], length: usize) -> &[u8] {
    let rest = bytes.get(size_of::<T>()..);
    rest.and_then(|it| it.get(..length)).unwrap_or_default()
}

pub fn array_payload(bytes: &[u8]) -> &[u8] {
    payload::<Array>(bytes, decode::<Array>(bytes).length as usize)
}

pub fn sampled_stack(bytes: &[u8]) -> &[u8] {
    payload::<Sample>(bytes, decode::<Sample>(bytes).stack_bytes as usize)
}

pub fn sampled_registers(sample: &Sample) -> GeneralRegisters {
    /// Where `pt_regs` has each register, as instructions number them. It has `rsp` elsewhere.
    const WORDS: [usize; 16] = [10, 11, 12, 5, 0, 4, 13, 14, 9, 8, 7, 6, 3, 2, 1, 0];
    const STACK_POINTER: usize = 4;
    let mut general = WORDS.map(|word| sample.registers[word]);
    general[STACK_POINTER] = sample.stack_pointer;
    GeneralRegisters {
        general,
        thread_pointer: Some(sample.thread_pointer),
    }
}

/// A task's name.
pub fn text(name: &[u8; 16]) -> String {
    String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// As the probes read it, which is outside any time namespace.
pub fn monotonic_ns() -> u64 {
    static OFFSET_NS: LazyLock<Option<i64>> = LazyLock::new(|| {
        let offsets = std::fs::read_to_string("/proc/self/timens_offsets").ok()?;
        let line = offsets
            .lines()
            .find_map(|line| line.strip_prefix("monotonic"))?;
        let mut numbers = line.split_whitespace().map(|word| word.parse::<i64>().ok());
        Some(numbers.next()?? * 1_000_000_000 + numbers.next()??)
    });
    clock_ns(nix::time::ClockId::CLOCK_MONOTONIC).saturating_add_signed(-OFFSET_NS.unwrap_or(0))
}

pub fn clock_ns(clock: nix::time::ClockId) -> u64 {
    clock
        .now()
        .map_or(0, |time| std::time::Duration::from(time).as_nanos() as u64)
}
