//! Tries each thing that tracing needs of a host, on the tracer itself.

use std::path::Path;

use anyhow::Result;
use kpx_records::KernelSource;
use kpx_records::host_check::{Check, Cost, HostCheck, Level, Status};

use crate::job::privileges::{self, OTHER_USERS, TRACING};
use crate::probes::calibration;
use crate::probes::costs::ProbeCosts;
use crate::probes::governor;
use crate::probes::kernel::{self, Feature};
use crate::probes::loader::{Probes, online_cpus};
use crate::probes::pmu::{self, PmuSamplers};
use crate::probes::usercopy_bug;
use crate::probes::watchpoint::Watchpoint;
use crate::recorder::library;
use crate::unprivileged::check_perf_events;

const LOCKDOWN: &str = "/sys/kernel/security/lockdown";
const PTRACE_SCOPE: &str = "/proc/sys/kernel/yama/ptrace_scope";
const TRIAL_PERIOD_NS: u64 = 10_000_000;

fn cost_of(costs: &ProbeCosts) -> Cost {
    let call_s = costs.call.total_ns() as f64 / 1e9;
    Cost {
        call_s,
        sample_s: costs.sample_ns as f64 / 1e9,
        calls_per_s_in_budget: governor::DEFAULT_BUDGET / call_s,
    }
}

/// A check that passes, with what it gives.
struct PassedCheck(&'static str, &'static str);

impl PassedCheck {
    /// `lack` says what is wrong, if anything is.
    fn or(self, status: Status, lack: Option<impl ToString>, remedy: &str) -> Check {
        Check {
            name: self.0,
            status: if lack.is_some() { status } else { Status::Ok },
            remedy: lack.is_some().then(|| remedy.to_owned()),
            detail: lack.map_or_else(|| self.1.to_owned(), |it| it.to_string()),
        }
    }
}

fn cause<T>(outcome: &Result<T>) -> Option<String> {
    Some(outcome.as_ref().err()?.root_cause().to_string())
}

fn can_trace(checks: &[Check]) -> bool {
    checks.iter().all(|it| it.status != Status::Missing)
}

/// The best that the tracer's rights allow.
pub fn kernel_source(without: &[Feature]) -> KernelSource {
    if privileges::are_met(&TRACING) && !without.contains(&Feature::Bpf) {
        KernelSource::Probes
    } else if !without.contains(&Feature::PerfEvents) && check_perf_events().is_ok() {
        KernelSource::PerfEvents
    } else {
        KernelSource::Totals
    }
}

pub fn examine(without: &[Feature], allow_unsafe_kernel: bool) -> Result<HostCheck> {
    let (mut checks, source, mut costs) = (Vec::from(rights()), kernel_source(without), None);
    if source == KernelSource::Probes {
        checks.extend(kernel_settings(without));
        checks.push(user_copies(without, allow_unsafe_kernel));
        costs = can_trace(&checks).then(|| try_probes(without, &mut checks));
        if can_trace(&checks) {
            checks.extend([watchpoints(), memory_events()]);
        }
    } else {
        checks.extend(without_root(source));
    }
    checks.push(PassedCheck("recorder", "launched jobs can be given it").or(
        Status::Limited,
        library::for_launch().err().map(|it| format!("{it:#}")),
        "set XDG_CACHE_HOME to a folder from which programs may run",
    ));
    Ok(HostCheck {
        schema: 1,
        kernel: nix::sys::utsname::uname()?.release().display().to_string(),
        can_trace: can_trace(&checks),
        checks,
        cost: costs.flatten().as_ref().map(cost_of),
        levels: levels(source),
    })
}

fn levels(in_use: KernelSource) -> Vec<Level> {
    let level = |source, name, needs, gives| Level {
        name,
        in_use: source == in_use,
        needs,
        gives,
    };
    vec![
        level(
            KernelSource::Probes,
            "probes",
            "root or the capabilities",
            "everything, on any running job",
        ),
        level(
            KernelSource::PerfEvents,
            "perf_events",
            "kernel.perf_event_paranoid at 2 or less",
            "efficiency, the profile and MPI time on one's own jobs, and counts, bytes and waits where they carry the recorder; no TCP, --count or --memory, and nobody is named for a preemption or a lock",
        ),
        level(
            KernelSource::Totals,
            "recorder",
            "no right at all",
            "calls, call sites, traffic and waits where a job carries the recorder, and time on a CPU; no profile",
        ),
    ]
}

fn without_root(source: KernelSource) -> [Check; 2] {
    let is_restricted = std::fs::read_to_string(PTRACE_SCOPE).is_ok_and(|it| it.trim() != "0");
    let hidden = "Yama may hide what a blocked thread waits for, and Python's lines";
    [
        PassedCheck("perf_events", "one's own threads can be sampled").or(
            Status::Limited,
            (source == KernelSource::Totals).then_some("nothing can be sampled"),
            "have kernel.perf_event_paranoid set to 2, and perf_event_open allowed in any container",
        ),
        PassedCheck("ptrace", "one's own jobs' memory can be read").or(
            Status::Limited,
            is_restricted.then_some(hidden),
            "launch the job with kpx-trace, or have kernel.yama.ptrace_scope set to 0",
        ),
    ]
}

fn rights() -> [Check; 2] {
    let unmet = TRACING.iter().filter(|it| !it.is_met());
    let unmet = Vec::from_iter(unmet.map(|it| format!("{} {}", it.capability, it.purpose)));
    let all = TRACING.map(|it| it.capability.to_string().to_lowercase());
    let remedy = format!(
        "use sudo, or have root run `setcap {}=ep` on a kpx-trace that only analysts can execute",
        all.join(",")
    );
    let other = OTHER_USERS.capability;
    [
        PassedCheck("capabilities", "all that the probes need").or(
            Status::Limited,
            (!unmet.is_empty()).then(|| format!("the probes need {}", unmet.join(", "))),
            &remedy,
        ),
        PassedCheck("other_users", "any user's job can be traced").or(
            Status::Limited,
            (!OTHER_USERS.is_met()).then(|| format!("kpx needs {other} {}", OTHER_USERS.purpose)),
            "use sudo, or add that capability",
        ),
    ]
}

fn kernel_settings(without: &[Feature]) -> [Check; 3] {
    let has = |path, value| std::fs::read_to_string(path).is_ok_and(|it| it.contains(value));
    [
        PassedCheck("btf", "the kernel describes its types").or(
            Status::Missing,
            cause(&kernel::read_btf(&[], without)),
            "boot a kernel built with CONFIG_DEBUG_INFO_BTF, and mount /sys",
        ),
        PassedCheck("lockdown", "none is set that hinders probes").or(
            Status::Missing,
            has(LOCKDOWN, "[confidentiality]").then_some("probes may not read the kernel's memory"),
            "boot with lockdown=integrity",
        ),
        PassedCheck("ptrace", "not turned off").or(
            Status::Missing,
            has(PTRACE_SCOPE, "3").then_some("no process may read another's memory"),
            "set kernel.yama.ptrace_scope to 2 or less, and reboot",
        ),
    ]
}

fn user_copies(without: &[Feature], is_allowed: bool) -> Check {
    let status = if is_allowed {
        Status::Limited
    } else {
        Status::Missing
    };
    PassedCheck("usercopy", "sampling is not known to freeze this kernel").or(
        status,
        cause(&usercopy_bug::check(without)),
        usercopy_bug::REMEDY,
    )
}

fn try_probes(without: &[Feature], checks: &mut Vec<Check>) -> Option<ProbeCosts> {
    let loaded = Probes::load(Some(governor::DEFAULT_BUDGET), true, without);
    checks.push(PassedCheck("bpf", "the probes load, and the scheduler's attach").or(
        Status::Missing,
        cause(&loaded),
        "boot Linux 5.8 or later with CONFIG_BPF_EVENTS, and run outside any container or security policy that denies bpf()",
    ));
    let (mut probes, mut rings) = loaded.ok()?;
    let timed = (probes.start_sampling(TRIAL_PERIOD_NS)).and_then(|()| probes.stop_sampling());
    checks.push(PassedCheck("timer", "stacks can be sampled").or(
        Status::Missing,
        cause(&timed),
        "set kernel.perf_event_paranoid to 2 or less, or use sudo; allow perf_event_open in any container",
    ));
    timed.ok()?;
    let costs = calibration::measure(&mut probes, &mut rings);
    checks.push(PassedCheck("uprobes", "calls can be probed").or(
        Status::Missing,
        cause(&costs),
        "boot a kernel with CONFIG_UPROBE_EVENTS; without uprobe_multi, use sudo or add CAP_SYS_ADMIN",
    ));
    let costs = costs.ok()?;
    checks.extend(probe_kinds(&probes));
    Some(costs)
}

fn probe_kinds(probes: &Probes) -> [Check; 4] {
    let since = |release| format!("boot Linux {release} or later");
    let refusal = probes.refusal.as_ref().map(anyhow::Error::root_cause);
    [
        PassedCheck("cookies", "all probes share a program").or(
            Status::Limited,
            refusal.map(|why| format!("each probe needs a program of its own ({why})")),
            &since("6.1"),
        ),
        PassedCheck("uprobe_multi", "probes come and go in milliseconds").or(
            Status::Limited,
            (probes.are_classic()).then_some("only imported calls are probed, a shed probe stays off, and detaching takes seconds"),
            &since("6.10"),
        ),
        PassedCheck("sessions", "a call's cost does not grow with the ranks").or(
            Status::Limited,
            (probes.session.is_none()).then_some("a call costs more, and more with each rank on the host"),
            &since("6.13"),
        ),
        PassedCheck("sockets", "TCP connections are seen").or(
            Status::Limited,
            (!probes.see_sockets()).then_some("TCP connections are not reported"),
            &since("6.3"),
        ),
    ]
}

fn watchpoints() -> Check {
    let word = 0_u64;
    let opened = Watchpoint::open(std::process::id(), &raw const word as u64);
    PassedCheck("watchpoints", "--memory can confirm sharing").or(
        Status::Limited,
        (opened.err()).map(|why| format!("--memory cannot confirm sharing ({why})")),
        "have the hypervisor pass the debug registers through",
    )
}

fn memory_events() -> Check {
    let lack = match pmu::describe(Path::new(pmu::DEVICES)) {
        Some((kind, events)) => (online_cpus())
            .and_then(|cpus| Ok(PmuSamplers::start(kind, &events, &cpus, 1)?))
            .err()
            .map(|why| format!("the kernel refuses its events: {why}")),
        None => Some("there is neither PEBS nor IBS".to_owned()),
    };
    PassedCheck("pmu", "--memory gets latencies and cache levels").or(
        Status::Limited,
        lack.map(|why| format!("--memory uses the timer, without latencies, as {why}")),
        "run on bare metal, or in a guest that is given the PMU",
    )
}
