//! The process that records one job for the service. It ends with the job, or when the service goes.

use std::cell::RefCell;
use std::os::fd::AsFd;
use std::rc::Rc;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use kpx_capture::collect::monotonic_ns;
use kpx_capture::collect::sampler::{JobSampler, SamplerSettings};
use kpx_capture::collect::session::allow_many_files;
use kpx_records::wording::seconds;
use kpx_records::{FileSink, Host, WatchedJob, WriterThread};
use nix::sys::signal::{SigSet, Signal};
use prost::Message;

use super::folder::JobFolder;
use super::protocol::{Assignment, Channel, News, Status};
use super::stalls::StallDetector;
use super::totals::TotalsSink;
use crate::logging::say;

/// The host's name, as a part of a file's.
pub fn host_name(host: &Host) -> String {
    host.name.replace('/', "_")
}

pub fn run() -> Result<()> {
    rustix::thread::set_name(c"kpx-watch-job")?;
    // Short of memory, the kernel is to end this and not a job.
    std::fs::write("/proc/self/oom_score_adj", "1000").ok();
    SigSet::from(Signal::SIGXFSZ).thread_block()?;
    allow_many_files()?;
    let channel = Channel(std::io::stdin().as_fd().try_clone_to_owned()?.into());
    let unasked = "only `kpx-trace watch` runs this command";
    let assignment: Assignment = channel.receive().ok().flatten().context(unasked)?;
    let news: News = channel.receive()?.context(unasked)?;
    let Assignment {
        settings,
        id,
        uid,
        user,
        cpus,
    } = assignment;
    let host = Host::decode(&*BASE64_STANDARD.decode(&settings.host)?)?;
    let (subject, name) = (format!("job {id} of {user}"), host_name(&host));
    let unrecorded = |error: &anyhow::Error| {
        say(&format!(
            "warning: {subject} is watched, but not recorded: {error:#}"
        ))
    };
    let folder = JobFolder::enter(&id, uid, &name)
        .inspect_err(unrecorded)
        .ok();
    folder.iter().for_each(JobFolder::remove_note);
    let period_ns = folder.as_ref().and_then(JobFolder::sample_period_ns);
    let (file, writer) = folder
        .as_ref()
        .and_then(|it| start_recording(it).inspect_err(unrecorded).ok())
        .unzip();

    let status = Rc::new(RefCell::new(Status::default()));
    let sampling = SamplerSettings {
        threads: cpus
            .map_or(news.pids.len(), |it| it as usize)
            .min(host.cpus.len()),
        job: WatchedJob { id, user, cpus },
        uid,
        budget: settings.budget,
        host,
        sample_ns: settings.sample_ns,
        period_ns,
    };
    let sink = Box::new(TotalsSink::new(file, status.clone()));
    let mut worker = Worker {
        sampler: JobSampler::start(sampling, news.pids, news.has_steps, sink)?,
        stalls: StallDetector::new(settings.stuck_after, name),
        channel,
        folder,
        writer,
        status,
        subject,
    };
    let has_ended = worker.follow();
    let Worker {
        sampler,
        mut writer,
        subject,
        ..
    } = worker;
    sampler.finish(has_ended);
    end_recording(&mut writer, &subject);
    Ok(())
}

/// With the file's name.
type Writer = (WriterThread, String);

fn start_recording(folder: &JobFolder) -> Result<(FileSink, Writer)> {
    let (file, name) = folder.create_recording()?;
    let (sink, writer) = FileSink::start(file, 0, monotonic_ns)?;
    Ok((sink, (writer, name)))
}

/// For when the sink has been dropped.
fn end_recording(writer: &mut Option<Writer>, subject: &str) {
    if let Some((writer, name)) = writer.take()
        && let Err(error) = writer.finish()
    {
        say(&format!(
            "warning: the recording of {subject} has stopped: {error}"
        ));
        // Without its first record, it would only keep the other hosts' from being read.
        if kpx_records::merge::open(name.as_ref())
            .and_then(kpx_records::Reader::open)
            .is_err()
        {
            std::fs::remove_file(name).ok();
        }
    }
}

struct Worker {
    channel: Channel,
    sampler: JobSampler,
    stalls: StallDetector,
    folder: Option<JobFolder>,
    writer: Option<Writer>,
    status: Rc<RefCell<Status>>,
    /// What the log calls the job.
    subject: String,
}

impl Worker {
    /// Returns whether the job has ended, and not just the watching.
    fn follow(&mut self) -> bool {
        loop {
            if self.sampler.run(self.channel.0.as_fd()) {
                match self.channel.receive::<News>() {
                    Ok(Some(news)) if news.has_ended => return true,
                    Ok(Some(news)) => self.sampler.add(&news.pids, news.has_steps),
                    Ok(None) => {}
                    Err(_) => return false,
                }
            }
            self.stalls.review(&mut self.sampler, self.folder.as_ref());
            self.tell();
        }
    }

    fn tell(&mut self) {
        let (mut status, subject) = (self.status.borrow_mut(), &self.subject);
        match (&self.stalls.stall, status.is_stuck) {
            (Some(stall), false) => {
                say(&format!(
                    "{subject} is stuck: {} has made no progress for {}",
                    status.program,
                    seconds(stall.duration_s)
                ));
                let lines = kpx_render::stuck::lines(&stall.answer);
                (lines.iter().filter(|it| !it.is_empty())).for_each(|it| say(&format!("    {it}")));
            }
            (None, true) => say(&format!("{subject} is no longer stuck")),
            _ => {}
        }
        status.is_stuck = self.stalls.stall.is_some();
        (status.waiting_ranks, status.world_ranks) =
            (self.stalls.waiting_ranks(), self.sampler.world_ranks());
        if !status.is_recorded {
            end_recording(&mut self.writer, subject);
        }
        self.channel.send(&*status).ok();
    }
}
