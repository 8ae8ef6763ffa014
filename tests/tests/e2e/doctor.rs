//! `doctor`, and the manual that packages carry.

use std::process::Command;

use kpx_tests::{Json, Outcome, Stage, kpx_trace};
use serde_json::Value;

use crate::checks::{assert_mentions, kpx_trace_as_nobody};

fn examine(stage: &Stage, mut kpx_trace: Command, without: &[&str]) -> Value {
    kpx_trace.args(["doctor", "--format", "json"]);
    kpx_trace.args(without.iter().map(|it| format!("--without={it}")));
    let Outcome { status, stdout, .. } = stage.run(&mut kpx_trace);
    let found: Value = serde_json::from_str(&stdout).expect("JSON");
    assert_eq!(found["can_trace"], status.success());
    for check in found["checks"].items() {
        assert_eq!(
            check["remedy"].is_null(),
            check["status"] == "ok",
            "{check}"
        );
    }
    found
}

fn status<'a>(found: &'a Value, name: &str) -> &'a str {
    found["checks"].item("name", name)["status"].text()
}

#[test]
fn each_feature_that_is_turned_off_is_named() {
    let stage = Stage::default();
    let whole = examine(&stage, kpx_trace(), &[]);
    assert_eq!(whole["can_trace"], true);
    assert!((1e-7..1e-3).contains(&whole["cost"]["call_s"].number()));
    let has_pmu = ["ibs_op", "cpu/events/mem-loads"].iter().any(|it| {
        std::path::Path::new("/sys/bus/event_source/devices")
            .join(it)
            .exists()
    });
    assert!(has_pmu || status(&whole, "pmu") == "limited");
    for (feature, name, lack) in [
        ("sessions", "sessions", "limited"),
        ("multi", "uprobe_multi", "limited"),
        ("cookies", "cookies", "limited"),
        ("socket-tracepoints", "sockets", "limited"),
        ("btf", "btf", "missing"),
        ("usercopy-fix", "usercopy", "missing"),
    ] {
        assert_eq!(status(&whole, name), "ok", "{name}");
        let found = examine(&stage, kpx_trace(), &[feature]);
        assert_eq!(status(&found, name), lack, "{name}");
        assert_eq!(found["can_trace"], lack == "limited");
    }
}

#[test]
fn a_plain_user_is_told_each_capability_and_its_use() {
    let stage = Stage::default();
    let found = examine(&stage, kpx_trace_as_nobody(&stage), &[]);
    assert_eq!(status(&found, "capabilities"), "limited");
    assert_eq!(found["levels"].item("name", "perf_events")["in_use"], true);
    let forbidden = examine(&stage, kpx_trace_as_nobody(&stage), &["perf-events"]);
    assert_eq!(forbidden["levels"].item("name", "recorder")["in_use"], true);
    assert!(found["cost"].is_null());
    let text = stage.run(kpx_trace_as_nobody(&stage).arg("doctor")).stdout;
    assert_mentions(
        &text,
        &[
            "can trace",
            "perf_event_paranoid",
            "CAP_BPF to load",
            "setcap",
            "sudo",
        ],
    );
}

#[test]
fn the_manual_has_each_command_and_bash_completes_them() {
    let stage = Stage::default();
    stage.run(kpx_trace().args(["manual", "share"])).success();
    assert_mentions(&stage.read("share/man/man1/kpx-trace.1"), &[r"\-\-budget"]);
    assert_mentions(
        &stage.read("share/man/man1/kpx-trace-predict.1"),
        &[r"\-\-latency"],
    );
    let script = r#". share/bash-completion/completions/kpx-trace*
        completer=$(complete -p kpx-trace | sed 's/.*-F \([^ ]*\).*/\1/')
        COMP_WORDS=(kpx-trace pre) COMP_CWORD=1
        $completer kpx-trace pre kpx-trace; echo "${COMPREPLY[@]}""#;
    let completed = stage.run(Command::new("bash").args(["-c", script]));
    assert_eq!(completed.success().stdout, "predict\n");
}
