//! One host's side of a cluster trace. It talks to the front end through stdin and stdout, and
//! detaches when that goes silent.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use kpx_capture::collect::session::{self, Signals};
use kpx_capture::collect::{Collector, TraceSettings, monotonic_ns, suspension};
use kpx_capture::inspect::{self, RankInspector};
use kpx_capture::job::discovery::ProcessTree;
use kpx_capture::job::{cgroup, privileges};
use kpx_records::{Clock, Content, FileSink, Header, Progress, RecordSink};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::protocol::{self, AgentTask, AgentWork, FromAgent, ToAgent};
use super::selection;
use crate::logging;

/// The first question of a burst finds every process on the way cold, so it takes several.
const FIRST_QUESTIONS: u32 = 24;
const QUESTIONS: u32 = 3;
const QUESTION_PERIOD: Duration = Duration::from_secs(1);
/// So that a question does not queue long behind data.
const PIECE_BYTES: usize = 32 << 10;
/// An agent has no probes then, but must not stay for ever if the connection is lost meanwhile.
const LONGEST_SUSPENSION: Duration = Duration::from_secs(24 * 3600);

static IS_SUSPENDED: AtomicBool = AtomicBool::new(false);

fn tell(message: &FromAgent) -> io::Result<()> {
    protocol::send(&mut io::stdout().lock(), message)
}

struct UploadWriter;

impl Write for UploadWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        tell(&FromAgent::Data(BASE64_STANDARD.encode(piece))).map(|()| piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sends the recording to the front end, with what it needs to merge it with the other hosts'.
struct UplinkSink {
    upload: FileSink,
    run: u64,
    clocks: Receiver<Clock>,
}

impl RecordSink for UplinkSink {
    fn put(&mut self, record: Content) {
        let run = self.run;
        self.upload.put(match record {
            Content::Header(header) => Content::Header(Header { run, ..header }),
            record => record,
        });
    }

    fn flush(&mut self, progress: Progress) {
        for clock in self.clocks.try_iter() {
            self.upload.put(Content::Clock(clock));
        }
        self.upload.flush(progress);
    }

    fn await_first_batch(&self) {
        self.upload.await_first_batch();
    }

    fn has_failed(&self) -> bool {
        self.upload.has_failed()
    }
}

pub fn run() -> Result<()> {
    tell(&FromAgent::Hello)?;
    let Some(ToAgent::Prepare(task)) = protocol::receive(&mut io::stdin().lock()) else {
        bail!("the agent is for `kpx-trace cluster` to start");
    };
    let forward = |line: &str| drop(tell(&FromAgent::Log(line.to_owned())));
    let log = task
        .is_verbose
        .then(|| logging::start(forward))
        .transpose()?;
    let outcome = serve(&task);
    drop(log);
    Ok(tell(&outcome.unwrap_or_else(|error| {
        FromAgent::Failed(format!("{error:#}"))
    }))?)
}

fn serve(task: &AgentTask) -> Result<FromAgent> {
    let (go, clocks) = listen(task.timeout);

    let tree = ProcessTree::read()?;
    let pids = selection::find(&task.selector, &tree)?;
    if pids.is_empty() {
        return Ok(FromAgent::NoRanks);
    }
    (pids.iter().copied()).try_for_each(privileges::check_reach)?;
    cgroup::check_headroom(&pids)?;
    let await_go = || {
        tell(&FromAgent::Ready)?;
        go.recv().context("the front end has gone")
    };
    match &task.work {
        AgentWork::Trace { request, run } => trace(request, *run, clocks, &pids, await_go)?,
        AgentWork::Stuck(duration) => {
            let ranks = RankInspector::among(&pids, &tree)?;
            anyhow::ensure!(
                ranks.has_mpi(),
                "found no process that has loaded MPI; for other jobs, run `stuck -p` on each host"
            );
            await_go()?;
            tell(&FromAgent::Started { ranks: pids.len() })?;
            for mut seen in inspect::observe(&ranks, *duration)? {
                let wait = seen.wait.take();
                tell(&FromAgent::Seen(Box::new(seen), wait))?;
            }
        }
    }
    Ok(FromAgent::Done)
}

fn trace(
    request: &TraceSettings,
    run: u64,
    clocks: Receiver<Clock>,
    pids: &[u32],
    await_go: impl Fn() -> Result<()>,
) -> Result<()> {
    let (runtime, _watchdog) = session::prepare()?;
    let mut collector = Collector::new(request)?;
    await_go()?;
    runtime.block_on(async {
        let mut signals = Signals::catch()?;
        session::watch_job(&mut collector, pids, true)?;
        collector.scan()?;
        let (upload, writer) = FileSink::start(UploadWriter, request.max_bytes, monotonic_ns)?;
        collector.begin(Box::new(UplinkSink {
            upload,
            run,
            clocks,
        }))?;
        tell(&FromAgent::Started {
            ranks: collector.ranks().max(pids.len()),
        })?;
        session::run(&mut collector, &mut signals, None, None).await?;
        collector.finish()?;
        writer.finish()
    })
}

/// Starts the threads that follow the front end's orders. Returns its order to go, and its clock.
fn listen(timeout: Duration) -> (Receiver<()>, Receiver<Clock>) {
    let ((go, gone), (clock, clocks)) = (mpsc::channel(), mpsc::channel());
    let ((heard, hearing), (answered, answers)) = (mpsc::channel(), mpsc::channel());
    thread::spawn(move || {
        while let Some(message) = protocol::receive(&mut io::stdin().lock()) {
            match message {
                ToAgent::Go => drop(go.send(())),
                ToAgent::Stop => drop(kill(Pid::this(), Signal::SIGTERM)),
                ToAgent::Suspend => {
                    IS_SUSPENDED.store(true, SeqCst);
                    heard.send(()).ok();
                    suspension::suspend_probes();
                }
                ToAgent::Resume => {
                    IS_SUSPENDED.store(false, SeqCst);
                    suspension::resume_probes();
                }
                ToAgent::Time {
                    asked_ns,
                    reference_ns,
                } => drop(answered.send(Clock {
                    asked_ns,
                    reference_ns,
                    answered_ns: monotonic_ns(),
                })),
                ToAgent::Alive | ToAgent::Prepare(_) => {}
            }
            heard.send(()).ok();
        }
    });
    thread::spawn(move || ask_the_time(&answers, &clock));
    thread::spawn(move || {
        let patience = || match IS_SUSPENDED.load(SeqCst) {
            true => LONGEST_SUSPENSION,
            false => timeout,
        };
        while hearing.recv_timeout(patience()).is_ok() {}
        // Nobody would get the rest. The watchdog removes the probes, even if a write is stuck.
        // SAFETY: ends the process without touching anything that another thread holds.
        unsafe { libc::_exit(1) }
    });
    (gone, clocks)
}

/// The questions also tell the front end that the agent lives.
fn ask_the_time(answers: &Receiver<Clock>, clocks: &Sender<Clock>) -> Option<()> {
    for questions in std::iter::once(FIRST_QUESTIONS).chain(std::iter::repeat(QUESTIONS)) {
        for _ in (0..questions).take_while(|_| !IS_SUSPENDED.load(SeqCst)) {
            let mut out = io::stdout().lock();
            protocol::send(
                &mut out,
                &FromAgent::AskTime {
                    asked_ns: monotonic_ns(),
                },
            )
            .ok()?;
            drop(out);
            match answers.recv_timeout(QUESTION_PERIOD) {
                Ok(clock) => drop(clocks.send(clock)),
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => return None,
            }
        }
        thread::sleep(QUESTION_PERIOD);
    }
    None
}
