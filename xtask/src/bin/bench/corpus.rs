//! kpx's answers on real programs, against the known ones.

use std::collections::BTreeMap;

use kpx_tests::corpus::RealProgram::{Cp2k, Gpaw, Gromacs, Hpcc, Lammps, Meep, OpenFoam};
use kpx_tests::corpus::{Case, Plant, Start};
use kpx_tests::{Json, kpx_trace, run};

use crate::outside_account::OutsideAccount;
use crate::table::{Target, Unit, attempt, median, row};

/// A problem that costs less need not be the first finding.
const COSTLY: f64 = 0.1;
const STARTS: [Start; 2] = [Start::Launched, Start::AttachedLate];

#[derive(Clone, Copy)]
enum Answer {
    Healthy,
    /// The first finding's kind, and the plant that cures it.
    Problem(&'static str, Plant),
    /// Its findings are not judged.
    Open,
}

/// A cure stands right before its problem, as the machine's speed drifts.
const CASES: [(Case, Answer); 17] = {
    use Answer::{Healthy, Open, Problem};
    use Plant::{Balanced, Blas, Nothing, Output, Pme, Threads, Uneven};
    [
        (Case::new(Lammps, Nothing), Healthy),
        (Case::new(Lammps, Balanced), Healthy),
        (
            Case::new(Lammps, Uneven),
            Problem("load_imbalance", Balanced),
        ),
        (Case::new(Lammps, Output), Problem("output", Nothing)),
        (Case::new(OpenFoam, Nothing), Healthy),
        (
            Case::new(OpenFoam, Uneven),
            Problem("load_imbalance", Nothing),
        ),
        (Case::new(OpenFoam, Output), Problem("output", Nothing)),
        (Case::new(Gromacs, Nothing), Healthy),
        (Case::new(Gromacs, Pme), Problem("load_imbalance", Nothing)),
        (Case::new(Gromacs, Output), Problem("serial_io", Nothing)),
        (Case::new(Cp2k, Nothing), Healthy),
        (Case::new(Cp2k, Threads), Problem("cpu_contention", Nothing)),
        (Case::new(Gpaw, Nothing), Open),
        (Case::new(Gpaw, Blas), Problem("cpu_contention", Nothing)),
        (Case::new(Meep, Nothing), Healthy),
        (Case::new(Meep, Uneven), Problem("load_imbalance", Nothing)),
        (Case::new(Hpcc, Nothing), Open),
    ]
};

pub fn cases() -> impl Iterator<Item = Case> {
    CASES.into_iter().map(|it| it.0)
}

/// What is kept of a run.
struct Run {
    elapsed_s: f64,
    /// Each one's kind, and its share of the window.
    findings: Vec<(String, f64)>,
    unexplained: f64,
    /// The largest difference from a timer of the program's.
    timer_error: Option<f64>,
    lines: usize,
    cost: f64,
    collector: f64,
    /// The cost of the probes and the collector as perf sees it, less what is reported for them.
    unreported: Option<f64>,
}

impl Run {
    fn of(case: Case, start: Start) -> Self {
        let outside = OutsideAccount::start();
        let traced = case.trace(start, &[]);
        let seen = outside.finish(&traced);
        let part = |name: &str| traced.report["overhead"][name].number();
        let (report, elapsed_s) = (&traced.report, traced.report.elapsed());
        let findings = report["findings"].items().iter();
        let mpi_s = ["waiting_s", "transfer_s", "polling_s", "unknown_s"]
            .map(|part| report["mpi_time"][part].number());
        let parts = traced.timed_parts().into_iter();
        let text = run(kpx_trace().arg("report").arg(&traced.tracer.recording));
        Self {
            elapsed_s,
            findings: findings
                .map(|it| (it["kind"].text().into(), it["cost_s"].number() / elapsed_s))
                .collect(),
            unexplained: mpi_s[3] / mpi_s.iter().sum::<f64>(),
            timer_error: (parts.map(|it| (it.reported_share - it.own_share).abs()))
                .reduce(f64::max),
            lines: text.lines().count(),
            cost: part("estimated"),
            collector: part("collector"),
            unreported: seen
                .map(|it| it - (part("estimated") - part("sampling") - part("scheduler"))),
        }
    }
}

/// Each report is also held to the rules between its figures, as every report that a test reads is.
pub fn answers(rounds: usize) {
    let mut runs = BTreeMap::<(usize, Start), Vec<Run>>::new();
    for _ in 0..rounds {
        for start in STARTS {
            for (place, (case, _)) in CASES.iter().enumerate() {
                attempt(&label(*case, start), || {
                    let run = Run::of(*case, start);
                    runs.entry((place, start)).or_default().push(run);
                });
            }
        }
    }
    // Only a launch shows the whole run's time.
    let whole_s = |case: Case| {
        let place = CASES.iter().position(|it| it.0 == case)?;
        let times = runs.get(&(place, Start::Launched))?.iter();
        Some(median(&Vec::from_iter(times.map(|it| it.elapsed_s))))
    };
    for (&(place, start), runs) in &runs {
        let (case, answer) = CASES[place];
        let label = label(case, start);
        match answer {
            Answer::Healthy => healthy_rows(&label, runs),
            Answer::Problem(kind, plant) => {
                if let Some((own_s, cured_s)) = whole_s(case).zip(whole_s(Case { plant, ..case })) {
                    problem_rows(&label, runs, kind, 1.0 - cured_s / own_s);
                }
            }
            Answer::Open => {}
        }
        common_rows(&label, runs, case);
    }
}

pub fn under_tight_budget(rounds: usize) {
    for (case, _) in CASES {
        for start in STARTS {
            let label = format!("{}: reported cost", label(case, start));
            let cost = |_| {
                let traced = case.trace(start, &["--budget", "1%"]);
                traced.report["overhead"]["estimated"].number()
            };
            attempt(&label, || {
                let costs = Vec::from_iter((0..rounds).map(cost));
                row(&label, Unit::Percent, &costs, Target::AtMost(0.01));
            });
        }
    }
}

fn label(case: Case, start: Start) -> String {
    match start {
        Start::Launched => format!("{case}, launched"),
        Start::AttachedLate => format!("{case}, attached"),
    }
}

fn healthy_rows(label: &str, runs: &[Run]) {
    let counts = Vec::from_iter(runs.iter().map(|it| it.findings.len() as f64));
    let found = runs.iter().flat_map(|it| &it.findings);
    let found = found.map(|(kind, share)| format!(" (`{kind}`, {:.0}%)", share * 100.0));
    let label = format!("{label}: findings{}", String::from_iter(found));
    row(&label, Unit::Count, &counts, Target::AtMost(0.0));
}

/// `saved` is the share of the run that the cure saves.
fn problem_rows(label: &str, runs: &[Run], kind: &str, saved: f64) {
    let put = |figure: &str, values: &[f64], target| {
        let target = if saved > COSTLY { target } else { Target::None };
        row(&format!("{label}: {figure}"), Unit::Percent, values, target);
    };
    put("saved by the cure", &[saved], Target::None);
    let firsts = runs.iter().filter_map(|run| run.findings.first());
    let errors = firsts
        .filter(|it| it.0 == kind)
        .map(|it| it.1 / saved - 1.0);
    let errors = Vec::from_iter(errors);
    let first = errors.len() as f64 / runs.len() as f64;
    put(
        &format!("`{kind}` is first"),
        &[first],
        Target::AtLeast(0.9),
    );
    if saved > COSTLY && !errors.is_empty() {
        put("its cost against that saving", &errors, Target::Within(0.2));
    }
}

fn common_rows(label: &str, runs: &[Run], case: Case) {
    let put = |figure: &str, unit, value: fn(&Run) -> Option<f64>, target| {
        let values = Vec::from_iter(runs.iter().filter_map(value));
        if !values.is_empty() {
            row(&format!("{label}: {figure}"), unit, &values, target);
        }
    };
    let unexplained = match case.program {
        Hpcc => Target::None,
        _ => Target::AtMost(0.1),
    };
    put(
        "MPI time not explained",
        Unit::Percent,
        |it| Some(it.unexplained),
        unexplained,
    );
    put(
        "off its own timers by",
        Unit::Points,
        |it| it.timer_error,
        Target::AtMost(0.05),
    );
    put(
        "lines",
        Unit::Count,
        |it| Some(it.lines as f64),
        Target::AtMost(50.0),
    );
    put(
        "reported cost",
        Unit::Percent,
        |it| Some(it.cost),
        Target::AtMost(0.02),
    );
    put(
        "the collector's share",
        Unit::Percent,
        |it| Some(it.collector),
        Target::AtMost(0.003),
    );
    put(
        "cost by perf, less reported",
        Unit::Points,
        |it| it.unreported,
        Target::Within(0.005),
    );
}
