//! Names from the job stay text in every output.

use std::process::Command;

use kpx_tests::{Json, Mpi, Terminal, Tracer, browse, check, kpx_trace, run};

use crate::checks::{assert_mentions, make, start};

const HOST: &str = "-1+\"</script><u>\x1b]0;x\x07";
/// As the outputs write them.
const SHOWN_PROGRAM: &str = r#"=1+1"<u>\u{1b}[31m,\n"#;
const SHOWN_HOST: &str = r#"-1+"</script><u>\u{1b}]0;x\u{7}"#;
const SHOWN_FUNCTION: &str = r"<img src=x onerror=alert`1`>\u{1b}[2J'";

#[track_caller]
fn assert_harmless(text: &str, phrases: &[&str]) {
    assert!(!text.contains(['\x1b', '\x07']), "{text:?}");
    assert_mentions(text, phrases);
}

#[test]
fn markup_escapes_and_formulas_stay_text() {
    let mut job = start(&Mpi::open_mpi(), "hostile_names.c", 2);
    let pid = job.launcher.pid().to_string();
    job.stage.open("start");
    let terminal = Terminal::open(&job.stage, [120, 30]);
    terminal.press(&[&format!("$KPX top -p {pid}; echo status $?"), "Enter"]);
    // The `Tracing` line has the name too, but until the table is drawn there is no rank to open.
    terminal.shows_all(&[SHOWN_PROGRAM, "hottest calls"]);
    terminal.press(&["Enter"]);
    terminal.shows("onerror=alert");
    terminal.press(&["q"]);
    terminal.shows("status 0");

    let rename = r#"printf %s "$0" >/proc/sys/kernel/hostname && exec "$@""#;
    let mut command = Command::new("unshare");
    command
        .args(["--uts", "sh", "-c", rename, HOST])
        .arg(kpx_trace().get_program());
    let mut tracer = job
        .stage
        .spawn(command.args(["-p", &pid, "-d", "1s", "-o", "run.kpx"]));
    Tracer::await_probes(&mut tracer);
    let outcome = tracer.wait().success();
    assert_harmless(&outcome.stderr, &[SHOWN_PROGRAM]);
    assert_harmless(
        &outcome.stdout,
        &[SHOWN_PROGRAM, SHOWN_HOST, "onerror=alert"],
    );
    let kpx_tests::Job {
        launcher, stage, ..
    } = &mut job;
    kpx_tests::signal(launcher.pid(), kpx_tests::Signal::SIGTERM);
    launcher.wait();

    let recording = stage.path("run.kpx");
    let print = |words: &[&str]| run(kpx_trace().args(words).arg(&recording));
    assert_harmless(&print(&["report", "--format", "json"]), &[r"\u001b[31m"]);
    assert_harmless(
        &print(&["compare", recording.to_str().unwrap()]),
        &[SHOWN_PROGRAM],
    );

    let page = browse(
        "read",
        &make(stage, &["report", "--format", "html"], "run.html"),
    );
    assert_harmless(
        page["text"].text(),
        &[SHOWN_PROGRAM, SHOWN_HOST, "onerror=alert"],
    );
    let elements = page["elements"].items();
    assert!(
        !elements.iter().any(|it| it == "img" || it == "u"),
        "{elements:?}"
    );

    let export = |format| make(stage, &["export", "--format", format], format);
    let tables = check("tables.py", [export("csv").as_os_str()]);
    assert_eq!(tables["ranks"][0]["name"], format!("'{SHOWN_PROGRAM}"));
    assert_eq!(tables["ranks"][0]["host"], format!("'{SHOWN_HOST}"));
    export("folded");
    assert_harmless(&stage.read("folded"), &[&format!("{SHOWN_FUNCTION}:,x")]);
    let trace = check("slices.py", [export("perfetto").as_os_str()]);
    assert!(trace["slices"][format!("rank 0: {SHOWN_PROGRAM} on {SHOWN_HOST}")].is_object());
    let archive = export("otf2").join("traces.otf2");
    let definitions = run(Command::new("otf2-print").arg("-G").arg(archive));
    assert_harmless(&definitions, &[SHOWN_PROGRAM, SHOWN_HOST]);
}
