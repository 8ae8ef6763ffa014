//! Starts a command, and holds its processes at exec and at library loads until their probes are in
//! place. The hold is a ptrace stop, which the holder lifts if the tracer is not awake, and which a parent
//! cannot mistake for job control. The collector says when a process is let go.

use std::ffi::OsString;
use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::OnceLock;
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, setgid, setgroups, setuid};
use rustix::process::{WaitOptions, waitpid};

use super::caller::SudoUser;
use super::holder::Holder;
pub use super::holder::Stop;
use super::privileges;

static HOLDER: OnceLock<Holder> = OnceLock::new();

/// Dropping it ends the holder.
pub struct HolderGuard(&'static Holder);

impl HolderGuard {
    /// Comes before `PendingLaunch::exec`, and after the watchdog's start.
    pub fn start() -> Result<Self> {
        let holder = Holder::start().context("cannot fork; check the limit on processes")?;
        Ok(Self(HOLDER.get_or_init(|| holder)))
    }
}

impl Drop for HolderGuard {
    fn drop(&mut self) {
        self.0.end();
    }
}

fn seize(tid: u32) -> io::Result<()> {
    HOLDER.get().ok_or(io::ErrorKind::NotConnected)?.follow(tid)
}

/// Follows a descendant of the command whose parent was let go. Its threads go on running.
pub fn follow(tids: impl Iterator<Item = u32>) -> bool {
    tids.filter(|&tid| seize(tid).is_ok()).count() > 0
}

/// A child that has forked, and waits to be told to exec.
pub struct PendingLaunch {
    pid: Pid,
    program: OsString,
    go: PipeWriter,
    spawner: JoinHandle<io::Result<()>>,
}

impl PendingLaunch {
    /// To be called before the tracer opens files or changes its limits, priority or signals.
    pub fn fork(words: &[OsString], variables: Vec<(String, OsString)>) -> Result<Self> {
        let (program, arguments) = words.split_first().context("no command to run")?;
        let mut command = Command::new(program);
        command.args(arguments).envs(variables);
        let caller = SudoUser::find();
        if let Some(user) = caller.and_then(|caller| caller.account.as_ref()) {
            command
                .env("HOME", &user.home)
                .env("USER", &user.name)
                .env("LOGNAME", &user.name);
        }
        let ((mut pid_reader, mut pid_writer), (mut go_reader, go)) = (io::pipe()?, io::pipe()?);
        let inherited_go = go.as_raw_fd();
        let wait_for_go = move || {
            nix::unistd::close(inherited_go)?;
            pid_writer.write_all(&std::process::id().to_ne_bytes())?;
            if let Err(_tracer_gone) = go_reader.read_exact(&mut [0]) {
                // SAFETY: ends the forked child without running the tracer's exit handlers.
                unsafe { libc::_exit(1) }
            }
            if let Some(caller) = caller {
                setgroups(&caller.groups)?;
                setgid(caller.gid)?;
                setuid(caller.uid)?;
            }
            privileges::pass_none_on()
        };
        // SAFETY: the closure makes system calls only, and neither allocates nor locks.
        unsafe { command.pre_exec(wait_for_go) };
        // `spawn` returns only after the exec, so it gets a thread. `LaunchedCommand` reaps the child.
        let spawner = std::thread::spawn(move || command.spawn().map(drop));
        let mut pid = [0; 4];
        pid_reader
            .read_exact(&mut pid)
            .context("cannot fork; check the limit on processes")?;
        Ok(Self {
            pid: Pid::from_raw(i32::from_ne_bytes(pid)),
            program: program.clone(),
            go,
            spawner,
        })
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw() as u32
    }

    /// It is held if the holder has been started.
    pub fn exec(mut self) -> Result<LaunchedCommand> {
        if HOLDER.get().is_some() {
            seize(self.pid()).context(
                "cannot hold the command with ptrace; start it yourself, and attach with -p",
            )?;
        }
        self.go.write_all(&[1])?;
        let spawned = self
            .spawner
            .join()
            .map_err(|_| anyhow!("the launching thread failed"))?;
        spawned.with_context(|| {
            format!(
                "cannot run {}; check its name, or give its full path",
                self.program.display()
            )
        })?;
        Ok(LaunchedCommand {
            pid: self.pid,
            status: None,
        })
    }
}

pub struct LaunchedCommand {
    pid: Pid,
    status: Option<ExitStatus>,
}

impl LaunchedCommand {
    pub(crate) fn has_ended(&self) -> bool {
        self.status.is_some()
    }

    pub fn signal(&self, signal: Signal) {
        if !self.has_ended() {
            kill(self.pid, signal).ok();
        }
    }

    /// Deals with every stop that is due. `prepare` is given a held thread, places its process's
    /// probes, and says whether to go on holding it.
    pub fn serve(&mut self, prepare: impl FnMut(u32, Stop) -> bool) {
        if let Some(holder) = HOLDER.get() {
            holder.answer(prepare);
        }
        self.reap();
    }

    /// Ends the following of all its processes.
    pub(crate) fn let_go(&mut self) {
        HOLDER.get().inspect(|it| it.end());
        self.reap();
    }

    fn reap(&mut self) {
        let pid = rustix::process::Pid::from_raw(self.pid.as_raw());
        if !self.has_ended()
            && let Ok(Some((_, status))) = waitpid(pid, WaitOptions::NOHANG)
        {
            self.status = Some(ExitStatus::from_raw(status.as_raw()));
        }
    }

    /// The command's status as a shell would give it, once it has ended.
    pub(crate) fn exit_status(&self) -> Option<u8> {
        let status = self.status?;
        Some(
            status
                .code()
                .or(status.signal().map(|signal| 128 + signal))
                .unwrap_or(1) as u8,
        )
    }
}
