//! Looks for jobs about once a second, and gives each a worker when the budget allows.
//!
//! Starting a worker costs what a job earns in its first twenty seconds. A small fund lets younger jobs start
//! at once. Each pays back what it can, so a stream of short jobs drains the fund, and then only its longer ones are recorded.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use kpx_capture::collect::sampler::measure_host;
use kpx_capture::collect::session::Signals;
use kpx_capture::job::caller::user_name;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::time::ClockId;
use prost::Message;
use regex_lite::Regex;
use rustc_hash::FxHashMap;

use super::finder::{FoundJob, JobFinder};
use super::metrics::{JobMetrics, Metrics};
use super::protocol::{Assignment, Channel, MOST_PIDS, News, Status, WatchSettings};
use super::worker::host_name;
use crate::logging::say;

const LOOK_EVERY: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The share of a core for the looks, and the share of each job's budget that is added to it.
const IDLE_SHARE: f64 = 0.000_25;
const LOOKS_SHARE: f64 = 0.05;
/// A burst of new processes may take so much CPU time without delaying the next look.
const MOST_SAVED_S: f64 = 0.05;
/// In CPU time: what a worker typically takes to start, and the fund.
const START_S: f64 = 0.02;
const FUND_S: f64 = 0.6;
/// The share of a job's budget for its worker. Its timers' interrupts and the looks take the rest.
const WORKERS_SHARE: f64 = 0.5;
/// Of a job whose workers keep dying.
const MOST_WORKERS: u32 = 3;
const LONGEST_FAREWELL: Duration = Duration::from_secs(5);

struct WatchedJob {
    found_at: Instant,
    workers: u32,
    /// To its worker, with what that has been told and has last said.
    channel: Option<Channel>,
    has_told_of_steps: bool,
    status: Option<Status>,
}

impl WatchedJob {
    fn earned_s(&self, budget: f64) -> f64 {
        WORKERS_SHARE * budget * self.found_at.elapsed().as_secs_f64()
    }
}

/// Below its half, the fund advances ever less, and so is kept for the jobs that have shown that they last.
fn is_start_paid(earned_s: f64, fund_s: f64) -> bool {
    earned_s + START_S * (2.0 * fund_s / FUND_S).clamp(0.0, 1.0) >= START_S
}

pub struct Service {
    settings: WatchSettings,
    finder: JobFinder,
    /// By id.
    jobs: BTreeMap<String, WatchedJob>,
    workers: Vec<Child>,
    user_names: FxHashMap<u32, String>,
    fund_s: f64,
    /// The CPU time of the workers that have been paid for.
    workers_s: f64,
    pub metrics: Arc<Mutex<Metrics>>,
}

fn own_cpu_s() -> f64 {
    ClockId::CLOCK_THREAD_CPUTIME_ID
        .now()
        .map_or(0.0, |it| Duration::from(it).as_secs_f64())
}

fn children_cpu_s() -> f64 {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN);
    usage.map_or(0.0, |it| {
        (it.user_time() + it.system_time()).num_microseconds() as f64 / 1e6
    })
}

impl Service {
    pub fn new(pattern: Option<Regex>, budget: f64, stuck_after: Duration) -> Result<Self> {
        let (host, sample_ns) = measure_host()?;
        Ok(Self {
            finder: JobFinder::new(pattern, host_name(&host))?,
            settings: WatchSettings {
                budget,
                stuck_after,
                host: BASE64_STANDARD.encode(host.encode_to_vec()),
                sample_ns,
            },
            jobs: BTreeMap::new(),
            workers: Vec::new(),
            user_names: FxHashMap::default(),
            fund_s: FUND_S,
            workers_s: 0.0,
            metrics: Arc::default(),
        })
    }

    /// Runs until a signal says to stop.
    pub async fn run(mut self, signals: &mut Signals) -> Result<()> {
        // Every process is new at the first look, which is start-up.
        self.look()?;
        let mut saved_s = MOST_SAVED_S;
        loop {
            let share = IDLE_SHARE + LOOKS_SHARE * self.settings.budget * self.jobs.len() as f64;

            let pause = Duration::from_secs_f64(
                (-saved_s / share).clamp(LOOK_EVERY.as_secs_f64(), LONGEST_PAUSE.as_secs_f64()),
            );
            saved_s = (saved_s + share * pause.as_secs_f64()).clamp(-MOST_SAVED_S, MOST_SAVED_S);
            tokio::select! {
                () = signals.ending() => break,
                () = tokio::time::sleep(pause) => {}
            }
            if self.jobs.is_empty() {
                // Or a host with only short jobs would never again record one.
                self.fund_s = FUND_S.min(self.fund_s + IDLE_SHARE * pause.as_secs_f64());
            }
            let cpu_s = own_cpu_s();
            self.look()?;
            saved_s -= own_cpu_s() - cpu_s;
        }
        // A job may have ended since the last look.
        self.finder.look()?;
        self.end_jobs();
        self.jobs.clear();
        let deadline = Instant::now() + LONGEST_FAREWELL;
        while !self.workers.is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
            self.reap();
        }
        Ok(())
    }

    fn look(&mut self) -> Result<()> {
        self.finder.look()?;
        self.reap();
        let short_jobs = self.end_jobs();
        let mut found = std::mem::take(&mut self.finder.jobs);
        found.iter_mut().for_each(|(id, it)| self.attend(id, it));
        let of_job = |(id, job): (&String, &WatchedJob)| {
            let user = self.user_names.get(&found.get(id)?.uid?)?.clone();
            Some(JobMetrics {
                id: id.clone(),
                user,
                status: job.status.clone().filter(|it| !it.program.is_empty())?,
            })
        };
        let mut metrics = self.metrics.lock().unwrap_or_else(PoisonError::into_inner);
        (metrics.jobs, metrics.short_jobs) = (
            self.jobs.iter().filter_map(of_job).collect(),
            metrics.short_jobs + short_jobs,
        );
        self.finder.jobs = found;
        Ok(())
    }

    /// Returns how many of those that the finder has lost never had a worker.
    fn end_jobs(&mut self) -> u64 {
        let mut short_jobs = 0;
        for (_, job) in self
            .jobs
            .extract_if(.., |id, _| !self.finder.jobs.contains_key(id))
        {
            let last = News {
                has_ended: true,
                ..News::default()
            };
            job.channel.iter().for_each(|it| drop(it.send(&last)));
            let earned_s = job.earned_s(self.settings.budget);
            self.fund_s += if job.workers == 0 {
                earned_s.min(FUND_S - self.fund_s).max(0.0)
            } else {
                earned_s
            };
            short_jobs += u64::from(job.workers == 0);
        }
        short_jobs
    }

    /// The fund pays for the workers that have ended, less what it advanced.
    fn reap(&mut self) {
        let ended = self
            .workers
            .extract_if(.., |it| !matches!(it.try_wait(), Ok(None)))
            .count();
        if ended > 0 {
            let paid_s = std::mem::replace(&mut self.workers_s, children_cpu_s());
            let spent_s = self.workers_s - paid_s;
            self.fund_s = (self.fund_s + ended as f64 * START_S - spent_s).clamp(-FUND_S, FUND_S);
        }
    }

    fn attend(&mut self, id: &str, found: &mut FoundJob) {
        if found.has_opted_out {
            self.jobs.remove(id);
            return found.new_pids.clear();
        }
        let new = || WatchedJob {
            found_at: Instant::now(),
            workers: 0,
            channel: None,
            has_told_of_steps: false,
            status: None,
        };
        let job = self.jobs.entry(id.to_owned()).or_insert_with(new);
        while let Some(received) = job.channel.as_ref().map(Channel::receive) {
            match received {
                Ok(Some(status)) => job.status = Some(status),
                Ok(None) => break,
                Err(_) => {
                    say(&format!(
                        "warning: the process that watched job {id} has died"
                    ));
                    (job.channel, job.status) = (None, None);
                    found.new_pids.clear();
                    self.finder.offer_again(id);
                }
            }
        }
        let is_paid = is_start_paid(job.earned_s(self.settings.budget), self.fund_s);
        let is_due = job.channel.is_none()
            && job.workers < MOST_WORKERS
            && !found.new_pids.is_empty()
            && is_paid;
        if let Some(uid) = found.uid.filter(|_| is_due) {
            let user = self
                .user_names
                .entry(uid)
                .or_insert_with(|| user_name(uid))
                .clone();
            let cpus = found.cpus.filter(|_| id.parse::<u64>().is_ok());
            job.workers += 1;
            match start_worker(
                &Assignment {
                    settings: self.settings.clone(),
                    id: id.to_owned(),
                    uid,
                    user,
                    cpus,
                },
                found,
            ) {
                Ok((worker, channel)) => {
                    self.workers.push(worker);
                    (job.channel, job.has_told_of_steps, self.fund_s) =
                        (Some(channel), found.has_steps, self.fund_s - START_S);
                }
                Err(error) => say(&format!("warning: job {id} is not watched: {error}")),
            }
        }
        if let Some(channel) = &job.channel
            && (!found.new_pids.is_empty() || found.has_steps != job.has_told_of_steps)
            && send_news(channel, found).is_ok()
        {
            job.has_told_of_steps = found.has_steps;
        }
    }
}

fn send_news(channel: &Channel, found: &mut FoundJob) -> std::io::Result<()> {
    let count = found.new_pids.len().min(MOST_PIDS);
    channel.send(&News {
        pids: found.new_pids[..count].to_vec(),
        has_steps: found.has_steps,
        has_ended: false,
    })?;
    found.new_pids.drain(..count);
    Ok(())
}

fn start_worker(
    assignment: &Assignment,
    found: &mut FoundJob,
) -> std::io::Result<(Child, Channel)> {
    let (channel, other_end) = Channel::pair()?;
    channel.send(assignment)?;
    send_news(&channel, found)?;
    let mut command = Command::new("/proc/self/exe");
    // In a group of its own, it outlasts a Ctrl-C for long enough to end its recording.
    command
        .arg0("kpx-trace")
        .arg("watch-job")
        .env_clear()
        .process_group(0);
    Ok((
        command.stdin(other_end).stdout(Stdio::null()).spawn()?,
        channel,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_emptier_the_fund_the_more_a_job_must_have_earned() {
        for (fund, least) in [(1.0, 0.0), (0.5, 0.0), (0.25, 0.5), (0.0, 1.0), (-1.0, 1.0)] {
            let is_paid = |earned: f64| is_start_paid(earned * START_S, fund * FUND_S);
            assert!(is_paid(least + 0.01) && !is_paid(least - 0.01), "{fund}");
        }
    }
}
