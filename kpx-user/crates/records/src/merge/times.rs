//! Moves a record to another clock. Sums of time stay as they are, since drift is far below their precision.

use crate::Content;

/// Lists every record, so that a new one cannot pass with its host's clock.
pub fn translate_times(record: &mut Content, clock: &impl Fn(u64) -> u64) {
    let map = |time_ns: &mut u64| *time_ns = clock(*time_ns);
    match record {
        Content::Header(it) => map(&mut it.start_ns),
        Content::Interval(it) => {
            let dropped =
                (it.dropped_calls.iter_mut()).flat_map(|it| [&mut it.from_ns, &mut it.to_ns]);
            dropped
                .chain([&mut it.from_ns, &mut it.to_ns])
                .for_each(map);
        }
        Content::Birth(it) => [&mut it.from_ns, &mut it.to_ns].into_iter().for_each(map),
        Content::MemorySamples(it) => map(&mut it.start_ns),
        Content::Mark(it) => map(&mut it.time_ns),
        Content::Coverage(it) => map(&mut it.time_ns),
        Content::Gap(it) => it.to_ns.iter_mut().chain([&mut it.from_ns]).for_each(map),
        Content::Progress(it) => {
            let gap = (it.call_gap.iter_mut()).flat_map(|it| [&mut it.from_ns, &mut it.to_ns]);
            let times = gap.chain(&mut it.calls_until_ns).chain([&mut it.time_ns]);
            times.filter(|it| **it != u64::MAX).for_each(map);
        }
        Content::Calls(it) => {
            let steps = it.gap_ns.iter_mut().zip(&mut it.duration_ns);
            translate_steps(
                it.start_ns,
                clock(it.start_ns),
                steps.flat_map(<[_; 2]>::from),
                clock,
            );
            map(&mut it.start_ns);
        }
        Content::Timeline(it) => {
            translate_steps(0, 0, it.sample_gap_ns.iter_mut(), clock);
            it.absences.iter_mut().for_each(|it| map(&mut it.from_ns));
            (it.call_samples.iter_mut()).for_each(|it| map(&mut it.time_ns));
            it.underway.iter_mut().for_each(|it| map(&mut it.start_ns));
        }
        Content::Connection(it) => map(&mut it.since_ns),
        // These are compared with the host's own sums of time, and with other clocks.
        Content::CpuTimes(_) | Content::Clock(_) => {}
        Content::Process(_)
        | Content::Thread(_)
        | Content::Object(_)
        | Content::File(_)
        | Content::Location(_)
        | Content::Source(_)
        | Content::Frame(_)
        | Content::Counter(_)
        | Content::Communicator(_)
        | Content::Warning(_)
        | Content::Region(_)
        | Content::Variable(_)
        | Content::Usage(_)
        | Content::Membership(_)
        | Content::MemorySource(_)
        | Content::DataObject(_) => {}
    }
}

/// Each step is the time since the one before.
fn translate_steps<'a>(
    mut own_ns: u64,
    mut mapped_ns: u64,
    steps: impl Iterator<Item = &'a mut u64>,
    clock: &impl Fn(u64) -> u64,
) {
    for step_ns in steps {
        own_ns = own_ns.saturating_add(*step_ns);
        *step_ns = clock(own_ns).saturating_sub(mapped_ns);
        mapped_ns += *step_ns;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::merge::clocks::ClockMapping;
    use crate::{Clock, Connection};

    #[test]
    fn a_connection_moves_to_the_other_clock() {
        let ahead = Clock {
            asked_ns: 100,
            answered_ns: 100,
            reference_ns: 1100,
        };
        let mapping = ClockMapping::to_front_end(&[ahead]).unwrap();
        let connection = |since_ns| {
            Content::Connection(Connection {
                since_ns,
                ..Connection::default()
            })
        };
        let mut record = connection(200);
        translate_times(&mut record, &|it| mapping.map(it));
        assert_eq!(record, connection(1200));
    }
}
