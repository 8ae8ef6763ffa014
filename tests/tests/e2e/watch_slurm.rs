//! `watch` under a real Slurm, with two users and a real Prometheus.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use kpx_tests::{
    Cluster, Guest, Json, Mpi, Process, Report, Stage, Watcher, kpx_trace, marked_line,
    prometheus_tool, run, wait_for, wait_until,
};
use serde_json::{Value, json};

use crate::checks::assert_mentions;

/// Every Debian has them.
const USERS: [(&str, u32); 2] = [("daemon", 1), ("nobody", 65534)];
/// Enough samples to tell the jobs apart in seconds.
const OPTIONS: [&str; 2] = ["--budget=5%", "--stuck-after=3s"];

/// It reaches the other host through srun.
const MPIRUN: &str =
    "mpirun.openmpi --bind-to none --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include eth0";

fn packaged(name: &str) -> String {
    format!("{}/../packaging/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// Submits a script that runs in a folder of its own, and gives that with the job's id.
fn submit(
    cluster: &Cluster,
    uid: u32,
    options: &[&str],
    program: &Path,
    script: &str,
) -> (Stage, String) {
    let stage = Stage::default();
    fs::set_permissions(stage.folder(), Permissions::from_mode(0o777)).unwrap();
    stage.copy_in(program, "app");
    let mut sbatch = cluster.login("setpriv");
    sbatch.args([format!("--reuid={uid}"), format!("--regid={uid}")]);
    sbatch
        .args(["--clear-groups", "sbatch", "--parsable", "--wrap", script])
        .args(options);
    let id = stage.run(&mut sbatch).success().stdout;
    (stage, id.trim().to_owned())
}

fn start_prometheus(cluster: &Cluster) -> Process {
    let targets = ["n01", "n02"].map(|it| format!("{it}:{}", Watcher::PORT));
    let settings = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [packaged("kpx-alerts.yml")],
        "scrape_configs": [{"job_name": "kpx", "static_configs": [{"targets": targets}]}],
    });
    cluster.stage.write("prometheus.yml", settings.to_string());
    let mut command = cluster.login(prometheus_tool("prometheus"));
    command.args([
        "--config.file=prometheus.yml",
        &format!(
            "--storage.tsdb.path={}",
            cluster.stage.path("series").display()
        ),
        "--web.listen-address=127.0.0.1:9090",
    ]);
    let mut server = cluster.stage.spawn(&mut command);
    server.wait_until("Prometheus", |it| it.stderr().contains("ready to receive"));
    server
}

#[track_caller]
fn query(cluster: &Cluster, expression: &str) -> Vec<Value> {
    let mut command = cluster.login(prometheus_tool("promtool"));
    let answer = run(command.args([
        "query",
        "instant",
        "--format=json",
        "http://127.0.0.1:9090",
        expression,
    ]));
    serde_json::from_str(&answer).unwrap()
}

#[track_caller]
fn assert_dashboard_has_data(cluster: &Cluster) {
    let dashboard: Value =
        serde_json::from_str(&fs::read_to_string(packaged("kpx-dashboard.json")).unwrap()).unwrap();
    for panel in dashboard["panels"].items() {
        let expression = panel["targets"][0]["expr"].text().replace("$user", ".*");
        wait_until(panel["title"].text(), || {
            !query(cluster, &expression).is_empty()
        });
    }
}

#[track_caller]
fn assert_alert_is_for(cluster: &Cluster, id: &str) {
    let ever_firing =
        "count by (alertname, job_id) (count_over_time(ALERTS{alertstate=\"firing\"}[1h]))";
    let alerts = wait_for("the alert", || {
        Some(query(cluster, ever_firing)).filter(|it| !it.is_empty())
    });
    let labels = Vec::from_iter(alerts.iter().map(|it| &it["metric"]));
    assert_eq!(labels, [&json!({"alertname": "KpxJobStuck", "job_id": id})]);
}

#[track_caller]
fn assert_promtool_accepts(stage: &Stage, metrics: &str) {
    stage.write("metrics", metrics);
    let mut check = Command::new("sh");
    check.args([
        "-c",
        "\"$0\" check metrics <metrics && \"$0\" check rules \"$1\"",
    ]);
    stage
        .run(
            check
                .arg(prometheus_tool("promtool"))
                .arg(packaged("kpx-alerts.yml")),
        )
        .success();
}

/// Takes each user's jobs, as `jobs` is to rank them.
#[track_caller]
fn assert_each_reads_only_their_own(stage: &Stage, ids: [&[&String]; 2]) {
    let (copy, folder) = (
        stage.copy_in(Path::new(kpx_trace().get_program()), "kpx-trace"),
        stage.path("jobs"),
    );
    for (place, (_, uid)) in USERS.into_iter().enumerate() {
        let as_user = || {
            let mut command = Command::new(&copy);
            command.uid(uid).gid(uid);
            command
        };
        let listed = Watcher::jobs(as_user(), &folder);
        assert_eq!(
            Vec::from_iter(listed.iter().map(|it| it["job"].text())),
            ids[place]
        );
        let [own, others] = [place, 1 - place]
            .map(|it| stage.run(as_user().arg("report").arg(folder.join(ids[it][0]))));
        own.success();
        assert_mentions(others.error_line(1), &["Permission denied"]);
        assert_eq!(folder.join(ids[place][0]).metadata().unwrap().uid(), 0);
    }
}

#[test]
fn two_users_jobs_are_recorded_and_ranked_and_the_deadlock_alone_raises_an_alert() {
    let (cluster, mpi) = (Cluster::with_slurm(), Mpi::open_mpi());
    let (stage, folder) = (&cluster.stage, cluster.stage.path("jobs"));
    fs::set_permissions(stage.folder(), Permissions::from_mode(0o755)).unwrap();
    let watchers = ["n01", "n02"].map(|host| Watcher::start(&cluster, host, &OPTIONS));
    let _prometheus = start_prometheus(&cluster);
    let (works, hangs) = (mpi.build("until_stopped.c"), mpi.build("hangs.c"));
    let state_of = |id: &str| {
        let jobs = Watcher::jobs(kpx_trace(), &folder);
        jobs.into_iter()
            .find(|it| it["job"] == id)
            .unwrap_or_default()
    };

    // The hosts have two cores between them, so the jobs take turns.
    let mut ended = Vec::new();
    for ((user, uid), work) in USERS.into_iter().zip(["20 20", "1 20"]) {
        let script = format!("{MPIRUN} ./app {work}");
        let (own, id) = submit(&cluster, uid, &["--nodes=2", "--ntasks=2"], &works, &script);
        let labels = [
            format!("job_id=\"{id}\""),
            format!("user=\"{user}\""),
            "program=\"app\"".to_owned(),
        ];
        let labels = labels.each_ref().map(String::as_str);
        wait_until("two seconds of both ranks", || {
            state_of(&id)["cores"] == 2 && state_of(&id)["elapsed_s"].number() > 2.0
        });
        assert_eq!(state_of(&id)["state"], "running");
        wait_until("its series", || {
            watchers[1].metric("kpx_job_stuck", &labels) == Some(0.0)
        });
        own.open("stop");
        wait_until("the job's end", || state_of(&id)["state"] == "ended");
        wait_until("the end of its series", || {
            !watchers[0].metrics().contains(labels[0])
        });
        ended.push((id, own));
    }
    let [(healthy, _), (imbalanced, own)] = &ended[..] else {
        unreachable!()
    };
    let report = Report::of_recording(&folder.join(imbalanced));
    assert_eq!(
        report["findings"][0]["kind"], "load_imbalance",
        "{}",
        report["findings"]
    );
    assert_eq!(report["findings"][0]["site"]["function"], "solve");
    assert_eq!(
        (&report["complete"], &report["warnings"]),
        (&json!(true), &json!([]))
    );
    kpx_tests::assert_near(
        "rank 0's share in MPI",
        report.part(0, "mpi") / report.elapsed(),
        own.notes(0)["mpi_share"],
        0.15,
    );

    let (_own, stuck) = submit(
        &cluster,
        USERS[0].1,
        &["--nodes=2", "--ntasks=2"],
        &hangs,
        &format!("{MPIRUN} ./app ring"),
    );
    assert_alert_is_for(&cluster, &stuck);
    wait_until("as much of the deadlock", || {
        state_of(&stuck)["elapsed_s"].number() > report.elapsed()
    });
    assert_dashboard_has_data(&cluster);
    assert_promtool_accepts(stage, &watchers[0].metrics());

    let jobs = Watcher::jobs(kpx_trace(), &folder);
    let column = |key: &str| Value::from_iter(jobs.iter().map(|it| it[key].clone()));
    assert_eq!(
        column("job"),
        json!([stuck, imbalanced, healthy]),
        "{jobs:#?}"
    );
    assert_eq!(column("state"), json!(["stuck", "ended", "ended"]));
    assert_eq!(column("user"), json!(["daemon", "nobody", "daemon"]));
    assert_eq!(
        jobs[0]["finding"]["site"]["line"],
        marked_line("hangs.c", "ring")
    );
    let report = Report::of_recording(&folder.join(&stuck));
    assert_eq!(report["job"]["stall"]["cycles"], json!([[0, 1]]));
    let log = String::from_iter(watchers.iter().map(|it| it.process.stderr()));
    assert_mentions(
        &log,
        &[
            &format!("job {stuck} of daemon is stuck"),
            "rank 0 waits for rank 1",
        ],
    );

    assert_each_reads_only_their_own(stage, [&[&stuck, healthy], &[imbalanced]]);
    run(cluster.login("scancel").arg(&stuck));
    wait_until("the cancelled job's end", || {
        state_of(&stuck)["state"] == "ended"
    });
    assert_eq!(state_of(&stuck)["finding"]["kind"], "stuck");
}

#[test]
fn steps_are_summed_an_opt_out_holds_and_only_slurm_names_a_job() {
    let (cluster, mpi) = (Cluster::with_slurm(), Mpi::mpich());
    let (folder, works) = (cluster.stage.path("jobs"), mpi.build("until_stopped.c"));
    let watcher = Watcher::start(&cluster, "n01", &OPTIONS);
    let posing = "cp /bin/sleep slurmstepd; SLURM_JOB_ID=98 exec -a 'slurmstepd: [99.0]' setpriv --reuid=1 bash -c 'exec -a \"slurmstepd: [99.0]\" ./slurmstepd 100 & sleep 100'";
    let _impostor = cluster
        .stage
        .spawn(cluster.host("n01", "bash").args(["-c", posing]));
    let one = ["--nodelist=n01", "--ntasks=1"];
    let (_unwatched, _) = submit(&cluster, 1, &one, &works, "export KPX_WATCH=0; sleep 100");
    let script = "srun --mpi=pmi2 ./app 5 5; rm stop start.0; sleep 2; srun --mpi=pmi2 ./app 5 5";
    let (own, id) = submit(&cluster, 1, &one, &works, script);
    let elapsed_s = || {
        Watcher::jobs(kpx_trace(), &folder)
            .first()
            .filter(|it| it["program"] == "app")
            .map(|it| it["elapsed_s"].number())
    };
    let mut recorded_s = 0.0;
    for _ in 0..2 {
        wait_until("a second of the step", || {
            elapsed_s().is_some_and(|it| it > recorded_s + 1.0)
        });
        own.open("stop");
        wait_until("the step's end", || {
            own.arrival("start", 0).is_none()
                || Watcher::jobs(kpx_trace(), &folder)[0]["state"] == "ended"
        });
        wait_until("the next step", || own.arrival("start", 0).is_some());
        recorded_s = elapsed_s().unwrap();
    }
    let report = Report::of_recording(&folder.join(&id));
    assert!(
        report.warns_of("2 MPI programs in turn"),
        "{}",
        report["warnings"]
    );
    assert!(
        report.ranks().len() == 1 && report["gaps"]["time_s"].number() > 2.0,
        "{}",
        report["gaps"]
    );
    assert!(
        report.part(0, "compute") + report.part(0, "preempted") > 0.85 * report.elapsed(),
        "{}",
        report.rank(0)
    );
    assert_eq!(
        Vec::from_iter(folder.read_dir().unwrap().map(|it| it.unwrap().file_name())),
        [id.as_str()]
    );
    watcher.stop();
}

/// Slurm refuses version 2 where version 1 is mounted too, so this takes a guest.
#[test]
fn a_process_that_has_left_its_parents_is_found_by_slurms_own_control_groups() {
    const SCRIPT: &str = r#"
        SLURM_CONF=$PWD/slurm.conf sbatch --wrap '(./orphan &); touch started; sleep 100'
        await test -e started
        cat /proc/"$(pidof orphan)"/cgroup
        kpx-trace watch --dir jobs --budget 20% 2>watch.log &
        is_listed() { kpx-trace jobs jobs --format json >list.json && grep -q '"program": *"orphan"' list.json; }
        await is_listed"#;
    let libraries = format!("/usr/lib/{}-linux-gnu/slurm-wlm", std::env::consts::ARCH);
    let libraries = fs::read_dir(libraries)
        .unwrap()
        .map(|it| it.unwrap().path());
    let programs = [
        "sbin/slurmctld",
        "sbin/slurmd",
        "sbin/slurmstepd",
        "bin/sbatch",
    ];
    let guest = programs
        .map(|it| Path::new("/usr").join(it))
        .into_iter()
        .chain(libraries)
        .fold(Guest::default(), Guest::with);
    for (version, group) in [("v1", "/uid_0/job_1/"), ("v2", "slurmstepd.scope/job_1/")] {
        let stage = Stage::default();
        stage.copy_in(&kpx_tests::source("slurm-with-cgroups"), "slurm");
        stage.write("orphan", "#!/bin/sh\nwhile :; do :; done");
        let outcome = guest.run(
            &stage,
            &format!("chmod +x orphan; ./slurm {version}{SCRIPT}"),
        );
        assert_mentions(&outcome.success().stdout, &[group]);
        let list: Value = serde_json::from_str(&stage.read("list.json")).unwrap();
        assert_eq!(
            Vec::from_iter(list["jobs"].items().iter().map(|it| it["job"].text())),
            ["1"]
        );
    }
}
