//! The socket through which a launched process gets the tracer's attention. It connects, and waits a
//! short while for the tracer to hang up. Nothing is sent.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use kpx_common::recorder::TRACER_VARIABLE;
use nix::unistd::Uid;
use rustix::net::sockopt::socket_peercred;

use super::library;
use crate::companion::is_readable;

/// How long a rank waits for the host's tracer, which may only be starting.
const PATIENCE: Duration = Duration::from_secs(10);

/// An abstract one, so it needs no file and goes with its process.
pub struct SocketName(String);

impl SocketName {
    pub fn random() -> Self {
        Self(format!("kpx-{:016x}", fastrand::u64(..)))
    }

    /// The same for all of a user's processes that give the same key.
    pub fn agreed(key: u64) -> Self {
        Self(format!("kpx-{}-{key:016x}", Uid::effective()))
    }

    /// The variables under which a command carries the recorder, and greets this socket's tracer.
    pub fn variables(&self, recorder: &Path) -> Vec<(String, OsString)> {
        vec![
            (library::PRELOAD.to_owned(), library::preload_with(recorder)),
            (
                TRACER_VARIABLE.to_string_lossy().into_owned(),
                self.0.clone().into(),
            ),
        ]
    }

    /// Fails with `AddrInUse` if another tracer listens.
    pub fn listen(&self) -> io::Result<Listener> {
        let socket = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&self.0)?)?;
        socket.set_nonblocking(true)?;
        Ok(Listener(socket))
    }

    /// Has the tracer that listens watch this process. Fails if that has gone instead.
    pub fn join(&self) -> io::Result<()> {
        let mut tracer = UnixStream::connect_addr(&SocketAddr::from_abstract_name(&self.0)?)?;
        if socket_peercred(&tracer)?.uid.as_raw() != Uid::effective().as_raw() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        tracer.set_read_timeout(Some(PATIENCE))?;
        tracer.read(&mut [0]).map(drop)
    }
}

pub struct Listener(UnixListener);

/// Dropping it lets the process go on.
pub(crate) struct Greeting {
    pub pid: u32,
    pub uid: u32,
    stream: UnixStream,
}

impl Listener {
    pub(crate) fn accept(&self) -> Option<Greeting> {
        let mut streams = self.0.incoming().map_while(Result::ok);
        streams.find_map(|stream| {
            let peer = socket_peercred(&stream).ok()?;
            Some(Greeting {
                pid: peer.pid.as_raw_pid() as u32,
                uid: peer.uid.as_raw(),
                stream,
            })
        })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Greeting {
    pub fn is_waiting(&self) -> bool {
        !is_readable(self.stream.as_fd())
    }
}
