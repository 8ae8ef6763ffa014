//! Measures what the probes cost on this host, by probing and sampling the tracer itself.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytemuck::Zeroable;
use kpx_common::capture::{Cookie, role};
use kpx_common::events::{Enter, Header, WARM_NS, decode, kind};
use kpx_common::settings::ProcessSettings;
use kpx_records::calls::ProbeId;
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

use super::costs::{CallCost, ColdCacheModel, ProbeCosts};
use super::links::{attach_returning, close_in_background};
use super::loader::{Probes, TOO_OLD};
use super::rings::Rings;

const BATCHES: usize = 9;
const CALLS_PER_BATCH: u32 = 40;
const SPACED_CALLS: usize = 15;
/// Written before each cold call: more than a core's own caches and its TLB cover.
const EVICTING_BYTES: usize = 8 << 20;
const CACHE_LINE_BYTES: usize = 64;
const TRIAL_PERIOD_NS: u64 = 250_000;
const TRIAL_SAMPLES: u32 = 24;
/// A step of the clock this long means that something interrupted the loop.
const INTERRUPTION: Duration = Duration::from_nanos(700);
/// A tracepoint has no trap, and does about a tenth of a probed call's work.
const CALL_TO_TRACEPOINT: u64 = 10;

const LINK: u16 = 1;

#[cfg(target_arch = "x86_64")]
macro_rules! trial_function {
    ($name:ident, emulated) => {
        trial_function!($name, "push rbx; pop rbx; ret");
    };
    ($name:ident, stepped) => {
        trial_function!($name, "xor eax, eax; ret");
    };
    ($name:ident, $code:literal) => {
        // SAFETY: the code keeps the calling convention, and touches only its own stack slot.
        #[unsafe(naked)]
        extern "C" fn $name() {
            std::arch::naked_asm!($code)
        }
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! trial_function {
    ($name:ident, $kind:ident) => {
        // SAFETY: the code changes only a scratch register.
        #[unsafe(naked)]
        extern "C" fn $name() {
            std::arch::naked_asm!("mov x9, x9; ret")
        }
    };
}

trial_function!(emulated_call, emulated);
trial_function!(stepped_call, stepped);
trial_function!(lone_entry, emulated);

/// Also finds out whether session links work: only linking tells.
pub fn measure(probes: &mut Probes, rings: &mut Rings) -> Result<ProbeCosts> {
    let pid = std::process::id();
    let send = ProbeId::of_mpi()
        .find(|function| function.symbol().as_deref() == Some("MPI_Send"))
        .context("no MPI_Send")?;
    let links = link_trial_functions(probes, send).context(TOO_OLD)?;
    let mut settings = ProcessSettings::zeroed();
    settings.gates[send.index()] = LINK;
    probes.watch(pid)?;
    probes.configure(pid, &settings);

    let call_ns = time_calls(emulated_call);
    let inside_ns = median(drain(rings).inside_ns).min(call_ns);
    ensure!(
        inside_ns > 0,
        "the probes loaded but do not fire; run kpx-trace on the host, outside any sandbox"
    );
    time_spaced_calls(emulated_call, |_| {
        let start = Instant::now();
        while start.elapsed() < 2 * Duration::from_nanos(WARM_NS) {}
    });
    let warm = drain(rings);
    let mut memory = vec![0u8; EVICTING_BYTES];
    let evict = |round| {
        std::hint::black_box(&mut memory)
            .iter_mut()
            .step_by(CACHE_LINE_BYTES)
            .for_each(|byte| *byte = round as u8)
    };
    let ratio = time_spaced_calls(emulated_call, evict) as f32 / call_ns as f32;
    let [warm_steps_ns, cold_steps_ns] =
        [warm.warm_up_ns, drain(rings).warm_up_ns].map(|times| median(times).max(1) as f32);
    let cold = ColdCacheModel {
        warm_steps_ns,
        cold_steps_ns,
        ratio,
    };
    let step_ns = time_calls(stepped_call).saturating_sub(call_ns);
    let entry_ns = time_calls(lone_entry);
    let sample_ns = time_samples(|cpu| probes.start_timer(cpu, TRIAL_PERIOD_NS))?;
    probes.stop_sampling()?;

    probes.forget(pid);
    drain(rings);
    for link in links {
        close_in_background(link, probes.are_classic());
    }
    let call = CallCost {
        inside_ns,
        outside_ns: call_ns - inside_ns,
    };
    Ok(ProbeCosts {
        call,
        entry_ns,
        step_ns,
        sample_ns: sample_ns.into(),
        tracepoint_ns: call.total_ns() / CALL_TO_TRACEPOINT,
        cold,
    })
}

/// For a tracer that has at most perf events. `sample` starts sampling this thread at a period.
pub fn measure_without_probes<T>(
    sample: Option<impl FnOnce(u64) -> std::io::Result<T>>,
) -> Result<ProbeCosts> {
    let sample_ns = sample.map(|start| time_samples(|_| Ok(start(TRIAL_PERIOD_NS)?)));
    Ok(ProbeCosts::of_samples(
        sample_ns.transpose()?.unwrap_or(0).into(),
    ))
}

fn link_trial_functions(probes: &mut Probes, function: ProbeId) -> Result<Vec<OwnedFd>> {
    let file = File::open("/proc/self/exe")?;
    let maps = procfs::process::Process::myself()?.maps()?;
    let probe = |callee: extern "C" fn()| {
        let address = callee as usize as u64;
        let map = maps
            .iter()
            .find(|map| (map.address.0..map.address.1).contains(&address))
            .context("the tracer's code is not mapped")?;
        let cookie = Cookie {
            function: function.0,
            link: LINK,
            stack_depth: 0,
            role: role::LONE_ENTRY,
        };
        anyhow::Ok((address - map.address.0 + map.offset, cookie))
    };
    let (pid, returning) = (
        Some(std::process::id()),
        [probe(emulated_call)?, probe(stepped_call)?],
    );
    let mut links = attach_returning(probes, &file, &returning, pid).or_else(|error| {
        if probes.session.take().is_some() {
            log::info!(
                "kernel lacks uprobe sessions ({error}): entries and returns take a link each"
            );
        }
        attach_returning(probes, &file, &returning, pid)
    })?;
    links.extend(
        probes
            .single
            .link(&file, &[probe(lone_entry)?], pid, false)?,
    );
    Ok(links)
}

fn time_calls(callee: extern "C" fn()) -> u32 {
    let batch = |_| {
        let start = Instant::now();
        (0..CALLS_PER_BATCH).for_each(|_| std::hint::black_box(callee)());
        start.elapsed().as_nanos() as u32 / CALLS_PER_BATCH
    };
    median((0..BATCHES).map(batch).collect())
}

fn time_spaced_calls(callee: extern "C" fn(), mut between: impl FnMut(usize)) -> u32 {
    let call = |round| {
        between(round);
        // The clock's own misses are not the probe's.
        std::hint::black_box(Instant::now());
        let start = Instant::now();
        std::hint::black_box(callee)();
        start.elapsed().as_nanos() as u32
    };
    median((0..SPACED_CALLS).map(call).collect())
}

/// `start` samples the tracer on a CPU, at least until its result is dropped.
fn time_samples<T>(start: impl FnOnce(u32) -> Result<T>) -> Result<u32> {
    // A timer that follows the thread would slow every switch on the host for a second afterwards.
    let (myself, cpu) = (Pid::from_raw(0), sched_getcpu()?);
    let (allowed, mut here) = (sched_getaffinity(myself)?, CpuSet::new());
    here.set(cpu)?;
    sched_setaffinity(myself, &here)?;
    let _timer = start(cpu as u32)?;
    let mut last = Instant::now();
    let sample_ns = typical_interruption_ns(std::iter::repeat_with(|| {
        let before = std::mem::replace(&mut last, Instant::now());
        last - before
    }));
    sched_setaffinity(myself, &allowed)?;
    Ok(sample_ns)
}

/// Takes the steps of a clock that is read in a loop, until the trial's samples have all come.
fn typical_interruption_ns(steps: impl Iterator<Item = Duration>) -> u32 {
    let period = Duration::from_nanos(TRIAL_PERIOD_NS);
    let (mut ran, mut interruptions) = (Duration::ZERO, Vec::new());
    for step in steps {
        // No sample falls on the tracer while another program has the CPU.
        ran += step.min(period);
        if step > INTERRUPTION {
            interruptions.push(step.as_nanos() as u32);
        }
        if ran >= period * TRIAL_SAMPLES {
            break;
        }
    }
    // Other interruptions are mostly shorter, so keep as many of the longest as there were samples.
    interruptions.sort_unstable();
    median(interruptions.split_off(interruptions.len().saturating_sub(TRIAL_SAMPLES as usize)))
}

#[derive(Default)]
struct ProbeTimings {
    /// From each entry to its exit.
    inside_ns: Vec<u32>,
    warm_up_ns: Vec<u32>,
}

fn drain(rings: &mut Rings) -> ProbeTimings {
    let (mut timings, mut entered_ns) = (ProbeTimings::default(), 0);
    rings.take(usize::MAX, |event| {
        let header: Header = decode(event);
        if header.kind == kind::ENTER {
            entered_ns = header.time_ns;
            (timings.warm_up_ns).push(decode::<Enter>(event).warm_up_ns as u32);
        } else if header.kind == kind::EXIT {
            (timings.inside_ns).push(header.time_ns.saturating_sub(entered_ns) as u32);
        }
    });
    timings
}

fn median(mut values: Vec<u32>) -> u32 {
    values.sort_unstable();
    values.get(values.len() / 2).copied().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn losing_the_cpu_is_not_a_samples_cost() {
        let period = std::iter::repeat_n(100, 2400).chain([10_000]);
        for lost_ns in [&[][..], &[6_000_000], &[3_000_000; 4]] {
            let steps = lost_ns.iter().copied().chain(period.clone().cycle());
            assert_eq!(
                typical_interruption_ns(steps.map(Duration::from_nanos)),
                10_000
            );
        }
    }
}
