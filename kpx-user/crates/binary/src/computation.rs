//! Tells what kind of work a sampled x86-64 instruction stands for, and whether a loop could use vectors.

mod vectorizable;

use iced_x86::{Instruction, OpKind, Register};

pub use self::vectorizable::vectorizable_bits;

/// Quick instructions retire together with the slow one before them, and the interrupt comes after them all.
const MOST_PASSED: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// With its width in bits.
    Vector(u32),
    ScalarFloat,
    Memory,
    Other,
}

fn registers(instruction: &Instruction) -> impl Iterator<Item = Register> {
    (0..instruction.op_count()).map(|it| instruction.op_register(it))
}

fn name_has(instruction: &Instruction, parts: &[&str]) -> bool {
    let name = format!("{:?}", instruction.mnemonic()).to_lowercase();
    parts.iter().any(|it| name.contains(it))
}

/// `None` for one that takes a cycle.
fn work_of(instruction: &Instruction) -> Option<Work> {
    let vector = registers(instruction).filter(|it| it.is_vector_register());
    let vector_bits = vector.map(|it| 8 * it.size() as u32).max();
    let uses_memory = instruction.is_string_instruction()
        || instruction.op_kinds().any(|it| it == OpKind::Memory)
            && !name_has(instruction, &["lea", "nop"]);
    // Scalar code too copies, clears and negates with packed instructions.
    let only_moves = name_has(
        instruction,
        &[
            "mov",
            "broadcast",
            "gather",
            "scatter",
            "xor",
            "andp",
            "andnp",
        ],
    );
    Some(match vector_bits {
        Some(bits) if !only_moves && instruction.memory_size().is_packed() => Work::Vector(bits),
        Some(_) if !only_moves => Work::ScalarFloat,
        _ if registers(instruction).any(Register::is_st) => Work::ScalarFloat,
        _ if uses_memory => Work::Memory,
        _ if name_has(
            instruction,
            &["div", "mul", "call", "pause", "fence", "rdtsc"],
        ) =>
        {
            Work::Other
        }
        _ => return None,
    })
}

/// For a thread that was interrupted at `next`, after the instructions `before` it, the latest first.
pub fn sampled_work(next: &Instruction, before: impl Iterator<Item = Instruction>) -> Work {
    // A repeated instruction is interrupted between its rounds.
    if next.is_string_instruction() && next.has_rep_prefix() {
        return Work::Memory;
    }
    let mut before = before.take(MOST_PASSED);
    before.find_map(|it| work_of(&it)).unwrap_or(Work::Other)
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, DecoderOptions};

    use super::*;

    fn decode(code: &[u8]) -> Vec<Instruction> {
        Vec::from_iter(Decoder::new(64, code, DecoderOptions::NONE))
    }

    const LOAD: &[u8] = &[0xf2, 0x0f, 0x10, 0x04, 0xc7]; // movsd xmm0, [rdi+rax*8]
    const LOAD_BEFORE: &[u8] = &[0xf2, 0x0f, 0x10, 0x44, 0xc6, 0xf8]; // movsd xmm0, [rsi+rax*8-8]
    const LOAD_INDEX: &[u8] = &[0x48, 0x63, 0x0c, 0x82]; // movsxd rcx, [rdx+rax*4]
    const GATHER: &[u8] = &[0xf2, 0x0f, 0x10, 0x04, 0xcf]; // movsd xmm0, [rdi+rcx*8]
    const MULTIPLY: &[u8] = &[0xf2, 0x0f, 0x59, 0xc1]; // mulsd xmm0, xmm1
    const ACCUMULATE: &[u8] = &[0xf2, 0x0f, 0x58, 0xd0]; // addsd xmm2, xmm0
    const PACKED: &[u8] = &[0xc5, 0xfd, 0x59, 0xc1]; // vmulpd ymm0, ymm0, ymm1
    const STORE: &[u8] = &[0xf2, 0x0f, 0x11, 0x04, 0xc6]; // movsd [rsi+rax*8], xmm0
    const STEP: &[u8] = &[0x48, 0x83, 0xc0, 0x01]; // add rax, 1
    const STRIDE: &[u8] = &[0x48, 0x83, 0xc0, 0x10]; // add rax, 16
    const CALL: &[u8] = &[0xe8, 0, 0, 0, 0];
    const REPEAT: &[u8] = &[0x4c, 0x39, 0xc0, 0x75, 0xe0]; // cmp rax, r8; jne

    #[test]
    fn a_sample_stands_for_the_slow_instruction_before_it() {
        let work = |parts: &[&[u8]]| {
            let mut code = decode(&parts.concat());
            sampled_work(&code.pop().unwrap(), code.into_iter().rev())
        };
        assert_eq!(work(&[LOAD, MULTIPLY]), Work::Memory);
        assert_eq!(work(&[MULTIPLY, STORE]), Work::ScalarFloat);
        assert_eq!(work(&[PACKED, STEP, REPEAT, LOAD]), Work::Vector(256));
        assert_eq!(work(&[LOAD, STEP, STEP, STEP, STEP, STEP]), Work::Other);
    }

    #[test]
    fn only_independent_scalar_turns_over_adjacent_numbers_are_vectorizable() {
        let bits =
            |parts: &[&[u8]]| vectorizable_bits(&decode(&[&parts.concat(), REPEAT].concat()));
        assert_eq!(bits(&[LOAD, MULTIPLY, STORE, STEP]), Some(64));
        for (obstacle, body) in [
            ("a sum", &[LOAD, ACCUMULATE, STORE, STEP][..]),
            ("a chain", &[MULTIPLY, STORE, STEP]),
            (
                "a chain through memory",
                &[LOAD_BEFORE, MULTIPLY, STORE, STEP],
            ),
            ("a gather", &[LOAD_INDEX, GATHER, MULTIPLY, STORE, STEP]),
            ("a stride", &[LOAD, MULTIPLY, STORE, STRIDE]),
            ("a call", &[LOAD, MULTIPLY, CALL, STORE, STEP]),
            ("a branch", &[LOAD, MULTIPLY, REPEAT, STORE, STEP]),
            ("vectors", &[LOAD, PACKED, STORE, STEP]),
            ("a copy", &[LOAD, STORE, STEP]),
        ] {
            assert_eq!(bits(body), None, "{obstacle}");
        }
    }
}
