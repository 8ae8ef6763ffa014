//! A program of the corpus, and what is planted in it.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RealProgram {
    Lammps,
    OpenFoam,
    Gromacs,
    Cp2k,
    Gpaw,
    Meep,
    Hpcc,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plant {
    Nothing,
    /// One rank has most of the atoms, cells or costly material.
    Uneven,
    /// LAMMPS's own cure of `Uneven`.
    Balanced,
    /// A rank of its own for GROMACS's PME, which mostly idles.
    Pme,
    /// Two OpenMP threads on each rank's one core.
    Threads,
    /// Two OpenBLAS threads in each unbound rank.
    Blas,
    /// The whole state is written at every step.
    Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    pub program: RealProgram,
    pub plant: Plant,
    pub ranks: usize,
    /// Of LAMMPS.
    pub steps: u32,
    /// About how many times longer it is to run. CP2K ignores it.
    pub length: u32,
}

impl Case {
    /// It takes 2 to 12 s on two cores.
    pub const fn new(program: RealProgram, plant: Plant) -> Self {
        Self {
            program,
            plant,
            ranks: 2,
            steps: 700,
            length: 1,
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self.program {
            RealProgram::Lammps => "LAMMPS",
            RealProgram::OpenFoam => "OpenFOAM",
            RealProgram::Gromacs => "GROMACS",
            RealProgram::Cp2k => "CP2K",
            RealProgram::Gpaw => "GPAW",
            RealProgram::Meep => "Meep",
            RealProgram::Hpcc => "HPCC",
        })?;
        match self.plant {
            Plant::Nothing => Ok(()),
            plant => write!(out, " `{}`", format!("{plant:?}").to_lowercase()),
        }
    }
}
