//! What each MPI call of a recording means for matching and waiting.

use kpx_records::calls::{Argument, Call, CallId, LinkGroup, Mode, Operation, Pattern, WindowCall};

use super::communicator::Channel;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendMode {
    Standard,
    Synchronous,
    Buffered,
    /// It goes when its last partition is ready.
    Partitioned,
    /// A block of a neighbourhood collective.
    Neighbour,
    /// What `MPI_Win_start` and `MPI_Win_complete` are to each target, whose `MPI_Win_post` is like two receives.
    Opening,
    Closing,
}

/// Which way a collective's data flows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// No member leaves before the last one enters.
    Barrier,
    /// The same, unless there is no data.
    AmongAll,
    /// Each member needs some of the others.
    AmongSome,
    FromRoot,
    ToRoot {
        needs_all: bool,
    },
    /// From the lower ranks.
    Prefix,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Init,
    Finalize,
    /// The recording goes on after a pause, in which it has missed messages.
    Resume,
    Message {
        send: Option<SendMode>,
        receives: bool,
    },
    /// `takes` if it claims the message, as `MPI_Mprobe` does.
    Probe {
        takes: bool,
    },
    /// Fetches a message that a probe has claimed.
    Fetch,
    /// Starts, completes, cancels or frees requests.
    Requests,
    Collective(Flow),
    /// A neighbourhood collective, which is followed as its messages.
    Neighbours,
    Window(WindowCall),
    /// Waits for no other rank.
    Local,
    /// May wait, for a reason that the calls do not show.
    Opaque,
}

#[derive(Clone, Copy, Debug)]
pub struct CallKind {
    pub role: Role,
    pub mode: Mode,
    pub starts_requests: bool,
    /// Whether messages cannot be followed while the call is not probed.
    pub hides_messages: bool,
    /// Of a collective that moves data, or a barrier.
    pub pattern: Option<Pattern>,
    /// It completes whichever requests happen to be done.
    pub takes_any: bool,
    pub channel: Channel,
    /// A communicator, a window or a file.
    pub frees: bool,
    /// A window or a file.
    pub has_object: bool,
    pub is_on_file: bool,
}

impl CallKind {
    pub const OPAQUE: Self = Self {
        role: Role::Opaque,
        mode: Mode::Blocking,
        starts_requests: false,
        hides_messages: false,
        pattern: None,
        takes_any: false,
        channel: Channel::Plain,
        frees: false,
        has_object: false,
        is_on_file: false,
    };

    pub fn named(name: &str) -> Self {
        let Some(call) = CallId::of_symbol(name).map(CallId::call) else {
            return Self::OPAQUE;
        };
        let role = role(call);
        // The collector forgets its requests for any of these, as they can make or end one.
        let touches_requests = call.mode != Mode::Blocking && call.operation != Operation::Probe;
        Self {
            role,
            mode: call.mode,
            starts_requests: call.operation == Operation::Start || call.has(Argument::Request),
            pattern: match call.operation {
                Operation::Collective(pattern) => Some(pattern),
                _ => (role == Role::Window(WindowCall::Fence)).then_some(Pattern::Barrier),
            },
            takes_any: call.has(Argument::Index),
            hides_messages: touches_requests
                || call.group() == LinkGroup::PointToPoint
                || call.operation == Operation::FreeCommunicator
                || matches!(
                    role,
                    Role::Probe { takes: true } | Role::Requests | Role::Neighbours
                )
                || matches!(role, Role::Window(it) if it != WindowCall::Fence),
            channel: match role {
                Role::Neighbours => Channel::Neighbours,
                _ if call.has(Argument::Partitions) => Channel::Partitioned,
                _ => Channel::Plain,
            },
            frees: call.frees_communicator(),
            has_object: call.handle_mark() != 0,
            is_on_file: call.operation == Operation::File,
        }
    }

    /// Whether the members of its communicator have to call it in one order.
    #[inline]
    pub fn is_collective(self) -> bool {
        matches!(
            self.role,
            Role::Collective(_) | Role::Window(WindowCall::Fence)
        ) && self.mode != Mode::Persistent
    }

    pub fn hides_collectives(self) -> bool {
        self.is_collective() || self.frees
    }

    pub fn may_send(self) -> bool {
        use WindowCall::{Complete, Start, Transfer};
        self.starts_requests
            || matches!(
                self.role,
                Role::Message { send: Some(_), .. }
                    | Role::Neighbours
                    | Role::Window(Transfer | Start | Complete)
            )
    }

    pub fn may_receive(self) -> bool {
        self.starts_requests
            || matches!(
                self.role,
                Role::Message { receives: true, .. }
                    | Role::Probe { takes: true }
                    | Role::Neighbours
                    | Role::Window(WindowCall::Post)
            )
    }
}

fn role(call: &Call) -> Role {
    let name = call.name.to_ascii_lowercase();
    let has = |part: &str| name.contains(part);
    match call.operation {
        Operation::Init => Role::Init,
        Operation::Finalize => Role::Finalize,
        Operation::Pcontrol => Role::Resume,
        Operation::Message if call.has(Argument::HandleIn) => Role::Fetch,
        Operation::Message => Role::Message {
            send: call.has(Argument::Dest).then(|| match () {
                () if has("ssend") => SendMode::Synchronous,
                () if has("bsend") => SendMode::Buffered,
                () if has("psend") => SendMode::Partitioned,
                () => SendMode::Standard,
            }),
            receives: call.has(Argument::Source),
        },
        Operation::Probe => Role::Probe {
            takes: call.has(Argument::HandleOut),
        },
        Operation::Start | Operation::Complete | Operation::Cancel | Operation::FreeRequest => {
            Role::Requests
        }
        Operation::Other if call.has(Argument::Request) => Role::Requests,
        _ if call.is_among_neighbours() => Role::Neighbours,
        Operation::Collective(pattern) => {
            let is_vector = call.has(Argument::SendCounts) || call.has(Argument::RecvCounts);
            Role::Collective(match pattern {
                Pattern::Barrier => Flow::Barrier,
                Pattern::Broadcast | Pattern::Scatter => Flow::FromRoot,
                Pattern::Reduce | Pattern::Gather => Flow::ToRoot {
                    needs_all: !is_vector,
                },
                _ if has("scan") => Flow::Prefix,
                _ if is_vector => Flow::AmongSome,
                _ => Flow::AmongAll,
            })
        }
        // The members have to agree on a context id.
        Operation::MakeCommunicator
            if ["comm_dup", "comm_split", "cart_", "graph_"].map(has) != [false; 4] =>
        {
            Role::Collective(Flow::Barrier)
        }
        Operation::MakeCommunicator if name == "mpi_comm_create" => {
            Role::Collective(Flow::AmongSome)
        }
        Operation::FreeCommunicator => Role::Local,
        // The standard lets none of these be a barrier, though most are.
        Operation::File
            if [Argument::Comm, Argument::File, Argument::HandleIn]
                .into_iter()
                .any(|it| call.has(it)) =>
        {
            Role::Collective(Flow::AmongSome)
        }
        // One with a shared pointer may wait for its lock.
        Operation::File if call.mode == Mode::Blocking && !has("shared") => Role::Local,
        _ => match call.on_window() {
            Some(WindowCall::Make | WindowCall::Free | WindowCall::SetInfo) => {
                Role::Collective(Flow::AmongSome)
            }
            Some(WindowCall::Sync) => Role::Local,
            other => other.map_or(Role::Opaque, Role::Window),
        },
    }
}

/// By the recording's call numbers.
#[derive(Clone, Default)]
pub struct CallKinds(Vec<CallKind>);

impl CallKinds {
    pub fn new(names: &[String]) -> Self {
        Self(names.iter().map(|name| CallKind::named(name)).collect())
    }

    #[inline]
    pub fn of(&self, call: u32) -> CallKind {
        let found = self.0.get((call as usize).wrapping_sub(1));
        found.copied().unwrap_or(CallKind::OPAQUE)
    }
}
