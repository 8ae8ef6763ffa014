//! Calls go under their C names, and their sites are in the user's code, whatever its language.

use std::process::Command;

use kpx_tests::{Family, Job, Json, Mpi, Program, Report, Stage, Tracer, source};

use crate::checks::{EXACT, await_mpi_probes, call_site};

fn check_fortran(mpis: impl Iterator<Item = Mpi>, binding: &str) {
    // mpif.h defines every constant, used or not.
    let program = Program::new("alltoall.F90")
        .flag(format!("-D{binding}"))
        .flag("-Wno-unused-parameter");
    for mpi in mpis.flat_map(Mpi::both_ways) {
        let report = Job::start(&mut mpi.mpirun(2, program.build(&mpi)), 2).trace(EXACT);
        for rank in 0..2 {
            report.assert_exact_count(rank, "MPI_Alltoall", 100.0);
            assert_eq!(report.call(rank, "MPI_Alltoall")["bytes_sent"], 4000);
            assert_eq!(report.call(rank, "MPI_Allgather")["bytes_sent"], 12);
            assert_eq!(
                report.rank(rank)["calls"]
                    .as_object()
                    .map(|calls| calls.len()),
                Some(2)
            );
        }
        let site = call_site(&report, "alltoall.F90", "alltoall");
        assert_eq!(site["count"], 200);
        assert!(
            site["site"]["function"]
                .text()
                .starts_with("transpose_blocks"),
            "{site}"
        );
    }
}

/// Intel's runtime package has no Fortran modules, and those of conda-forge's MPICH 5 need a newer
/// gfortran than Debian's.
fn with_modules() -> impl Iterator<Item = Mpi> {
    Mpi::all().filter(|mpi| mpi.family != Family::Intel && mpi.name != "conda-mpich5")
}

#[test]
fn fortran_through_mpif_h() {
    check_fortran(Mpi::all(), "MPIF_H");
}

#[test]
fn fortran_through_use_mpi() {
    check_fortran(with_modules(), "USE_MPI");
}

#[test]
fn fortran_through_use_mpi_f08() {
    check_fortran(with_modules(), "USE_MPI_F08");
}

#[test]
fn a_call_from_a_cpp_library_is_one_demangled_site_for_all_ranks() {
    for mpi in Mpi::all() {
        let library = Program::new("halo.cpp").shared().build(&mpi);
        let program = Program::new("halo_user.cpp")
            .flag("-fPIE")
            .flag("-pie")
            .flag(library);
        let report = Job::start(&mut mpi.mpirun(2, program.build(&mpi)), 2).trace(EXACT);
        assert_eq!(
            report["call_sites"].items().len(),
            1,
            "{}",
            report["call_sites"]
        );
        let site = call_site(&report, "halo.cpp", "allreduce");
        assert_eq!(site["count"], 50);
        assert_eq!(site["site"]["function"], "grid::Halo::exchange");
        assert!(
            site["site"]["object"].text().ends_with("libhalo.so"),
            "{site}"
        );
    }
}

/// Debian's mpi4py belongs to Debian's interpreter, whichever is first on the path.
fn python_job() -> Command {
    let mut command = Mpi::open_mpi().mpirun(2, "/usr/bin/python3");
    command.arg(source("exchange.py"));
    command
}

fn trace_python_after_import() -> Report {
    let stage = Stage::default();
    stage.open("import");
    Job::start_on(stage, &mut python_job(), 2).trace(EXACT)
}

#[track_caller]
fn assert_python_calls(report: &Report) {
    report.assert_exact_count(0, "MPI_Send", 40.0);
    report.assert_exact_count(1, "MPI_Recv", 40.0);
    report.assert_exact_count(1, "MPI_Barrier", 7.0);
    assert_eq!(report.call(0, "MPI_Send")["bytes_sent"], 12_000);
    assert_eq!(report.call(1, "MPI_Recv")["bytes_received"], 12_000);
}

#[test]
fn mpi4py() {
    assert_python_calls(&trace_python_after_import());
}

#[test]
fn mpi4py_sites_are_python_lines() {
    assert_python_sites(&trace_python_after_import());
}

#[track_caller]
fn assert_python_sites(report: &Report) {
    for (marker, count) in [("send", 40), ("barrier", 14)] {
        let site = call_site(report, "exchange.py", marker);
        assert_eq!(site["count"], count);
        assert_eq!(site["site"]["function"], "exchange");
    }
}

#[test]
fn launch_mode_misses_no_call_of_a_library_that_python_loads() {
    let stage = Stage::default();
    stage.open("import");
    stage.open("start");
    for (recorder, source) in [
        ("--recorder=never", "probes"),
        ("--recorder=auto", "recorder"),
    ] {
        let report = Tracer::launch(&stage, &python_job(), &["--exact", recorder]).report();
        assert_eq!(report["basis"]["calls"]["source"], source);
        assert_python_calls(&report);
        assert_python_sites(&report);
    }
}

#[test]
fn a_library_loaded_after_attach_is_traced_and_the_blind_interval_reported() {
    let stage = Stage::default();
    let mut launcher = stage.spawn(&mut python_job());
    let pids = stage.await_ranks("import", 2);
    let mut tracer = Tracer::attach(&stage, &[launcher.pid()], EXACT);
    stage.open("import");
    stage.await_ranks("start", 2);
    await_mpi_probes(&pids);
    stage.open("start");
    launcher.wait().success();
    let report = tracer.report();
    assert_python_calls(&report);
    assert!(report.warns_of("blind"), "{}", report["warnings"]);
}
