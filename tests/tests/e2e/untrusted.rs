//! The tracer is root, and the job is anyone's.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, chown, symlink};
use std::path::Path;
use std::process::Command;

use kpx_tests::{Job, Json, Mpi, Program, Report, Stage, Tracer, kpx_trace, patched_bytes};
use object::{Object, ObjectSection};

use crate::checks::{EXACT, NOBODY, ROUNDS, assert_mentions};

/// A stage with `plugin.so`, and its halves `stripped.so` and `plugin.debug`.
fn stage_with_plugin() -> Stage {
    let stage = Stage::default();
    let plugin = Program::new("plugin.c").shared().build_without_mpi();
    stage.copy_in(&plugin, "plugin.so");
    shell(
        &stage,
        "objcopy --only-keep-debug plugin.so plugin.debug
        objcopy --strip-all --add-gnu-debuglink=plugin.debug plugin.so stripped.so",
    );
    stage
}

fn shell(stage: &Stage, script: &str) {
    stage
        .run(Command::new("sh").args(["-ec", script]))
        .success();
}

/// `meddle` runs once the plugins are loaded, and before the attach.
fn trace_plugins(
    stage: Stage,
    seconds: f64,
    names: &[String],
    meddle: impl FnOnce(&Stage),
) -> Report {
    let mut host = Command::new(Program::new("plugins_host.c").build_without_mpi());
    host.arg(seconds.to_string())
        .args(names.iter().map(|it| stage.path(it)));
    let mut job = Job::start_on(stage, &mut host, 1);
    meddle(&job.stage);
    let report = job.trace(&["--memory"]);
    assert_eq!(report["complete"], true);
    report.assert_parts_add_up();
    report
}

fn names_the_hidden_work(report: &Report) -> bool {
    let functions = report["functions"].items();
    functions.iter().any(|it| it["name"] == "hidden_work")
}

/// The parts of an ELF file that the loader does not read: each section that it does not map or that
/// is only for unwinding, and the section headers.
fn ignored_parts(bytes: &[u8]) -> Vec<(u64, u64)> {
    let file = object::File::parse(bytes).expect("an ELF file");
    let is_ignored =
        |it: &object::Section| it.address() == 0 || it.name().unwrap().starts_with(".eh_frame");
    let mut parts = Vec::from_iter(
        file.sections()
            .filter(is_ignored)
            .filter_map(|it| it.file_range()),
    );
    let headers = u64::from_le_bytes(bytes[0x28..0x30].try_into().unwrap());
    parts.extend([(headers, bytes.len() as u64 - headers); 4]);
    parts.extend([(0x28, 8), (0x3a, 6)]);
    parts
}

#[test]
fn libraries_with_damaged_tables_and_dwarf_are_traced() {
    let stage = stage_with_plugin();
    let whole = fs::read(stage.path("plugin.so")).unwrap();
    let (mut names, mut state) = (vec!["plugin.so".to_owned()], 1_u64);
    for (start, length) in ignored_parts(&whole).repeat(3) {
        let mut bytes = whole.clone();
        for _ in 0..=length / 24 {
            state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1);
            bytes[(start + (state >> 32) % length) as usize] =
                [0, 0x7f, 0xff, (state >> 24) as u8][(state >> 62) as usize];
        }
        names.push(format!("damaged-{}.so", names.len()));
        stage.write(names.last().unwrap(), bytes);
    }
    assert!(names_the_hidden_work(&trace_plugins(
        stage,
        0.03,
        &names,
        |_| {}
    )));
}

#[test]
fn a_debug_file_is_read_only_if_it_is_a_plain_file_of_the_librarys_owner() {
    let is_read = |meddling: &str| {
        let meddle = |stage: &Stage| shell(stage, meddling);
        names_the_hidden_work(&trace_plugins(
            stage_with_plugin(),
            0.1,
            &["stripped.so".into()],
            meddle,
        ))
    };
    assert!(is_read("truncate -s 1T plugin.debug"));
    assert!(!is_read("rm plugin.debug; mkfifo plugin.debug"));
    assert!(!is_read("ln -sf /dev/zero plugin.debug"));
    assert!(!is_read(
        "mv plugin.debug roots; chmod 600 roots; ln -s roots plugin.debug; chown nobody stripped.so"
    ));
}

/// Has every table that kpx reads claim the rest of a terabyte, which is a hole.
fn inflate(path: &Path) {
    const TERABYTE: u64 = 1 << 40;
    let bytes = fs::read(path).unwrap();
    let headers = u64::from_le_bytes(bytes[0x28..0x30].try_into().unwrap());
    let file = File::options().write(true).open(path).unwrap();
    file.set_len(TERABYTE).unwrap();
    for section in object::File::parse(&*bytes).unwrap().sections() {
        if [".symtab", ".debug_info", ".eh_frame"].contains(&section.name().unwrap()) {
            let size = (TERABYTE / 2 / 24 * 24).to_le_bytes();
            file.write_all_at(&size, headers + 64 * section.index().0 as u64 + 32)
                .unwrap();
        }
    }
}

#[test]
fn a_library_may_be_huge_or_give_way_to_a_fifo() {
    let stage = stage_with_plugin();
    inflate(&stage.copy_in(&stage.path("plugin.so"), "huge.so"));
    let meddle = |stage: &Stage| shell(stage, "rm plugin.so; mkfifo plugin.so");
    let report = trace_plugins(
        stage,
        0.1,
        &["huge.so", "plugin.so"].map(String::from),
        meddle,
    );
    assert!(names_the_hidden_work(&report));
}

#[test]
fn cyclic_communicators_give_counts_and_no_peer() {
    let program = Program::new("cyclic_mpi.c").build_without_mpi();
    let mut job = Job::start(&mut Command::new(program), 1);
    let mut tracer = job.attach(EXACT);
    job.stage.open("start");
    job.reach("stop");
    let pid = job.pids[0].to_string();
    let stuck = job
        .stage
        .run(kpx_trace().args(["stuck", "-d", "0.1s", "-p", &pid]));
    assert_mentions(&stuck.success().stdout, &["MPI_Barrier"]);
    job.finish();
    let report = tracer.report();
    assert_mentions(&report.to_string(), &["Open MPI"]);
    report.assert_exact_count(0, "MPI_Send", 20.0);
    assert!(
        report["traffic"]
            .items()
            .iter()
            .all(|it| it["to"].is_null() || it["to"] == 0)
    );
}

#[test]
fn a_stranger_that_gets_a_ranks_pid_is_left_alone() {
    let program = Mpi::mpich().build("rounds.c");
    let start = |command: &mut Command| Job::start(command.arg(ROUNDS.to_string()), 1);
    let [mut first, mut second] = [(); 2].map(|()| start(&mut Command::new(&program)));
    let mut tracer = Tracer::attach(&second.stage, &[first.pids[0], second.pids[0]], EXACT);
    first.finish();

    let mut with_pid = Command::new(Program::new("with_pid.c").build_without_mpi());
    let mut stranger = start(with_pid.arg(first.pids[0].to_string()).arg(&program));
    assert_eq!(stranger.pids, first.pids);
    assert_eq!(patched_bytes(stranger.pids[0], ""), 0);
    stranger.finish();
    second.finish();
    let report = tracer.report();
    assert_eq!(report.ranks().len(), 2);
    (0..2).for_each(|rank| report.assert_exact_count(rank, "MPI_Allreduce", ROUNDS + 1.0));
}

#[test]
fn no_command_writes_through_a_link_at_its_output() {
    let stage = Stage::default();
    stage.write("precious", "kept");
    chown(stage.folder(), Some(NOBODY), None).unwrap();
    let eager = Mpi::mpich().build("eager.c");
    stage
        .run(kpx_trace().args(["-o", "run.kpx", "--"]).arg(eager))
        .success();
    for words in [
        "-o link FORCE -- true",
        "--report link -o /dev/null FORCE -- true",
        "report run.kpx --format html -o link FORCE",
        "export run.kpx --format perfetto -o link FORCE",
    ] {
        for target in ["precious", "absent"] {
            symlink(target, stage.path("link")).unwrap();
            let attempt = |force| {
                stage.run(kpx_trace().args(words.replace("FORCE", force).split_whitespace()))
            };
            assert_mentions(attempt("").error_line(1), &["link exists"]);
            attempt("--force").success();
            assert!(!stage.path("link").is_symlink() && !stage.path("absent").exists());
            assert_eq!(stage.read("precious"), "kept");
            fs::remove_file(stage.path("link")).unwrap();
        }
    }
}
