//! Counts a test or a probe that finds nothing, at a call site where the last one found nothing either.
//!
//! It does what `counting` would, with all that can be looked up remembered. A poll that finds something
//! has the same frame as any other call, and ends as those do.

use core::cell::Cell;
use core::mem::offset_of;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use kpx_common::calls::Argument;
use kpx_common::recorder::{Control, Row, Slot, level};

use crate::call::Call;
use crate::counting::CALLS_PER_LOOK;
use crate::stubs::{FRAME_BYTES, Frame, OUTGOING_BYTES, REAL};
use crate::thread::{MOST_HANDLES, Thread};

const SITES: usize = 256;

#[repr(C, align(64))]
#[derive(Clone, Copy)]
struct Poll {
    return_address: u64,
    function: u32,
    changes: u32,
    /// The bits of the first argument that say how many requests there are.
    length: u32,
    length_mask: u32,
    /// Positions among the arguments.
    flag: u16,
    handles: u16,
    handle_bytes: u32,
    eventless_calls: *const AtomicU64,
    row: *const Row,
    target: u64,
}

pub struct Polls([Cell<Poll>; SITES]);

/// For a call that has found nothing, and was only counted.
#[inline(always)]
pub fn remember(thread: &Thread, call: Call, row: &Row) -> Option<()> {
    let (frame, signature) = (call.frame, call.signature());
    let position = |argument| signature.positions[argument as usize].into();
    let (handles, count) = match call.kept_handles() {
        Some((argument, count)) => (position(argument), count),
        None => (0, 0),
    };
    let has_length = call.has(Argument::Length);
    let is_plain = signature.stack_words == 0
        && (!has_length || position(Argument::Length) == 0)
        && count < MOST_HANDLES
        && thread.site()[0] == frame.return_address();
    is_plain.then_some(())?;
    thread.polls.0[frame.return_address() as usize % SITES].set(Poll {
        return_address: frame.return_address(),
        function: frame.function() as u32,
        changes: thread.changes.get(),
        length: if has_length {
            frame.arguments[0] as u32
        } else {
            0
        },
        length_mask: if has_length { u32::MAX } else { 0 },
        flag: position(Argument::Flag),
        handles,
        handle_bytes: (4 * count * call.handle_width()) as u32,
        eventless_calls: &raw const thread.rows.slot.eventless_calls[frame.function()],
        row,
        target: REAL[frame.function()].load(Relaxed),
    });
    Some(())
}

const _: () = assert!(size_of::<Poll>() == 1 << 6 && SITES == 1 << 8);

// It takes the function's number in r10d, and in r11 a thread without an open call. That goes to r12, and the site's
// `Poll` to rbx. Nothing changes the `Poll` unless the call is abandoned, which the look at `return_slot` shows.
core::arch::global_asm!(
    ".text",
    ".balign 64",
    ".globl kpx_poll",
    ".hidden kpx_poll",
    "kpx_poll:",
    ".cfi_startproc",
        "  sub rsp, {frame_bytes}",
    ".cfi_adjust_cfa_offset {frame_bytes}",
    "  mov [rsp], rbx",
    ".cfi_rel_offset rbx, 0",
    "  mov [rsp + 8], r12",
    ".cfi_rel_offset r12, 8",
    "  mov r12, r11",
    "  mov r11, [rsp + {frame_bytes}]",
    "  movzx ebx, r11b",
    "  shl ebx, 6",
    "  lea rbx, [r12 + rbx + {polls}]",
    "  cmp [rbx + {return_address}], r11",
    "  jne 8f",
    "  cmp [rbx + {function}], r10d",
    "  jne 8f",
    "  mov rax, [r12 + {control}]",
    "  mov eax, [rax + {control_changes}]",
    "  cmp [rbx + {changes}], eax",
    "  jne 8f",
    "  mov eax, [rbx + {length_mask}]",
    "  and eax, edi",
    "  cmp [rbx + {length}], eax",
    "  jne 8f",
    "  mov [rsp + {frame}], rdi",
    "  mov [rsp + {frame} + 8], rsi",
    "  mov [rsp + {frame} + 16], rdx",
    "  mov [rsp + {frame} + 24], rcx",
    "  mov [rsp + {frame} + 32], r8",
    "  mov [rsp + {frame} + 40], r9",
    "  mov [rsp + {frame_function}], r10",
    "  mov [r12 + {open_address}], r11",
    "  lea rax, [rsp + {frame_bytes}]",
    "  mov [r12 + {open_slot}], rax",
    "  mov byte ptr [r12 + {open_level}], {counted}",
    "  mov rax, [r12 + {slot}]",
    "  mov [rax + {open_site}], r11",
    "  mov qword ptr [rax + {open_site} + 8], 0",
    "  inc r10d",
    "  mov [rax + {open_function}], r10",
    "  movzx eax, word ptr [rbx + {handles}]",
    "  mov r11, [rsp + {frame} + 8 * rax]",
    "  mov eax, [rbx + {handle_bytes}]",
    // MPI reports a null pointer, so this must not follow one.
    "  test r11, r11",
    "  jz 3f",
    "  cmp eax, 8",
    "  jne 5f",
    "  mov r10, [r11]",
    "  mov [r12 + {handle_words}], r10",
    "3:",
    "  call [rbx + {target}]",
    "  test eax, eax",
    "  jnz 4f",
    "  movzx ecx, word ptr [rbx + {flag}]",
    "  lea rdx, [rsp + {frame_bytes}]",
    "  cmp [r12 + {open_slot}], rdx",
    "  jne 4f",
    "  mov rcx, [rsp + {frame} + 8 * rcx]",
    "  cmp [rcx], eax",
    "  jne 4f",
    "  mov rcx, [rbx + {eventless_calls}]",
    "  mov rdx, [rcx]",
    "  inc rdx",
    "  test edx, {look_mask}",
    "  jz 4f",
    "  mov [rcx], rdx",
    "  mov rcx, [r12 + {slot}]",
    "  mov rdx, [rbx + {row}]",
    "  mov qword ptr [rcx + {open_function}], 0",
    "  add qword ptr [rdx + {row_calls}], 1",
    "  mov qword ptr [r12 + {open_slot}], 0",
    "2:",
    ".cfi_remember_state",
    "  mov rbx, [rsp]",
    "  mov r12, [rsp + 8]",
    "  add rsp, {frame_bytes}",
    ".cfi_adjust_cfa_offset -{frame_bytes}",
    ".cfi_restore rbx",
    ".cfi_restore r12",
    "  ret",
    ".cfi_restore_state",
    "4:",
    "  lea rdi, [rsp + {frame}]",
    "  mov esi, eax",
    "  call {exit}",
    "  jmp 2b",
    // The handles, from the last: 16 bytes at a time, and then 4. No poll has an argument in xmm8.
    "5:",
    "  cmp eax, 16",
    "  jb 7f",
    "  movups xmm8, [r11 + rax - 16]",
    "  movups [r12 + rax + {handle_words} - 16], xmm8",
    "  sub eax, 16",
    "  jmp 5b",
    "6:",
    "  mov r10d, [r11 + rax]",
    "  mov [r12 + rax + {handle_words}], r10d",
    "7:",
    "  sub eax, 4",
    "  jae 6b",
    "  jmp 3b",
    "8:",
    "  mov rbx, [rsp]",
    "  mov r12, [rsp + 8]",
    "  add rsp, {frame_bytes}",
    ".cfi_adjust_cfa_offset -{frame_bytes}",
    ".cfi_restore rbx",
    ".cfi_restore r12",
    "  jmp kpx_record",
    ".cfi_endproc",
    counted = const level::COUNTED,
    look_mask = const CALLS_PER_LOOK - 1,
    frame_bytes = const FRAME_BYTES,
    frame = const OUTGOING_BYTES,
    frame_function = const OUTGOING_BYTES + offset_of!(Frame, function),
    open_slot = const offset_of!(Thread, open.return_slot),
    open_address = const offset_of!(Thread, open.return_address),
    open_level = const offset_of!(Thread, open.level),
    control = const offset_of!(Thread, control),
    slot = const offset_of!(Thread, rows.slot),
    polls = const offset_of!(Thread, polls),
    handle_words = const offset_of!(Thread, handle_words),
    control_changes = const offset_of!(Control, changes),
    open_site = const offset_of!(Slot, open_site),
    open_function = const offset_of!(Slot, open_function),
    return_address = const offset_of!(Poll, return_address),
    function = const offset_of!(Poll, function),
    changes = const offset_of!(Poll, changes),
    length = const offset_of!(Poll, length),
    length_mask = const offset_of!(Poll, length_mask),
    flag = const offset_of!(Poll, flag),
    handles = const offset_of!(Poll, handles),
    handle_bytes = const offset_of!(Poll, handle_bytes),
    eventless_calls = const offset_of!(Poll, eventless_calls),
    row = const offset_of!(Poll, row),
    target = const offset_of!(Poll, target),
    row_calls = const offset_of!(Row, calls),
    exit = sym crate::counting::exit,
);
