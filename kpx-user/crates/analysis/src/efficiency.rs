//! The overall efficiency, and POP's.
//!
//! With u the useful time of each working thread, and T the window less the mean tracing time:
//! load balance is mean u / max u, communication is max u / T, and parallel is their product.
//! Overall is parallel times the share of u that was on a CPU and not in file calls.

use serde::Serialize;

use crate::catalog::Catalog;
use crate::ranks::RankTotals;
use crate::stats::{max, mean, total};
use crate::thread_totals::{ThreadCounter, ThreadTotals};
use crate::time::Times;

/// A smaller share is lost in rounding.
const LEAST_SHOWN: f64 = 0.005;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Efficiency {
    /// `parallel` times `on_cpu`.
    pub overall: Option<f64>,
    pub on_cpu: Option<f64>,
    /// The kernel's work on files, which only samples show, is enough to change those two.
    #[serde(skip)]
    pub(crate) has_file_samples: bool,
    pub parallel: Option<f64>,
    pub load_balance: Option<f64>,
    pub communication: Option<f64>,
    pub serialization: Option<f64>,
    pub transfer: Option<f64>,
    /// With OpenMP, these two multiply to the first three figures.
    pub mpi: Option<Factors>,
    pub openmp: Option<Factors>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Factors {
    pub parallel: Option<f64>,
    pub load_balance: Option<f64>,
    pub communication: Option<f64>,
}

/// From the worst to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grade {
    Poor,
    Fair,
    Good,
}

impl Grade {
    /// By POP's limits.
    pub fn of(efficiency: f64) -> Self {
        match efficiency {
            0.8.. => Self::Good,
            0.6.. => Self::Fair,
            _ => Self::Poor,
        }
    }
}

fn working_threads<'a>(
    ranks: &'a [RankTotals<'a>],
) -> impl Iterator<Item = (&'a RankTotals<'a>, &'a ThreadTotals)> {
    (ranks.iter()).flat_map(|rank| rank.working_threads().map(move |it| (rank, it)))
}

pub fn working_times(ranks: &[RankTotals], catalog: &Catalog) -> Vec<Times> {
    working_threads(ranks)
        .map(|(rank, it)| times_with_files(rank, it, catalog))
        .collect()
}

/// Of these ranks' working threads.
pub fn of_ranks(ranks: &[RankTotals], catalog: &Catalog, window_s: f64) -> Efficiency {
    let working = working_times(ranks, catalog);
    let on_files_s = mean(working_threads(ranks).map(|(rank, it)| on_files_s(rank, it, catalog)));
    Efficiency {
        has_file_samples: on_files_s >= LEAST_SHOWN * window_s,
        ..efficiency(&working, window_s)
    }
}

/// A thread's times, with the kernel's work on its files as `io` and not as `compute`.
pub fn times_with_files(rank: &RankTotals, thread: &ThreadTotals, catalog: &Catalog) -> Times {
    let times = thread.times(catalog);
    let on_files_s = on_files_s(rank, thread, catalog).min(times.compute);
    Times {
        compute: times.compute - on_files_s,
        io: times.io + on_files_s,
        ..times
    }
}

/// Outside MPI-IO, whose time is `mpi` already.
fn on_files_s(rank: &RankTotals, thread: &ThreadTotals, catalog: &Catalog) -> f64 {
    let is_mpi_io = |&leaf: &u32| {
        let call = catalog.call_site(leaf);
        call.is_some_and(|(call, _)| catalog.call_name(call).starts_with("MPI_File_"))
    };
    let in_mpi_io = thread.samples.iter().filter(|it| is_mpi_io(it.0));
    let in_mpi_io = total(in_mpi_io.map(|(_, count)| count.outside + count.inside));
    (thread.counter(ThreadCounter::FileSamples) - in_mpi_io).max(0.0) * rank.host.sample_period_s()
}

pub fn efficiency(working: &[Times], window_s: f64) -> Efficiency {
    let (mean_s, max_s) = (
        mean(working.iter().map(Times::useful)),
        max(working.iter().map(Times::useful)),
    );
    let run_s = window_s - mean(working.iter().map(|times| times.tracing));
    if working.is_empty() || run_s <= 0.0 {
        return Efficiency::default();
    }
    let load_balance = (max_s > 0.0).then(|| mean_s / max_s);
    // Above 1 only if the busiest thread paid less for tracing than the others.
    let communication = (max_s / run_s).min(1.0);
    let parallel = load_balance.unwrap_or(0.0) * communication;
    let on_cpu = (mean_s > 0.0).then(|| mean(working.iter().map(|it| it.compute)) / mean_s);
    Efficiency {
        overall: Some(parallel * on_cpu.unwrap_or(0.0)),
        on_cpu,
        parallel: Some(parallel),
        load_balance,
        communication: Some(communication),
        ..Efficiency::default()
    }
}

/// POP's hybrid model. MPI's factors count all of a main thread's time outside MPI as useful, and
/// OpenMP's are what is left of the whole.
pub fn split_hybrid(whole: &mut Efficiency, main_threads: &[Times], window_s: f64) {
    let outside_mpi: Vec<Times> = main_threads.iter().map(Times::as_process).collect();
    let mpi = efficiency(&outside_mpi, window_s);
    let rest = |whole: Option<f64>, mpi: Option<f64>| Some(whole? / mpi.filter(|&it| it > 0.0)?);
    whole.mpi = Some(Factors {
        parallel: mpi.parallel,
        load_balance: mpi.load_balance,
        communication: mpi.communication,
    });
    whole.openmp = Some(Factors {
        parallel: rest(whole.parallel, mpi.parallel),
        load_balance: rest(whole.load_balance, mpi.load_balance),
        communication: rest(whole.communication, mpi.communication),
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    /// ```text
    /// rank 0  | compute 4                 | MPI 1 | tracing 1 |
    /// rank 1  | compute 1 | io 1 | MPI 3          | tracing 1 |
    /// ```
    #[test]
    fn tracing_is_left_out_and_io_is_useful() {
        let ranks = [
            Times {
                compute: 4.0,
                mpi: 1.0,
                tracing: 1.0,
                ..Times::default()
            },
            Times {
                compute: 1.0,
                io: 1.0,
                mpi: 3.0,
                tracing: 1.0,
                ..Times::default()
            },
        ];
        let found = efficiency(&ranks, 6.0);
        assert_eq!(
            (found.load_balance, found.communication),
            (Some(0.75), Some(0.8))
        );
        // But it is not the program's own work, which is 5 of the 10 seconds.
        assert!((found.overall.unwrap() - 0.5).abs() < 1e-9, "{found:?}");
    }

    #[test]
    fn an_empty_window_has_no_efficiency() {
        assert_eq!(efficiency(&[Times::default()], 0.0), Efficiency::default());
    }
}
