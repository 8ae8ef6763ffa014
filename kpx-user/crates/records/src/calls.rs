//! How an MPI call is described, and what follows from a description. `table` lists the calls.

mod recorded;
mod table;
mod windows;

use kpx_common::calls::ARGUMENT_KINDS;
pub use kpx_common::calls::{Argument, Pattern};

pub use self::recorded::recorders_table;
pub use self::windows::WindowCall;

use std::sync::LazyLock;

use kpx_common::capture::{ABSENT, Capture, MAX_FUNCTIONS, Side, span};
use kpx_common::handles;
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Init,
    Finalize,
    /// Not a call to report, but the program's wish to pause or resume the recording.
    Pcontrol,
    /// Not a call to report, but a sign that return probes are unsafe.
    MakeErrorHandler,
    /// A send, a receive or both, as the arguments say.
    Message,
    Probe,
    Start,
    Complete,
    Cancel,
    FreeRequest,
    Collective(Pattern),
    MakeCommunicator,
    FreeCommunicator,
    OneSided,
    File,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Blocking,
    /// Returns at once, with a request.
    Immediate,
    /// Makes a request for `MPI_Start`.
    Persistent,
    /// Returns at once, and is typically called in a loop.
    Polling,
}

/// Calls that share a link. Shedding one makes the link again for the others, so calls that
/// tend to be hot are kept apart from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LinkGroup {
    Polling,
    PointToPoint,
    Collective,
    Rest,
}

#[derive(Debug)]
pub struct Call {
    pub name: String,
    pub operation: Operation,
    pub mode: Mode,
    pub arguments: Vec<Argument>,
    positions: [u8; ARGUMENT_KINDS],
}

impl Call {
    pub(super) fn new(
        name: &str,
        operation: Operation,
        mode: Mode,
        arguments: &[Argument],
    ) -> Self {
        use Argument::{Count, RecvCount, RecvType, SendCount, SendType, Type};
        let mut positions = [ABSENT; ARGUMENT_KINDS];
        for (position, argument) in (0..).zip(arguments) {
            let meanings = match argument {
                Count => [SendCount, RecvCount],
                Type => [SendType, RecvType],
                &other => [other; 2],
            };
            for meaning in meanings {
                positions[meaning as usize] = position;
            }
        }
        Self {
            name: format!("MPI_{name}"),
            operation,
            mode,
            arguments: arguments.to_vec(),
            positions,
        }
    }

    #[inline]
    pub fn position(&self, argument: Argument) -> Option<usize> {
        Some(self.positions[argument as usize])
            .filter(|&position| position != ABSENT)
            .map(usize::from)
    }

    #[inline]
    pub fn has(&self, argument: Argument) -> bool {
        self.position(argument).is_some()
    }

    /// Whether it takes in a message or a file's data, which alone can be less than the buffer holds.
    #[inline]
    pub fn receives(&self) -> bool {
        matches!(self.operation, Operation::Message | Operation::File)
            && self.has(Argument::RecvType)
    }

    /// Whether the size of what it moves is known when it begins.
    #[inline]
    pub fn sends(&self) -> bool {
        match self.operation {
            Operation::Collective(pattern) => pattern != Pattern::Barrier,
            _ => self.has(Argument::SendType) || !self.receives() && self.has(Argument::RecvType),
        }
    }

    /// Whether rank 0 obtains nothing from this reduction.
    pub fn leaves_out_first(&self) -> bool {
        self.operation == Operation::Collective(Pattern::AllReduce) && self.name.contains("xscan")
    }

    pub fn is_among_neighbours(&self) -> bool {
        matches!(
            self.operation,
            Operation::Collective(Pattern::NeighbourGather | Pattern::NeighbourToAll)
        )
    }

    /// Whether a recording lists its neighbours, its group or, of an all-to-all with a vector, its own block.
    #[inline]
    pub fn has_partners(&self) -> bool {
        self.is_among_neighbours()
            || self.has(Argument::Group)
            || self.has(Argument::SendCounts) && self.has(Argument::RecvCounts)
    }

    /// What marks the handles of its windows or files, which are followed as communicators are; else 0.
    #[inline]
    pub fn handle_mark(&self) -> u64 {
        match self.operation {
            Operation::OneSided => handles::WINDOW,
            Operation::File => handles::FILE,
            _ => 0,
        }
    }

    #[inline]
    pub fn makes_communicator(&self) -> bool {
        self.operation == Operation::MakeCommunicator
            || self.handle_mark() != 0 && self.has(Argument::Comm)
    }

    #[inline]
    pub fn frees_communicator(&self) -> bool {
        self.operation == Operation::FreeCommunicator
            || self.handle_mark() != 0 && self.has(Argument::HandleIn)
    }

    /// Whether later calls cannot be understood without it.
    pub fn has_lasting_effect(&self) -> bool {
        self.mode == Mode::Persistent
            || self.frees_communicator()
            || matches!(self.operation, Operation::Init | Operation::Finalize)
    }

    pub fn group(&self) -> LinkGroup {
        use Operation::{Cancel, Collective, Complete, FreeRequest, Message, Probe, Start};
        match self.operation {
            _ if self.mode == Mode::Polling => LinkGroup::Polling,
            Message | Probe | Start | Complete | Cancel | FreeRequest => LinkGroup::PointToPoint,
            Collective(_) => LinkGroup::Collective,
            _ => LinkGroup::Rest,
        }
    }

    fn capture(&self, large: bool) -> Capture {
        use Argument as A;
        let at = |argument: Argument| self.positions[argument as usize];
        let span = match self.operation {
            _ if self.is_among_neighbours() => span::NEIGHBOURS,
            Operation::Collective(Pattern::ReduceScatter) => span::LOCAL_GROUP,
            _ => span::PEERS,
        };
        let side = |datatype, counts, datatypes| Side {
            datatype: at(datatype),
            counts: at(counts),
            datatypes: at(datatypes),
            span,
        };
        Capture {
            arguments: self
                .arguments
                .iter()
                .rposition(|&argument| argument != A::X)
                .map_or(0, |last| last as u8 + 1),
            count_bytes: if large { 8 } else { 4 },
            communicator: at(A::Comm),
            handle_in: at(A::HandleIn),
            sides: [
                side(A::SendType, A::SendCounts, A::SendTypes),
                side(A::RecvType, A::RecvCounts, A::RecvTypes),
            ],
            length: at(A::Length),
            requests: at(A::Requests),
            statuses: at(A::Statuses),
            indices: at(A::Indices),
            outputs: [at(A::HandleOut), at(A::Flag), at(A::Index)],
            // The probes copy a status's bytes whatever they are, so that serves for a second handle.
            status: at(A::Status).min(at(A::RequestOut)),
            reuses_shape: (matches!(self.group(), LinkGroup::Polling | LinkGroup::PointToPoint)
                || matches!(
                    self.operation,
                    Operation::Collective(Pattern::Barrier | Pattern::AllReduce)
                ))
            .into(),
            makes_communicator: (self.operation == Operation::MakeCommunicator).into(),
            ..Capture::NOTHING
        }
    }
}

pub static CALLS: LazyLock<Vec<Call>> = LazyLock::new(table::calls);

/// A call's number in a recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallId(u16);

impl CallId {
    /// The call behind any of its symbols: C, large-count, profiling or Fortran.
    pub fn of_symbol(symbol: &str) -> Option<Self> {
        static BY_STEM: LazyLock<FxHashMap<String, CallId>> = LazyLock::new(|| {
            (1..)
                .zip(CALLS.iter())
                .filter_map(|(id, call)| Some((stem(&call.name)?, CallId(id))))
                .collect()
        });
        BY_STEM.get(&stem(symbol)?).copied()
    }

    #[inline]
    pub fn call(self) -> &'static Call {
        &CALLS[usize::from(self.0) - 1]
    }

    #[inline]
    pub fn number(self) -> u32 {
        self.0.into()
    }
}

/// `send` for `PMPI_Send_c`, `mpi_send_f08ts_` and the like; `None` if the symbol is not MPI's.
pub fn stem(symbol: &str) -> Option<String> {
    let symbol = symbol.to_ascii_lowercase();
    let mut stem = ["mpi_", "pmpi_", "pmpir_"]
        .iter()
        .find_map(|prefix| symbol.strip_prefix(prefix))?
        .trim_end_matches('_');
    for suffix in ["_large", "_f08ts", "_f08", "_f", "_c"] {
        stem = stem.strip_suffix(suffix).unwrap_or(stem);
    }
    Some(stem.to_owned())
}

pub const MOST_COUNTERS: u32 = 1000;

/// What the governor can shed: a call's plain or large-count form, past those a counter, and last
/// the constants below.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProbeId(pub u16);

impl ProbeId {
    /// The starts of parallel regions, whose body is the first argument and the third.
    pub const GOMP_FORK: Self = Self(MAX_FUNCTIONS as u16 - 4);
    pub const KMP_FORK: Self = Self(MAX_FUNCTIONS as u16 - 3);
    /// The allocators: `malloc` and its kin, and `mmap` and `mremap`.
    pub const HEAP: Self = Self(MAX_FUNCTIONS as u16 - 6);
    pub const MAPPINGS: Self = Self(MAX_FUNCTIONS as u16 - 5);
    /// Families of tracepoints.
    pub const SCHEDULER: Self = Self(MAX_FUNCTIONS as u16 - 2);
    pub const NETWORK: Self = Self(MAX_FUNCTIONS as u16 - 1);
    pub const FILES: Self = Self(MAX_FUNCTIONS as u16 - 7);

    pub fn is_fork(self) -> bool {
        self == Self::GOMP_FORK || self == Self::KMP_FORK
    }

    #[inline]
    pub fn is_pcontrol(self) -> bool {
        self.call()
            .is_some_and(|it| it.operation == Operation::Pcontrol)
    }

    pub fn of_mpi() -> impl Iterator<Item = Self> {
        (0..Self::first_counter()).map(Self)
    }

    #[inline]
    fn first_counter() -> u16 {
        2 * CALLS.len() as u16
    }

    /// Counters are numbered from 1.
    pub fn of_counter(counter: u32) -> Self {
        Self(Self::first_counter() + counter as u16 - 1)
    }

    pub fn counter(self) -> Option<u32> {
        let counter = u32::from(self.0.checked_sub(Self::first_counter())?) + 1;
        (counter <= MOST_COUNTERS).then_some(counter)
    }

    #[inline]
    pub fn call_id(self) -> Option<CallId> {
        (self.0 < Self::first_counter()).then_some(CallId(self.0 / 2 + 1))
    }

    #[inline]
    pub fn call(self) -> Option<&'static Call> {
        self.call_id().map(CallId::call)
    }

    #[inline]
    pub fn is_large(self) -> bool {
        self.0 % 2 == 1
    }

    pub fn symbol(self) -> Option<String> {
        Some(format!(
            "{}{}",
            self.call()?.name,
            if self.is_large() { "_c" } else { "" }
        ))
    }

    pub fn group(self) -> LinkGroup {
        self.call().map_or(LinkGroup::Rest, Call::group)
    }

    pub fn capture(self) -> Capture {
        self.call()
            .map_or(Capture::NOTHING, |call| call.capture(self.is_large()))
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

#[cfg(test)]
mod tests {
    use kpx_common::capture::MAX_ARGUMENTS;

    use super::*;

    /// The parameters of each prototype in MPICH's header.
    fn prototypes() -> FxHashMap<String, Vec<String>> {
        let folder = format!("/usr/include/{}-linux-gnu/mpich", std::env::consts::ARCH);
        let header: String = ["mpi_proto.h", "mpio.h"]
            .map(|name| std::fs::read_to_string(format!("{folder}/{name}")).unwrap())
            .concat();
        let parse = |declaration: &str| {
            let (name, rest) = declaration.split_once('(')?;
            let parameters = rest
                .split_once(')')?
                .0
                .split(',')
                .map(|text| text.trim().to_owned());
            Some((format!("MPI_{name}"), parameters.collect()))
        };
        header.split("\nint MPI_").filter_map(parse).collect()
    }

    fn fits(argument: Argument, parameter: &str) -> bool {
        use Argument as A;
        let is_pointer = parameter.contains(['*', '[']);
        let has = |text| parameter.contains(text);
        match argument {
            A::X => true,
            A::SendBuffer => has("void *sendbuf"),
            A::RecvBuffer => has("void *recvbuf"),
            A::SendCount | A::RecvCount | A::Count | A::Length => {
                (has("count") || has("length")) && !is_pointer
            }
            A::Window => parameter.starts_with("MPI_Win ") && !is_pointer,
            A::File => parameter.starts_with("MPI_File ") && !is_pointer,
            A::Group => has("MPI_Group"),
            A::Manner => has("lock_type") || has("assert"),
            A::Request => has("MPI_Request") && !is_pointer,
            A::FirstPartition => has("partition_low"),
            A::LastPartition => has("partition_high"),
            A::SendCounts => has("sendcounts"),
            A::RecvCounts => has("recvcounts"),
            A::SendType | A::RecvType | A::Type => has("MPI_Datatype") && !is_pointer,
            A::SendTypes => has("sendtypes"),
            A::RecvTypes => has("recvtypes"),
            A::Partitions => has("partitions"),
            A::Dest => has("dest") || has("rank"),
            A::Source => has("source") || has("dest"),
            A::SendTag | A::RecvTag => has("tag"),
            A::Root => has("root"),
            A::Comm => has("MPI_Comm") && !is_pointer,
            A::Status | A::Statuses => has("MPI_Status"),
            A::Flag => has("flag"),
            A::Level => has("level"),
            A::HandleIn | A::HandleOut => {
                is_pointer
                    && ["Request", "MPI_Comm", "MPI_Message", "MPI_Win", "MPI_File"]
                        .into_iter()
                        .any(has)
            }
            A::RequestOut => has("MPI_Request *"),
            A::Op => has("MPI_Op"),
            A::Requests => has("array_of_requests"),
            A::Index => has("*indx") || has("*outcount"),
            A::Indices => has("indices"),
        }
    }

    #[test]
    fn the_table_agrees_with_the_mpi_header() {
        let prototypes = prototypes();
        for call in CALLS.iter() {
            let Some(parameters) = prototypes.get(&call.name) else {
                let new_in_mpi_4_1 = ["_get_status_", "flush", "_detach_buffer"];
                assert!(
                    new_in_mpi_4_1.iter().any(|it| call.name.contains(it)),
                    "no {}",
                    call.name
                );
                continue;
            };
            assert!(
                call.arguments.len() <= parameters.len().min(MAX_ARGUMENTS),
                "{}",
                call.name
            );
            // The recorder passes on as many as are listed, and all that are in registers.
            assert!(
                parameters.len() <= call.arguments.len().max(recorded::IN_REGISTERS),
                "{}",
                call.name
            );
            for (&argument, parameter) in call.arguments.iter().zip(parameters) {
                assert!(
                    fits(argument, parameter),
                    "{}: {argument:?} is not `{parameter}`",
                    call.name
                );
            }
        }
    }

    #[test]
    fn a_thousand_counters_fit_beside_the_calls() {
        assert!(ProbeId::of_counter(MOST_COUNTERS) < ProbeId::FILES);
        assert_eq!(ProbeId::of_counter(7).counter(), Some(7));
    }

    #[test]
    fn every_spelling_names_the_same_call() {
        for symbol in [
            "MPI_Send",
            "PMPI_Send_c",
            "mpi_send_",
            "MPI_SEND",
            "mpi_send__",
            "pmpi_send_f08_",
            "mpi_send_f08ts_large_",
        ] {
            assert_eq!(CallId::of_symbol(symbol).unwrap().call().name, "MPI_Send");
        }
        assert_eq!(CallId::of_symbol("MPI_Wtime"), None);
        assert_eq!(CallId::of_symbol("send"), None);
    }
}
