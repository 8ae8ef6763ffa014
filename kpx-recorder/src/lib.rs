//! Records a process's MPI calls from inside it, for a tracer that shares its memory.
//!
//! It exports none of MPI's names. Once the process has loaded an MPI library, it points that library's
//! symbols at stubs of its own. So it sits where the probes would, beneath every binding and PMPI tool,
//! and a program without MPI sees nothing of it.

#![no_std]
#![cfg(target_arch = "x86_64")]

mod call;
mod callers;
mod communicators;
mod counting;
mod events;
mod memory;
mod mpi;
mod objects;
mod partners;
mod polls;
mod redirect;
mod repeats;
mod requests;
mod rows;
mod sizes;
mod stubs;
mod system;
mod thread;

use core::ffi::c_char;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Every shared object calls this from its `_init`, if anything defines it. A wrapper of `dlopen`
/// would tell of new objects too, but would change where that looks for them.
///
/// The loader runs one initialiser at a time.
#[unsafe(no_mangle)]
extern "C" fn __gmon_start__() {
    static HAS_MET_MPI: AtomicBool = AtomicBool::new(false);
    if !HAS_MET_MPI.load(Relaxed)
        && let Some(library) = redirect::find_library()
    {
        HAS_MET_MPI.store(true, Relaxed);
        if redirect::take_over(&library).is_some() && memory::share(library.bias).is_some() {
            memory::greet_tracer();
        }
    }
}

/// For a program whose objects make no such call, or which defines that function itself.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = {
    extern "C" fn start() {
        __gmon_start__();
    }
    start
};

/// AddressSanitizer would refuse to start behind a preloaded library.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: the instruction only traps.
    unsafe { core::arch::asm!("ud2", options(noreturn)) }
}
