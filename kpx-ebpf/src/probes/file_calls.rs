//! Hooks: `sys_exit`. Samples and waits time the calls, so their entries need no probe.
//! Outputs: `FILE_CALL` and `OTHER_CALLS`.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use bytemuck::Zeroable;
use kpx_common::events::{Header, SystemCall, kind};
use kpx_common::files::{FileCall, subject};

use super::maps::{file_subject, is_watched, may_be_watched, this_cpu};
use super::memory::opaque;
use super::output::{header, now, pace, send_prefix};
use super::sample::{Occasion, fingerprint_stack};
use super::system_call;
use super::task::{Ids, Task};

const CALLS_PER_EVENT: u32 = 512;
/// They cost so much less than a file call.
const OTHERS_PER_CALL: u32 = 4;
/// The results that are errors start here.
const LEAST_ERROR: i64 = -4095;

/// Every system call on the host runs this much.
#[raw_tracepoint(tracepoint = "sys_exit")]
fn on_system_call(context: RawTracePointContext) {
    if may_be_watched(Task::current().pid()) {
        report_call(context.arg::<u64>(1) as i64);
    }
}

#[inline(never)]
fn report_call(result: i64) -> Option<()> {
    let (ids, registers) = (Ids::current(), Task::current_user_registers()?);
    let cpu = this_cpu().filter(|_| is_watched(ids.pid))?;
    let mut place = file_subject(system_call::number(registers));
    let mut call = SystemCall::zeroed();
    let mut file = 0;
    if place != subject::NONE {
        file = system_call::describe(registers, &mut call);
    }
    let has_failed = (LEAST_ERROR..0).contains(&result);
    if place & subject::OPENS != 0 && !has_failed {
        (file, place) = (
            system_call::describe_file(&mut call, result as u32),
            subject::DESCRIPTOR,
        );
    }
    let is_stream = (subject::DESCRIPTOR..=subject::MAPPING).contains(&place)
        && !system_call::is_on_stored_file(&call);
    if place == subject::NONE || is_stream && place != subject::TRANSFER {
        cpu.other_calls += 1;
        if cpu.other_calls >= CALLS_PER_EVENT {
            cpu.other_calls = 0;
            let event = header(kind::OTHER_CALLS, ids, CALLS_PER_EVENT, now());
            let wake = pace(cpu, CALLS_PER_EVENT / OTHERS_PER_CALL);
            send_prefix(&event, size_of::<Header>() as u64, ids.pid, wake);
        }
        return None;
    }
    let mut event = FileCall {
        header: header(kind::FILE_CALL, ids, 0, now()),
        file: 0,
        amount: match place == subject::MAPPING && !has_failed {
            true => call.arguments[1] as i64,
            false => result,
        },
        mode: call.mode.into(),
    };
    if opaque(is_stream.into()) == 0 {
        system_call::name_file(
            &mut call,
            opaque(file),
            opaque(place.into()) as u8,
            &event.header,
        );
        // One function's calls on several files are at several lines.
        let salt =
            opaque(u64::from(place == subject::TRANSFER) * u64::from(call.arguments[0] as u32));
        event.header.detail =
            fingerprint_stack(cpu, registers, &event.header, (salt, Occasion::FileCall));
    }
    (event.header.subject, event.file) = (call.number as u16, call.file);
    send_prefix(&event, size_of::<FileCall>() as u64, ids.pid, pace(cpu, 1));
    Some(())
}
