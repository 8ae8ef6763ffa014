//! `predict` and the export for SimGrid, against planted answers.
//!
//! The networks are so slow that they, and not this machine's speed, decide the answers.

use kpx_tests::{
    Json, Mpi, Stage, Tracer, assert_near, kpx_trace, predict, predicted_and_simgrid_s,
    record_shape, run,
};
use serde_json::Value;

use crate::checks::{EXACT, assert_mentions, start_busy};

/// Writes a platform with this `[between_hosts]`, and gives its path.
fn platform(stage: &Stage, name: &str, link: &str) -> String {
    let text = format!("price = \"3600 EUR/h\"\n[between_hosts]\n{link}");
    stage.write(name, text);
    stage.path(name).display().to_string()
}

fn predicted_s(prediction: &Value) -> f64 {
    prediction["platforms"][0]["predicted_s"].number()
}

#[track_caller]
fn assert_unsound(prediction: &Value, kind: &str) {
    assert_eq!(prediction["caveats"].item("kind", kind)["unsound"], true);
    assert_eq!(prediction["sound"], false);
}

#[test]
fn a_ping_pong_pays_each_latency_and_each_byte() {
    let recorded = record_shape(2, "ping_pong 100 1000000 1000", EXACT);
    let (stage, own_s) = (&recorded.stage, recorded.report.elapsed());
    let far = platform(stage, "far", "latency = '1 s'\nbandwidth = '1 TB/s'");
    let thin = platform(stage, "thin", "latency = '0 s'\nbandwidth = '500 B/s'");
    let options = ["--platform", &thin, &far, "one-host"];
    let prediction = predict(&recorded.recording, &options);
    let [near, far, thin] = prediction["platforms"].items() else {
        panic!("{prediction}")
    };
    assert_eq!(prediction["measured_s"], own_s);
    assert!(near["name"] == "one-host" && near["nominal"] == true && near["cost"].is_null());
    // The replay leaves out the tracing, and whatever preempted a rank inside a call.
    let left_out_s =
        |rank| recorded.report.part(rank, "tracing") + recorded.report.part(rank, "preempted");
    assert_near(
        "its own time",
        near["predicted_s"].number(),
        own_s,
        (0.05 * own_s + left_out_s(0) + left_out_s(1)).min(0.25 * own_s),
    );
    for (forecast, part, planted_s) in [(far, "latency", 200.0), (thin, "bandwidth", 400.0)] {
        let time_s = forecast["predicted_s"].number();
        assert_near(
            part,
            forecast["time_s"][part].number(),
            planted_s,
            0.05 + own_s / 4.0,
        );
        assert_near("the time", time_s, planted_s + own_s, own_s);
        assert_near(
            "two hosts' cost",
            forecast["cost"].number(),
            2.0 * time_s,
            1e-6,
        );
        assert!(forecast["low_s"].number() < time_s && time_s < forecast["high_s"].number());
    }
    let doubled = far["latency_curve"].item("latency_s", 2.0)["predicted_s"].number();
    assert_near("twice the latency", doubled, 400.0 + own_s, own_s);
    let halved = thin["bandwidth_curve"].item("bandwidth", 250.0)["predicted_s"].number();
    assert_near("half the bandwidth", halved, 800.0 + own_s, own_s);
    let tolerated = far["latency_tolerance"].item("slowdown", 0.05)["latency_s"].number();
    assert_near("the tolerated latency", tolerated, 1.05, 0.002);

    let slowed = predict(&recorded.recording, &["--cpu-speed", "0.001"]);
    let planted_s =
        1000.0 * (recorded.report.part(0, "compute") + recorded.report.part(1, "compute"));
    assert_near(
        "a slow CPU",
        predicted_s(&slowed),
        planted_s,
        0.2 * planted_s,
    );
    assert_mentions(
        &run(kpx_trace().arg("predict").arg(&recorded.recording)),
        &[
            "ethernet-1g (nominal)",
            "Where the time would go",
            "1% slower at",
        ],
    );
}

#[test]
fn a_transfer_hides_behind_computing_only_if_it_needs_no_call() {
    let recorded = record_shape(2, "overlap 10 20000000 100000", EXACT);
    let time_s = |bandwidth: f64, rendezvous: &str| {
        let link =
            format!("latency = '1 us'\nbandwidth = '{bandwidth} B/s'\nrendezvous = '{rendezvous}'");
        let file = platform(&recorded.stage, "link", &link);
        predicted_s(&predict(&recorded.recording, &["--platform", &file]))
    };
    let computing_s = time_s(1e15, "background");
    let bandwidth = 10.0 * 100_000.0 / computing_s;
    let [hidden, exposed] = ["background", "push"].map(|it| time_s(bandwidth, it) / computing_s);
    assert!(hidden < 1.4 && exposed > 1.7, "{hidden} and {exposed}");
}

#[test]
fn windows_stand_for_the_whole_run_with_a_wider_interval() {
    let options = ["--latency", "1s", "--bandwidth", "1TB/s"];
    let [whole, windows] = [EXACT, &["--budget", "5%", "--recorder=never"]].map(|tracing| {
        let recorded = record_shape(2, "halo_1 30000 60000 8", tracing);
        predict(&recorded.recording, &options)
    });
    // Each iteration has an exchange, and each tenth a reduction.
    assert_near("all calls", predicted_s(&whole), 33_000.0, 100.0);
    assert_near("windows", predicted_s(&windows), 33_000.0, 11_000.0);
    assert!(whole["coverage"].number() > 0.99 && windows["coverage"].number() < 0.8);
    windows["caveats"].item("kind", "coverage");
    let width = |it: &Value| it["platforms"][0]["high_s"].number() / predicted_s(it);
    assert!(width(&windows) > 1.02 * width(&whole));
}

#[test]
fn wildcards_preemption_and_too_few_calls_are_unsound() {
    let crowded = record_shape(8, "master 20 2000000 8", EXACT);
    let prediction = predict(&crowded.recording, &[]);
    assert_unsound(&prediction, "wildcards");
    if std::thread::available_parallelism().unwrap().get() < 7 {
        assert_unsound(&prediction, "preemption");
    }

    let job = start_busy(&Mpi::open_mpi(), 0);
    let mut tracer = job.attach(&["-d", "1.5s"]);
    tracer.report();
    assert_unsound(&predict(&tracer.recording, &[]), "coverage");
}

#[test]
fn polling_and_a_missing_rank_are_unsound() {
    let polling = record_shape(2, "polling 10 3000000 8", EXACT);
    assert_unsound(&predict(&polling.recording, &[]), "polling");

    let mpi = Mpi::open_mpi();
    let job = start_busy(&mpi, 2000);
    let mut tracer = Tracer::attach(&job.stage, &job.pids[..1], &["--only", "-d", "0.5s"]);
    tracer.report();
    assert_unsound(&predict(&tracer.recording, &[]), "unmatched");
}

#[test]
fn simgrid_replays_the_export_in_the_predicted_time() {
    for (ranks, arguments, tolerance) in [
        (4, "halo_1 20 100000 200000", 0.05),
        (3, "pipeline 20 100000 200000", 0.05),
        // The two differ in their algorithms.
        (4, "collectives 10 100000 20000", 0.12),
    ] {
        let recorded = record_shape(ranks, arguments, EXACT);
        let [time_s, replayed_s] = predicted_and_simgrid_s(&recorded.recording, 10_000, 4);
        assert_near(arguments, replayed_s, time_s, tolerance * time_s);
    }
}

/// Rank 0 alone does a twentieth as much as all the ranks share, so n ranks take 1/n + 1/20.
#[test]
fn ranks_that_share_cpus_tell_the_time_on_a_core_each_and_on_more() {
    let (mpi, stage) = (Mpi::open_mpi(), Stage::default());
    let [two, four, eight] = [2, 4, 8].map(|ranks| {
        let mut job = mpi.mpirun(ranks, mpi.build("scaling.c"));
        let mut tracer = Tracer::launch(&stage, job.args(["serial", "30", "40000000"]), EXACT);
        tracer.report();
        tracer.recording.display().to_string()
    });
    let law = |ranks: f64| 1.0 / ranks + 0.05;
    let dedicated = predict(
        eight.as_ref(),
        &["--dedicated", "--no-curves", "--platform", "one-host"],
    );
    let all_work_s = 8.0 * dedicated["platforms"][0]["time_s"]["compute"].number();
    assert_near(
        "a core each",
        predicted_s(&dedicated) / all_work_s,
        law(8.0) / law(1.0),
        0.2 * law(8.0),
    );

    let fit = predict(
        two.as_ref(),
        &[
            &four,
            &eight,
            "--ranks",
            "16",
            "64",
            "--platform",
            "one-host",
        ],
    );
    let (platform, at) = (&fit["platforms"][0], |ranks: u32| {
        fit["platforms"][0]["counts"].item("ranks", ranks)
    });
    let [first_s, far_s] = [2, 64].map(|it| at(it)["predicted_s"].number());
    assert_near(
        platform,
        far_s / first_s,
        law(64.0) / law(2.0),
        0.5 * law(64.0) / law(2.0),
    );
    let width = |ranks| at(ranks)["high_s"].number() / at(ranks)["low_s"].number();
    assert!(width(8) < width(16) && width(16) < width(64), "{platform}");
    assert_eq!(platform["limit"]["name"], "summarize", "{platform}");
    assert!(at(64)["efficiency"].number() < 0.5 && at(2)["recorded"] == true);

    let text = run(kpx_trace().args([
        "predict",
        &two,
        &four,
        &eight,
        "--ranks",
        "64",
        "--platform",
        "one-host",
    ]));
    assert_mentions(&text, &["On 64 ranks", "scaling.c", "memory bandwidth"]);
    let refusal = stage.run(kpx_trace().args(["predict", &two, &four, &four, "--ranks", "64"]));
    assert_mentions(
        refusal.error_line(1),
        &["3 or more different rank counts", "2 and 4"],
    );
}
