#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    kpx_user::fuzz::code(bytes);
});
