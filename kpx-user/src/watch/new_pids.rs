//! Tells which pids may have been given out since the last look. Listing /proc takes a millisecond, and
//! more on a large host, so that is done only now and then.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// Trying more pids one by one would take longer than a listing.
const MOST_TRIED: u32 = 64;
const LOOKS_PER_LISTING: u32 = 64;

pub struct NewPids {
    loadavg: File,
    /// The latest pid at the last two looks. A process gets its pid a moment before /proc shows it.
    latest: [u32; 2],
    looks: u32,
}

pub struct PidChanges {
    /// Some are of threads, of processes that have ended, or of old ones that the kernel has passed over.
    pub candidates: Vec<u32>,
    /// Every process, in order, if /proc was listed.
    pub listed: Option<Vec<u32>>,
}

impl NewPids {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            loadavg: File::open("/proc/loadavg")?,
            latest: [0; 2],
            looks: 0,
        })
    }

    pub fn look(&mut self) -> io::Result<PidChanges> {
        let mut text = [0; 128];
        let length = self.loadavg.read_at(&mut text, 0)?;
        let latest = String::from_utf8_lossy(&text[..length])
            .split_whitespace()
            .last()
            .and_then(|it| it.parse().ok());
        let (from, to) = (self.latest[0], latest.unwrap_or(0));
        self.latest = [if self.looks == 0 { to } else { self.latest[1] }, to];
        let is_due = self.looks.is_multiple_of(LOOKS_PER_LISTING);
        self.looks = self.looks.wrapping_add(1);
        if !is_due && from <= to && to - from <= MOST_TRIED {
            return Ok(PidChanges {
                candidates: (from + 1..=to).collect(),
                listed: None,
            });
        }
        let entries = std::fs::read_dir("/proc")?.flatten();
        let mut listed =
            Vec::from_iter(entries.filter_map(|it| it.file_name().to_str()?.parse::<u32>().ok()));
        listed.sort_unstable();
        // The numbers go round.
        let is_new = |&pid: &u32| pid.wrapping_sub(from).wrapping_sub(1) < to.wrapping_sub(from);
        Ok(PidChanges {
            candidates: listed.iter().copied().filter(is_new).collect(),
            listed: Some(listed),
        })
    }
}
