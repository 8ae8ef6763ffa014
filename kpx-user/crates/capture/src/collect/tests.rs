//! Which samples count, in a real process with a tiny MPI library.

use std::sync::Arc;

use bytemuck::Zeroable;
use kpx_binary::fixture::{Program, RunningProgram};

use kpx_common::events::Sample;
use kpx_records::calls::ProbeId;

use super::process::WatchedProcess;
use super::scanner::LibraryScanner;
use super::stack_walker::StackWalker;
use super::writer::RecordWriter;
use crate::probes::CounterSite;
use crate::runtimes::runtime::Runtime;

const LIBRARY: &str = "
    .macro function name, code:vararg
        .globl \\name; .type \\name, @function
        \\name: .cfi_startproc; \\code
    .endm
    .macro end name
        .cfi_endproc; .size \\name, . - \\name
    .endm
    function PMPI_Init, ret
        end PMPI_Init
    function PMPI_Comm_rank, ret
    end PMPI_Comm_rank

    function MPI_Finalize, mov $1, %eax
        push %rbx
    1:  dec %eax
        jnz 1b
        pop %rbx
        ret
    end MPI_Finalize
    function MPI_Barrier, jmp 2f
    end MPI_Barrier
    function barrier, 2: push %rbx
        pop %rbx
        ret
    end barrier
    function MPI_Wtime, nop
        ret
    end MPI_Wtime
    function opal_progress, nop
        ret
    end opal_progress
    .section .note.GNU-stack, \"\", @progbits
";
/// Offsets in `MPI_Finalize`.
const PUSH: u64 = 5;
const LOOP: u64 = 8;
const MAIN: &str = "#include <stdio.h>
    int main(void) { puts(\"\"); fflush(stdout); return getchar(); }";
const IN_KERNEL: u16 = 0;
const IN_USER_CODE: u16 = 1;

/// A rank with all its probes, whose thread is in no call that they saw.
struct Rank {
    process: WatchedProcess,
    out: RecordWriter,
    _running: RunningProgram,
    _program: Program,
}

impl Rank {
    fn start() -> Self {
        let program = Program::build("cc -shared", "mpi.s", LIBRARY);
        std::fs::write(program.0.path().join("main.c"), MAIN).unwrap();
        program.shell("mv program libmpi.so");
        program.shell("cc main.c -Wl,--no-as-needed $PWD/libmpi.so -o program");
        let running = program.start();
        let record = kpx_records::Process {
            pid: running.pid as u32,
            ..Default::default()
        };
        let mut process = WatchedProcess::new(record, 0);
        let mut out = RecordWriter::new(true).unwrap();
        process.adopt_threads(0, &mut out);
        LibraryScanner::default().scan(&mut process);
        process.target.settings.gates.fill(1);
        Self {
            process,
            out,
            _running: running,
            _program: program,
        }
    }

    fn address(&self, name: &str) -> u64 {
        let mut loaded = self.process.code.space.loaded().iter();
        (loaded.find_map(|it| Some(it.object.image.symbol(name)?.address + it.bias))).unwrap()
    }

    fn counts_sample(&mut self, function: &str, offset: u64, mode: u16) -> bool {
        let frames = [self.address(function) + offset, self.address("main")];
        let (tid, mut sample) = (self.process.record.pid, Sample::zeroed());
        (sample.header.tid, sample.header.subject) = (tid, mode);
        (sample.instruction_pointer, sample.call.number) = (frames[0], -1);
        let code = &mut self.process.code;
        let class = code.runtimes.classify(&code.space, &frames);
        let mut stack = StackWalker::default();
        (stack.frames, stack.is_complete) = (frames.into(), true);
        (self.process).record_sample(&sample, 1, &stack, class, &mut self.out);
        let thread = self.process.threads.get_mut(&tid).unwrap();
        !thread.close(0, 0).samples.is_empty()
    }
}

#[test]
fn a_sample_on_the_way_into_a_threads_first_call_is_not_mpi_time() {
    let mut rank = Rank::start();
    assert!(!rank.counts_sample("MPI_Finalize", PUSH, IN_KERNEL));
    assert!(!rank.counts_sample("MPI_Finalize", PUSH + 1, IN_KERNEL));
    assert!(!rank.counts_sample("MPI_Finalize", 0, IN_USER_CODE));
    assert!(!rank.counts_sample("MPI_Finalize", PUSH, IN_USER_CODE));
}

#[test]
fn a_sample_in_a_trap_behind_a_tail_jump_is_not_mpi_time() {
    let mut rank = Rank::start();
    assert!(!rank.counts_sample("barrier", 0, IN_KERNEL));
    assert!(rank.counts_sample("barrier", 1, IN_USER_CODE));
}

#[test]
fn a_call_whose_entry_was_not_seen_keeps_its_samples() {
    let mut rank = Rank::start();
    assert!(rank.counts_sample("MPI_Finalize", LOOP, IN_USER_CODE));
    (rank.process.threads.values_mut()).for_each(|it| it.has_entered_mpi = true);
    assert!(rank.counts_sample("MPI_Finalize", LOOP, IN_USER_CODE));
    rank.process.target.settings.gates.fill(0);
    assert!(rank.counts_sample("MPI_Finalize", 0, IN_USER_CODE));
}

#[test]
fn a_trivial_call_behind_a_tail_jump_is_not_mpi_time() {
    let mut rank = Rank::start();
    for (function, is_in_call) in [("MPI_Wtime", false), ("barrier", true)] {
        let frames = [rank.address(function), rank.address("main")];
        let code = &mut rank.process.code;
        let class = code.runtimes.classify(&code.space, &frames);
        assert_eq!(class.is_in_call(), is_in_call, "{function}");
    }
}

#[test]
fn a_call_is_idle_while_it_looks_for_work_and_copies_nothing() {
    let mut rank = Rank::start();
    let stacks: [(&[&str], bool); 4] = [
        (&["barrier", "opal_progress"], true),
        (&["sched_yield", "opal_progress"], true),
        (&["process_vm_readv", "barrier", "opal_progress"], false),
        (&["barrier"], false),
    ];
    for (inside, is_idle) in stacks {
        let names = inside.iter().chain(&["MPI_Finalize", "main"]);
        let frames = Vec::from_iter(names.map(|it| rank.address(it)));
        let code = &mut rank.process.code;
        let found = code.runtimes.mpi.is_idle(&code.space, &frames);
        assert_eq!(found, is_idle, "{inside:?}");
    }
}

#[test]
fn a_sample_in_a_counters_trap_is_not_the_functions_time() {
    let mut rank = Rank::start();
    assert!(rank.counts_sample("main", 0, IN_KERNEL));
    let program = rank.process.code.space.executable().unwrap();
    let site = CounterSite {
        function: ProbeId::of_counter(1),
        object: program.object.clone(),
        addresses: vec![rank.address("main") - program.bias],
        roles: Vec::new(),
    };
    rank.process.target.counters.push(Arc::new(site));
    assert!(!rank.counts_sample("main", 0, IN_KERNEL));
    assert!(rank.counts_sample("main", 0, IN_USER_CODE));
}
