//! Finds the interpreter in a process, and tells the probes of it.

use std::sync::Arc;

use kpx_binary::address_space::AddressSpace;
use kpx_binary::objects::Object;

use super::{Python, RUNTIME};
use crate::runtimes::object_cache::ObjectCache;
use crate::runtimes::runtime::{Runtime, RuntimeProbes, ScannedProcess, StackClass};

#[derive(Default)]
pub struct PythonRuntime {
    pub found: Option<Python>,
}

impl PythonRuntime {
    pub fn gil_at(&self, futex: u64) -> Option<u64> {
        self.found.as_ref()?.gil_at(futex)
    }
}

impl Runtime for PythonRuntime {
    fn is_concerned_by(object: &Arc<Object>, _: &mut ObjectCache) -> bool {
        object.image.symbol(RUNTIME).is_some()
    }

    fn detect(&mut self, process: &mut ScannedProcess) -> bool {
        if self.found.is_some() {
            return false;
        }
        self.found = super::find(process.record.pid as i32, process.space);
        process.settings.python = self
            .found
            .as_ref()
            .map(Python::interpreter)
            .unwrap_or_default();
        self.found.is_some()
    }

    fn probes(&self) -> Vec<RuntimeProbes> {
        Vec::new()
    }

    fn classify(&mut self, _: &AddressSpace, _: &[u64]) -> StackClass {
        StackClass::default()
    }
}
