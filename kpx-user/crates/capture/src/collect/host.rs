//! Describes the host, so that a recording can be compared with, and predicted on, another.

use std::hint::black_box;
use std::time::Instant;

use kpx_records::{Cpu, Host};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use procfs::Current;

const CHAIN_STEPS: u32 = 100_000;
/// Beyond one core's own caches, though not every shared one.
const COPY_BYTES: usize = 4 << 20;
const TRIALS: usize = 3;

#[cfg(target_arch = "x86_64")]
fn vector_bits() -> u32 {
    128 << (u32::from(is_x86_feature_detected!("avx"))
        + u32::from(is_x86_feature_detected!("avx512f")))
}

#[cfg(not(target_arch = "x86_64"))]
fn vector_bits() -> u32 {
    0
}

pub fn describe(cpus: &[u32]) -> Host {
    let system = nix::sys::utsname::uname().ok();
    let text =
        |value: Option<&std::ffi::OsStr>| value.unwrap_or_default().to_string_lossy().into_owned();
    let (source, mut target) = (vec![1u8; COPY_BYTES], vec![2u8; COPY_BYTES]);
    Host {
        name: text(system.as_ref().map(|system| system.nodename())),
        kernel: text(system.as_ref().map(|system| system.release())),
        cpu_model: procfs::CpuInfo::current()
            .ok()
            .and_then(|info| info.model_name(0).map(str::to_owned))
            .unwrap_or_default(),
        cpus: cpus.iter().map(|&id| cpu(id)).collect(),
        memory_bytes: procfs::Meminfo::current().map_or(0, |memory| memory.mem_total),
        vector_bits: vector_bits(),
        dependent_flops: best_rate(CHAIN_STEPS.into(), || {
            let factor = black_box(0.999_999_f64);
            black_box((0..CHAIN_STEPS).fold(1.0, |value: f64, _| value * factor + 1.0));
        }),
        copy_bandwidth: best_rate(COPY_BYTES as f64, || {
            black_box(&mut target).copy_from_slice(&source)
        }),
    }
}

fn cpu(id: u32) -> Cpu {
    let folder = format!("/sys/devices/system/cpu/cpu{id}");
    let number = |name| {
        std::fs::read_to_string(format!("{folder}/topology/{name}"))
            .ok()?
            .trim()
            .parse()
            .ok()
    };
    let mut entries = std::fs::read_dir(&folder).into_iter().flatten().flatten();
    let numa_node = entries.find_map(|entry| {
        entry
            .file_name()
            .to_str()?
            .strip_prefix("node")?
            .parse()
            .ok()
    });
    Cpu {
        id,
        core: number("core_id"),
        package: number("physical_package_id"),
        numa_node,
    }
}

fn best_rate(amount: f64, mut work: impl FnMut()) -> f64 {
    let trial = |_| {
        let start = Instant::now();
        work();
        amount / start.elapsed().as_secs_f64()
    };
    (0..TRIALS).map(trial).fold(0.0, f64::max)
}

/// How many CPUs the calling thread may run on.
pub fn cpus_allowed() -> Option<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).ok()?;
    Some(
        (0..CpuSet::count())
            .filter(|&cpu| allowed.is_set(cpu) == Ok(true))
            .count(),
    )
}

/// The host's threads that have or want a CPU at this moment, with the caller.
pub fn runnable_threads() -> Option<usize> {
    Some(procfs::LoadAverage::current().ok()?.cur as usize)
}
