//! The table of calls in the form that the recorder takes.

use bytemuck::Zeroable;
use kpx_common::recorder::table::{CallTable, Signature, action, traits};

use super::{Argument, Call, Mode, Operation, ProbeId};

/// How many arguments x86-64 passes there.
pub(super) const IN_REGISTERS: usize = 6;

/// Its checksum is left 0.
pub fn recorders_table() -> Box<CallTable> {
    let mut table = Box::new(CallTable::zeroed());
    for function in ProbeId::of_mpi() {
        if let Some((call, symbol)) = function.call().zip(function.symbol())
            && call.operation != Operation::MakeErrorHandler
            && let Some(name) = symbol.strip_prefix("MPI_")
        {
            table.names[function.index()][..name.len()].copy_from_slice(name.as_bytes());
            table.signatures[function.index()] = signature(function, call);
        }
    }
    table
}

fn signature(function: ProbeId, call: &Call) -> Signature {
    let bits = [
        (
            traits::LARGE_COUNTS,
            function.is_large() || call.has(Argument::Partitions),
        ),
        (traits::PERSISTENT, call.mode == Mode::Persistent),
        (
            traits::HAS_OUTPUTS,
            [
                Argument::HandleOut,
                Argument::Flag,
                Argument::Index,
                Argument::Status,
                Argument::Statuses,
            ]
            .into_iter()
            .any(|it| call.has(it)),
        ),
        (traits::HAS_PARTNERS, call.has_partners()),
        (traits::SENDS, call.sends()),
        (traits::RECEIVES, call.receives()),
        (traits::LEAVES_OUT_FIRST, call.leaves_out_first()),
        (
            traits::USES_UP_HANDLES,
            call.has(Argument::HandleIn) || call.has(Argument::Requests),
        ),
    ];
    Signature {
        action: action_of(function, call),
        traits: bits.iter().filter(|it| it.1).map(|it| it.0).sum(),
        pattern: match call.operation {
            Operation::Collective(pattern) => pattern as u8,
            _ => 0,
        },
        arguments: function.capture().arguments,
        stack_words: call.arguments.len().saturating_sub(IN_REGISTERS) as u8,
        positions: call.positions,
        ..Signature::zeroed()
    }
}

fn action_of(function: ProbeId, call: &Call) -> u8 {
    let is_plain = !function.is_large()
        && call.mode != Mode::Persistent
        && call.position(Argument::Comm) == Some(5);
    match call.operation {
        _ if call.frees_communicator() => action::FREE_COMMUNICATOR,
        Operation::Message if is_plain && call.sends() => action::SEND,
        Operation::Message if is_plain => action::RECEIVE,
        Operation::Message => action::MESSAGE,
        Operation::OneSided => action::ONE_SIDED,
        Operation::File => action::FILE,
        Operation::Collective(_) => action::COLLECTIVE,
        Operation::Probe => action::PROBE,
        Operation::Start => action::START,
        Operation::Complete => action::COMPLETE,
        Operation::FreeRequest => action::FREE_REQUEST,
        Operation::Pcontrol => action::PCONTROL,
        Operation::Init | Operation::Finalize => action::BOUNDARY,
        Operation::MakeErrorHandler
        | Operation::Cancel
        | Operation::MakeCommunicator
        | Operation::FreeCommunicator
        | Operation::Other => action::OTHER,
    }
}
