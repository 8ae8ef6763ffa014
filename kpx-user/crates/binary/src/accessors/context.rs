//! Reads a communicator's context id, by which its members tell it from a duplicate.
//!
//! No accessor returns it. Every supported library keeps it just ahead of the rank, where it is the
//! field that is 0 in `MPI_COMM_WORLD` and a single bit in `MPI_COMM_SELF`. A program that uses
//! sessions may lack that one, and then it is the field that is not 0 in the communicator itself.

use kpx_common::handles::{CONTEXT_FIELDS, Shape};

use super::RunningLibrary;

/// MPICH has an id for each direction, which the two sides of an intercommunicator swap.
const MOST_FIELDS: usize = 2;

impl RunningLibrary<'_> {
    pub fn context(&self, [comm, world, own]: [u64; 3]) -> Option<u32> {
        self.context_among(
            self.layout.fields_ahead_of_rank(comm, &self.read)?,
            [world, own],
        )
    }

    /// The same, given a communicator's fields.
    pub fn context_among(&self, fields: [u16; CONTEXT_FIELDS], handles: [u64; 2]) -> Option<u32> {
        let [world, own] = handles.map(|it| self.layout.fields_ahead_of_rank(it, &self.read));
        let (world, has_self) = (world?, self.shape(handles[1]) != Shape::UNKNOWN);
        let is_id = |&place: &usize| {
            world[place] == 0
                && match has_self {
                    true => own.is_some_and(|it| it[place].is_power_of_two()),
                    false => fields[place] != 0,
                }
        };
        let places = (0..CONTEXT_FIELDS).filter(is_id).take(MOST_FIELDS);
        let mut ids = Vec::from_iter(places.map(|it| u32::from(fields[it])));
        ids.sort_unstable();
        ids.into_iter().reduce(|low, high| high << 16 | low)
    }
}
