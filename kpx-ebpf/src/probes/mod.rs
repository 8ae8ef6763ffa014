mod allocators;
mod arguments;
mod calls;
mod cookie;
#[cfg(not(feature = "basic"))]
mod error_handlers;
mod file_calls;
mod file_names;
mod lifecycle;
mod loads;
mod maps;
mod memory;
mod net;
mod output;
mod registers;
mod sample;
mod sched;
mod scripts;
mod stack;
mod system_call;
mod task;
mod thread_state;

/// Whether this is the object for the oldest kernels, which gives the job no return probes.
const BASIC: bool = cfg!(feature = "basic");

/// The kernel offers its memory-reading helpers to GPL-compatible programs only.
#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects any program from which this can be reached.
    loop {}
}
