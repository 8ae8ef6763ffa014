//! One trace from start to end: the loop that waits for events, time and signals.

use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use super::alarm::{Alarm, register};
use super::collector::Collector;
use super::suspension;
use super::watchdog::Watchdog;
use crate::job::discovery::ProcessTree;
use crate::job::launch::LaunchedCommand;
use crate::lease;
use crate::probes::governor::PERIOD_NS;

/// A tick comes once in each period, at its middle. With cold caches even one with nothing to do is dear.
const TICK_OFFSET_NS: u64 = PERIOD_NS / 2;
/// A process can fork between the look at /proc and being watched, so look until nothing is new.
const MOST_LOOKS: usize = 4;
/// `timeout`, `sudo` and impatient fingers repeat the signal that ended the trace.
const SIGNAL_ECHO: Duration = Duration::from_secs(2);

/// Each rank and library takes a descriptor or more, and so does each host of a cluster.
pub fn allow_many_files() -> Result<()> {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?)
}

pub fn runtime() -> Result<Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?)
}

/// Makes this process fit to trace, for as long as the watchdog is kept.
pub fn prepare() -> Result<(Runtime, Watchdog)> {
    allow_many_files()?;
    super::priority::wake_promptly();
    let watchdog = Watchdog::start()?;
    suspension::surround(suspension::suspend_probes, suspension::resume_probes)?;
    Ok((runtime()?, watchdog))
}

/// Watches the processes that `-p` means.
pub fn watch_job(collector: &mut Collector, pids: &[u32], only: bool) -> Result<()> {
    let mut tree = ProcessTree::read()?;
    let roots = if only {
        pids.to_vec()
    } else {
        tree.with_fellow_ranks(pids)
    };
    for _ in 0..MOST_LOOKS {
        let mut found_more = false;
        for pid in if only {
            roots.clone()
        } else {
            tree.with_descendants(&roots)
        } {
            found_more |= collector.watch(pid, tree.parent(pid), roots.contains(&pid))?;
        }
        if !found_more || only {
            break;
        }
        tree = ProcessTree::read()?;
    }
    ensure!(
        collector.has_work(),
        "process {} exited during the attach; start it with `kpx-trace -- COMMAND` instead",
        pids[0]
    );
    Ok(())
}

/// The signals that concern a trace. They are caught from the moment that this is made.
pub struct Signals {
    ending: [(Signal, tokio::signal::unix::Signal); 3],
    has_ended_trace: bool,
    child: tokio::signal::unix::Signal,
    /// Caught so that a file-size limit is an error like a full disk, and not the tracer's death.
    _file_too_large: tokio::signal::unix::Signal,
}

impl Signals {
    pub fn catch() -> Result<Self> {
        let catch = |which: Signal| signal(SignalKind::from_raw(which as i32));
        let ending = [
            (Signal::SIGINT, catch(Signal::SIGINT)?),
            (Signal::SIGTERM, catch(Signal::SIGTERM)?),
            (Signal::SIGHUP, catch(Signal::SIGHUP)?),
        ];
        Ok(Self {
            ending,
            has_ended_trace: false,
            child: catch(Signal::SIGCHLD)?,
            _file_too_large: catch(Signal::SIGXFSZ)?,
        })
    }

    pub fn has_ended_trace(&self) -> bool {
        self.has_ended_trace
    }

    /// Waits for one that asks to stop.
    pub async fn ending(&mut self) {
        next_of(&mut self.ending).await;
    }
}

/// Runs until the job or the time is over, or a signal says to stop.
pub async fn run(
    collector: &mut Collector,
    signals: &mut Signals,
    mut launched: Option<&mut LaunchedCommand>,
    duration: Option<Duration>,
) -> Result<()> {
    let [rings, bells] = collector.descriptors().map(|it| register(&it));
    let (rings, bells) = (rings?, bells?);
    let deadline = duration.and_then(|duration| Instant::now().checked_add(duration));
    let (alarm, mut tick_ns) = (Alarm::new()?, next_tick_ns(collector.unix_ns()));
    let (mut backlog, mut signalled, mut ended) = (false, false, None);
    loop {
        let is_over = match &launched {
            Some(launched) => launched.exit_status().is_some_and(|status| {
                let waited = ended.get_or_insert_with(Instant::now).elapsed();
                status != 0 || !collector.awaits_fellow_ranks(waited)
            }),
            None => !collector.has_work(),
        };
        if is_over
            || collector.cannot_write()
            || deadline.is_some_and(|deadline| Instant::now() >= deadline)
        {
            return Ok(());
        }
        let to_deadline = deadline.map(|it| it.saturating_duration_since(Instant::now()));
        let to_tick = Duration::from_nanos(tick_ns.saturating_sub(collector.unix_ns()));
        let next_due = collector
            .next_due()
            .filter(|_| lease::lapsed_at_ns().is_none());
        let others = [to_deadline, next_due].into_iter().flatten();
        let idle = others.fold(to_tick, Duration::min);
        lease::renew();
        tokio::select! {
            biased;
            which = next_of(&mut signals.ending) => match &launched {
                // The command decides what a signal means. A second one ends the trace regardless.
                Some(launched) if !std::mem::replace(&mut signalled, true) => forward(which, launched),
                _ => {
                    signals.has_ended_trace = true;
                    return Ok(());
                }
            },
            _ = signals.child.recv() => if collector.has_lost_watchdog() {
                return Ok(());
            } else if let Some(launched) = &mut launched {
                launched.serve(|tid, stop| collector.prepare(tid, stop));
            },
            () = suspension::resumed() => {}
            () = filled(&rings) => {}
            () = filled(&bells) => {}
            () = tokio::task::yield_now(), if backlog => {}
            slept = alarm.sleep(idle), if !backlog => slept?,
        }
        if collector.follow_lease() {
            (backlog, tick_ns) = (false, next_tick_ns(collector.unix_ns()));
            continue;
        }
        backlog = collector.catch_up();
        if collector.unix_ns() >= tick_ns {
            tick_ns = next_tick_ns(collector.unix_ns());
            collector.tick();
        }
    }
}

fn next_tick_ns(unix_ns: u64) -> u64 {
    (unix_ns + TICK_OFFSET_NS + 1).next_multiple_of(PERIOD_NS) - TICK_OFFSET_NS
}

/// Does `work` at an ordinary priority, once a launched command has been let go.
/// It fails if `work` panics, or if a signal says not to wait for it.
pub async fn after_detach<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
    signals: &mut Signals,
    mut launched: Option<&mut LaunchedCommand>,
) -> Result<T> {
    let (sender, mut result) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        super::priority::wait_in_turn();
        sender.send(work()).ok();
    })?;
    let patient_until = Instant::now() + SIGNAL_ECHO;
    loop {
        launched.iter_mut().for_each(|it| it.let_go());
        tokio::select! {
            result = &mut result => return result.ok().context("kpx has a fault; please report it"),
            which = next_of(&mut signals.ending) => match &launched {
                Some(launched) if !launched.has_ended() => forward(which, launched),
                _ => ensure!(Instant::now() < patient_until, "stopped by {which}"),
            },
            _ = signals.child.recv() => {}
        }
    }
}

/// Lets every process of a command go that outlives its trace, and returns its exit status.
pub async fn await_end(launched: &mut LaunchedCommand, signals: &mut Signals) -> u8 {
    loop {
        launched.let_go();
        if let Some(status) = launched.exit_status() {
            return status;
        }
        tokio::select! {
            which = next_of(&mut signals.ending) => forward(which, launched),
            _ = signals.child.recv() => {}
        }
    }
}

async fn next_of(signals: &mut [(Signal, tokio::signal::unix::Signal)]) -> Signal {
    poll_fn(|context| {
        let mut ready = signals
            .iter_mut()
            .filter_map(|(which, stream)| stream.poll_recv(context).is_ready().then_some(*which));
        ready.next().map_or(Poll::Pending, Poll::Ready)
    })
    .await
}

/// A terminal sends Ctrl-C to the command as well.
fn forward(signal: Signal, launched: &LaunchedCommand) {
    let stat = procfs::process::Process::myself().and_then(|process| process.stat());
    let in_foreground = stat.is_ok_and(|stat| stat.tpgid == stat.pgrp);
    if signal != Signal::SIGINT || !in_foreground {
        launched.signal(signal);
    }
}

async fn filled(rings: &AsyncFd<OwnedFd>) {
    if let Ok(mut guard) = rings.readable().await {
        guard.clear_ready();
    }
}
