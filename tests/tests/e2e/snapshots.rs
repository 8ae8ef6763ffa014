//! Whole outputs for the recordings of real runs in `data/runs`, so that none changes unnoticed.

use std::path::{Path, PathBuf};
use std::process::Command;

use kpx_tests::{Stage, kpx_trace, run};

pub fn recording(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("data/runs")
        .join(name)
}

#[track_caller]
fn assert_snapshot(name: &str, text: &str) {
    insta::with_settings!({
        snapshot_path => "../../data/runs/outputs",
        prepend_module_to_snapshot => false,
        omit_expression => true,
    }, { insta::assert_snapshot!(name, text) });
}

fn output(stage: &Stage, words: &str, recordings: &[&str]) -> String {
    let mut command = kpx_trace();
    command.env_remove("COLUMNS").args(words.split(' '));
    // By their bare names, which `compare` prints.
    for name in recordings {
        std::os::unix::fs::symlink(recording(name), stage.path(name)).ok();
    }
    stage.run(command.args(recordings)).success().stdout
}

/// The page without its style and code, with a line for each block.
fn markup(page: &str) -> String {
    let mut rest = page;
    let mut kept = String::new();
    while let Some(start) = ["<style", "<script"]
        .iter()
        .filter_map(|it| rest.find(it))
        .min()
    {
        kept += &rest[..start];
        let end =
            ["</style>", "</script>"].map(|it| Some(start + rest[start..].find(it)? + it.len()));
        rest = &rest[end.into_iter().flatten().min().expect("the element ends")..];
    }
    let blocks = ["section", "h1", "h2", "h3", "p", "li", "tr", "div", "svg"];
    let ends = blocks.map(|it| format!("</{it}>"));
    (ends.iter()).fold(kept + rest, |page, end| {
        page.replace(end, &format!("{end}\n"))
    })
}

/// The exports are large or binary, so their checksums stand for them.
fn exports(stage: &Stage, name: &str, formats: &[&str]) -> String {
    for format in ["folded", "csv"].iter().chain(formats) {
        output(
            stage,
            &format!("export --format {format} -o {format}"),
            &[name],
        );
    }
    output(
        stage,
        "export --format folded --off-cpu -o folded-off-cpu",
        &[name],
    );
    // An OTF2 archive's anchor has a random id.
    let script = "find perfetto otf2/* folded* csv simgrid -type f ! -name traces.otf2 | LC_ALL=C sort | xargs sha256sum";
    run(Command::new("sh")
        .args(["-c", script])
        .current_dir(stage.folder()))
}

fn assert_outputs(name: &str, more_exports: &[&str]) {
    let (stage, stem) = (Stage::default(), name.trim_end_matches(".kpx"));
    output(&stage, "report --format html --no-source -o page", &[name]);
    let outputs = [
        ("json", output(&stage, "report --format json", &[name])),
        ("exports", exports(&stage, name, more_exports)),
        ("text", output(&stage, "report", &[name])),
        ("details", output(&stage, "report --details", &[name])),
        ("html", markup(&stage.read("page"))),
    ];
    for (kind, text) in outputs {
        assert_snapshot(&format!("{stem}.{kind}"), &text);
    }
}

#[test]
fn lammps_with_every_call_probed() {
    assert_outputs("mpi.kpx", &["perfetto", "otf2", "simgrid"]);
}

#[test]
fn lammps_with_probes_shed() {
    assert_outputs("shed.kpx", &["perfetto", "otf2"]);
}

#[test]
fn lammps_with_openmp() {
    assert_outputs("hybrid.kpx", &["perfetto", "otf2"]);
}

#[test]
fn lammps_on_two_hosts() {
    assert_outputs("cluster", &["perfetto", "otf2"]);
}

#[test]
fn imbalanced_ranks_with_a_counted_function() {
    assert_outputs("imbalance.kpx", &["perfetto", "otf2", "simgrid"]);
}

#[test]
fn polling_ranks() {
    assert_outputs("polling.kpx", &["perfetto", "otf2"]);
}

#[test]
fn an_imbalanced_parallel_region() {
    assert_outputs("openmp.kpx", &[]);
}

#[test]
fn a_contended_lock() {
    assert_outputs("locks.kpx", &[]);
}

#[test]
fn false_sharing() {
    assert_outputs("memory.kpx", &[]);
}

#[test]
fn every_default_text_fits_a_screen_and_points_to_the_rest() {
    let stored = std::fs::read_dir(recording("")).unwrap();
    let stored = stored.map(|it| it.unwrap().path());
    let stored = stored.filter(|it| !it.ends_with("outputs"));
    for path in stored.chain([recording("../format-1.kpx")]) {
        let text = run(kpx_trace().env_remove("COLUMNS").arg("report").arg(path));
        assert!(text.lines().count() <= 50, "{text}");
        assert!(text.contains("Where the time goes"), "{text}");
        assert!(text.lines().last().unwrap().contains("--details"), "{text}");
    }
}

#[test]
fn predictions_and_comparisons() {
    let stage = Stage::default();
    let commands: [(&str, &str, &[&str]); 3] = [
        ("predict", "predict --platform=ethernet-1g", &["mpi.kpx"]),
        (
            "predict-shed",
            "predict --platform=ethernet-1g",
            &["shed.kpx"],
        ),
        ("compare", "compare", &["mpi.kpx", "cluster"]),
    ];
    for (name, words, recordings) in commands {
        for format in ["json", "text"] {
            let text = output(&stage, &format!("{words} --format {format}"), recordings);
            assert_snapshot(&format!("{name}.{format}"), &text);
        }
    }
}
