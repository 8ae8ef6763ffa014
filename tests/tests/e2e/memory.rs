//! `--memory` on planted problems and their clean twins, without a PMU.

use std::path::PathBuf;
use std::process::Command;

use kpx_tests::{
    Guest, Job, Json, Mpi, Program, Report, Stage, Tracer, kpx_trace, marked_line, patched_bytes,
    source,
};
use serde_json::{Value, json};

use crate::checks::assert_mentions;

const KINDS: [&str; 4] = [
    "false_sharing",
    "true_sharing",
    "dram_contention",
    "numa_imbalance",
];
const SOURCE: &str = "sharing.c";

fn build(name: &str, has_lines: bool) -> PathBuf {
    let program = Program::new(name).flag("-fopenmp");
    program
        .flag(if has_lines { "-g" } else { "-g0" })
        .build_without_mpi()
}

fn trace(name: &str, has_lines: bool, arguments: &[&str]) -> Report {
    let mut command = Command::new(build(name, has_lines));
    command.args(arguments).envs(
        [("OMP_PROC_BIND", "spread")]
            .into_iter()
            .filter(|_| name != SOURCE),
    );
    Job::start(&mut command, 1).trace(&["--memory"])
}

fn findings(report: &Report) -> Vec<&Value> {
    let all = report["findings"].items().iter();
    all.filter(|it| KINDS.contains(&it["kind"].text()))
        .collect()
}

/// Checks that there is just one problem, and gives its details.
#[track_caller]
fn the_problem(report: &Report, kind: &str, function: &str, object: &str) -> Value {
    let memory = &report["memory"];
    let [finding] = findings(report)[..] else {
        panic!("not one finding, in {object}: {memory}");
    };
    assert!(
        finding["kind"] == kind
            && finding["site"]["function"].text().contains(function)
            && finding["object"].text().starts_with(object),
        "{finding} is not {kind} in {function} on {object}"
    );
    assert_eq!(memory["sharing"][0]["confirmed_by"], "watchpoints");
    memory["sharing"][0].clone()
}

/// Each thread's offset, size and whether it writes.
fn touches(sharing: &Value) -> Vec<(u64, u64, bool)> {
    let touch = |it: &Value| {
        (
            it["offset"].number() as u64,
            it["bytes"].number() as u64,
            it["writes"] == true,
        )
    };
    let mut touches: Vec<_> = sharing["threads"].items().iter().map(touch).collect();
    touches.sort_unstable();
    touches
}

const SIDE_BY_SIDE: [(u64, u64, bool); 2] = [(0, 8, true), (8, 8, true)];

fn line(name: &str, marker: &str, has_lines: bool) -> Value {
    json!(has_lines.then(|| marked_line(name, marker)))
}

#[test]
fn false_sharing_in_a_global_and_in_an_openmp_array() {
    for has_lines in [true, false] {
        for (mode, function, object, marker) in [
            ("global", "increment", "tallies", "increment"),
            ("openmp", "sum_in_parallel", "partial", "partial"),
        ] {
            let sharing = the_problem(
                &trace(SOURCE, has_lines, &[mode]),
                "false_sharing",
                function,
                object,
            );
            assert_eq!(sharing["site"]["line"], line(SOURCE, marker, has_lines));
            assert_eq!(sharing["within_object"], true);
            assert_eq!(touches(&sharing), SIDE_BY_SIDE);
        }
    }
}

#[test]
fn false_sharing_in_a_heap_struct_and_between_two_blocks() {
    for has_lines in [true, false] {
        for (mode, maker, offsets) in [
            ("heap", "make_pair", [0, 8]),
            ("neighbours", "make_counter", [0, 0]),
        ] {
            let report = trace(SOURCE, has_lines, &[mode]);
            let sharing = the_problem(
                &report,
                "false_sharing",
                "bump",
                &format!("block from {maker}"),
            );
            assert_eq!(
                sharing["objects"][0]["allocated_at"][0]["line"],
                line(SOURCE, maker, has_lines)
            );
            assert_eq!(sharing["within_object"], mode == "heap");
            assert_eq!(touches(&sharing), offsets.map(|offset| (offset, 8, true)));
        }
    }
}

#[test]
fn false_sharing_in_fortran() {
    for has_lines in [true, false] {
        let sharing = the_problem(
            &trace("sharing.f90", has_lines, &[]),
            "false_sharing",
            "",
            "block from",
        );
        let object = &sharing["objects"][0];
        assert_eq!(
            object["allocated_at"][0]["line"],
            line("sharing.f90", "allocate", has_lines)
        );
        assert_eq!(
            [&object["allocated_at"][0]["object"], &object["bytes"]],
            [&json!("sharing"), &json!(16)]
        );
        assert_eq!(touches(&sharing), SIDE_BY_SIDE);
    }
}

#[test]
fn true_sharing_has_the_same_bytes() {
    for has_lines in [true, false] {
        let sharing = the_problem(
            &trace(SOURCE, has_lines, &["true"]),
            "true_sharing",
            "bump",
            "total",
        );
        assert_eq!(touches(&sharing), [(0, 8, true); 2]);
    }
}

#[test]
fn a_reader_suffers_from_its_writing_neighbour() {
    let sharing = the_problem(
        &trace(SOURCE, true, &["reader"]),
        "false_sharing",
        "",
        "tallies",
    );
    assert_eq!(touches(&sharing), [(0, 8, true), (8, 8, false)]);
}

#[test]
fn a_launched_program_can_throw_from_new_and_has_its_vector_named() {
    let stage = Stage::default();
    stage.open("start");
    let mut command = Command::new(build("sharing.cpp", true));
    let report = Tracer::launch(
        &stage,
        command.env("OMP_PROC_BIND", "spread"),
        &["--memory"],
    )
    .report();
    assert_eq!(stage.notes(0)["caught"], 1.0);
    let sharing = the_problem(&report, "false_sharing", "main", "block from main");
    assert_eq!(
        sharing["objects"][0]["allocated_at"][0]["line"],
        line("sharing.cpp", "vector", true)
    );
    assert_eq!(sharing["site"]["line"], line("sharing.cpp", "count", true));
    assert_eq!(touches(&sharing), [(0, 4, true), (4, 4, true)]);
}

#[test]
fn the_text_and_the_page_give_the_problem_its_cure_and_the_source() {
    let mut job = Job::start(Command::new(build(SOURCE, true)).arg("heap"), 1);
    let mut tracer = job.attach(&["--memory", "--exact", "--without", "cookies"]);
    job.finish();
    tracer.report();
    let object = format!(
        "block from make_pair (sharing.c:{})",
        marked_line(SOURCE, "make_pair")
    );
    for (format, file) in [("text", "run.txt"), ("html", "run.html")] {
        let mut command = kpx_trace();
        command.args(["report", "--format", format, "-o", file]);
        job.stage.run(command.arg(&tracer.recording)).success();
        let text = Vec::from_iter(job.stage.read(file).split_whitespace()).join(" ");
        assert_mentions(
            &text,
            &["False sharing", &object, "bytes 8-15", "alignas(64)"],
        );
        assert_mentions(
            &text,
            &[
                "from the timer",
                "cannot tell DRAM contention",
                "Cache lines that threads share",
            ],
        );
    }
}

#[test]
fn every_kind_of_object_is_named() {
    for (mode, object) in [
        ("stack", "the main thread's stack"),
        ("grown", "block from grow"),
        ("aligned", "block from align"),
        ("cleared", "block from clear"),
        ("mapped", "mapping from map"),
        ("successor", "block from reuse"),
    ] {
        the_problem(
            &trace(SOURCE, true, &[mode]),
            "false_sharing",
            "bump",
            object,
        );
    }
}

#[test]
fn a_block_whose_making_was_not_seen_goes_by_its_mapping() {
    for (mode, method) in [("early", "exact"), ("unseen_successor", "windows")] {
        let report = trace(SOURCE, true, &[mode]);
        let sharing = the_problem(&report, "false_sharing", "bump", "[heap]+0x");
        assert_eq!(sharing["within_object"], Value::Null);
        assert_eq!(report["basis"]["allocations"]["method"], method);
    }
}

#[test]
fn true_sharing_is_found_while_the_allocators_are_shed() {
    let report = trace(SOURCE, true, &["unseen_true", "2"]);
    the_problem(&report, "true_sharing", "bump", "[heap]+0x");
    assert_eq!(report["basis"]["allocations"]["method"], "windows");
}

#[test]
fn clean_twins_are_not_flagged() {
    let modes = [
        "padded",
        "streaming",
        "reused",
        "read_only",
        "in_turn",
        "unseen_reused",
        "rare",
    ];
    // The others are told apart by their accesses alone.
    for (has_lines, modes) in [(true, &modes[..]), (false, &modes[..3])] {
        for &mode in modes {
            let report = trace(SOURCE, has_lines, &[mode, "0.7"]);
            let memory = &report["memory"];
            assert!(
                findings(&report).is_empty() && memory["samples"].number() > 0.0,
                "{mode}: {memory}"
            );
            assert_eq!(memory["contention"], Value::Null);
            let loops = memory["bound_loops"].items();
            assert_eq!(
                loops.len(),
                usize::from(mode == "streaming"),
                "{mode}: {memory}"
            );
            for it in loops {
                assert_eq!(it["site"]["function"], "stream");
                assert!(
                    it["objects"][0]["name"]
                        .text()
                        .starts_with("block from make_array")
                );
            }
        }
    }
}

#[test]
fn lammps_shares_nothing_and_is_left_as_it_was() {
    let stage = Stage::default();
    let mut command = Mpi::open_mpi().mpirun(2, "lmp");
    command.args("-log none -var cells 20 -var steps 1000000 -in".split(' '));
    let mut launcher = stage.spawn(command.arg(source("lennard_jones.lmp")));
    launcher.wait_until("the simulation to begin", |_| {
        stage.path("running").exists()
    });
    let ranks = kpx_tests::descendants(launcher.pid());
    let patched = || Vec::from_iter(ranks.iter().map(|&pid| patched_bytes(pid, "libc.so")));
    let before = patched();
    let mut tracer = Tracer::attach(&stage, &[launcher.pid()], &["--memory", "-d", "1.5s"]);
    let report = tracer.report();
    assert!(launcher.is_running() && findings(&report).is_empty());
    assert_eq!(
        report["memory"]["accesses"][0]["site"]["function"],
        "LAMMPS_NS::PairLJCut::compute"
    );
    assert_eq!(Report::of_recording(&tracer.recording), report);
    assert_eq!(patched(), before);
}

/// Traces a program on a host whose PMU describes one of the kernel's software events as its loads.
fn under_pmu(event: &str, mode: &str, seconds: &str) -> Report {
    let stage = Stage::default();
    stage.open("start");
    let script = r#"mount -t tmpfs none /sys/bus/event_source/devices
        (cd /sys/bus/event_source/devices; mkdir -p cpu/events cpu/format; cd cpu; echo 1 > type
        echo config:0-7 > format/event; echo config1:0-15 > format/ldlat
        echo event=$0,ldlat=3 > events/mem-loads; echo event=0x9 > events/mem-loads-aux)
        exec "$@""#;
    let mut command = Command::new("unshare");
    command
        .args(["-m", "sh", "-ec", script, event])
        .arg(kpx_trace().get_program());
    command
        .args(["--memory", "--format", "json", "--"])
        .arg(build(SOURCE, true))
        .args([mode, seconds]);
    Report::parse(&stage.run(&mut command).success().stdout)
}

#[test]
fn the_timer_stands_in_for_a_pmu_that_stays_silent() {
    const DUMMY: &str = "0x9";
    let report = under_pmu(DUMMY, "global", "2.5");
    assert!(report.warns_of("had no addresses") && report["memory"]["source"] == "timer");
    the_problem(&report, "false_sharing", "increment", "tallies");
}

/// Page faults have addresses too, so under a PMU's name they take the samplers' whole path.
#[test]
fn a_described_pmu_is_sampled() {
    const PAGE_FAULTS: &str = "0x2";
    let report = under_pmu(PAGE_FAULTS, "streaming", "0.3");
    let access = &report["memory"]["accesses"][0];
    assert_eq!(report["memory"]["source"], "pebs");
    assert_eq!(access["site"]["line"], line(SOURCE, "stream", true));
    assert!(
        access["object"]["name"]
            .text()
            .starts_with("block from make_array")
    );
}

#[test]
fn a_misplaced_array_is_found_in_a_guest_with_two_numa_nodes() {
    let (stage, program) = (Stage::default(), build("misplaced.c", true));
    let script = format!(
        "echo 0 > /proc/sys/kernel/numa_balancing
        echo never > /sys/kernel/mm/transparent_hugepage/enabled
        kpx-trace --memory --budget 50% --format json -o run.kpx -- {}",
        program.display()
    );
    let guest = Guest::default().with(program).with_two_numa_nodes();
    let report = Report::parse(&guest.run(&stage, &script).success().stdout);
    let rows = report["memory"]["numa"].items();
    let row = |name: &str| {
        let found = rows.iter().find(|it| it["object"]["name"] == name);
        found.unwrap_or_else(|| panic!("no {name} in {}", report["memory"]))
    };
    // That kernel's probes are classic, so only the block's mmap is seen.
    let misplaced = format!(
        "mapping from main (misplaced.c:{})",
        marked_line("misplaced.c", "misplaced")
    );
    for (name, cure) in [(misplaced.as_str(), "first_touch"), ("table", "interleave")] {
        assert_eq!(row(name)["cure"], cure);
        assert!(row(name)["remote_share"].number() > 0.25 && row(name)["imbalance"].number() > 0.9);
        assert_eq!(
            report["findings"].item("object", name)["kind"],
            "numa_imbalance"
        );
    }
    assert!(row("placed")["remote_share"].number() < 0.05);
    assert_eq!(findings(&report).len(), 2);
    assert_eq!(report["basis"]["allocations"]["coverage"], 0.0);
}
