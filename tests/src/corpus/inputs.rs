//! Each program's input and command line.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::case::{Case, Plant, RealProgram};
use crate::Stage;

const HPCC_EXAMPLE: &str = "/usr/share/doc/hpcc/examples/_hpccinf.txt";
const FOAM_HOME: (&str, &str) = ("WM_PROJECT_DIR", "/usr/share/openfoam");
const FOAM_CELLS: usize = 32 * 32 * 32;

fn input(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("corpus")
        .join(name)
}

/// Puts the input on the stage, and gives the words that follow `env`.
pub(super) fn prepare(case: Case, stage: &Stage) -> Vec<OsString> {
    let plant = format!("{:?}", case.plant).to_lowercase();
    let length = case.length;
    let (words, file) = match case.program {
        RealProgram::Lammps => (
            format!(
                "lmp -var plant {plant} -var steps {} -in",
                case.steps * length
            ),
            Some("slab.lmp"),
        ),
        RealProgram::OpenFoam => {
            prepare_cavity(case, stage);
            let (name, value) = FOAM_HOME;
            (format!("{name}={value} icoFoam -parallel"), None)
        }
        RealProgram::Gromacs => {
            let mut parameters = fs::read_to_string(input("water.mdp")).expect("read water.mdp");
            if case.plant == Plant::Output {
                parameters += "nstxout = 1\nnstvout = 1\nnstxout-compressed = 1\n";
            }
            prepare_gromacs(stage, &parameters);
            let pme = u8::from(case.plant == Plant::Pme);
            let steps = 1800 * length;
            let run = format!("gmx_mpi mdrun -nsteps {steps} -npme {pme} -notunepme -ntomp 1");
            (run, None)
        }
        RealProgram::Cp2k => (
            "CP2K_DATA_DIR=/usr/share/cp2k cp2k.psmp -i".into(),
            Some("cp2k_water.inp"),
        ),
        RealProgram::Gpaw => (
            format!("LENGTH={length} /usr/bin/gpaw python"),
            Some("gpaw_water.py"),
        ),
        RealProgram::Meep => (
            format!("PLANT={plant} LENGTH={length} /usr/bin/python3"),
            Some("meep_guide.py"),
        ),
        RealProgram::Hpcc => {
            stage.write("hpccinf.txt", hpcc_input(2000 * length.isqrt()));
            ("hpcc".into(), None)
        }
    };
    let words = words.split(' ').map(OsString::from);
    words.chain(file.map(|name| input(name).into())).collect()
}

/// Makes `topol.tpr`: a box of water, with these run parameters.
pub fn prepare_gromacs(stage: &Stage, parameters: &str) {
    let includes = "#include \"oplsaa.ff/forcefield.itp\"\n#include \"oplsaa.ff/spce.itp\"\n";
    let topology = format!("{includes}[ system ]\nwater\n[ molecules ]\n");
    stage.write("topol.top", topology);
    stage.write("grompp.mdp", parameters);
    for step in [
        "solvate -cs spc216.gro -box 3.72412 -o conf.gro -p topol.top",
        "grompp -maxwarn 2",
    ] {
        let mut gmx = Command::new("gmx");
        stage.run(gmx.args(step.split(' '))).success();
    }
}

/// Meshes a lid-driven cavity, and gives each rank a slab of its cells.
fn prepare_cavity(case: Case, stage: &Stage) {
    let mut copy = Command::new("cp");
    stage
        .run(copy.arg("-r").arg(input("cavity/.")).arg("."))
        .success();
    let end = format!("endTime {};", 0.055 * f64::from(case.length));
    let mut settings = stage
        .read("system/controlDict")
        .replace("endTime 0.055;", &end);
    if case.plant == Plant::Output {
        settings = settings.replace("writeInterval 1000;", "writeInterval 1;");
    }
    stage.write("system/controlDict", settings);
    let header = |class, object| {
        format!("FoamFile {{ version 2.0; format ascii; class {class}; object {object}; }}\n")
    };
    let method = "method manual; manualCoeffs { dataFile \"owners\"; }";
    let division = format!("numberOfSubdomains {}; {method}\n", case.ranks);
    stage.write(
        "system/decomposeParDict",
        header("dictionary", "decomposeParDict") + &division,
    );
    let owner = |cell| match case.plant {
        Plant::Uneven => usize::from(cell >= FOAM_CELLS * 3 / 4),
        _ => cell * case.ranks / FOAM_CELLS,
    };
    let owners = Vec::from_iter((0..FOAM_CELLS).map(|cell| owner(cell).to_string()));
    let list = format!("{FOAM_CELLS} (\n{}\n)\n", owners.join("\n"));
    stage.write("constant/owners", header("labelList", "owners") + &list);
    for tool in ["blockMesh", "decomposePar"] {
        stage.run(Command::new(tool).envs([FOAM_HOME])).success();
    }
}

/// Debian's example, with a matrix of this size on a 1 × 2 grid.
pub fn hpcc_input(size: u32) -> String {
    let example = fs::read_to_string(HPCC_EXAMPLE).expect("read HPCC's example input");
    let adapt = |line: &str| match line.split_whitespace().nth(1) {
        Some("Ns") => format!("{size} Ns\n"),
        Some("Ps") => "1 Ps\n".into(),
        _ => format!("{line}\n"),
    };
    example.lines().map(adapt).collect()
}
