//! The code that stands in for MPI's functions. Asleep, a stub jumps to the real one.
//!
//! Awake, it calls that from a frame of its own, which holds nothing to clean up. So exceptions and jumps
//! pass through it, and no Rust code is on the stack while MPI runs.

use core::mem::offset_of;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use kpx_common::capture::MAX_ARGUMENTS;
use kpx_common::recorder::table::{CallTable, FUNCTIONS, MARK, Signature};
use kpx_common::recorder::{Control, level};

use crate::system::{self, PAGE_BYTES, number};

const STUB_BYTES: u64 = 64;
/// Where the arguments lie that the real function takes from the stack.
pub const OUTGOING_BYTES: usize = 64;
pub const FRAME_BYTES: usize = OUTGOING_BYTES + size_of::<Frame>();
const _: () = assert!(FRAME_BYTES % 16 == 8 && size_of::<Signature>() == 64);

pub static REAL: [AtomicU64; FUNCTIONS] = [const { AtomicU64::new(0) }; FUNCTIONS];

/// The stubs find their levels at `distance` from `zeroes`. A fork wipes the page, so a child sleeps for good.
#[repr(C, align(4096))]
struct Gate {
    distance: AtomicU64,
    zeroes: [u8; FUNCTIONS],
}

static GATE: Gate = Gate {
    distance: AtomicU64::new(0),
    zeroes: [0; FUNCTIONS],
};

/// The caller's return address follows it.
#[repr(C)]
pub struct Frame {
    pub arguments: [u64; MAX_ARGUMENTS],
    pub function: usize,
    pub frame_pointer: u64,
}

impl Frame {
    #[inline(always)]
    pub fn function(&self) -> usize {
        self.function % FUNCTIONS
    }

    #[inline(always)]
    pub fn return_slot(&self) -> u64 {
        (core::ptr::from_ref(self).expose_provenance() + size_of::<Self>()) as u64
    }

    #[inline(always)]
    pub fn return_address(&self) -> u64 {
        // SAFETY: only the stubs make frames.
        unsafe { *(self.return_slot() as *const u64) }
    }
}

unsafe extern "C" {
    /// Out of the compiler's sight, since the tracer fills it in.
    #[link_name = "kpx_table"]
    pub safe static TABLE: CallTable;
    #[link_name = "kpx_stubs"]
    safe static STUBS: u8;
}

pub fn address(function: usize) -> u64 {
    &raw const STUBS as u64 + STUB_BYTES * function as u64
}

pub fn name(function: usize) -> &'static [u8] {
    TABLE.names[function % FUNCTIONS]
        .split(|&it| it == 0)
        .next()
        .unwrap_or_default()
}

/// From here on the stubs go by the control block's levels.
pub fn follow(control: &'static Control) -> Option<()> {
    const WIPE_ON_FORK: usize = 18;
    // SAFETY: the gate fills its page, and zeroes are valid in it.
    unsafe {
        system::call(
            number::MADVISE,
            [&raw const GATE as usize, PAGE_BYTES, WIPE_ON_FORK],
        )
    }
    .ok()?;
    let distance = (control.levels.as_ptr() as u64).wrapping_sub(GATE.zeroes.as_ptr() as u64);
    GATE.distance.store(distance, Relaxed);
    Some(())
}

core::arch::global_asm!(
    ".section .rodata.kpx_table, \"a\"",
    ".balign 64",
    ".globl kpx_table, kpx_stubs, kpx_record",
    ".hidden kpx_table, kpx_stubs, kpx_record, {gate}, {real}",
    "kpx_table:",
    ".quad {mark}",
    ".zero {table_bytes} - 8",

    ".text",
    ".balign {stub_bytes}",
    "kpx_stubs:",
    ".cfi_startproc",
    ".set .Lfunction, 0",
    ".rept {functions}",
    "  .balign {stub_bytes}",
    "  mov r11, [rip + {gate}]",
    "  lea r10, [rip + {gate} + 8 + .Lfunction]",
    "  cmp byte ptr [r10 + r11], {counted}",
    "  jae 2f",
    "  jmp [rip + {real} + 8 * .Lfunction]",
    "2:",
    "  mov r10d, offset .Lfunction",
    "  je kpx_repeat",
    "  jmp kpx_record",
    "  .set .Lfunction, .Lfunction + 1",
    ".endr",

    ".balign {stub_bytes}",
    "kpx_record:",
    "  sub rsp, {frame_bytes}",
    ".cfi_adjust_cfa_offset {frame_bytes}",
    "  mov [rsp + {frame}], rdi",
    "  mov [rsp + {frame} + 8], rsi",
    "  mov [rsp + {frame} + 16], rdx",
    "  mov [rsp + {frame} + 24], rcx",
    "  mov [rsp + {frame} + 32], r8",
    "  mov [rsp + {frame} + 40], r9",
    "  mov [rsp + {function}], r10",
    "  mov [rsp + {frame_pointer}], rbp",
    "  shl r10d, 6",
    "  lea r11, [rip + kpx_table + {stack_words}]",
    "  movzx ecx, byte ptr [r11 + r10]",
    "  test ecx, ecx",
    "  jnz 4f",
    "3:",
    "  lea rdi, [rsp + {frame}]",
    "  call {enter}",
    "  mov rdi, [rsp + {frame}]",
    "  mov rsi, [rsp + {frame} + 8]",
    "  mov rdx, [rsp + {frame} + 16]",
    "  mov rcx, [rsp + {frame} + 24]",
    "  mov r8, [rsp + {frame} + 32]",
    "  mov r9, [rsp + {frame} + 40]",
    "  mov r10, [rsp + {function}]",
    "  lea r11, [rip + {real}]",
    "  call [r11 + 8 * r10]",
    "  lea rdi, [rsp + {frame}]",
    "  mov esi, eax",
    "  call {exit}",
    "  add rsp, {frame_bytes}",
    ".cfi_adjust_cfa_offset -{frame_bytes}",
    "  ret",
    ".cfi_adjust_cfa_offset {frame_bytes}",
    // No more than the function has: a coroutine's stack may end just above them.
    "4:",
    "  mov rax, [rsp + {frame_bytes} + 8 * rcx]",
    "  mov [rsp + 8 * rcx - 8], rax",
    "  mov [rsp + {frame} + 40 + 8 * rcx], rax",
    "  dec ecx",
    "  jnz 4b",
    "  jmp 3b",
    ".cfi_endproc",
    counted = const level::COUNTED,
    mark = const MARK,
    table_bytes = const size_of::<CallTable>(),
    stack_words = const offset_of!(CallTable, signatures) + offset_of!(Signature, stack_words),
    stub_bytes = const STUB_BYTES,
    functions = const FUNCTIONS,
    frame_bytes = const FRAME_BYTES,
    frame = const OUTGOING_BYTES,
    function = const OUTGOING_BYTES + offset_of!(Frame, function),
    frame_pointer = const OUTGOING_BYTES + offset_of!(Frame, frame_pointer),
    gate = sym GATE,
    real = sym REAL,
    enter = sym crate::counting::enter,
    exit = sym crate::counting::exit,
);
