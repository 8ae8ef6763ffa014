//! The MPI calls that kpx probes. Probes, decoding and screening all derive from this table.
//! Trivial calls are left out. So are the arguments after the last one of interest, in a call that has
//! at most six.

use crate::calls::Argument::{
    self, Comm, Count, Dest, FirstPartition, Flag, Group, HandleIn, HandleOut, Index, Indices,
    LastPartition, Length, Manner, Op, Partitions, RecvBuffer, RecvCount, RecvCounts, RecvTag,
    RecvType, RecvTypes, Request, RequestOut, Requests, Root, SendBuffer, SendCount, SendCounts,
    SendTag, SendType, SendTypes, Source, Status, Statuses, Type, Window, X,
};
use crate::calls::Mode::{self, Blocking, Immediate, Persistent, Polling};
use crate::calls::{Call, Operation, Pattern};

/// Pieces of an argument list, joined in order.
type ArgumentPieces<'a> = &'a [&'a [Argument]];

const SEND: &[Argument] = &[X, SendCount, SendType, Dest, SendTag];
const RECV: &[Argument] = &[X, RecvCount, RecvType, Source, RecvTag];
const OUT: &[Argument] = &[SendBuffer, SendCount, SendType];
const OUT_V: &[Argument] = &[SendBuffer, SendCounts, X, SendType];
const OUT_W: &[Argument] = &[SendBuffer, SendCounts, X, SendTypes];
const IN: &[Argument] = &[RecvBuffer, RecvCount, RecvType];
const IN_V: &[Argument] = &[RecvBuffer, RecvCounts, X, RecvType];
const IN_W: &[Argument] = &[RecvBuffer, RecvCounts, X, RecvTypes];
const REDUCED: &[Argument] = &[X, X, Count, Type, X];
const WRITTEN: &[Argument] = &[X, SendCount, SendType];
const READ: &[Argument] = &[X, RecvCount, RecvType];
/// Rank, displacement, count and datatype.
const TARGET: &[Argument] = &[Dest, X, X, X];

struct CallTable(Vec<Call>);

pub fn calls() -> Vec<Call> {
    let mut table = CallTable(Vec::new());
    table.lifetime();
    table.messages();
    table.requests();
    table.collectives();
    table.communicators();
    table.one_sided();
    table.files();
    // Last, so that a call with which a linker has merged it keeps the address.
    table.add(
        "Pcontrol",
        Operation::Pcontrol,
        Blocking,
        &[&[Argument::Level]],
    );
    table.0
}

/// `Isend` for `Send`.
fn prefixed(prefix: &str, name: &str) -> String {
    format!("{prefix}{}", name.to_lowercase())
}

impl CallTable {
    /// Adds the calls in `names`, which spaces separate.
    fn add(&mut self, names: &str, operation: Operation, mode: Mode, pieces: ArgumentPieces) {
        let arguments = pieces.concat();
        self.0.extend(
            names
                .split_whitespace()
                .map(|name| Call::new(name, operation, mode, &arguments)),
        );
    }

    fn lifetime(&mut self) {
        self.add("Init Init_thread", Operation::Init, Blocking, &[]);
        self.add("Finalize", Operation::Finalize, Blocking, &[]);
        let others = "Abort Session_init Session_finalize Comm_set_info
            Buffer_detach Comm_detach_buffer Session_detach_buffer
            Buffer_flush Comm_flush_buffer Session_flush_buffer";
        self.add(others, Operation::Other, Blocking, &[]);
        self.add(
            "Buffer_iflush",
            Operation::Other,
            Immediate,
            &[&[HandleOut]],
        );
        self.add(
            "Comm_iflush_buffer Session_iflush_buffer",
            Operation::Other,
            Immediate,
            &[&[X, HandleOut]],
        );
        for object in ["Comm", "Win", "File", "Session"] {
            self.add(
                &format!("{object}_create_errhandler"),
                Operation::MakeErrorHandler,
                Blocking,
                &[],
            );
        }
    }

    fn messages(&mut self) {
        use Operation::{Message, Probe};
        for name in ["Send", "Bsend", "Ssend", "Rsend"] {
            self.add(name, Message, Blocking, &[SEND, &[Comm]]);
            self.add(
                &prefixed("I", name),
                Message,
                Immediate,
                &[SEND, &[Comm, HandleOut]],
            );
            self.add(
                &format!("{name}_init"),
                Message,
                Persistent,
                &[SEND, &[Comm, HandleOut]],
            );
        }
        self.add("Recv", Message, Blocking, &[RECV, &[Comm, Status]]);
        self.add("Irecv", Message, Immediate, &[RECV, &[Comm, HandleOut]]);
        self.add(
            "Recv_init",
            Message,
            Persistent,
            &[RECV, &[Comm, HandleOut]],
        );
        self.add(
            "Sendrecv",
            Message,
            Blocking,
            &[SEND, RECV, &[Comm, Status]],
        );
        self.add(
            "Isendrecv",
            Message,
            Immediate,
            &[SEND, RECV, &[Comm, HandleOut]],
        );
        let replace = &[X, Count, Type, Dest, SendTag, Source, RecvTag, Comm];
        self.add("Sendrecv_replace", Message, Blocking, &[replace, &[Status]]);
        self.add(
            "Isendrecv_replace",
            Message,
            Immediate,
            &[replace, &[HandleOut]],
        );
        self.add(
            "Psend_init",
            Message,
            Persistent,
            &[&[X, Partitions], &SEND[1..], &[Comm, X, HandleOut]],
        );
        self.add(
            "Precv_init",
            Message,
            Persistent,
            &[&[X, Partitions], &RECV[1..], &[Comm, X, HandleOut]],
        );
        self.add("Mrecv", Message, Blocking, &[READ, &[HandleIn, Status]]);
        self.add(
            "Imrecv",
            Message,
            Immediate,
            &[READ, &[HandleIn, HandleOut]],
        );
        self.add(
            "Probe",
            Probe,
            Blocking,
            &[&[Source, RecvTag, Comm, Status]],
        );
        self.add(
            "Iprobe",
            Probe,
            Polling,
            &[&[Source, RecvTag, Comm, Flag, Status]],
        );
        self.add(
            "Mprobe",
            Probe,
            Blocking,
            &[&[Source, RecvTag, Comm, HandleOut, Status]],
        );
        self.add(
            "Improbe",
            Probe,
            Polling,
            &[&[Source, RecvTag, Comm, Flag, HandleOut, Status]],
        );
    }

    fn requests(&mut self) {
        use Operation::{Cancel, Complete, FreeRequest, Other, Start};
        self.add("Start", Start, Blocking, &[&[HandleIn]]);
        self.add("Startall", Start, Blocking, &[&[Length, Requests]]);
        self.add("Wait", Complete, Blocking, &[&[HandleIn, Status]]);
        self.add(
            "Waitall",
            Complete,
            Blocking,
            &[&[Length, Requests, Statuses]],
        );
        self.add(
            "Waitany",
            Complete,
            Blocking,
            &[&[Length, Requests, Index, Status]],
        );
        self.add(
            "Waitsome",
            Complete,
            Blocking,
            &[&[Length, Requests, Index, Indices, Statuses]],
        );
        self.add("Test", Complete, Polling, &[&[HandleIn, Flag, Status]]);
        self.add(
            "Testall",
            Complete,
            Polling,
            &[&[Length, Requests, Flag, Statuses]],
        );
        self.add(
            "Testany",
            Complete,
            Polling,
            &[&[Length, Requests, Index, Flag, Status]],
        );
        self.add(
            "Testsome",
            Complete,
            Polling,
            &[&[Length, Requests, Index, Indices, Statuses]],
        );
        let polls = "Request_get_status Request_get_status_all Request_get_status_any
            Request_get_status_some Parrived";
        self.add(polls, Other, Polling, &[]);
        self.add("Pready", Other, Blocking, &[&[X, Request]]);
        self.add(
            "Pready_range",
            Other,
            Blocking,
            &[&[FirstPartition, LastPartition, Request]],
        );
        self.add("Pready_list", Other, Blocking, &[&[Length, X, Request]]);
        self.add("Cancel", Cancel, Blocking, &[&[HandleIn]]);
        self.add("Request_free", FreeRequest, Blocking, &[&[HandleIn]]);
    }

    /// Adds the blocking, non-blocking and persistent forms.
    fn collective(&mut self, name: &str, pattern: Pattern, pieces: ArgumentPieces) {
        let (operation, data) = (Operation::Collective(pattern), &pieces.concat());
        self.add(name, operation, Blocking, &[data, &[Comm]]);
        self.add(
            &prefixed("I", name),
            operation,
            Immediate,
            &[data, &[Comm, HandleOut]],
        );
        self.add(
            &format!("{name}_init"),
            operation,
            Persistent,
            &[data, &[Comm, X, HandleOut]],
        );
    }

    fn collectives(&mut self) {
        self.collective("Barrier", Pattern::Barrier, &[]);
        self.collective("Bcast", Pattern::Broadcast, &[&[X, Count, Type, Root]]);
        self.collective("Reduce", Pattern::Reduce, &[REDUCED, &[Root]]);
        for name in ["Allreduce", "Scan", "Exscan"] {
            self.collective(name, Pattern::AllReduce, &[REDUCED]);
        }
        self.collective(
            "Reduce_scatter",
            Pattern::ReduceScatter,
            &[&[X, X, RecvCounts, RecvType, X]],
        );
        self.collective(
            "Reduce_scatter_block",
            Pattern::ReduceScatter,
            &[&[X, X, RecvCount, RecvType, X]],
        );
        self.collective("Gather", Pattern::Gather, &[OUT, IN, &[Root]]);
        self.collective("Gatherv", Pattern::Gather, &[OUT, IN_V, &[Root]]);
        self.collective("Scatter", Pattern::Scatter, &[OUT, IN, &[Root]]);
        self.collective("Scatterv", Pattern::Scatter, &[OUT_V, IN, &[Root]]);
        let everyone: [(&str, Pattern, Pattern, ArgumentPieces); 5] = [
            (
                "Allgather",
                Pattern::AllGather,
                Pattern::NeighbourGather,
                &[OUT, IN],
            ),
            (
                "Allgatherv",
                Pattern::AllGather,
                Pattern::NeighbourGather,
                &[OUT, IN_V],
            ),
            (
                "Alltoall",
                Pattern::AllToAll,
                Pattern::NeighbourToAll,
                &[OUT, IN],
            ),
            (
                "Alltoallv",
                Pattern::AllToAll,
                Pattern::NeighbourToAll,
                &[OUT_V, IN_V],
            ),
            (
                "Alltoallw",
                Pattern::AllToAll,
                Pattern::NeighbourToAll,
                &[OUT_W, IN_W],
            ),
        ];
        for (name, pattern, among_neighbours, pieces) in everyone {
            self.collective(name, pattern, pieces);
            self.collective(&prefixed("Neighbor_", name), among_neighbours, pieces);
        }
    }

    fn communicators(&mut self) {
        // Each takes a communicator, then this many arguments, then the new communicator.
        let makers = [
            ("Comm_dup", 0),
            ("Comm_dup_with_info Comm_create Cart_sub Intercomm_merge", 1),
            ("Comm_split Comm_create_group", 2),
            ("Comm_split_type", 3),
            ("Cart_create Graph_create Intercomm_create", 4),
            ("Dist_graph_create", 7),
            ("Dist_graph_create_adjacent", 8),
        ];
        let make = Operation::MakeCommunicator;
        for (names, between) in makers {
            self.add(
                names,
                make,
                Blocking,
                &[&[Comm], &vec![X; between], &[HandleOut]],
            );
        }
        self.add(
            "Comm_idup",
            make,
            Immediate,
            &[&[Comm, HandleOut, RequestOut]],
        );
        self.add(
            "Comm_idup_with_info",
            make,
            Immediate,
            &[&[Comm, X, HandleOut, RequestOut]],
        );
        self.add(
            "Comm_create_from_group",
            make,
            Blocking,
            &[&[X; 4], &[HandleOut]],
        );
        self.add(
            "Intercomm_create_from_groups",
            make,
            Blocking,
            &[&[X; 7], &[HandleOut]],
        );
        self.add(
            "Comm_accept Comm_connect",
            make,
            Blocking,
            &[&[X; 3], &[Comm, HandleOut]],
        );
        self.add(
            "Comm_spawn",
            make,
            Blocking,
            &[&[X; 5], &[Comm, HandleOut, X]],
        );
        self.add(
            "Comm_spawn_multiple",
            make,
            Blocking,
            &[&[X; 6], &[Comm, HandleOut, X]],
        );
        self.add("Comm_join", make, Blocking, &[&[X, HandleOut]]);
        self.add(
            "Comm_free Comm_disconnect",
            Operation::FreeCommunicator,
            Blocking,
            &[&[HandleIn]],
        );
    }

    fn one_sided(&mut self) {
        use Operation::OneSided;
        let transfers: [(&str, ArgumentPieces); 4] = [
            ("Put", &[WRITTEN, TARGET, &[Window]]),
            ("Get", &[READ, TARGET, &[Window]]),
            ("Accumulate", &[WRITTEN, TARGET, &[X, Window]]),
            ("Get_accumulate", &[WRITTEN, READ, TARGET, &[Op, Window]]),
        ];
        for (name, pieces) in transfers {
            self.add(name, OneSided, Blocking, pieces);
            self.add(
                &prefixed("R", name),
                OneSided,
                Immediate,
                &[&pieces.concat(), &[HandleOut]],
            );
        }
        self.add(
            "Fetch_and_op",
            OneSided,
            Blocking,
            &[&[X, X, Type, Dest, X, Op, Window]],
        );
        self.add(
            "Compare_and_swap",
            OneSided,
            Blocking,
            &[&[X, X, X, Type, Dest, X, Window]],
        );
        let windows: [(&str, &[Argument]); 15] = [
            ("Win_create", &[X, X, X, X, Comm, HandleOut]),
            (
                "Win_allocate Win_allocate_shared",
                &[X, X, X, Comm, X, HandleOut],
            ),
            ("Win_create_dynamic", &[X, Comm, HandleOut]),
            ("Win_free", &[HandleIn]),
            ("Win_fence", &[Manner, Window]),
            ("Win_post Win_start", &[Group, X, Window]),
            ("Win_complete Win_wait", &[Window]),
            ("Win_lock", &[Manner, Dest, X, Window]),
            ("Win_unlock", &[Dest, Window]),
            ("Win_lock_all", &[X, Window]),
            ("Win_unlock_all", &[Window]),
            ("Win_flush", &[Dest, Window]),
            ("Win_flush_all", &[Window]),
            ("Win_flush_local", &[Dest, Window]),
            ("Win_flush_local_all Win_sync Win_set_info", &[Window]),
        ];
        for (names, arguments) in windows {
            self.add(names, OneSided, Blocking, &[arguments]);
        }
        self.add("Win_test", OneSided, Polling, &[&[Window, Flag]]);
    }

    fn files(&mut self) {
        use Operation::File;
        self.add("File_open", File, Blocking, &[&[Comm, X, X, X, HandleOut]]);
        self.add("File_close", File, Blocking, &[&[HandleIn]]);
        self.add("File_delete", File, Blocking, &[]);
        self.add(
            "File_sync File_set_view File_set_size File_preallocate",
            File,
            Blocking,
            &[&[Argument::File]],
        );
        self.add("File_seek", File, Blocking, &[]);
        self.add(
            "File_seek_shared File_set_atomicity File_set_info",
            File,
            Blocking,
            &[&[Argument::File]],
        );
        for (verb, data) in [("read", READ), ("write", WRITTEN)] {
            for form in ["", "_all", "_shared", "_ordered", "_at", "_at_all"] {
                let is_collective = form.ends_with("_all") || form == "_ordered";
                let file = &[if is_collective { Argument::File } else { X }, X]
                    [..1 + usize::from(form.starts_with("_at"))];
                self.add(
                    &format!("File_{verb}{form}"),
                    File,
                    Blocking,
                    &[file, data, &[Status]],
                );
                if form != "_ordered" {
                    self.add(
                        &format!("File_i{verb}{form}"),
                        File,
                        Immediate,
                        &[file, data, &[HandleOut]],
                    );
                }
                if is_collective {
                    self.add(
                        &format!("File_{verb}{form}_begin"),
                        File,
                        Blocking,
                        &[file, data],
                    );
                    self.add(&format!("File_{verb}{form}_end"), File, Blocking, &[]);
                }
            }
        }
    }
}
