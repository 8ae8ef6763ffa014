//! `watch` without Slurm's daemons: what it measures, what it leaves alone, and what it survives.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, chown, lchown, symlink};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use kpx_tests::{
    Cluster, Job, Json, Mpi, Program, Report, Signal, Stage, Watcher, assert_near, descendants,
    kpx_trace, patched_bytes, run, signal, wait_for, wait_until,
};
use serde_json::{Value, json};

use crate::checks::{NOBODY, assert_mentions, kpx_trace_as_nobody};

const QUICK: [&str; 2] = ["--budget=5%", "--stuck-after=1s"];

fn watch(cluster: &Cluster, name: &str) -> Watcher {
    Watcher::start(cluster, "n01", &[&QUICK[..], &["--name", name]].concat())
}

/// Its ranks spin, and leave most of the CPUs to the tests beside it.
fn hang(mpi: &Mpi) -> Command {
    let mut command = mpi.mpirun(2, "nice");
    command.arg(mpi.build("hangs.c"));
    command
}

fn jobs(cluster: &Cluster) -> Vec<Value> {
    Watcher::jobs(kpx_trace(), &cluster.stage.path("jobs"))
}

/// The one job for which this holds, once there is one.
#[track_caller]
fn await_job(cluster: &Cluster, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    wait_for(what, || jobs(cluster).into_iter().find(&holds))
}

fn has_lasted(job: &Value, time_s: f64) -> bool {
    job["elapsed_s"].number() > time_s
}

fn report(cluster: &Cluster, job: &Value) -> Report {
    Report::of_recording(&cluster.stage.path("jobs").join(job["job"].text()))
}

/// A job is listed as ended before its code has been named.
fn final_report(cluster: &Cluster) -> Report {
    let ended = await_job(cluster, "the job's end", |it| it["state"] == "ended");
    wait_for("a complete report", || {
        Some(report(cluster, &ended)).filter(|it| it["complete"] == true)
    })
}

#[test]
fn a_kill_of_the_service_loses_seconds_and_a_users_own_trace_works_beside_it() {
    let (cluster, mpi) = (Cluster::bare(), Mpi::mpich());
    let watcher = watch(&cluster, "^until_stopped$");
    let mut job = Job::start(
        &mut cluster.on_host(
            "n01",
            mpi.mpirun(2, mpi.build("until_stopped.c")).args(["5", "5"]),
        ),
        2,
    );
    let before_s =
        await_job(&cluster, "a second of the job", |it| has_lasted(it, 1.0))["elapsed_s"].number();
    let processes = descendants(job.launcher.pid());
    assert!(processes.len() > 2 && processes.iter().all(|&it| patched_bytes(it, "") == 0));
    watcher
        .workers()
        .into_iter()
        .chain([watcher.pid])
        .for_each(|it| signal(it, Signal::SIGKILL));

    let watcher = watch(&cluster, "^until_stopped$");
    let mut own = kpx_trace();
    own.args([
        "--format=json",
        "-d",
        "0.3",
        "-p",
        &job.launcher.pid().to_string(),
    ]);
    let traced = Report::parse(&job.stage.run(&mut own).success().stdout);
    assert!(traced.call(0, "MPI_Allreduce")["count"].number() > 0.0);
    await_job(&cluster, "more of the job", |it| {
        has_lasted(it, before_s + 1.0)
    });
    job.finish();
    let report = final_report(&cluster);
    assert_eq!(
        (
            report.ranks().len(),
            &report["gaps"]["count"],
            jobs(&cluster).len()
        ),
        (2, &json!(1), 1)
    );
    assert_eq!(report["warnings"], json!([]));
    let parts_s: f64 = report.rank(0)["time_s"]
        .as_object()
        .unwrap()
        .values()
        .map(Json::number)
        .sum();
    assert_near(
        "rank 0's time",
        parts_s,
        report.elapsed(),
        0.1 * report.elapsed(),
    );
    assert!(!report["functions"].to_string().contains("too brief"));
    assert!(!watcher.stop().contains("warning"));
}

#[test]
fn only_a_job_that_cannot_go_on_is_called_stuck() {
    let (cluster, mpi) = (Cluster::bare(), Mpi::open_mpi());
    let watcher = watch(&cluster, "^(hangs|sleep)$");
    let start = |way| Job::start(&mut cluster.on_host("n01", hang(&mpi).args([way])), 2);
    let mut healthy = ["spinning", "asleep", "thread", "healthy"].map(start);
    let _idle = cluster.stage.spawn(cluster.host("n01", "sleep").arg("100"));
    let _hung = start("waitall");
    // That is longer than a stall has to last even if nothing proves it.
    wait_until("five seconds of every job", || {
        jobs(&cluster)
            .iter()
            .filter(|it| has_lasted(it, 5.0))
            .count()
            >= 6
    });
    let stuck = await_job(&cluster, "the hung job", |it| it["state"] == "stuck");
    assert_mentions(
        stuck["finding"]["message"].text(),
        &["MPI_Waitall", "wait_for_the_wrong_tag"],
    );
    assert_eq!(
        jobs(&cluster)
            .iter()
            .filter(|it| it["state"] == "stuck")
            .count(),
        1
    );
    healthy.iter_mut().for_each(|it| drop(it.finish()));
    assert_eq!(watcher.stop().matches("is stuck").count(), 1);
}

#[test]
fn blocked_time_file_work_and_brief_children_are_told_apart() {
    let cluster = Cluster::bare();
    let _watcher = watch(&cluster, "^(dozing|scribbling|forking)$");
    let program = Program::new("habits.c").build_without_mpi();
    let start = |habit: &str| {
        let stage = Stage::default();
        let copy = stage.copy_in(&program, habit);
        Job::start_on(stage, cluster.host("n01", copy).arg(habit), 1)
    };
    let ended = |mut job: Job, habit: &str| {
        await_job(&cluster, habit, |it| {
            it["program"] == habit && has_lasted(it, 1.5)
        });
        job.finish();
        let row = await_job(&cluster, "its end", |it| {
            it["program"] == habit && it["state"] == "ended"
        });
        (report(&cluster, &row), job.stage.notes(0)["cpu_share"])
    };
    let [dozing, forking] = ["dozing", "forking"].map(start);
    let (dozing, cpu_share) = ended(dozing, "dozing");
    assert_near(
        "the efficiency",
        dozing["efficiency"]["overall"].number(),
        cpu_share,
        0.1,
    );
    assert_eq!(
        [
            &dozing["findings"][0]["kind"],
            &dozing["findings"][0]["site"]["function"]
        ],
        ["blocked", "doze"]
    );
    let (forking, cpu_share) = ended(forking, "forking");
    assert_near(
        "the efficiency",
        forking["efficiency"]["overall"].number(),
        cpu_share,
        0.2,
    );
    assert!(
        forking.warns_of("too brief to sample"),
        "{}",
        forking["warnings"]
    );
    let (scribbling, _) = ended(start("scribbling"), "scribbling");
    assert!(
        scribbling["efficiency"]["overall"].number() < 0.5,
        "{}",
        scribbling["efficiency"]
    );
    assert_eq!(
        scribbling["findings"][0]["site"]["function"], "scribble",
        "{}",
        scribbling["findings"]
    );
}

/// FUSE, like NFS, leaves a hidden file in place of a removed one that is still open.
#[test]
fn a_job_can_remove_the_folder_of_a_library_that_it_has_used() {
    let (cluster, mpi) = (Cluster::bare(), Mpi::mpich());
    let _watcher = Watcher::start(&cluster, "n01", &["--budget=50%", "--name=^script$"]);
    let [disk, shared] = ["disk", "shared"].map(|it| cluster.stage.path(it).display().to_string());
    cluster.on(
        "n01",
        &format!("mkdir {disk} {shared}; bindfs {disk} {shared}"),
    );
    let lines = r#"mkdir $1/scratch; cp $0 $1/kept; cp -L $(ldd $0 | grep -o '/[^ ]*libmpich[^ ]*') $1/scratch
        LD_LIBRARY_PATH=$1/scratch mpirun.mpich -np 2 $1/kept 5 5
        until rm -r $1/scratch; do sleep 0.05; done"#;
    let stage = Stage::default();
    let mut command = cluster.host("n01", stage.copy_in(Path::new("/bin/dash"), "script"));
    command
        .args(["-ec", lines])
        .arg(mpi.build("until_stopped.c"))
        .arg(shared);
    let mut job = Job::start_on(stage, &mut command, 2);
    await_job(&cluster, "a second of the job", |it| has_lasted(it, 1.0));
    job.finish();
    // Only the host has the mount, so these names are the service's.
    assert_eq!(final_report(&cluster).function("solve")["object"], "kept");
}

/// Starts a `sleep` of nobody's in a control group like Slurm's, which is removed afterwards.
struct GroupedJob {
    process: Option<kpx_tests::Process>,
    group: std::path::PathBuf,
}

impl GroupedJob {
    fn start(cluster: &Cluster, top: &Path, below: &str, variables: &str) -> Self {
        let group = top.join(below);
        fs::create_dir_all(&group).unwrap();
        let script = format!(
            "echo $$ >\"$0/cgroup.procs\"; exec env {variables} setpriv --reuid={NOBODY} sleep 100"
        );
        let process = Some(
            cluster
                .stage
                .spawn(cluster.host("n01", "sh").args(["-c", &script]).arg(&group)),
        );
        Self { process, group }
    }
}

impl Drop for GroupedJob {
    fn drop(&mut self) {
        self.process = None;
        wait_until("an empty group", || fs::remove_dir(&self.group).is_ok());
        self.group
            .ancestors()
            .skip(1)
            .take_while(|it| fs::remove_dir(it).is_ok())
            .count();
    }
}

/// The mount of each version of control groups that this kernel has.
fn hierarchies() -> Vec<std::path::PathBuf> {
    let mounts = procfs::process::Process::myself()
        .unwrap()
        .mountinfo()
        .unwrap();
    let is_usable = |it: &procfs::process::MountInfo| {
        it.fs_type == "cgroup2"
            || it.fs_type == "cgroup" && it.super_options.contains_key("freezer")
    };
    mounts
        .into_iter()
        .filter(is_usable)
        .map(|it| it.mount_point)
        .collect()
}

#[test]
fn control_groups_name_jobs_and_nothing_of_a_users_steers_where_root_writes() {
    let cluster = Cluster::bare();
    let (stage, tops) = (&cluster.stage, hierarchies());
    let (folder, own) = (stage.path("jobs"), format!("slurm-{}", std::process::id()));
    fs::create_dir_all(folder.join("12")).unwrap();
    fs::create_dir(stage.path("precious")).unwrap();
    symlink(stage.path("precious"), folder.join("11")).unwrap();
    chown(folder.join("12"), Some(NOBODY), None).unwrap();
    let watcher = Watcher::start(&cluster, "n01", &[]);
    let start = |top: &Path, id: usize, variables| {
        GroupedJob::start(
            &cluster,
            top,
            &format!("{own}/uid_{NOBODY}/job_{id}/step_0"),
            variables,
        )
    };
    let mut running = Vec::from_iter(
        (1..)
            .zip(&tops)
            .map(|(id, top)| start(top, id, "SLURM_JOB_ID=../x SLURM_CPUS_ON_NODE=1")),
    );
    running.extend([
        start(&tops[0], 11, ""),
        start(&tops[0], 12, ""),
        start(&tops[0], 13, "KPX_WATCH=0"),
    ]);
    let delegated = tops[0].join(&own).join("own/job_14");
    fs::create_dir_all(&delegated).unwrap();
    chown(&delegated, Some(NOBODY), None).unwrap();
    running.push(GroupedJob::start(&cluster, &delegated, "step_0", ""));

    wait_until("the jobs' series", || {
        watcher.metrics().matches("kpx_job_recorded{").count() == tops.len() + 2
    });
    let mut ids = Vec::from_iter(
        jobs(&cluster)
            .iter()
            .map(|it| (it["job"].text().to_owned(), it["user"].clone())),
    );
    ids.sort_by_key(|it| it.0.clone());
    assert_eq!(
        ids,
        Vec::from_iter((1..=tops.len()).map(|it| (it.to_string(), json!("nobody"))))
    );
    assert_eq!(
        watcher.metric("kpx_job_recorded", &["job_id=\"11\""]),
        Some(0.0)
    );
    for untouched in [stage.path("precious"), folder.join("12")] {
        assert_eq!(untouched.read_dir().unwrap().count(), 0);
    }
    assert!(!folder.join("13").exists() && !folder.join("14").exists());
    assert_mentions(
        stage
            .run(kpx_trace().args(["report", "jobs/13"]))
            .error_line(1),
        &["jobs/13 is not there", "KPX_WATCH=0"],
    );
    assert_mentions(
        &watcher.stop(),
        &["job 11 of nobody is watched, but not recorded"],
    );

    symlink(stage.path("precious"), stage.path("link")).unwrap();
    lchown(stage.path("link"), Some(NOBODY), None).unwrap();
    let watch = ["watch", "--dir", "link/jobs"];
    assert_mentions(
        stage
            .run(cluster.host("n01", kpx_trace().get_program()).args(watch))
            .error_line(1),
        &["a user's link"],
    );
    assert_mentions(
        stage
            .run(kpx_trace_as_nobody(stage).args(watch))
            .error_line(1),
        &["sudo"],
    );
}

#[test]
fn a_full_disk_stops_only_the_recording() {
    let (cluster, mpi) = (Cluster::bare(), Mpi::open_mpi());
    let folder = cluster.stage.path("jobs").display().to_string();
    cluster.on("n01", &format!("mkdir {folder}; mount -t tmpfs -o size=64k full {folder}; cat /dev/zero >{folder}/filler || true"));
    let watcher = watch(&cluster, "^hangs$");
    let _hung = Job::start(&mut cluster.on_host("n01", hang(&mpi).arg("ring")), 2);
    wait_until("the alarm", || {
        watcher.metric("kpx_job_stuck", &[]) == Some(1.0)
    });
    assert_eq!(watcher.metric("kpx_job_recorded", &[]), Some(0.0));
    assert_mentions(&watcher.stop(), &["No space left", "Cycle: 0 → 1 → 0"]);
}

#[test]
fn old_jobs_are_pruned_by_age_and_then_by_size_and_nothing_else_is() {
    const DAY: Duration = Duration::from_secs(86_400);
    let cluster = Cluster::bare();
    let folder = cluster.stage.path("jobs");
    fs::create_dir(&folder).unwrap();
    let planted = [
        ("ancient", 0o1755, 40, 1),
        ("foreign", 0o755, 40, 1),
        ("older", 0o1755, 3, 600),
        ("old", 0o1755, 2, 300),
        ("running", 0o1755, 0, 600),
    ];
    for (name, mode, days, kibibytes) in planted {
        let (own, file) = (folder.join(name), folder.join(name).join("n01.kpx"));
        DirBuilder::new().mode(mode).create(&own).unwrap();
        fs::write(&file, vec![1; kibibytes << 10]).unwrap();
        for path in [file, own] {
            File::open(path)
                .unwrap()
                .set_modified(SystemTime::now() - days * DAY)
                .unwrap();
        }
    }
    let watcher = Watcher::start(&cluster, "n01", &["--max-size=1MiB"]);
    wait_until("the pruning", || !folder.join("older").exists());
    watcher.stop();
    assert_eq!(
        run(Command::new("ls").arg(&folder)),
        "foreign\nold\nrunning\n"
    );
}
