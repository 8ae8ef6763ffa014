//! Gives several recordings' ids one range, in which hosts that run the same code share theirs.

use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Content, FileAccess, Frame, Interval, Location};

/// The ids of the merged records.
#[derive(Default)]
pub struct MergedIds {
    objects: FxHashMap<(String, Vec<u8>), u32>,
    /// By object and address or, outside objects, by host and id.
    locations: FxHashMap<(u32, u64), u32>,
    frames: FxHashMap<Frame, u32>,
    files: FxHashMap<String, u32>,
    with_lines: FxHashSet<u32>,
    last_process: u32,
    last_counter: u32,
}

/// What one recording's ids have become.
#[derive(Default)]
pub struct HostIds {
    processes: FxHashMap<u32, u32>,
    counters: FxHashMap<u32, u32>,
    objects: FxHashMap<u32, u32>,
    locations: FxHashMap<u32, u32>,
    frames: FxHashMap<u32, u32>,
    files: FxHashMap<u32, u32>,
}

fn intern<Key: Hash + Eq>(ids: &mut FxHashMap<Key, u32>, key: Key) -> u32 {
    let next = ids.len() as u32 + 1;
    *ids.entry(key).or_insert(next)
}

fn look_up(ids: &FxHashMap<u32, u32>, id: &mut u32) {
    *id = ids.get(id).copied().unwrap_or(0);
}

fn allot(ids: &mut FxHashMap<u32, u32>, last: &mut u32, id: &mut u32) {
    if *id != 0 {
        *id = *ids.entry(*id).or_insert_with(|| {
            *last += 1;
            *last
        });
    }
}

impl HostIds {
    /// Returns whether the record still says anything.
    pub fn translate(&mut self, host: usize, record: &mut Content, merged: &mut MergedIds) -> bool {
        if let Some(process) = record.process_mut() {
            allot(&mut self.processes, &mut merged.last_process, process);
        }
        let mut counter = |id: &mut u32| allot(&mut self.counters, &mut merged.last_counter, id);
        match record {
            Content::Process(it) => allot(
                &mut self.processes,
                &mut merged.last_process,
                &mut it.parent,
            ),
            Content::Object(it) => {
                let id = intern(&mut merged.objects, (it.path.clone(), it.build_id.clone()));
                self.objects.insert(std::mem::replace(&mut it.id, id), id);
            }
            Content::File(it) => {
                let id = *self
                    .files
                    .entry(it.id)
                    .or_insert_with(|| intern(&mut merged.files, it.path.clone()));
                it.id = id;
            }
            Content::Location(Location {
                id: own,
                object,
                address,
                ..
            }) => {
                look_up(&self.objects, object);
                let place = if *object == 0 {
                    (host as u64) << 32 | u64::from(*own)
                } else {
                    *address
                };
                let id = intern(&mut merged.locations, (*object, place));
                self.locations.insert(std::mem::replace(own, id), id);
            }
            Content::Source(it) => {
                look_up(&self.locations, &mut it.location);
                // One host's early name must not replace another's lines.
                let has_lines = !it.loops.is_empty()
                    || it.instruction != 0
                    || it.lines.iter().any(|it| it.line.is_some());
                return if has_lines {
                    merged.with_lines.insert(it.location)
                } else {
                    !merged.with_lines.contains(&it.location)
                };
            }
            Content::Frame(it) => {
                look_up(&self.frames, &mut it.caller);
                look_up(&self.locations, &mut it.location);
                let id = intern(&mut merged.frames, Frame { id: 0, ..*it });
                self.frames.insert(std::mem::replace(&mut it.id, id), id);
            }
            Content::Interval(it) => {
                it.hits
                    .iter_mut()
                    .for_each(|hits| counter(&mut hits.counter));
                self.translate_interval(it);
            }
            Content::Coverage(it) => it.shed_counters.iter_mut().for_each(counter),
            Content::Counter(it) => {
                counter(&mut it.id);
                look_up(&self.objects, &mut it.object);
                look_up(&self.locations, &mut it.location);
            }
            Content::Region(it) => [&mut it.body, &mut it.site]
                .into_iter()
                .for_each(|it| look_up(&self.locations, it)),
            Content::Calls(it) => it
                .location
                .iter_mut()
                .for_each(|it| look_up(&self.locations, it)),
            Content::DataObject(it) => look_up(&self.frames, &mut it.frame),
            Content::MemorySamples(it) => {
                (it.frame.iter_mut()).for_each(|it| look_up(&self.frames, it))
            }
            Content::Timeline(it) => (it.sample_frame.iter_mut())
                .chain(it.call_samples.iter_mut().map(|it| &mut it.frame))
                .for_each(|it| look_up(&self.frames, it)),
            // Listed, so that a new record cannot pass with its host's ids.
            Content::Header(_)
            | Content::Thread(_)
            | Content::Mark(_)
            | Content::Communicator(_)
            | Content::Warning(_)
            | Content::Progress(_)
            | Content::Variable(_)
            | Content::Connection(_)
            | Content::Usage(_)
            | Content::CpuTimes(_)
            | Content::Clock(_)
            | Content::Gap(_)
            | Content::Membership(_)
            | Content::Birth(_)
            | Content::MemorySource(_) => {}
        }
        true
    }

    fn translate_interval(&self, interval: &mut Interval) {
        let (location, frame) = (
            |id: &mut u32| look_up(&self.locations, id),
            |id: &mut u32| look_up(&self.frames, id),
        );
        interval
            .sites
            .iter_mut()
            .for_each(|it| location(&mut it.location));
        interval
            .forks
            .iter_mut()
            .for_each(|it| location(&mut it.region));
        let file = |it: &mut FileAccess| look_up(&self.files, &mut it.file);
        for thread in &mut interval.threads {
            for used in &mut thread.files {
                frame(&mut used.frame);
                used.access.iter_mut().for_each(file);
            }
            for samples in thread.samples.iter_mut().chain(&mut thread.paging) {
                frame(&mut samples.frame);
                location(&mut samples.region);
            }
            for block in &mut thread.blocks {
                frame(&mut block.frame);
                location(&mut block.region);
                block.access.iter_mut().for_each(file);
            }
            thread
                .releases
                .iter_mut()
                .for_each(|it| frame(&mut it.frame));
        }
    }
}
