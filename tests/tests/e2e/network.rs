//! TCP connections, between two test hosts and within one.

use std::path::Path;
use std::process::Command;

use kpx_tests::{Job, Json, Mpi, Program, Report, Stage, assert_near, run};
use serde_json::Value;

use crate::checks::{EXACT, start};

/// The ranks are on n01, n02 and n01 again.
fn start_on_two_hosts() -> Job {
    let (mpi, stage) = (Mpi::open_mpi(), Stage::default());
    let mut command = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("beds/two-hosts"));
    let options = format!(
        "--allow-run-as-root -n 3 --host n01:2,n02 --map-by node --bind-to none --mca plm_rsh_agent {}/rsh \
         --mca plm_rsh_no_tree_spawn 1 --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include eth0",
        stage.folder().display()
    );
    command
        .arg(stage.folder())
        .arg("mpirun.openmpi")
        .args(options.split_whitespace());
    Job::start_on(stage, command.arg(mpi.build("streams.c")), 3)
}

fn on_host(job: &Job, host: &str, script: &str) -> String {
    run(Command::new(job.stage.path("rsh")).args([host, script]))
}

fn trace_to_stop(job: &mut Job) -> Report {
    let mut tracer = job.attach(EXACT);
    job.stage.open("start");
    job.reach("stop");
    tracer.interrupt()
}

#[track_caller]
fn between(report: &Report, rank: u32, peer: u32) -> &Value {
    let connections = &report["network"]["connections"];
    let found = connections
        .items()
        .iter()
        .find(|it| it["rank"] == rank && it["peer"] == peer);
    found.unwrap_or_else(|| panic!("nothing from {rank} to {peer} in {connections}"))
}

/// A counter of the socket with this local end, or 0 if `ss` shows none.
fn counter(sockets: &str, local: &str, name: &str) -> f64 {
    let line = sockets
        .lines()
        .find(|line| line.split_whitespace().nth(2) == Some(local));
    let value = line.and_then(|line| line.split_whitespace().find_map(|it| it.strip_prefix(name)));
    value.map_or(0.0, |it| it.rsplit('/').next().unwrap().parse().unwrap())
}

#[test]
fn bytes_agree_with_ss_and_loss_shows_on_the_right_pair() {
    const SOCKETS: &str =
        "ss --tcp --info --numeric --oneline --no-header state established dst 10.77.0.2";
    const LOSS: &str = "nft 'add table ip loss; add chain ip loss in { type filter hook input priority 0; }; \
        add rule ip loss in ip saddr 10.77.0.1 ip length > 1000 numgen inc mod 40 0 drop'";
    let mut job = start_on_two_hosts();
    on_host(&job, "n02", LOSS);
    let before = on_host(&job, "n01", SOCKETS);
    let report = trace_to_stop(&mut job);
    let after = on_host(&job, "n01", SOCKETS);

    let lossy = between(&report, 0, 1);
    let grown = |name| {
        [&after, &before]
            .map(|it| counter(it, lossy["local"].text(), name))
            .into_iter()
            .reduce(|a, b| a - b)
            .unwrap()
    };
    for (figure, name) in [
        ("bytes_sent", "bytes_acked:"),
        ("bytes_received", "bytes_received:"),
    ] {
        assert!(grown(name) > 0.0, "{after}");
        assert_near(
            figure,
            lossy[figure].number(),
            grown(name),
            0.02 * grown(name),
        );
    }
    assert_eq!(
        between(&report, 1, 0)["bytes_received"],
        lossy["bytes_sent"]
    );
    assert!(lossy["retransmissions"].number() > 0.0, "{lossy}");
    assert_near(
        "retransmissions",
        lossy["retransmissions"].number(),
        grown("retrans:"),
        0.1 * grown("retrans:"),
    );
    assert!(
        lossy["rtt_s"].number() > 0.0 && lossy["within_host"] == false,
        "{lossy}"
    );
    // A late acknowledgement can cause the odd one anywhere.
    for (rank, peer) in [(1, 0), (0, 2), (2, 0)] {
        let clean = between(&report, rank, peer);
        assert!(
            clean["retransmissions"].number() < lossy["retransmissions"].number() / 4.0,
            "{clean} beside {lossy}"
        );
    }
    assert_eq!(report["network"]["transports"], serde_json::json!(["tcp"]));
    assert_eq!(
        report["findings"].item("kind", "tcp_within_host")["ranks"],
        serde_json::json!([0, 2])
    );
    job.finish();
}

#[test]
fn ranks_that_share_memory_use_no_tcp() {
    for mpi in Mpi::debian() {
        let mut job = start(&mpi, "streams.c", 2);
        let report = trace_to_stop(&mut job);
        assert_eq!(
            report["network"]["transports"],
            serde_json::json!(["shared_memory"])
        );
        job.finish();
    }
}

#[test]
fn a_closed_connection_keeps_its_bytes_and_its_wait_and_is_no_file() {
    let program = Program::new("sockets.c").build_without_mpi();
    for arguments in [&[][..], &["whole"], &["late"]] {
        let mut job = Job::start(Command::new(&program).args(arguments), 1);
        let report = job.trace(&[]);
        let connection = report["network"]["connections"].item("rank", 0);
        assert_eq!(
            [&connection["bytes_sent"], &connection["bytes_received"]],
            [1234, 300_000]
        );
        assert_near(
            "the wait",
            connection["blocked_s"].number(),
            job.stage.notes(0)["blocked_s"],
            0.05,
        );
        assert!(report.rank(0)["file_io"]["bytes_read"].number() < 1000.0);
    }
}
