//! Remembers what has been read from each file, since ranks load the same ones.

use std::any::{Any, TypeId};

use kpx_binary::objects::{Object, ObjectId};
use rustc_hash::{FxHashMap, FxHashSet};

/// Spares a script's short-lived programs from being read anew for each run.
const SPARE_VALUES: usize = 256;

/// Holds one value of each type for an object.
#[derive(Default)]
pub struct ObjectCache {
    values: FxHashMap<(ObjectId, TypeId), Box<dyn Any>>,
    /// How many were left when unmapped objects were last dropped.
    kept: usize,
}

impl ObjectCache {
    pub fn get<T: Any>(&mut self, object: &Object, read: impl FnOnce() -> T) -> &T {
        let entry = self.values.entry((object.id, TypeId::of::<T>()));
        let value = entry.or_insert_with(|| Box::new(read()));
        value.downcast_ref().expect("the key holds the type")
    }

    /// Forgets the other objects once the cache has grown enough, as a value can hold its file open.
    pub fn trim_to(&mut self, mapped: impl Iterator<Item = ObjectId>) {
        if self.values.len() > 2 * self.kept + SPARE_VALUES {
            self.keep_only(mapped);
        }
    }

    pub fn keep_only(&mut self, mapped: impl Iterator<Item = ObjectId>) {
        let mapped: FxHashSet<ObjectId> = mapped.collect();
        self.values.retain(|(object, _), _| mapped.contains(object));
        self.kept = self.values.len();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use kpx_binary::fixture::Program;

    use super::*;

    #[test]
    fn objects_that_come_and_go_are_dropped_and_a_mapped_one_stays() {
        let program = Program::build("cc", "main.c", "int main(void) { return 0; }");
        let mut object = Arc::into_inner(program.object()).unwrap();
        let (mut cache, held) = (ObjectCache::default(), Arc::new(()));
        for id in 0..10 * SPARE_VALUES as u32 {
            object.id = ObjectId(id);
            cache.get(&object, || (id, held.clone()));
            cache.trim_to([ObjectId(0)].into_iter());
        }
        assert!(Arc::strong_count(&held) < 2 * SPARE_VALUES);
        object.id = ObjectId(0);
        assert_eq!(cache.get(&object, || (u32::MAX, held.clone())).0, 0);
    }
}
