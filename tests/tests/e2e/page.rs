//! The HTML report, in a real browser.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use kpx_tests::{
    Job, Json, Mpi, Program, Stage, Tracer, assert_near, browse, kpx_trace, marked_line, source,
};

use serde_json::{Value, json};

use crate::checks::{NOBODY, assert_mentions, late_sender, make, start_busy};
use crate::snapshots::recording;

#[test]
fn a_reader_can_zoom_sort_and_follow_a_finding() {
    let (stage, report) = late_sender();
    let page = make(&stage, &["report", "--format", "html"], "run.html");

    let first = browse("first_screen", &page);
    let efficiency = format!("{:.0}%", 100.0 * report["efficiency"]["overall"].number());
    assert_mentions(first[".verdict"].text(), &[&efficiency, "Load imbalance"]);
    assert_mentions(first[".tree"].text(), &["Load balance", "Transfer"]);
    assert_mentions(first[".finding"].text(), &["dawdle"]);

    let facts = browse("explore", &page);
    assert_eq!(
        facts["dead_links"].items().len(),
        0,
        "{}",
        facts["dead_links"]
    );
    assert!(facts["light"].number() > 600.0 && facts["dark"].number() < 150.0);
    let zoom = &facts["zoom"];
    let span_s = |view: &str| (zoom[view]["to"].number() - zoom[view]["from"].number()) / 1e9;
    assert_near("the whole", span_s("whole"), report.elapsed(), 1e-6);
    assert_near("a step", span_s("button"), report.elapsed() / 3.0, 1e-6);
    assert!((0.2..0.3).contains(&(span_s("dragged") / report.elapsed())));
    assert_eq!(zoom["whole"]["messages"], 40.0);
    assert!((1.0..20.0).contains(&zoom["dragged"]["messages"].number()));
    let tips = zoom["tips"].to_string();
    assert_mentions(
        &tips,
        &[
            "MPI_Recv on rank 1",
            "starts at",
            "called from communicate",
            "4 B received from rank 0",
            "late sender",
            "Message from rank 0 to rank 1",
            "it ended a wait of rank 1",
        ],
    );
    let [before, after, whole] = [0, 1, 2].map(|it| zoom["frame"][it].number());
    assert!(
        before < 0.6 * whole && after > 0.99 * whole,
        "{}",
        zoom["frame"]
    );

    let order =
        |click: usize| Vec::from_iter(facts["sorted"][click].items().iter().map(Json::number));
    assert!(order(0).is_sorted_by(|a, b| a > b) && order(1).is_sorted() && order(0).len() > 1);
    for (name, phrase) in [
        ("Source line", "void dawdle(void)"),
        ("Ranks", "By rank"),
        ("Waits", "late sender"),
        ("Timeline", "critical path"),
    ] {
        let target = &facts["evidence"][name];
        assert_eq!(target["on_screen"], true, "{name}");
        assert_mentions(target["text"].text(), &[phrase]);
    }
}

fn stored_page(stage: &Stage, command: &str, runs: &[&str]) -> PathBuf {
    let mut words = kpx_trace();
    words
        .args([command, "--format=html", "-o", "page.html"])
        .args(runs.iter().map(|it| recording(it)));
    stage.run(&mut words).success();
    stage.path("page.html")
}

/// Rank 0 alone spends 50 ms in `refine` in each of 20 rounds, and rank 1 waits for it in a barrier.
#[test]
fn an_analyst_can_work_in_it_by_pointer_or_keys_and_send_the_link() {
    let stage = Stage::default();
    let facts = browse("work", &stored_page(&stage, "report", &["imbalance.kpx"]));
    let span_s = |it: &Value| (it["to"].number() - it["from"].number()) / 1e9;
    let example = &facts["example"];
    assert_mentions(
        example["text"].text(),
        &[
            "rank 1 waits",
            "in MPI_Barrier for rank 0",
            "sampled in refine",
        ],
    );
    assert_near(
        "the wait, with as much on each side",
        span_s(example),
        0.15,
        0.01,
    );
    assert_eq!(example["on_screen"], true);
    for tip in [&facts["call"], &facts["thin_call"]["text"]] {
        assert_mentions(
            tip.text(),
            &[
                "MPI_Barrier on rank 0",
                "starts at",
                "takes",
                "imbalance.c:24",
            ],
        );
    }
    assert_eq!(facts["thin_call"]["fits"], true);

    let one_rank = &facts["one_rank"];
    assert_mentions(
        one_rank["call-totals"].text(),
        &["rank 0", "MPI_Barrier\t20\t"],
    );
    assert_mentions(one_rank["profile"].text(), &["refine\t~1.0"]);
    assert_mentions(one_rank["on-cpu"].text(), &["~1.9", "in the selection"]);
    let span = &facts["span"];
    assert_near("a drag over a quarter", span_s(span), 0.53, 0.03);
    assert_mentions(span["on-cpu"].text(), &["On a CPU ~1.", "in the selection"]);
    assert_mentions(span["call-totals"].text(), &["MPI_Barrier\t1"]);

    assert_mentions(facts["matches"].text(), &["(25% of all)"]);
    assert_eq!(facts["zoomed"], json!([true, false]));
    assert_eq!(facts["kept"][0], facts["kept"][1]);
    assert_mentions(facts["kept"][1]["zoomed"].text(), &["refine"]);
    assert_mentions(facts["function_line"].text(), &["~1.0"]);
    assert_eq!(facts["overflowing"], json!([]));
}

#[test]
fn a_lock_leads_to_the_line_that_waits_and_has_no_section_without_waits() {
    let [locks, mpi] = ["locks.kpx", "mpi.kpx"]
        .map(|name| fs::read_to_string(stored_page(&Stage::default(), "report", &[name])).unwrap());
    assert_mentions(
        &locks,
        &[
            r##"href="#source-0-30">Source line"##,
            r#"id="source-0-30""#,
        ],
    );
    assert!(!mpi.contains(r#"id="locks""#));
}

#[test]
fn a_comparison_has_its_flame_graphs_and_plots() {
    let stage = Stage::default();
    let facts = browse(
        "compare",
        &stored_page(&stage, "compare", &["imbalance.kpx", "locks.kpx"]),
    );
    assert_mentions(
        facts["text"].text(),
        &[
            "p=1: ",
            "rebuild_table",
            "refine",
            "Efficiency",
            "different names",
        ],
    );
    assert_mentions(facts["tip"].text(), &["more in the last run"]);
    // Each run has a speed-up and four efficiencies.
    assert_eq!(facts["dots"], 10);
    assert_eq!(facts["overflowing"], json!([]));
}

#[test]
fn estimates_and_unseen_stretches_are_marked() {
    let job = start_busy(&Mpi::open_mpi(), 0);
    job.stage.open("start");
    let mut tracer = job.attach(&["-d", "1.5s"]);
    tracer.report();
    let Job {
        launcher, stage, ..
    } = job;
    drop(launcher);
    fs::rename(&tracer.recording, stage.path("run.kpx")).unwrap();
    let facts = browse(
        "read",
        &make(&stage, &["report", "--format", "html"], "run.html"),
    );
    assert!(facts["estimates"].number() >= 3.0);
    assert_mentions(
        facts["text"].text(),
        &["estimated from samples", "some calls unseen", "≥"],
    );
}

#[test]
fn source_is_annotated_and_read_only_with_the_callers_rights() {
    let (mpi, stage) = (Mpi::open_mpi(), Stage::default());
    let folder = source("").display().to_string();
    let program =
        Program::new("counted.c").flag(format!("-fdebug-prefix-map={folder}=/built/elsewhere/"));
    let line = marked_line("counted.c", "corner");
    let mut tracer = Tracer::launch(
        &stage,
        mpi.mpirun(2, program.build(&mpi)).arg("17"),
        &["--count", &format!("counted.c:{line}")],
    );
    stage.open("start");
    tracer.report();
    let page = |options: &[&str], caller: Option<u32>| {
        let mut command = kpx_trace();
        command.envs(caller.map(|it| ("SUDO_UID", it.to_string())));
        command.args(["report", "--format", "html", "--force", "-o", "run.html"]);
        stage
            .run(command.args(options).arg(&tracer.recording))
            .success();
        stage.read("run.html")
    };
    let (here, text) = (["--source-dir", "."], "corners++");
    assert!(!page(&[], None).contains(text));

    fs::set_permissions(stage.folder(), Permissions::from_mode(0o755)).unwrap();
    let copy = stage.copy_in(&source("counted.c"), "counted.c");
    let found = page(&here, Some(NOBODY));
    let row = found
        .split("<tr")
        .find(|it| it.contains(text))
        .expect("the line");
    assert_mentions(row, &["<td>34</td>", &format!(">{line}<")]);
    assert_mentions(&found, &["changed after the trace"]);

    fs::set_permissions(&copy, Permissions::from_mode(0o600)).unwrap();
    assert!(page(&here, None).contains(text));
    assert!(!page(&here, Some(NOBODY)).contains(text));
    fs::rename(&copy, stage.path("private-key")).unwrap();
    symlink("private-key", &copy).unwrap();
    assert!(!page(&here, None).contains(text));
}
