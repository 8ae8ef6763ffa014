//! Names a process's pipes, sockets and files, and finds who has their other ends.

use std::cell::OnceCell;
use std::net::SocketAddr;

use kpx_records::observation::ObstacleKind;
use procfs::process::{FDTarget, Process, all_processes};
use rustc_hash::FxHashMap;

pub struct Descriptor {
    pub kind: ObstacleKind,
    pub name: String,
    pub peers: Vec<i32>,
}

/// By inode: the processes that have each pipe and socket. Only those that the tracer may look at are in it.
#[derive(Default)]
pub struct Holders(OnceCell<FxHashMap<u64, Vec<i32>>>);

impl Holders {
    fn of(&self, inode: u64) -> &[i32] {
        let read = || {
            let mut all = FxHashMap::<u64, Vec<i32>>::default();
            for process in all_processes().into_iter().flatten().flatten() {
                for descriptor in process.fd().into_iter().flatten().flatten() {
                    if let FDTarget::Pipe(inode) | FDTarget::Socket(inode) = descriptor.target {
                        let holders = all.entry(inode).or_default();
                        holders.extend(Some(process.pid).filter(|it| holders.last() != Some(it)));
                    }
                }
            }
            all
        };
        self.0
            .get_or_init(read)
            .get(&inode)
            .map_or(&[], Vec::as_slice)
    }

    /// `None` for a timer, an event counter and the like.
    pub fn describe(&self, process: &Process, descriptor: i32) -> Option<Descriptor> {
        let (kind, name, peers) = match process.fd_from_fd(descriptor).ok()?.target {
            FDTarget::Pipe(inode) => {
                let others = self.of(inode).iter().filter(|&&it| it != process.pid);
                (
                    ObstacleKind::Pipe,
                    format!("pipe:[{inode}]"),
                    others.copied().collect(),
                )
            }
            FDTarget::Socket(inode) => {
                let (name, other_end) = socket(process, inode);
                (
                    ObstacleKind::Socket,
                    name,
                    other_end.map(|it| self.of(it).to_vec()).unwrap_or_default(),
                )
            }
            FDTarget::Path(path) if path.starts_with("/dev") => {
                (ObstacleKind::Other, path.display().to_string(), Vec::new())
            }
            FDTarget::Path(path) => (ObstacleKind::File, path.display().to_string(), Vec::new()),
            _ => return None,
        };
        Some(Descriptor { kind, name, peers })
    }
}

/// Its addresses, and the inode of its other end if that is on this host.
fn socket(process: &Process, inode: u64) -> (String, Option<u64>) {
    let plain = |it: SocketAddr| SocketAddr::new(it.ip().to_canonical(), it.port());
    let tcp = [process.tcp(), process.tcp6()]
        .into_iter()
        .flatten()
        .flatten();
    let tcp =
        Vec::from_iter(tcp.map(|it| (it.inode, plain(it.local_address), plain(it.remote_address))));
    match tcp.iter().find(|it| it.0 == inode) {
        Some((_, local, remote)) if remote.port() == 0 => (format!("{local} (listening)"), None),
        Some((_, local, remote)) => {
            let other_end = tcp.iter().find(|it| (&it.1, &it.2) == (remote, local));
            (format!("{local} → {remote}"), other_end.map(|it| it.0))
        }
        None => {
            let unix = process
                .unix()
                .into_iter()
                .flatten()
                .find(|it| it.inode == inode);
            let path = unix.and_then(|it| Some(it.path?.display().to_string()));
            (path.unwrap_or_else(|| format!("socket:[{inode}]")), None)
        }
    }
}
