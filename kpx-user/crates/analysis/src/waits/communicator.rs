//! A communicator's identity and members, as far as one process's records give them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use kpx_records::{Communicator, Membership};
use rustc_hash::FxHashMap;

use super::directory::RankDirectory;

/// The same in every member. A communicator that is freed and made again may keep it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommunicatorId(u64);

/// Messages of one communicator that never match each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Plain,
    Neighbours,
    Partitioned,
}

impl CommunicatorId {
    /// Short, and all but unique.
    pub fn number(self) -> u32 {
        (self.0 as u32).max(1)
    }

    pub fn on(self, channel: Channel) -> Self {
        Self(self.0 ^ channel as u64)
    }

    /// On any channel.
    pub fn is_like(self, other: Self) -> bool {
        self.0 >> 2 == other.0 >> 2
    }

    pub fn of(description: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        description.hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// From the ranks that calls name to world ranks.
#[derive(Clone)]
pub enum Peers {
    World,
    All(Arc<[u32]>),
    Some(FxHashMap<u32, u32>),
}

/// A communicator between two jobs.
#[derive(Clone)]
pub struct Bridge {
    pub identity: CommunicatorId,
    /// The parents and the children, as the member's job numbers them.
    pub groups: [Arc<[u32]>; 2],
    pub is_second_group: bool,
    pub is_merged: bool,
}

/// A communicator as one member knows it.
#[derive(Clone)]
pub struct ResolvedCommunicator {
    pub identity: Option<CommunicatorId>,
    pub is_world: bool,
    /// It has members in another job.
    pub joins_jobs: bool,
    pub rank: u32,
    pub size: u32,
    pub remote_size: u32,
    /// Which of an intercommunicator's groups the member is in.
    pub is_second_group: bool,
    pub peers: Peers,
}

impl ResolvedCommunicator {
    pub fn members(&self) -> u32 {
        self.size.saturating_add(self.remote_size)
    }

    #[inline]
    pub fn world_rank(&self, peer: i32) -> Option<u32> {
        let peer = u32::try_from(peer).ok()?;
        match &self.peers {
            Peers::World => Some(peer),
            Peers::All(ranks) => ranks.get(peer as usize).copied(),
            Peers::Some(ranks) => ranks.get(&peer).copied(),
        }
    }

    /// At most so many members are traced.
    pub fn traced(&self, job: Option<u64>, directory: &RankDirectory) -> u32 {
        let is_traced = |&&rank: &&u32| directory.find(job, rank).is_some();
        match &self.peers {
            Peers::All(ranks) if self.remote_size == 0 => {
                let members = ranks.iter().take(self.size as usize);
                members.filter(is_traced).count() as u32
            }
            Peers::All(remote) if self.joins_jobs => {
                self.size.min(directory.traced(job))
                    + remote.iter().filter(is_traced).count() as u32
            }
            _ => self.members().min(directory.traced(job)),
        }
    }

    /// Whether every rank that can send on it is traced.
    pub fn is_all_traced(
        &self,
        (job, world_size): (Option<u64>, Option<u32>),
        directory: &RankDirectory,
    ) -> bool {
        let is_traced = |&rank: &u32| directory.find(job, rank).is_some();
        !self.joins_jobs && world_size.is_some_and(|size| directory.traced(job) >= size)
            || matches!(&self.peers, Peers::All(ranks) if ranks.iter().all(is_traced))
    }

    /// `None` if its sizes do not fit.
    fn cross(&mut self, bridge: &Bridge, world_rank: Option<u32>) -> Option<()> {
        let side = usize::from(bridge.is_second_group);
        let (own, other) = (&bridge.groups[side], &bridge.groups[1 - side]);
        let (sizes, peers) = match bridge.is_merged {
            false => ([own.len(), other.len()], other.clone()),
            true if own.get(self.rank as usize) == world_rank.as_ref() => (
                [own.len() + other.len(), 0],
                [&own[..], other].concat().into(),
            ),
            true => (
                [own.len() + other.len(), 0],
                [&other[..], own].concat().into(),
            ),
        };
        (sizes == [self.size as usize, self.remote_size as usize]).then_some(())?;
        (self.identity, self.peers) = (Some(bridge.identity), Peers::All(peers));
        (self.joins_jobs, self.is_second_group) =
            (true, bridge.is_second_group && !bridge.is_merged);
        Some(())
    }

    /// Communicators without a common member can share a context id, so their leaders count too.
    fn apply(&mut self, job: Option<u64>, reading: &Membership) {
        let is_inter = self.remote_size > 0;
        let peers = if is_inter {
            self.remote_size
        } else {
            self.size
        };
        let is_whole = reading.world_rank.len() == peers as usize;
        if is_whole {
            self.peers = Peers::All(reading.world_rank.as_slice().into());
        }
        let (Some(context), Some(leader), Some(&first_peer)) =
            (reading.context, reading.leader, reading.world_rank.first())
        else {
            return;
        };
        let mut groups = [(leader, self.size), (first_peer, peers)];
        groups.sort_unstable();
        self.is_second_group = leader > first_peer;
        let members = (is_whole && !is_inter).then_some(&reading.world_rank);
        self.identity = Some(CommunicatorId::of((job, context, groups, members)));
    }
}

#[derive(Clone)]
pub struct DerivedCommunicator {
    /// `None` if only this member's call was seen.
    pub identity: Option<CommunicatorId>,
    pub rank: u32,
    pub peers: Peers,
    pub joins_jobs: bool,
}

/// What one process's records say of one of its communicators.
#[derive(Clone, Default)]
pub struct LocalCommunicator {
    pub resolved: Option<ResolvedCommunicator>,
    /// When it was made, if that was seen.
    pub born_ns: Option<u64>,
    pub shape: Option<Communicator>,
    /// Not yet applied, since they may still be withdrawn.
    pub readings: Vec<Membership>,
    pub derived: Option<DerivedCommunicator>,
    pub awaits_lineage: bool,
    pub bridge: Option<Bridge>,
}

impl LocalCommunicator {
    pub fn settle(&mut self, job: Option<u64>, world_rank: Option<u32>) {
        let readings = std::mem::take(&mut self.readings);
        if self.resolved.is_none() {
            self.resolved = self.describe(job, world_rank, readings.first());
        }
        if let Some(Peers::Some(known)) = self.resolved.as_mut().map(|it| &mut it.peers) {
            for reading in readings {
                known.extend(reading.peer.into_iter().zip(reading.world_rank));
            }
        }
    }

    fn describe(
        &self,
        job: Option<u64>,
        world_rank: Option<u32>,
        reading: Option<&Membership>,
    ) -> Option<ResolvedCommunicator> {
        let shape = self.shape?;
        let mut resolved = ResolvedCommunicator {
            identity: None,
            is_world: shape.world,
            joins_jobs: false,
            rank: shape.rank?,
            size: shape.size?,
            remote_size: shape.remote_size?,
            is_second_group: false,
            peers: Peers::Some(FxHashMap::default()),
        };
        let derived = self.derived.as_ref();
        let derived = derived.filter(|it| it.rank == resolved.rank && resolved.remote_size == 0);
        if shape.world {
            (resolved.identity, resolved.peers) = (Some(CommunicatorId::of(job)), Peers::World);
        } else if let Some(bridge) = &self.bridge {
            resolved.cross(bridge, world_rank);
        } else if let Some(derived) =
            derived.filter(|it| it.identity.is_some() || reading.is_none())
        {
            (resolved.identity, resolved.peers) = (derived.identity, derived.peers.clone());
            resolved.joins_jobs = derived.joins_jobs;
        } else if let Some(reading) = reading {
            resolved.apply(job, reading);
        }
        // One that has no other member needs no reading to be told from the rest.
        if let (None, 1, Some(own)) = (resolved.identity, resolved.members(), world_rank) {
            resolved.identity = Some(CommunicatorId::of((job, own, shape.id)));
            resolved.peers = Peers::All([own].into());
        }
        Some(resolved)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unread(size: u32, world_rank: u32) -> ResolvedCommunicator {
        let mut local = LocalCommunicator {
            shape: Some(Communicator {
                id: 2,
                rank: Some(0),
                size: Some(size),
                remote_size: Some(0),
                ..Communicator::default()
            }),
            ..LocalCommunicator::default()
        };
        local.settle(None, Some(world_rank));
        local.resolved.expect("its shape is known")
    }

    #[test]
    fn only_a_communicator_of_one_is_known_without_a_reading() {
        let (first, second) = (unread(1, 4), unread(1, 5));
        assert!(first.identity.is_some() && first.identity != second.identity);
        assert_eq!(second.world_rank(0), Some(5));
        assert_eq!(unread(2, 4).identity, None);
    }
}
