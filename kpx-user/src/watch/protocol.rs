//! What the service and a job's worker tell each other: JSON, in packets that arrive whole or not at all.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use kpx_analysis::report::Times;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Room for the description of a host with thousands of CPUs, or for so many pids.
const MOST_BYTES: usize = 128 << 10;
pub const MOST_PIDS: usize = 8192;

/// What is the same for all jobs.
#[derive(Clone, Serialize, Deserialize)]
pub struct WatchSettings {
    pub budget: f64,
    pub stuck_after: Duration,
    /// An encoded `Host`, in Base64.
    pub host: String,
    pub sample_ns: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub settings: WatchSettings,
    pub id: String,
    pub uid: u32,
    pub user: String,
    pub cpus: Option<u32>,
}

/// One follows the assignment, and more as the job changes.
#[derive(Default, Serialize, Deserialize)]
pub struct News {
    pub pids: Vec<u32>,
    pub has_steps: bool,
    pub has_ended: bool,
}

/// Of the job's present program on this host.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub program: String,
    /// Summed over the working threads, in the order of `Times::PARTS`.
    pub times_s: [f64; Times::PARTS.len()],
    pub is_stuck: bool,
    pub waiting_ranks: usize,
    pub world_ranks: Option<u32>,
    pub is_recorded: bool,
}

pub struct Channel(pub UnixDatagram);

impl Channel {
    /// The other end is the worker's standard input.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (own, other) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        Ok((Self(own.into()), other))
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.0.send(&serde_json::to_vec(message)?).map(drop)
    }

    /// `None` if nothing is waiting, and an error if the other end has gone.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<T>> {
        let mut packet = Vec::with_capacity(MOST_BYTES);
        let room = rustix::buffer::spare_capacity(&mut packet);
        match rustix::io::read(&self.0, room).map_err(io::Error::from) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            // The other end has left ours unread. Its own last packets come after this.
            Err(error) if error.kind() == ErrorKind::ConnectionReset => self.receive(),
            read => Ok(Some(
                read.and_then(|_| Ok(serde_json::from_slice(&packet)?))?,
            )),
        }
    }
}
