//! Judges a loop by its instructions alone. Whatever it does not understand stands in the way, and it cannot
//! see whether two arrays overlap.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

use super::{Work, name_has, work_of};

/// The accesses through one base and index: the size of each, and the offsets read and written in a turn.
#[derive(Default)]
struct Stream {
    bytes: i64,
    offsets: [BTreeSet<i64>; 2],
}

fn reads(access: OpAccess) -> bool {
    !matches!(
        access,
        OpAccess::Write | OpAccess::None | OpAccess::NoMemAccess
    )
}

fn writes(access: OpAccess) -> bool {
    !matches!(
        access,
        OpAccess::Read | OpAccess::CondRead | OpAccess::None | OpAccess::NoMemAccess
    )
}

/// What it adds to its register, if that is a constant.
fn step_of(instruction: &Instruction) -> Option<i64> {
    let constant = || instruction.try_immediate(1).ok().map(u64::cast_signed);
    let is_own_base = instruction.memory_base() == instruction.op0_register()
        && instruction.memory_index() == Register::None;
    match instruction.mnemonic() {
        _ if instruction.op0_kind() != OpKind::Register => None,
        Mnemonic::Inc => Some(1),
        Mnemonic::Dec => Some(-1),
        Mnemonic::Add => constant(),
        Mnemonic::Sub => constant()?.checked_neg(),
        Mnemonic::Lea if is_own_base => Some(instruction.memory_displacement64().cast_signed()),
        _ => None,
    }
}

/// The size of the numbers of a loop that computes in scalars and need not. `body` is one turn, from its start.
pub fn vectorizable_bits(body: &[Instruction]) -> Option<u32> {
    let mut factory = InstructionInfoFactory::new();
    // `None` for a register that changes otherwise than by steps.
    let mut steps = BTreeMap::<Register, Option<i64>>::new();
    let mut streams = BTreeMap::<(Register, Register, u32), Stream>::new();
    let (mut inherited, mut computed) = (BTreeSet::new(), BTreeSet::new());
    let (mut branches, mut bits) = (0, None);
    for instruction in body {
        match instruction.flow_control() {
            FlowControl::Next | FlowControl::UnconditionalBranch => {}
            FlowControl::ConditionalBranch => branches += 1,
            _ => return None,
        }
        match work_of(instruction) {
            Some(Work::Vector(_)) => return None,
            Some(Work::ScalarFloat) => {
                bits = bits.max(Some(8 * instruction.memory_size().size() as u32))
            }
            _ => {}
        }
        let info = factory.info(instruction);
        for memory in info.used_memory() {
            let key = (
                memory.base().full_register(),
                memory.index().full_register(),
                memory.scale(),
            );
            let offset = moved(&steps, key)?.wrapping_add(memory.displacement().cast_signed());
            let stream = streams.entry(key).or_default();
            stream.bytes = memory.memory_size().size() as i64;
            stream.offsets[0].extend(reads(memory.access()).then_some(offset));
            stream.offsets[1].extend(writes(memory.access()).then_some(offset));
        }
        // These keep the rest of a register, which scalar code never looks at.
        let only_merges = name_has(instruction, &["cvt", "sqrt", "movs", "round"]);
        let source = instruction
            .op_register(instruction.op_count().saturating_sub(1))
            .full_register();
        let used = || {
            info.used_registers()
                .iter()
                .map(|it| (it.register().full_register(), it.access()))
        };
        for (register, access) in used().filter(|it| !it.0.is_gpr() && reads(it.1)) {
            let is_input =
                !only_merges || register == source || !writes(access) && instruction.op_count() < 3;
            inherited.extend((is_input && !computed.contains(&register)).then_some(register));
        }
        for (register, _) in used().filter(|it| writes(it.1)) {
            if register.is_gpr() {
                let so_far = steps.entry(register).or_insert(Some(0));
                *so_far = so_far.and_then(|it| it.checked_add(step_of(instruction)?));
            } else {
                computed.insert(register);
            }
        }
    }
    let mut has_result = false;
    for (
        &key,
        Stream {
            bytes,
            offsets: [read, written],
        },
    ) in &streams
    {
        let stride = moved(&steps, key)?.checked_abs()?;
        // An unrolled loop takes several numbers in a turn.
        let is_adjacent = stride <= bytes * read.union(written).count() as i64;
        let is_independent = written.is_empty() || stride != 0 && read.is_subset(written);
        (is_adjacent && is_independent).then_some(())?;
        has_result |= !written.is_empty();
    }
    bits.filter(|it| {
        matches!(it, 32 | 64) && has_result && branches == 1 && inherited.is_disjoint(&computed)
    })
}

/// How far the steps so far have moved an address.
fn moved(
    steps: &BTreeMap<Register, Option<i64>>,
    (base, index, scale): (Register, Register, u32),
) -> Option<i64> {
    let [base, index] = [base, index].map(|it| steps.get(&it).copied().unwrap_or(Some(0)));
    base?.checked_add(index?.checked_mul(scale.into())?)
}
