//! Tells a uprobe's program at which probe it fired.
//!
//! Where the kernel has no cookies, each probe gets a copy of `on_stub` with its cookie written
//! into the code. The stub leaves that in a cell, and jumps to the program proper.

use core::ffi::c_void;

use kpx_common::capture::Cookie;

#[cfg(not(feature = "basic"))]
#[inline(always)]
pub fn cookie(context: *mut c_void) -> Cookie {
    // SAFETY: `context` is the running program's context.
    bytemuck::cast(unsafe { aya_ebpf::helpers::generated::bpf_get_attach_cookie(context) })
}

#[cfg(feature = "basic")]
#[inline(always)]
pub fn cookie(_context: *mut c_void) -> Cookie {
    bytemuck::cast(stub::COOKIE.get(0).copied().unwrap_or(0))
}

#[cfg(feature = "basic")]
mod stub {
    use aya_ebpf::btf_maps::{PerCpuArray, ProgramArray};
    use aya_ebpf::macros::{btf_map, uprobe};
    use aya_ebpf::programs::ProbeContext;
    use kpx_common::capture::stub::{COOKIE_MARK, SLOT_MARK, SLOTS};

    use crate::probes::memory::opaque;

    /// Kernels without cookies do not preempt a uprobe's program, so one cell a CPU will do.
    #[btf_map]
    pub static COOKIE: PerCpuArray<u64, 1> = PerCpuArray::new();
    #[btf_map]
    static PROGRAMS: ProgramArray<SLOTS> = ProgramArray::new();

    #[uprobe]
    fn on_stub(context: ProbeContext) {
        if let Some(cell) = COOKIE.get_ptr_mut(0) {
            // SAFETY: the cell is this CPU's own, and nothing is left to drop at the jump.
            unsafe {
                *cell = opaque(COOKIE_MARK);
                PROGRAMS.tail_call(&context, opaque(SLOT_MARK) as u32);
            }
        }
    }
}
