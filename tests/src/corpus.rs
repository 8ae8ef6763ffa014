//! Debian's builds of real programs, with problems that their users really have. The inputs are in `corpus/`.

mod case;
mod inputs;
mod timers;

use std::ffi::OsString;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use crate::{Mpi, Report, Stage, Tracer};

pub use case::{Case, Plant, RealProgram};
pub use inputs::{hpcc_input, prepare_gromacs};
pub use timers::TimedPart;

/// Past `MPI_Init`, and early enough for the shortest run.
pub const LATE: Duration = Duration::from_millis(900);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Start {
    Launched,
    AttachedLate,
}

/// A traced run that has ended.
pub struct TracedCase {
    pub case: Case,
    pub report: Report,
    pub tracer: Tracer,
    /// What the program printed.
    pub output: String,
    pub stage: Stage,
}

impl Case {
    /// Puts its input on the stage, and gives the command that runs it there.
    pub fn prepare(self, stage: &Stage) -> Command {
        let threads = |plant| if self.plant == plant { "2" } else { "1" };
        let mut command = Mpi::open_mpi().mpirun(self.ranks, "env");
        command.args(inputs::prepare(self, stage));
        command.env("OMP_NUM_THREADS", threads(Plant::Threads));
        command.env("OPENBLAS_NUM_THREADS", threads(Plant::Blas));
        if self.plant == Plant::Blas {
            command.env("OMPI_MCA_hwloc_base_binding_policy", "none");
        }
        command
    }

    /// The same for any launcher: the words that follow `env`, with one thread a rank.
    pub fn words(self, stage: &Stage) -> Vec<OsString> {
        let threads = ["OMP_NUM_THREADS=1", "OPENBLAS_NUM_THREADS=1"].map(OsString::from);
        threads
            .into_iter()
            .chain(inputs::prepare(self, stage))
            .collect()
    }

    #[track_caller]
    pub fn trace(self, start: Start, options: &[&str]) -> TracedCase {
        let stage = Stage::default();
        let mut command = self.prepare(&stage);
        let (report, tracer, output);
        if start == Start::Launched {
            let mut launcher = Tracer::launch(&stage, &command, options);
            report = launcher.report();
            (output, tracer) = (launcher.process.stdout(), launcher);
        } else {
            let mut job = stage.spawn(&mut command);
            sleep(LATE);
            let mut attached = Tracer::attach(&stage, &[job.pid()], options);
            output = job.wait().success().stdout;
            (report, tracer) = (attached.report(), attached);
        }
        TracedCase {
            case: self,
            report,
            tracer,
            output,
            stage,
        }
    }
}

impl TracedCase {
    /// The parts of the run that the program times itself; none if no timer fits a function.
    #[track_caller]
    pub fn timed_parts(&self) -> Vec<TimedPart> {
        let log = match self.case.program {
            RealProgram::Gromacs => &self.stage.read("md.log"),
            _ => &self.output,
        };
        timers::compare(self.case.program, log, &self.report)
    }
}
