//! Interprets calls of library functions that answer through pointer arguments.

use std::collections::VecDeque;

use iced_x86::{FlowControl, Instruction, Mnemonic, Register};

use super::machine::{ARGUMENTS, Machine, Memory, is_conditional_move};
use super::value::{Operator, Value};
use crate::image::{GotSlot, Image};

// Not canonical addresses, so nothing of a real process is there.
const STACK: u64 = 0x4000_0000_0000_0000;
const CALLER: u64 = STACK + 8;
const HEAP_TOP: u64 = STACK + 16;
const OUTPUTS: u64 = STACK + ROOM;
pub const HEAP: u64 = 0x5000_0000_0000_0000;
/// The size of each output and allocation.
const ROOM: u64 = 1 << 32;

const MOST_STEPS: usize = 1_000_000;
const MOST_EXPLORING_STEPS: usize = 20_000;

/// One of the files that a library consists of, and what its addresses are shifted by.
pub type LibraryPart<'a> = (&'a Image, u64);

pub struct LibraryInterpreter<'a> {
    pub parts: &'a [LibraryPart<'a>],
    pub memory: Memory<'a>,
    /// Whether to try both ways where a condition is unknown, rather than give up.
    pub explore: bool,
}

#[derive(Clone)]
struct ExecutionPath {
    machine: Machine,
    next: u64,
}

/// What a successful call leaves behind.
pub struct ReturnState(Machine);

impl ReturnState {
    /// Where the output with this index is; there is room for an array.
    pub fn output(index: usize) -> Value {
        Value::Known(OUTPUTS + ROOM * index as u64)
    }

    pub fn read(&self, address: Value, bytes: u32) -> Value {
        self.0.load(address, bytes, &|_, _| Value::Unknown)
    }

    pub fn element(output: usize, index: u32) -> Value {
        Self::output(output).with(Operator::Add, 4 * u64::from(index))
    }

    /// The `int`s at the start of an output.
    pub fn numbers(&self, output: usize, count: u32) -> Option<Vec<i32>> {
        (0..count)
            .map(|it| Some(self.read(Self::element(output, it), 4).known()? as i32))
            .collect()
    }

    pub fn write(&mut self, address: &Value, bytes: u32, value: Value) {
        self.0.store(address, bytes, value);
    }
}

impl<'a> LibraryInterpreter<'a> {
    pub fn running(parts: &'a [LibraryPart<'a>], memory: Memory<'a>) -> Self {
        Self {
            parts,
            memory,
            explore: false,
        }
    }

    /// Calls `function` with `inputs` followed by `N` pointers to `int`s. The answer is what
    /// `accept` makes of those on the shortest path that returns success and suits it.
    pub fn call<const N: usize, T>(
        &self,
        function: &str,
        inputs: &[Value],
        accept: impl Fn([Value; N]) -> Option<T>,
    ) -> Option<T> {
        let outputs: [Value; N] = std::array::from_fn(ReturnState::output);
        self.call_after(None, function, &[inputs, &outputs].concat(), |returned| {
            accept(outputs.clone().map(|output| returned.read(output, 4)))
        })
    }

    /// The same for a call that sees what an `earlier` one stored, and has no implied outputs.
    pub fn call_after<T>(
        &self,
        earlier: Option<ReturnState>,
        function: &str,
        arguments: &[Value],
        accept: impl Fn(ReturnState) -> Option<T>,
    ) -> Option<T> {
        let start = self.address_of(function)?;
        let mut machine = earlier.map_or_else(|| Machine::new(STACK), |earlier| earlier.0);
        for (register, value) in ARGUMENTS.into_iter().zip(arguments) {
            machine.set(register, value.clone());
        }
        for value in arguments.iter().skip(ARGUMENTS.len()).rev() {
            machine.push(value.clone());
        }
        machine.push(Value::Known(CALLER));
        let mut paths = VecDeque::from([ExecutionPath {
            machine,
            next: start,
        }]);
        let mut forks = Vec::new();
        for _ in 0..if self.explore {
            MOST_EXPLORING_STEPS
        } else {
            MOST_STEPS
        } {
            // A path is large, and is moved only to give another its turn.
            let path = paths.front_mut()?;
            if path.next == CALLER {
                let machine = paths.pop_front()?.machine;
                if machine.get(Register::EAX) == Value::Known(0)
                    && let Some(answer) = accept(ReturnState(machine))
                {
                    return Some(answer);
                }
                continue;
            }
            let is_followed = self.step(path, &mut forks).is_some();
            paths.extend(forks.drain(..));
            if !is_followed {
                paths.pop_front();
            } else if paths.len() > 1 {
                paths.rotate_left(1);
            }
        }
        None
    }

    fn address_of(&self, function: &str) -> Option<u64> {
        let mut parts = self.parts.iter().filter(|it| it.0.is_x86_64());
        parts.find_map(|(image, bias)| Some(image.symbol(function)?.address.wrapping_add(*bias)))
    }

    /// Advances `path` by an instruction; `None` if it cannot be followed.
    fn step(&self, path: &mut ExecutionPath, forks: &mut Vec<ExecutionPath>) -> Option<()> {
        let instruction = self.fetch(path.next)?;
        path.next = instruction.next_ip();
        match instruction.flow_control() {
            FlowControl::Next if !is_conditional_move(&instruction) => {
                path.machine.execute(&instruction, self.memory)
            }
            FlowControl::Next | FlowControl::ConditionalBranch => {
                let holds = path.machine.condition(&instruction).known();
                if holds.is_none() {
                    let mut fork = self.explore.then(|| path.clone())?;
                    self.decide(&mut fork, &instruction, true);
                    forks.push(fork);
                }
                self.decide(path, &instruction, holds == Some(1));
            }
            FlowControl::Call
            | FlowControl::IndirectCall
            | FlowControl::UnconditionalBranch
            | FlowControl::IndirectBranch => self.transfer(path, &instruction)?,
            FlowControl::Return => path.next = path.machine.pop(self.memory).known()?,
            _ => return None,
        }
        Some(())
    }

    /// The library's own code comes from its file, since probes alter it in memory.
    fn fetch(&self, address: u64) -> Option<Instruction> {
        let decode = |code: &[u8]| iced_x86::Decoder::with_ip(64, code, address, 0).decode();
        let word = |offset| (self.memory)(Value::Known(address.wrapping_add(offset)), 8).known();
        let in_file = |&(image, bias): &LibraryPart<'a>| image.bytes_at(address.wrapping_sub(bias));
        match self.parts.iter().find_map(in_file) {
            Some(code) => Some(decode(code)),
            None => Some(decode(
                [word(0)?, word(8)?].map(u64::to_le_bytes).as_flattened(),
            )),
        }
    }

    fn decide(&self, path: &mut ExecutionPath, instruction: &Instruction, holds: bool) {
        if is_conditional_move(instruction) {
            let chosen = path.machine.operand(instruction, holds.into(), self.memory);
            path.machine.assign(instruction, chosen);
        } else if holds {
            path.next = instruction.near_branch_target();
        }
    }

    /// Takes a call or jump. The process's own slot may not be bound yet, so the file's decides.
    fn transfer(&self, path: &mut ExecutionPath, branch: &Instruction) -> Option<()> {
        let machine = &mut path.machine;
        let target = match branch.near_branch_target() {
            0 => machine.operand(branch, 0, self.memory).known(),
            direct => Some(direct),
        };
        if branch.mnemonic() == Mnemonic::Call {
            machine.push(Value::Known(branch.next_ip()));
        }
        let slot = (branch.is_ip_rel_memory_operand()).then(|| branch.ip_rel_memory_address());
        let entry =
            |&(image, bias): &LibraryPart<'a>| Some((image.slot(slot?.wrapping_sub(bias))?, bias));
        path.next = match self.parts.iter().find_map(entry) {
            Some((GotSlot::Local(address), bias)) => address.wrapping_add(bias),
            Some((GotSlot::Import(name), _)) => match stand_in(machine, name, self.memory) {
                Some(()) => machine.pop(self.memory).known()?,
                None => self.address_of(name)?,
            },
            None => target?,
        };
        Some(())
    }
}

/// Stands in for the imports that lock, allocate and copy; `None` for any other.
fn stand_in(machine: &mut Machine, import: &str, memory: Memory) -> Option<()> {
    let result = match import {
        "pthread_self" => STACK,
        "pthread_mutex_unlock" | "free" => 0,
        "malloc" | "calloc" => {
            let top = Value::Known(HEAP_TOP);
            let block = machine.load(top.clone(), 8, &|_, _| Value::Known(HEAP));
            machine.store(&top, 8, block.clone().with(Operator::Add, ROOM));
            block.known()?
        }
        "memcpy" | "memmove" | "__memcpy_chk" => {
            let [to, from, bytes] = [0, 1, 2].map(|it| machine.get(ARGUMENTS[it]));
            machine.copy(&to, &from, bytes.known()?, memory)?;
            to.known()?
        }
        "pthread_mutex_lock" => {
            // A real thread may hold it now, and MPICH asserts that the owner and depth which it
            // keeps after the mutex are clear.
            let owner = machine
                .get(Register::RDI)
                .with(Operator::Add, size_of::<libc::pthread_mutex_t>() as u64);
            machine.store(&owner, 8, Value::Known(0));
            machine.store(&owner.with(Operator::Add, 8), 4, Value::Known(0));
            0
        }
        _ => return None,
    };
    machine.skip_call();
    machine.set(Register::RAX, Value::Known(result));
    Some(())
}
