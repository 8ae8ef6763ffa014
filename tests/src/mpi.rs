//! The MPI installations under test: how each compiles and launches.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Program, recorder};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    OpenMpi,
    Mpich,
    Intel,
}

#[derive(Clone, Debug)]
pub struct Mpi {
    pub name: String,
    pub family: Family,
    /// A conda prefix; Debian's packages have none.
    prefix: Option<PathBuf>,
    /// Programs are built for the standard ABI of MPI 5.
    is_standard: bool,
    /// Jobs start as under `kpx-trace env`.
    carries_recorder: bool,
}

impl Mpi {
    /// Debian's Open MPI, which its LAMMPS and mpi4py use.
    pub fn open_mpi() -> Self {
        Self {
            name: "openmpi".into(),
            carries_recorder: false,
            family: Family::OpenMpi,
            prefix: None,
            is_standard: false,
        }
    }

    /// Debian's MPICH.
    pub fn mpich() -> Self {
        Self {
            name: "mpich".into(),
            carries_recorder: false,
            family: Family::Mpich,
            prefix: None,
            is_standard: false,
        }
    }

    /// Debian's two. Each announces itself, so that a failed test's output says whose turn it was.
    pub fn debian() -> impl Iterator<Item = Self> {
        [Self::open_mpi(), Self::mpich()]
            .into_iter()
            .inspect(Self::announce)
    }

    /// Gives Debian's two a case each in turn, for cases that differ only in what the analysis makes of the calls.
    pub fn in_turn<T>(cases: impl IntoIterator<Item = T>) -> impl Iterator<Item = (Self, T)> {
        let mpis = std::iter::repeat_with(Self::debian).flatten();
        cases.into_iter().zip(mpis).map(|(case, mpi)| (mpi, case))
    }

    /// Debian's two, and those of `KPX_MPI_PREFIXES`.
    pub fn all() -> impl Iterator<Item = Self> {
        let prefixes = env::var_os("KPX_MPI_PREFIXES").unwrap_or_default();
        let others: Vec<_> = env::split_paths(&prefixes)
            .filter(|prefix| !prefix.as_os_str().is_empty())
            .map(Self::in_prefix)
            .collect();
        Self::debian().chain(others.into_iter().inspect(Self::announce))
    }

    /// For programs in C: those, and the standard ABI of each that offers it.
    pub fn every_abi() -> impl Iterator<Item = Self> {
        Self::all().flat_map(|mpi| {
            let standard = mpi.tool("mpicc_abi").exists().then(|| Self {
                name: format!("{}-abi", mpi.name),
                is_standard: true,
                ..mpi.clone()
            });
            [mpi]
                .into_iter()
                .chain(standard.into_iter().inspect(Self::announce))
        })
    }

    pub fn with_recorder(self) -> Self {
        Self {
            carries_recorder: true,
            ..self
        }
    }

    /// For a test that has to hold for the probes and for the recorder.
    pub fn both_ways(self) -> [Self; 2] {
        [self.clone(), self.with_recorder()]
    }

    fn in_prefix(prefix: PathBuf) -> Self {
        let has = |tool| prefix.join("bin").join(tool).exists();
        let family = if has("ompi_info") {
            Family::OpenMpi
        } else if has("impi_info") {
            Family::Intel
        } else {
            assert!(has("mpichversion"), "no MPI in {}", prefix.display());
            Family::Mpich
        };
        let folder = prefix.file_name().expect("a prefix has a name");
        Self {
            name: format!("conda-{}", folder.display()),
            family,
            prefix: Some(prefix),
            carries_recorder: false,
            is_standard: false,
        }
    }

    fn announce(&self) {
        eprintln!("with {}", self.name);
    }

    /// Compiles a file of `programs/` with the usual flags.
    pub fn build(&self, source: &str) -> PathBuf {
        Program::new(source).build(self)
    }

    /// `mpirun -np RANKS PROGRAM`, to which the caller adds the program's arguments.
    pub fn mpirun(&self, ranks: usize, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(self.tool("mpirun"));
        match self.family {
            Family::OpenMpi => {
                command.args(["--allow-run-as-root", "--oversubscribe"]);
                // Looking for network hardware takes longer than most of the jobs.
                command
                    .env("OMPI_MCA_pml", "ob1")
                    .env("OMPI_MCA_btl", "self,vader");
            }
            Family::Intel => {
                command.env("I_MPI_FABRICS", "shm");
            }
            Family::Mpich => {}
        }
        if let Some(prefix) = &self.prefix {
            let inherited = env::var_os("PATH").unwrap_or_default();
            let folders = [prefix.join("bin")]
                .into_iter()
                .chain(env::split_paths(&inherited));
            command.env(
                "PATH",
                env::join_paths(folders).expect("join the search path"),
            );
        }
        if self.carries_recorder {
            eprintln!("with the recorder");
            command.env("LD_PRELOAD", recorder());
        }
        command.arg("-np").arg(ranks.to_string()).arg(program);
        command
    }

    /// The command that compiles and links `source` against this MPI with the system's `compiler`.
    pub(crate) fn compile(&self, compiler: &str, source: &Path) -> Command {
        let mut command;
        if let (Family::Intel, Some(prefix)) = (self.family, &self.prefix) {
            // Intel's runtime package has no headers, but it keeps to MPICH's ABI.
            command = Command::new(compiler);
            let headers = format!("/usr/include/{}-linux-gnu/mpich", env::consts::ARCH);
            command.arg("-I").arg(headers).arg(source);
            if compiler == "gfortran" {
                command.arg(prefix.join("lib/libmpifort.so.12"));
            }
            command.arg(prefix.join("lib/libmpi.so.12"));
        } else {
            let (wrapper, variable) = match compiler {
                "g++" => ("mpicxx", "CXX"),
                "gfortran" => ("mpifort", "FC"),
                _ if self.is_standard => ("mpicc_abi", "CC"),
                _ => ("mpicc", "CC"),
            };
            command = Command::new(self.tool(wrapper));
            command.env(format!("OMPI_{variable}"), compiler);
            command
                .env(format!("MPICH_{variable}"), compiler)
                .arg(source);
        }
        if let Some(prefix) = &self.prefix {
            command.arg(format!("-Wl,-rpath,{}", prefix.join("lib").display()));
        }
        command
    }

    fn tool(&self, name: &str) -> PathBuf {
        match &self.prefix {
            Some(prefix) => prefix.join("bin").join(name),
            None => format!("{name}.{}", self.name).into(),
        }
    }
}
