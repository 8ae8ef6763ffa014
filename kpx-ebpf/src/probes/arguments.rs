//! Copies what a `Capture` names. It has to happen in the probe: by the time that the tracer
//! looks, the program has reused its arrays and freed its datatypes.

use core::ffi::c_void;

use aya_ebpf::helpers::generated;
use kpx_common::capture::{Capture, MAX_ARGUMENTS, MAX_NEIGHBOURS, Side, span};
use kpx_common::events::{
    Array, CALLER_STACK_BYTES, COUNTS_FOLLOW, Enter, Header, RED_ZONE, SideBytes, UNKNOWN_BYTES,
    kind, slot,
};
use kpx_common::handles::Shape;
use kpx_common::settings::{AddressRange, ProcessSettings};

use super::BASIC;
use super::maps::watched;
use super::memory::{MIXER, PAGE_BYTES, copy_user, opaque, reread, user, user_sized};
use super::output::{Wake, send_array, send_prefix};
use super::registers::{ARGUMENTS, RETURN_ADDRESS_BYTES, Registers};
use super::scripts::script_position;
use super::thread_state::ThreadState;

/// `MPI_STATUS_IGNORE` and its kin are small integers in every ABI.
const LOWEST_POINTER: u64 = 4096;
/// Without `bpf_loop` the verifier follows every round.
const MAX_VECTOR: u32 = if BASIC {
    MAX_NEIGHBOURS as u32
} else {
    1 << 20
};

#[inline(always)]
fn argument(call: &Enter, position: u8) -> Option<u64> {
    call.arguments.get(usize::from(position)).copied()
}

#[inline(always)]
fn pointer(call: &Enter, position: u8) -> Option<u64> {
    argument(call, position).filter(|&address| address >= LOWEST_POINTER)
}

#[inline(always)]
pub fn copy_on_entry(registers: Registers, state: &mut ThreadState, capture: &Capture) {
    let call = &mut state.enter;
    for (argument, register) in call.arguments.iter_mut().zip(ARGUMENTS) {
        *argument = registers.get(register);
    }
    if usize::from(capture.arguments) > ARGUMENTS.len() {
        let rest = &mut call.arguments[ARGUMENTS.len()..MAX_ARGUMENTS];
        copy_user(
            bytemuck::cast_slice_mut(rest),
            call.stack_pointer + RETURN_ADDRESS_BYTES,
        );
    }
    copy_requests(call, state.process.handle_bytes.into(), capture);
    read_shape(state, capture);
    measure_side(state, capture, 0);
    measure_side(state, capture, 1);
    state.enter.python.code = 0;
    if state
        .process
        .all_bindings
        .contains(state.enter.return_address)
    {
        look_past_binding(&mut state.enter);
        let code = state.enter.python.code;
        let (word, bit) = bit_of(&mut state.script_functions, code);
        state.met_object |= u8::from(code != 0 && *word & bit == 0);
        *word |= bit;
    }
}

/// A read of user memory costs as much as a whole map lookup, and a shape takes several.
#[inline(always)]
fn read_shape(state: &mut ThreadState, capture: &Capture) {
    if capture.reuses_shape == 0 {
        state.shaped = 0;
    }
    state.enter.shape = match argument(&state.enter, capture.communicator) {
        Some(communicator) if communicator != 0 => {
            if communicator != state.shaped {
                reshape(state, communicator);
            }
            state.shape
        }
        _ => Shape::UNKNOWN,
    };
}

#[inline(never)]
fn reshape(state: &mut ThreadState, communicator: u64) {
    let shape = |process: &mut ProcessSettings| process.layout.shape(communicator, &user::<u64>);
    state.shape = watched(state.ids.pid).map_or(Shape::UNKNOWN, shape);
    state.shaped = communicator;
    // Its shape tells all of a communicator that has no other member.
    let has_others = state.shape.size != 1 || state.shape.remote_size > 0;
    let (word, bit) = bit_of(&mut state.communicators, communicator);
    state.met_object |= u8::from(has_others && *word & bit == 0);
    *word |= bit;
}

/// An argument may hold a handle of 32 bits under other bits.
#[inline(always)]
fn bit_of(bits: &mut [u64; 4], handle: u64) -> (&mut u64, u64) {
    let hash = u64::from(handle as u32).wrapping_mul(MIXER) >> 56;
    let word = &mut bits[(opaque(hash) >> 6 & 3) as usize];
    (word, 1 << (hash & 63))
}

#[inline(always)]
fn copy_requests(call: &mut Enter, handle_bytes: u64, capture: &Capture) {
    call.handle_in = pointer(call, capture.handle_in)
        .and_then(|address| user_sized(address, handle_bytes))
        .unwrap_or(0);
    send_list(
        call,
        capture,
        capture.requests,
        slot::REQUESTS,
        handle_bytes,
    );
}

#[inline(always)]
fn send_list(call: &Enter, capture: &Capture, position: u8, slot: u16, element_bytes: u64) {
    if let (Some(address), Some(length)) = (pointer(call, position), argument(call, capture.length))
    {
        send_array(
            &call.header,
            slot,
            address,
            u64::from(length as u32) * element_bytes,
        );
    }
}

#[inline(never)]
fn look_past_binding(call: &mut Enter) {
    let is_caller = |code: &AddressRange| code.contains(call.return_address);
    let Some(process) = watched(call.header.pid).filter(|it| it.bindings.iter().any(is_caller))
    else {
        return;
    };
    if process.python.makes_calls != 0 {
        call.python = script_position(call.header.pid, &process.python);
        if call.python.code != 0 {
            return;
        }
    }
    let start = call.stack_pointer + RETURN_ADDRESS_BYTES - RED_ZONE;
    // Near the top of the stack, the next page may not exist.
    let whole = user::<u8>(start + CALLER_STACK_BYTES - 1).is_some();
    let length = if whole {
        CALLER_STACK_BYTES
    } else {
        PAGE_BYTES - start % PAGE_BYTES
    };
    send_array(&call.header, slot::CALLER_STACK, start, length);
}

#[inline(never)]
fn datatype_size(process: &ProcessSettings, handle: u64) -> u64 {
    process
        .layout
        .datatype_size(handle, &user::<u64>)
        .unwrap_or(UNKNOWN_BYTES)
}

/// Remembers the size of a predefined datatype, which is never freed.
#[inline(never)]
fn read_size(state: &mut ThreadState, handle: u64) -> u64 {
    let Some(process) = watched(state.ids.pid) else {
        return UNKNOWN_BYTES;
    };
    let size = datatype_size(process, handle);
    let is_predefined = process.layout.is_builtin_datatype(handle)
        || (process.predefined.iter()).any(|objects| objects.contains(handle));
    if size != UNKNOWN_BYTES && is_predefined {
        state.sized = (handle, size);
    }
    size
}

/// A walk along a vector of counts, and of datatypes if each count has its own.
struct VectorWalk<'a> {
    state: &'a mut ThreadState,
    process: &'a ProcessSettings,
    counts: u64,
    count_bytes: u64,
    datatypes: u64,
    element_bytes: u64,
}

#[inline(always)]
fn measure_side(state: &mut ThreadState, capture: &Capture, direction: usize) {
    let side = &capture.sides[direction];
    let bytes = match argument(&state.enter, side.datatype) {
        Some(handle) if handle != 0 && handle == state.sized.0 => state.sized.1,
        Some(handle) => read_size(state, handle),
        None => UNKNOWN_BYTES,
    };
    state.enter.sides[direction] = SideBytes {
        bytes,
        own: UNKNOWN_BYTES,
    };
    if let Some(counts) = argument(&state.enter, reread(&side.counts))
        && let Some(process) = watched(reread(&state.ids.pid))
    {
        let element_bytes = reread(&state.enter.sides[direction].bytes);
        let datatypes = argument(&state.enter, side.datatypes).unwrap_or(0);
        let count_bytes = capture.count_bytes.into();
        let mut walk = VectorWalk {
            state,
            process,
            counts,
            count_bytes,
            datatypes,
            element_bytes,
        };
        measure_vector(&mut walk, side, direction as u16);
        state.enter.sides[direction] = state.vector.sum;
    }
}

#[inline(never)]
fn measure_vector(walk: &mut VectorWalk, side: &Side, slot: u16) {
    let shape = walk.state.enter.shape;
    let length = match side.span {
        span::NEIGHBOURS => MAX_NEIGHBOURS as u32,
        span::PEERS if shape.remote_size > 0 => shape.remote_size as u32,
        _ => shape.size as u32,
    };
    walk.state.vector.sum = SideBytes {
        bytes: 0,
        own: UNKNOWN_BYTES,
    };
    walk.state.vector.measured = 0;
    if BASIC && length > MAX_VECTOR && walk.datatypes == 0 {
        let bytes = u64::from(length) * walk.count_bytes;
        send_array(&walk.state.enter.header, slot, walk.counts, bytes);
        walk.state.vector.sum = SideBytes {
            bytes: walk.element_bytes,
            own: COUNTS_FOLLOW,
        };
        return;
    } else if BASIC {
        for index in 0..MAX_VECTOR {
            if index >= opaque(length.into()) as u32 || measure_element(index.into(), walk) != 0 {
                break;
            }
        }
    } else if length <= MAX_VECTOR {
        let context = core::ptr::from_mut(walk).cast();
        // SAFETY: the callback has the signature that the helper calls, and `walk` outlives it.
        unsafe { generated::bpf_loop(length, measure_element as *mut c_void, context, 0) };
    }
    let measured = walk.state.vector.measured;
    if measured != u64::from(length) {
        walk.state.vector.sum.bytes = UNKNOWN_BYTES;
    }
    if side.span == span::NEIGHBOURS {
        let call = &walk.state.enter.header;
        let list = &mut walk.state.neighbours;
        list.array = Array {
            header: Header {
                kind: kind::ARRAY,
                subject: slot,
                ..*call
            },
            length: measured * 8,
        };
        send_prefix(
            list,
            size_of::<Array>() as u64 + measured * 8,
            call.pid,
            Wake::IfFilling,
        );
    }
}

/// Returns 1 to end the walk.
extern "C" fn measure_element(index: u64, walk: &mut VectorWalk) -> i64 {
    let index = u64::from(index as u32);
    let Some(count) = user_sized(walk.counts + index * walk.count_bytes, walk.count_bytes) else {
        return 1;
    };
    // The datatype of an empty element may be null.
    let element_bytes = if count == 0 {
        0
    } else if walk.datatypes == 0 {
        walk.element_bytes
    } else {
        let stride = u64::from(walk.process.handle_bytes);
        user_sized(walk.datatypes + index * stride, stride)
            .map_or(UNKNOWN_BYTES, |handle| datatype_size(walk.process, handle))
    };
    if element_bytes == UNKNOWN_BYTES {
        return 1;
    }
    let bytes = count.wrapping_mul(element_bytes);
    let state = &mut *walk.state;
    state.vector.sum.bytes = state.vector.sum.bytes.wrapping_add(bytes);
    state.vector.measured += 1;
    if index == state.enter.shape.rank as u64 {
        state.vector.sum.own = bytes;
    }
    if let Some(listed) = state.neighbours.bytes.get_mut(opaque(index) as usize) {
        *listed = bytes;
    }
    0
}

#[inline(always)]
pub fn copy_on_exit(state: &mut ThreadState) {
    let ThreadState {
        exit,
        enter: call,
        capture,
        ..
    } = state;
    // Zeroing a run of fields would become a byte-wise loop.
    let zero = opaque(0);
    (exit.handle, exit.flag, exit.index, exit.has_status) =
        (zero, zero as i32, zero as i32, zero as u32);
    let [handle, flag, index] = capture.outputs;
    if let Some(address) = pointer(call, handle) {
        exit.handle = user_sized(address, state.process.handle_bytes.into()).unwrap_or(0);
        if capture.makes_communicator != 0 {
            let (word, bit) = bit_of(&mut state.communicators, exit.handle);
            *word &= !bit;
        }
    }
    if let Some(address) = pointer(call, flag) {
        exit.flag = user(address).unwrap_or(0);
        if exit.flag == 0 {
            return;
        }
    }
    if let Some(address) = pointer(call, index) {
        exit.index = user(address).unwrap_or(-1);
    }
    let status_bytes = u64::from(state.process.status_bytes);
    if let Some(address) = pointer(call, capture.status) {
        let status: &mut [u8] = bytemuck::cast_slice_mut(&mut exit.status);
        let length = status.len().min(opaque(status_bytes) as usize);
        exit.has_status = copy_user(&mut status[..length], address).into();
    }
    send_list(
        call,
        capture,
        capture.statuses,
        slot::STATUSES,
        status_bytes,
    );
    send_list(call, capture, capture.indices, slot::INDICES, 4);
}
