//! Tells which communicators of different processes are the same one, and who is in them.
//!
//! There are two sources. The calls that split or duplicate a known communicator give the result
//! (see `lineage`), however short its life. Otherwise the tracer has read the members and the
//! context id from each process. Between jobs, see `spawns`. Where none is there, peers stay unknown.

use kpx_records::{Birth, Communicator, Membership};
use rustc_hash::FxHashMap;

use super::communicator::{CommunicatorId, LocalCommunicator, Peers, ResolvedCommunicator};
use super::coverage::CoverageGaps;
use super::directory::ProcessIndex;
use super::lineage;
use super::processes::ProcessTable;
use super::spawns::Spawns;

/// Who has each rank of the communicators too large to be read whole; `None` once two have had it.
type SlotHolders = FxHashMap<(CommunicatorId, bool, u32), Option<ProcessIndex>>;

#[derive(Clone, Default)]
pub struct CommunicatorResolver {
    /// Those with records that are yet to be applied.
    unsettled: Vec<(ProcessIndex, u32)>,
    births: Vec<(ProcessIndex, Birth)>,
    slot_holders: SlotHolders,
    spawns: Spawns,
    /// For an export: every one there has been, by its process and id.
    pub kept: Option<FxHashMap<(ProcessIndex, u32), ResolvedCommunicator>>,
}

impl CommunicatorResolver {
    fn local<'a>(
        &mut self,
        processes: &'a mut ProcessTable,
        process: u32,
        id: u32,
    ) -> &'a mut LocalCommunicator {
        let index = processes.index(process);
        self.unsettled.push((index, id));
        let known = &mut processes.list[index as usize].communicators;
        known.entry(id).or_default()
    }

    pub fn take_shape(&mut self, shape: Communicator, processes: &mut ProcessTable) {
        let local = self.local(processes, shape.process, shape.id);
        // After an exec, the ids start again.
        if local.shape.is_some() {
            *local = LocalCommunicator::default();
        }
        local.shape = Some(shape);
        let index = processes.index(shape.process);
        if shape.world {
            let process = &mut processes.list[index as usize];
            process.world_rank = process.world_rank.or(shape.rank);
            process.world_size = shape.size;
        }
        processes.register_rank(index, true);
    }

    pub fn take_reading(&mut self, reading: Membership, processes: &mut ProcessTable) {
        let local = self.local(processes, reading.process, reading.communicator);
        if reading.withdrawn {
            local.readings.clear();
        } else {
            local.readings.push(reading);
        }
    }

    pub fn take_birth(&mut self, birth: Birth, processes: &mut ProcessTable) {
        *self.local(processes, birth.process, birth.communicator) = LocalCommunicator {
            born_ns: Some(birth.from_ns),
            awaits_lineage: birth.colour.is_some(),
            ..LocalCommunicator::default()
        };
        let index = processes.index(birth.process);
        self.spawns
            .take_birth(index, &processes.list[index as usize], birth);
        if birth.colour.is_some() {
            self.births.push((index, birth));
        }
    }

    /// Resolves what it can of the records up to `now_ns`. A birth after `patient_from_ns` may wait
    /// for the other members' records. Returns the time up to which calls can be read.
    pub fn resolve(
        &mut self,
        processes: &mut ProcessTable,
        gaps: &CoverageGaps,
        [patient_from_ns, now_ns]: [u64; 2],
    ) -> u64 {
        /// A deeper chain of communicators made in one interval falls back on the readings.
        const MOST_GENERATIONS: usize = 16;
        for _ in 0..MOST_GENERATIONS {
            self.settle(processes);
            let bridged = self.spawns.derive(processes);
            (self.births).retain(|(index, birth)| !bridged.contains(&(*index, birth.communicator)));
            self.unsettled.extend(&bridged);
            if !lineage::derive(&mut self.births, processes, gaps, now_ns) && bridged.is_empty() {
                break;
            }
        }
        self.spawns.give_up(patient_from_ns);
        let is_overdue = |(_, birth): &mut (ProcessIndex, Birth)| birth.to_ns < patient_from_ns;
        for (index, birth) in self.births.extract_if(.., is_overdue) {
            let process = &mut processes.list[index as usize];
            lineage::give_up(&birth, process);
        }
        self.settle(processes);
        let awaited = self.births.iter().map(|(_, birth)| birth.to_ns);
        awaited.fold(now_ns, u64::min)
    }

    fn settle(&mut self, processes: &mut ProcessTable) {
        self.unsettled.retain(|&(index, id)| {
            let process = &mut processes.list[index as usize];
            let Some(local) = process.communicators.get_mut(&id) else {
                return false;
            };
            if !local.awaits_lineage {
                self.spawns
                    .recognise_parents((index, process.job, process.init_return_ns), local);
                local.settle(process.job, process.world_rank);
                if let Some(kept) = &mut self.kept {
                    kept.extend(local.resolved.clone().map(|it| ((index, id), it)));
                }
                if let Some(resolved) = &local.resolved
                    && let (Some(identity), Peers::Some(_)) = (resolved.identity, &resolved.peers)
                {
                    let slot = (identity, resolved.is_second_group, resolved.rank);
                    let holder = self.slot_holders.entry(slot).or_insert(Some(index));
                    *holder = holder.filter(|&holder| holder == index);
                }
            }
            local.awaits_lineage
        });
    }

    /// The process that has sent from this rank, and has thereby become known as its holder.
    pub fn sender(&self, communicator: &ResolvedCommunicator, peer: i32) -> Option<ProcessIndex> {
        let group = communicator.is_second_group != (communicator.remote_size > 0);
        *(self.slot_holders).get(&(communicator.identity?, group, peer.try_into().ok()?))?
    }
}
