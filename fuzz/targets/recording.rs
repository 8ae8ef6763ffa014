#![no_main]

use kpx_user::fuzz::{mutate_recording, recording};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    recording(bytes);
});

// One input in four has its container changed, and the others their records.
libfuzzer_sys::fuzz_mutator!(|bytes: &mut [u8], size: usize, most: usize, seed: u32| {
    let mutant = (seed % 4 > 0).then(|| mutate_recording(&bytes[..size], seed));
    match mutant.flatten().filter(|it| it.len() <= most) {
        Some(mutant) => {
            bytes[..mutant.len()].copy_from_slice(&mutant);
            mutant.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(bytes, size, most),
    }
});
