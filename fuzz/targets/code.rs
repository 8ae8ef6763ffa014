#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| _ = kpx_user::fuzz::code(bytes));
