//! Programs that waste their time in one known way, each with its cured twin.

use std::process::Command;

use crate::{Job, Mpi, Program, source};

pub const PYTHON: &str = "/usr/bin/python3";

/// Each finding's kind, and the program that has it.
pub const KINDS: [(&str, &str); 10] = [
    ("small_io", "wasteful.c"),
    ("sync_io", "wasteful.c"),
    ("metadata_io", "wasteful.c"),
    ("serial_io", "lone_writer.c"),
    ("output", "wasteful.c"),
    ("allocation", "wasteful.c"),
    ("page_faults", "wasteful.c"),
    ("scalar_loop", "wasteful.c"),
    ("slow_library", "wasteful.py"),
    ("gil_contention", "wasteful.py"),
];

pub fn program_of(kind: &str) -> &'static str {
    KINDS
        .iter()
        .find(|it| it.0 == kind)
        .expect("a known kind")
        .1
}

/// It waits at its gate, and then notes the `steps` that it has taken in `time_s`.
pub fn start(kind: &str, is_ill: bool, seconds: f64) -> Job {
    let (mut command, ranks) = match program_of(kind) {
        "lone_writer.c" => (
            Mpi::mpich().mpirun(2, Mpi::mpich().build("lone_writer.c")),
            2,
        ),
        "wasteful.c" => (
            Command::new(Program::new("wasteful.c").build_without_mpi()),
            1,
        ),
        script => {
            let mut python = Command::new(PYTHON);
            let blas = if is_ill { "blas" } else { "openblas-pthread" };
            python.arg(source(script)).env("OPENBLAS_NUM_THREADS", "1");
            python.env(
                "LD_LIBRARY_PATH",
                format!("/usr/lib/x86_64-linux-gnu/{blas}"),
            );
            (python, 1)
        }
    };
    command.args((ranks == 1).then_some(kind));
    command
        .arg(if is_ill { "ill" } else { "cured" })
        .arg(seconds.to_string());
    Job::start(&mut command, ranks)
}
