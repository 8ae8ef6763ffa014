//! The table of files, against known calls and against strace.

use std::process::Command;

use kpx_tests::{Job, Json, Mpi, Program, Report, Stage, Tracer, kpx_trace, run};
use serde_json::{Value, json};

use crate::checks::{EXACT, is_at, open_stage};

const SOURCE: &str = "file_kinds.c";

fn file<'a>(report: &'a Report, ending: &str) -> &'a Value {
    let mut files = report["files"].items().iter();
    let found = files.find(|it| it["path"].as_str().is_some_and(|it| it.ends_with(ending)));
    found.unwrap_or_else(|| panic!("no {ending} in {}", report["files"]))
}

fn trace(name: &str, options: &[&str]) -> (Report, Tracer, Job) {
    let mut job = Job::start(
        Command::new(Program::new(SOURCE).build_without_mpi()).arg(name),
        1,
    );
    let mut tracer = job.attach(options);
    job.stage.open("start");
    job.reach("stop");
    (tracer.interrupt(), tracer, job)
}

/// The calls on one file, by strace's summary.
fn calls_by_strace(name: &str, calls: &str) -> Value {
    let (stage, mut strace) = (open_stage(), Command::new("strace"));
    strace
        .args(["-c", "-U", "calls", "-o", "summary", "-e", calls, "-P"])
        .arg(stage.path(name));
    stage
        .run(
            strace
                .arg(Program::new(SOURCE).build_without_mpi())
                .arg("early.bin"),
        )
        .success();
    let summary = stage.read("summary");
    let total = summary
        .lines()
        .last()
        .and_then(|it| it.split_whitespace().next());
    json!(total.unwrap().parse::<u64>().unwrap())
}

#[test]
fn each_way_to_use_a_file_has_its_calls_bytes_and_line() {
    let (report, _, job) = trace("early.bin", EXACT);
    let figures = |file: &Value| {
        json!(
            [
                "reads",
                "bytes_read",
                "writes",
                "bytes_written",
                "opens",
                "syncs"
            ]
            .map(|it| &file[it])
        )
    };
    let [early, text, parts, mapped] =
        ["/early.bin", "/text.txt", "/parts/step*.h5", "/mapped.bin"].map(|it| file(&report, it));
    assert_eq!(
        early["path"].text(),
        job.stage.path("early.bin").to_str().unwrap()
    );
    assert_eq!(figures(early), json!([30, 150_000, 700, 70_000, 0, 1]));
    assert_eq!(figures(text), json!([0, 0, 50, 500, 1, 0]));
    assert_eq!(figures(parts), json!([0, 0, 40, 40 << 16, 40, 0]));
    assert_eq!(
        (&parts["files"], &early["exact"], &early["ranks"]),
        (&json!(40), &json!(true), &json!([0]))
    );
    assert_eq!(
        early["write_sizes"],
        json!([{"from": 64, "to": 128, "count": 700}])
    );
    assert_eq!(early["writes"], calls_by_strace("early.bin", "write"));
    assert_eq!(early["reads"], calls_by_strace("early.bin", "pread64"));
    assert_eq!(mapped["bytes_mapped"], 32 << 20);
    for (file, through) in [(early, "posix"), (text, "stdio"), (mapped, "mapping")] {
        let mut sites = file["sites"].items().iter();
        assert!(
            sites.any(|it| it["through"] == through && is_at(&it["site"], SOURCE, through)),
            "{file}"
        );
    }
    assert_eq!(report["basis"]["files"]["method"], "exact");
}

#[test]
fn mpi_io_counts_for_the_programs_call() {
    for mpi in Mpi::debian() {
        let report =
            Tracer::launch(&open_stage(), &mpi.mpirun(2, mpi.build("file_io.c")), EXACT).report();
        let data = report["files"]
            .items()
            .iter()
            .find(|it| it["path"].as_str().is_some_and(|it| it.ends_with("/data")));
        let data = data.unwrap_or_else(|| panic!("{}", report["files"]));
        assert_eq!(data["ranks"], json!([0, 1]), "{data}");
        let writers = data["sites"]
            .items()
            .iter()
            .filter(|it| it["bytes_written"].number() >= 10_240.0);
        assert!(writers.clone().count() > 0, "{data}");
        for site in writers {
            assert_eq!(site["through"], "mpi_io");
            assert!(site["site"]["file"].text().ends_with("file_io.c"), "{site}");
        }
    }
}

#[test]
fn no_paths_keeps_the_calls_and_records_no_name() {
    let (report, ..) = trace("secret.bin", &["--exact", "--no-paths", "--memory"]);
    let files = report["files"].items();
    assert!(files.iter().all(|it| it["path"].is_null()));
    let of_main = files
        .iter()
        .find(|it| it["site"]["function"] == "main")
        .unwrap();
    assert_eq!(of_main["writes"], 700 + 50 + 40);
    let text = report.to_string();
    assert!(!text.contains("secret.bin") && !text.contains("mapped.bin"));
}

#[test]
fn a_path_stays_text() {
    let (report, tracer, _job) = trace("<b>\x1b[31m\n=é.bin", EXACT);
    assert_eq!(file(&report, "<b>\x1b[31m\n=é.bin")["writes"], 700);
    let show = |options: &[&str]| {
        run(kpx_trace()
            .arg("report")
            .arg(&tracer.recording)
            .args(options))
    };
    let page = tracer.recording.with_extension("html");
    show(&["--format", "html", "-o", page.to_str().unwrap()]);
    let page = std::fs::read_to_string(page).unwrap();
    assert!(page.contains("&lt;b&gt;") && !page.contains("<b>\x1b"));
    assert!(!show(&["--details"]).contains('\x1b'));
}

#[test]
fn the_tracepoint_goes_while_the_job_uses_no_file() {
    let stage = Stage::default();
    let sleeper = stage.spawn(Command::new("sleep").arg("600"));
    let mut tracer = Tracer::attach(&stage, &[sleeper.pid()], &["-v"]);
    let links = |pid: i32| {
        let descriptors = std::fs::read_dir(format!("/proc/{pid}/fdinfo"))
            .unwrap()
            .flatten();
        let texts = descriptors.filter_map(|it| std::fs::read_to_string(it.path()).ok());
        texts.filter(|it| it.contains("tp_name:\tsys_exit")).count()
    };
    let pid = tracer.process.pid();
    (tracer.process).wait_until("the tracepoint to go", |it| {
        it.stderr().contains("only sampled") && links(pid) == 0
    });
    assert_eq!(tracer.interrupt()["files"], json!([]));
}
