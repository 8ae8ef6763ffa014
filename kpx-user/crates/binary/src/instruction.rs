//! Finds the memory access at which a sampled x86-64 thread had stalled.
//!
//! An interrupt waits for the oldest instruction to retire, so a sample lands just after the one that
//! held the thread up, and has the registers that it left. A watchpoint's trap comes there too.

#[cfg(test)]
mod tests;

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfo, InstructionInfoFactory,
    OpAccess, OpKind, Register, UsedMemory,
};

use crate::callee::instructions;
use crate::image::Image;

const FARTHEST_AHEAD: usize = 8;

/// How a sample's address relates to the instruction that it is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SampleSkid {
    Interrupt,
    Trap,
    /// The hardware names the instruction itself.
    Exact,
    /// An interrupt at a loop's head, for the access that is about to be made. An emulator, which
    /// never stalls, takes all its interrupts there.
    Ahead,
}

#[derive(Clone, Copy, Default)]
pub struct GeneralRegisters {
    /// As instructions number them: `rax`, `rcx`, `rdx`, `rbx`, `rsp`, `rbp`, `rsi`, `rdi`, `r8`…
    pub general: [u64; 16],
    pub thread_pointer: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct MemoryOperand {
    /// The address of its instruction.
    pub instruction: u64,
    pub width: u32,
    pub reads: bool,
    pub writes: bool,
    pub locked: bool,
    memory: UsedMemory,
    is_relative: bool,
    /// The instruction has changed a register that its address was made of.
    is_overwritten: bool,
}

impl MemoryOperand {
    /// `bias` is what loading added to the code's addresses. `None` if the registers do not tell.
    pub fn address(&self, registers: &GeneralRegisters, bias: u64) -> Option<u64> {
        if self.is_relative {
            return Some(self.memory.displacement().wrapping_add(bias));
        }
        address_of(&self.memory, registers).filter(|_| !self.is_overwritten)
    }
}

fn address_of(memory: &UsedMemory, registers: &GeneralRegisters) -> Option<u64> {
    memory.virtual_address(0, |register: Register, _, _| match register {
        Register::FS => registers.thread_pointer,
        Register::CS | Register::DS | Register::ES | Register::SS => Some(0),
        _ if register.is_gpr64() || register.is_gpr32() => {
            registers.general.get(register.number()).copied()
        }
        _ => None,
    })
}

/// What the instruction at one of an image's addresses is about to read or write.
pub fn addresses_used(image: &Image, address: u64, registers: &GeneralRegisters) -> Vec<u64> {
    let Some(instruction) = instructions(image, address).next() else {
        return Vec::new();
    };
    let mut factory = InstructionInfoFactory::new();
    let used = factory.info(&instruction).used_memory().iter();
    used.filter_map(|it| address_of(it, registers)).collect()
}

/// Where one function's instructions start. Code cannot be decoded backwards without that.
pub struct InstructionIndex {
    start: u64,
    offsets: Vec<u32>,
    /// A jump's target, and the index of the jump; in order.
    jumps: Vec<(u64, usize)>,
}

impl InstructionIndex {
    /// `code` lies at the address `start`.
    pub fn read(code: &[u8], start: u64) -> Self {
        let (mut offsets, mut jumps) = (Vec::new(), Vec::new());
        let mut decoder = Decoder::with_ip(64, code, start, DecoderOptions::NONE);
        while let (true, Ok(offset)) = (decoder.can_decode(), u32::try_from(decoder.position())) {
            let instruction = decoder.decode();
            if instruction.is_invalid() {
                break;
            }
            if instruction.is_jcc_short_or_near() || instruction.is_jmp_short_or_near() {
                jumps.push((instruction.near_branch_target(), offsets.len()));
            }
            offsets.push(offset);
        }
        jumps.sort_unstable();
        Self {
            start,
            offsets,
            jumps,
        }
    }

    /// The access that a thread which stopped at `address` was held up by, if it was by one.
    pub fn operand(&self, code: &[u8], address: u64, skid: SampleSkid) -> Option<MemoryOperand> {
        let offset = u32::try_from(address.checked_sub(self.start)?).ok()?;
        let index = self.offsets.binary_search(&offset).ok()?;
        let next = self.instruction(code, index)?;
        // A repeated instruction is interrupted between its rounds.
        let repeats = next.is_string_instruction() && next.has_rep_prefix();
        if skid == SampleSkid::Exact || repeats {
            return operand_of(&next, false);
        }
        let ways = &self.jumps[self.jumps.partition_point(|jump| jump.0 < address)..];
        let ways = &ways[..ways.partition_point(|jump| jump.0 == address)];
        if skid == SampleSkid::Ahead {
            return self
                .ahead(code, index)
                .filter(|_| ways.iter().any(|way| way.1 >= index));
        }
        let last = match ways {
            _ if skid == SampleSkid::Trap => index.checked_sub(1)?,
            [] => index.checked_sub(1)?,
            // A loop's head is reached by its one backward jump all but every time.
            [.., (_, jump)]
                if *jump >= index && ways.iter().filter(|way| way.1 >= index).count() == 1 =>
            {
                *jump
            }
            _ => return None,
        };
        let mut culprit = self.instruction(code, last)?;
        // A comparison retires together with its jump.
        if skid == SampleSkid::Interrupt && culprit.is_jcc_short_or_near() {
            culprit = self.instruction(code, last.checked_sub(1)?)?;
            if culprit.rflags_modified() == 0 {
                return None;
            }
        }
        operand_of(&culprit, true).filter(|_| culprit.flow_control() == FlowControl::Next)
    }

    fn ahead(&self, code: &[u8], first: usize) -> Option<MemoryOperand> {
        let (mut factory, mut changed) = (InstructionInfoFactory::new(), Vec::new());
        for index in first..first + FARTHEST_AHEAD {
            let instruction = self.instruction(code, index)?;
            if instruction.flow_control() != FlowControl::Next {
                break;
            }
            if let Some(operand) = operand_of(&instruction, false) {
                let sources = sources_of(&operand.memory);
                return (!changed.iter().any(|it| sources.contains(it))).then_some(operand);
            }
            changed.extend(changed_by(factory.info(&instruction)));
        }
        None
    }

    fn instruction(&self, code: &[u8], index: usize) -> Option<Instruction> {
        let offset = *self.offsets.get(index)?;
        let (bytes, address) = (
            code.get(offset as usize..)?,
            self.start.wrapping_add(offset.into()),
        );
        Some(Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode())
    }
}

fn is_read(access: OpAccess) -> bool {
    use OpAccess as A;
    matches!(
        access,
        A::Read | A::CondRead | A::ReadWrite | A::ReadCondWrite
    )
}

fn is_write(access: OpAccess) -> bool {
    use OpAccess as A;
    matches!(
        access,
        A::Write | A::CondWrite | A::ReadWrite | A::ReadCondWrite
    )
}

fn sources_of(memory: &UsedMemory) -> [Register; 2] {
    [memory.base(), memory.index()].map(Register::full_register)
}

fn changed_by(info: &InstructionInfo) -> impl Iterator<Item = Register> {
    let written = info
        .used_registers()
        .iter()
        .filter(|used| is_write(used.access()));
    written.map(|used| used.register().full_register())
}

/// Of two operands, the destination. A push or a pop has none worth knowing.
fn operand_of(instruction: &Instruction, has_retired: bool) -> Option<MemoryOperand> {
    let is_explicit = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
    if instruction.is_stack_instruction() || !is_explicit && !instruction.is_string_instruction() {
        return None;
    }
    let mut factory = InstructionInfoFactory::new();
    let info = factory.info(instruction);
    let memory =
        *(info.used_memory().iter()).find(|it| is_read(it.access()) || is_write(it.access()))?;
    Some(MemoryOperand {
        instruction: instruction.ip(),
        width: instruction.memory_size().size() as u32,
        reads: is_read(memory.access()),
        writes: is_write(memory.access()),
        locked: instruction.has_lock_prefix(),
        memory,
        is_relative: instruction.is_ip_rel_memory_operand(),
        is_overwritten: has_retired && changed_by(info).any(|it| sources_of(&memory).contains(&it)),
    })
}
