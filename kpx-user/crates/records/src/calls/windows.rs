//! What a one-sided call does.

use super::{Argument, Call, Operation};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowCall {
    Make,
    Free,
    Fence,
    SetInfo,
    /// A put, a get or an atomic.
    Transfer,
    Post,
    Start,
    Complete,
    /// `MPI_Win_test` too.
    Wait,
    /// These three concern every target unless they name one.
    Lock,
    Unlock,
    Flush {
        is_local: bool,
    },
    Sync,
}

impl Call {
    pub fn on_window(&self) -> Option<WindowCall> {
        (self.operation == Operation::OneSided).then_some(())?;
        let Some(verb) = self.name.strip_prefix("MPI_Win_") else {
            return Some(WindowCall::Transfer);
        };
        Some(match verb.trim_end_matches("_all") {
            _ if self.has(Argument::Comm) => WindowCall::Make,
            "free" => WindowCall::Free,
            "fence" => WindowCall::Fence,
            "set_info" => WindowCall::SetInfo,
            "post" => WindowCall::Post,
            "start" => WindowCall::Start,
            "complete" => WindowCall::Complete,
            "wait" | "test" => WindowCall::Wait,
            "lock" => WindowCall::Lock,
            "unlock" => WindowCall::Unlock,
            "flush" => WindowCall::Flush { is_local: false },
            "flush_local" => WindowCall::Flush { is_local: true },
            _ => WindowCall::Sync,
        })
    }
}
