//! All that can wake the tracer, apart from the probes' rings, as one descriptor.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

const AT_ONCE: usize = 1024;

pub struct Bells {
    any: Poll,
    events: Events,
}

impl Bells {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self {
            any: Poll::new()?,
            events: Events::with_capacity(AT_ONCE),
        })
    }

    /// It stays until it is closed. Without it, the next tick does the same work.
    pub fn add(&self, bell: BorrowedFd, name: u32) {
        (self.any.registry())
            .register(
                &mut SourceFd(&bell.as_raw_fd()),
                Token(name as usize),
                Interest::READABLE,
            )
            .ok();
    }

    /// The names of those that have rung since the last call.
    pub fn rung(&mut self) -> Vec<u32> {
        self.any.poll(&mut self.events, Some(Duration::ZERO)).ok();
        self.events.iter().map(|it| it.token().0 as u32).collect()
    }
}

impl AsFd for Bells {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.any.registry().as_fd()
    }
}
