//! Counts a send, or a receive that ignores its status, whose arguments are as they last were at its call site.
//!
//! It adds to the same rows as that call did, so nothing has to be looked up, and nothing is left to do after
//! it. The stub goes on to the real function with a jump, as it does asleep. Only a call that then fails
//! counts otherwise than the probes have it: with its bytes.

use core::cell::Cell;
use core::mem::offset_of;

use kpx_common::calls::{Argument, Volume};
use kpx_common::recorder::table::action;
use kpx_common::recorder::{Control, Row};

use crate::call::Call;
use crate::counting::CALLS_PER_LOOK;
use crate::stubs::REAL;
use crate::thread::{Thread, WITHOUT_SLOT};

const SITES: usize = 256;

#[repr(C, align(128))]
#[derive(Clone, Copy)]
struct Repeat {
    return_address: u64,
    function: u32,
    changes: u32,
    count: u32,
    peer: u32,
    datatype: u64,
    communicator: u64,
    /// The seventh argument, and which of its bits matter.
    status: u64,
    status_mask: u64,
    eventless_calls: *const core::sync::atomic::AtomicU64,
    row: *const Row,
    /// Null for no message.
    traffic: *const Row,
    bytes_sent: u64,
    bytes_received: u64,
    target: u64,
}

pub struct Repeats([Cell<Repeat>; SITES]);

/// For a call that has succeeded, and was only counted.
#[inline(always)]
pub fn remember(thread: &Thread, call: Call, row: &Row, volume: Volume) -> Option<()> {
    let (frame, settings) = (call.frame, call.settings);
    let [_, count, datatype, peer, _, communicator, status, ..] = frame.arguments;
    let is_send = call.signature().action == action::SEND;
    let ignores_status = || {
        call.has(Argument::Status)
            && call.words(Argument::Status, 0, 0).is_none()
            && !call.names_nobody(Argument::Source)
    };
    (is_send || call.signature().action == action::RECEIVE && ignores_status()).then_some(())?;
    let (has_peer, datatype_handle) =
        (is_send && peer as i32 >= 0, datatype & settings.handle_mask);
    let has_lasting_size =
        is_send && !has_peer || count as u32 == 0 || thread.sizes.is_predefined(datatype_handle);
    (has_lasting_size && thread.site()[0] == frame.return_address()).then_some(())?;
    let traffic = || {
        thread.communicators.traffic(
            communicator & settings.handle_mask,
            (peer as i32, 0),
            &thread.rows,
            settings,
        )
    };
    thread.repeats.0[frame.return_address() as usize % SITES].set(Repeat {
        return_address: frame.return_address(),
        function: frame.function() as u32,
        changes: thread.changes.get(),
        count: count as u32,
        peer: peer as u32,
        datatype,
        communicator,
        status: if is_send { 0 } else { status },
        status_mask: if is_send { 0 } else { u64::MAX },
        eventless_calls: &raw const thread.rows.slot.eventless_calls[frame.function()],
        row,
        traffic: if has_peer {
            traffic()
        } else {
            core::ptr::null()
        },
        bytes_sent: volume.sent?,
        bytes_received: volume.received?,
        target: REAL[frame.function()].load(core::sync::atomic::Ordering::Relaxed),
    });
    Some(())
}

const _: () = assert!(size_of::<Repeat>() == 1 << 7 && SITES == 1 << 8);

// It takes the function's number in r10d, and leaves the arguments alone. Another call that is open, and a due
// look at the lease, take the long way; another function may be a poll. The word above a return address is always on the stack.
core::arch::global_asm!(
    ".text",
    ".balign 64",
    ".globl kpx_repeat",
    ".hidden kpx_repeat",
    "kpx_repeat:",
    ".cfi_startproc",
    "  mov r11, [rip + kpx_thread@gottpoff]",
    "  mov r11, fs:[r11]",
    "  cmp r11, {without_slot}",
    "  jbe kpx_record",
    "  cmp qword ptr [r11 + {open}], 0",
    "  jne kpx_record",
    "  movzx eax, byte ptr [rsp]",
    "  shl eax, 7",
    "  lea rax, [r11 + rax + {repeats}]",
    "  cmp [rax + {function}], r10d",
    "  jne kpx_poll",
    "  mov r11, [r11 + {control}]",
    "  mov r11d, [r11 + {control_changes}]",
    "  cmp [rax + {changes}], r11d",
    "  jne kpx_record",
    "  mov r11, [rsp]",
    "  cmp [rax + {return_address}], r11",
    "  jne kpx_record",
    "  cmp [rax + {count}], esi",
    "  jne kpx_record",
    "  cmp [rax + {datatype}], rdx",
    "  jne kpx_record",
    "  cmp [rax + {peer}], ecx",
    "  jne kpx_record",
    "  cmp [rax + {communicator}], r9",
    "  jne kpx_record",
    "  mov r11, [rsp + 8]",
    "  and r11, [rax + {status_mask}]",
    "  cmp [rax + {status}], r11",
    "  jne kpx_record",
    "  mov r11, [rax + {eventless_calls}]",
    "  add qword ptr [r11], 1",
    "  test dword ptr [r11], {look_mask}",
    "  jz 3f",
    "  mov r11, [rax + {row}]",
    "  mov r10, [rax + {bytes_received}]",
    "  add qword ptr [r11 + {row_calls}], 1",
    "  add qword ptr [r11 + {row_sized}], 1",
    "  add [r11 + {row_received}], r10",
    "  mov r10, [rax + {bytes_sent}]",
    "  add [r11 + {row_sent}], r10",
    "  mov r11, [rax + {traffic}]",
    "  test r11, r11",
    "  jz 2f",
    "  add qword ptr [r11 + {row_calls}], 1",
    "  add [r11 + {row_sent}], r10",
    "2:",
    "  jmp [rax + {target}]",
    "3:",
    "  sub qword ptr [r11], 1",
    "  jmp kpx_record",
    ".cfi_endproc",
    without_slot = const WITHOUT_SLOT,
    look_mask = const CALLS_PER_LOOK - 1,
    open = const offset_of!(Thread, open.return_slot),
    control = const offset_of!(Thread, control),
    repeats = const offset_of!(Thread, repeats),
    control_changes = const offset_of!(Control, changes),
    return_address = const offset_of!(Repeat, return_address),
    function = const offset_of!(Repeat, function),
    changes = const offset_of!(Repeat, changes),
    count = const offset_of!(Repeat, count),
    peer = const offset_of!(Repeat, peer),
    datatype = const offset_of!(Repeat, datatype),
    communicator = const offset_of!(Repeat, communicator),
    status = const offset_of!(Repeat, status),
    status_mask = const offset_of!(Repeat, status_mask),
    eventless_calls = const offset_of!(Repeat, eventless_calls),
    row = const offset_of!(Repeat, row),
    traffic = const offset_of!(Repeat, traffic),
    bytes_sent = const offset_of!(Repeat, bytes_sent),
    bytes_received = const offset_of!(Repeat, bytes_received),
    target = const offset_of!(Repeat, target),
    row_calls = const offset_of!(Row, calls),
    row_sized = const offset_of!(Row, sized),
    row_sent = const offset_of!(Row, bytes_sent),
    row_received = const offset_of!(Row, bytes_received),
);
