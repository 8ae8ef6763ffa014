//! Code that no file of root's leads to: generated, moved, without a main thread, or in a user's container.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use kpx_tests::{Job, Json, Mpi, Program, Report, Stage};

use crate::checks::{EXACT, NOBODY, ROUNDS, hand_to_nobody};

/// Half of what the program spends in each function.
const LEAST_S: f64 = 0.2;

fn trace(mode: &str) -> Report {
    let program = Program::new("unmapped.c")
        .flag("-pthread")
        .build_without_mpi();
    let mut job = Job::start(Command::new(program).arg(mode), 1);
    let mut tracer = job.attach(&[]);
    job.stage.open("start");
    job.reach("stop");
    let report = tracer.interrupt();
    fs::remove_file(format!("/tmp/perf-{}.map", job.pids[0])).ok();
    job.finish();
    assert_eq!(report["program"], "unmapped");
    assert!(
        report.function("crunch")["self_s"].number() > LEAST_S,
        "{}",
        report["functions"]
    );
    report
}

#[test]
fn generated_code_is_named_from_its_perf_map() {
    let report = trace("generated");
    assert!(report.function("count_down")["self_s"].number() > LEAST_S);
    for caller in ["py::step:model.py", "main"] {
        assert!(report.function(caller)["total_s"].number() > LEAST_S);
    }
}

#[test]
fn text_that_was_moved_keeps_its_names() {
    assert_eq!(trace("moved").function("crunch")["object"], "unmapped");
}

#[test]
fn a_process_works_on_without_its_main_thread() {
    trace("orphaned");
}

/// The job has a user namespace, a root of its own, and its code on FUSE, as under Apptainer.
fn start_contained(mounting: &str) -> Job {
    const SCRIPT: &str = r#"mount -t tmpfs none device && mknod -m 666 device/fuse c 10 229 &&
        mount --bind device/fuse /dev/fuse &&
        exec setpriv --reuid "$0" --regid "$0" --clear-groups unshare --map-root-user --mount --pid --fork --kill-child --mount-proc sh -ec "$1""#;
    let stage = Stage::default();
    for folder in ["device", "image", "mounted", "empty"] {
        fs::create_dir(stage.path(folder)).expect("create a folder");
    }
    stage.copy_in(&Mpi::mpich().build("rounds.c"), "image/rounds");
    hand_to_nobody(&stage);
    let inside = format!(
        "{mounting}; exec mpirun.mpich -np 2 env LD_LIBRARY_PATH=mounted mounted/rounds {ROUNDS}"
    );
    let mut command = Command::new("unshare");
    command.process_group(0).env("UCX_TLS", "sysv,self");
    command.args(["--mount", "sh", "-c", SCRIPT, &NOBODY.to_string(), &inside]);
    Job::start_on(stage, &mut command, 2)
}

#[test]
fn another_users_container_is_traced_and_what_fuse_hides_is_named() {
    let report = start_contained("bindfs -o allow_other image mounted").trace(EXACT);
    report.assert_exact_count(1, "MPI_Allreduce", ROUNDS + 1.0);
    assert!(
        report.warns_of("allow_sys_admin_access"),
        "{}",
        report["warnings"]
    );
}

#[test]
fn a_library_under_a_containers_overlay_is_probed() {
    let mounting =
        "cp -r image whole; cp -L $(ldd image/rounds | grep -o '/[^ ]*libmpich[^ ]*') whole
        mkdir lower; bindfs -o allow_other whole lower
        mount -t overlay -o lowerdir=empty:lower overlay mounted";
    let report = start_contained(mounting).trace(EXACT);
    report.assert_exact_count(1, "MPI_Allreduce", ROUNDS + 1.0);
    assert!(!report.warns_of("refused"), "{}", report["warnings"]);
}
