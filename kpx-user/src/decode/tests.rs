use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::data_source::{DataSource, Level};
use super::instruction::{Registers, Routine, Stop};
use super::perf_data;
use super::perf_sample::{DATA_SRC, Layout};

/// Register `n` holds `0x1000 × (n + 1)`.
fn registers() -> Registers {
    Registers {
        general: std::array::from_fn(|number| 0x1000 * (number as u64 + 1)),
        thread_pointer: Some(0x7000_0000),
    }
}

#[cfg(target_arch = "x86_64")]
mod instructions {
    use super::*;
    use crate::job::image::Image;

    /// The address, width and direction that a stop at the label `here` gives.
    fn access(source: &str, stop: Stop) -> Option<(Option<u64>, u32, &'static str)> {
        let image = Image::assemble(&format!("function f; {source}; ret; end f"));
        let [function, here] = ["f", "here"].map(|name| image.symbol(name).unwrap());
        let code = &image.bytes_at(function.address).unwrap()[..function.size as usize];
        let operand = Routine::read(code, function.address).operand(code, here.address, stop)?;
        let direction =
            ["", "r", "w", "rw"][usize::from(operand.reads) + 2 * usize::from(operand.writes)];
        // So that an address relative to the instruction comes out relative to the label.
        Some((
            operand.address(&registers(), here.address.wrapping_neg()),
            operand.width,
            direction,
        ))
    }

    #[test]
    fn an_interrupt_is_about_the_instruction_before() {
        for (source, expected) in [
            ("mov ecx, [rax+rbx*4+8]; here:", (0x11008, 4, "r")),
            ("mov [rdi], sil; here:", (0x8000, 1, "w")),
            ("lock xadd [r8], rax; here:", (0x9000, 8, "rw")),
            ("vaddpd ymm0, ymm0, [rsp]; here:", (0x5000, 32, "r")),
            ("mov rax, [rip+24]; here:", (24, 8, "r")),
            ("mov rax, fs:[-16]; here:", (0x6fff_fff0, 8, "r")),
            ("cmp [rdx], eax; je 1f; here: nop; 1:", (0x3000, 4, "r")),
            (
                "mov [rax], al; here: nop; cmp [rdx], eax; jne here",
                (0x3000, 4, "r"),
            ),
            ("here: rep movsb", (0x8000, 1, "w")),
        ] {
            let (address, width, direction) = expected;
            assert_eq!(
                access(source, Stop::Interrupt),
                Some((Some(address), width, direction)),
                "{source}"
            );
        }
    }

    #[test]
    fn an_overwritten_register_gives_no_address() {
        for source in [
            "mov rax, [rax]",
            "mov eax, [rbx+rax*4]",
            "xchg [rdx], rdx",
            "lodsb",
            "vpgatherdd ymm0, [rax+ymm1*4], ymm2",
        ] {
            assert_eq!(
                access(&format!("{source}; here:"), Stop::Interrupt)
                    .unwrap()
                    .0,
                None,
                "{source}"
            );
        }
    }

    #[test]
    fn no_access_is_made_up() {
        for source in [
            "here:",
            "lea rax, [rbx]; here:",
            "nop dword ptr [rax]; here:",
            "push rax; here:",
            "call [rax]; here:",
            "je here; mov rcx, [rax]; here:",
            "mov rcx, [rax]; here: dec rcx; jne here",
        ] {
            assert_eq!(access(source, Stop::Interrupt), None, "{source}");
        }
    }

    #[test]
    fn the_other_stops_know_which_instruction_it_is() {
        let merged = "je here; mov rcx, [rax]; here: mov [rbx], cx";
        assert_eq!(access(merged, Stop::Trap), Some((Some(0x1000), 8, "r")));
        assert_eq!(access(merged, Stop::Exact), Some((Some(0x4000), 2, "w")));
        assert_eq!(access(merged, Stop::Ahead), None);
        let body = "here: inc rcx; mov rax, [rax]; jne here";
        assert_eq!(access(body, Stop::Ahead), Some((Some(0x1000), 8, "r")));
        assert_eq!(access(&body.replace("rcx", "eax"), Stop::Ahead), None);
    }
}

#[test]
fn both_encodings_of_the_level_agree() {
    let (hit, remote) = (2 << 5, 1 << 37);
    for (bits, number, level) in [
        (0x8, 1 << 33, Level::L1),
        (0x10, 0xc << 33, Level::FillBuffer),
        (0x40, 0xb << 33 | remote | 1 << 43, Level::L3),
        (0x80, 0xd << 33, Level::Dram),
        (0x200, 0xd << 33 | remote, Level::RemoteDram),
        (0x400, 0xb << 33 | remote | 2 << 43, Level::RemoteCache),
    ] {
        for word in [bits << 5 | hit, number, bits << 5 | hit | 0xf << 33] {
            assert_eq!(DataSource::decode(word).level, Some(level), "{word:#x}");
        }
    }
    let unknown_miss = 0x44 << 5 | 3 << 33;
    assert_eq!(DataSource::decode(unknown_miss).level, None);
}

#[test]
fn a_weight_structure_gives_its_first_latency() {
    let layout = Layout {
        fields: 1 << 24 | DATA_SRC,
        ..Layout::default()
    };
    let body = [7 << 32 | 225, 0x142_u64].map(u64::to_le_bytes).concat();
    let (sample, _) = layout.sample(&body).unwrap();
    assert_eq!(
        (sample.latency_cycles, sample.data_source),
        (225, Some(0x142))
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_code_gives_an_instruction_inside_it(code in prop::collection::vec(any::<u8>(), 0..64)) {
        let routine = Routine::read(&code, 100);
        for address in 90..170 {
            for stop in [Stop::Interrupt, Stop::Trap, Stop::Exact, Stop::Ahead] {
                if let Some(operand) = routine.operand(&code, address, stop) {
                    prop_assert!((100..100 + code.len() as u64).contains(&operand.instruction));
                    operand.address(&registers(), 0);
                }
            }
        }
    }

    #[test]
    fn any_records_give_a_fault_or_events_in_order(
        fields in any::<u32>(),
        records in prop::collection::vec((prop::sample::select(&[1_u64, 3, 7, 9, 9, 10, 64, 67, 71, 80][..]), prop::collection::vec(0..4_u64, 0..24)), 0..8),
    ) {
        let mut words = vec![u64::from_le_bytes(*b"PERFILE2"), 16];
        let attributes = (64, vec![64 << 32, 0, 1, fields.into(), 0, 1 << 18, 0, 0]);
        for (kind, body) in [attributes].into_iter().chain(records) {
            words.push(kind | (8 + 8 * body.len() as u64) << 48);
            words.extend(body);
        }
        let bytes: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
        if let Ok(data) = perf_data::parse(&bytes) {
            prop_assert!(data.events.is_sorted_by_key(|it| it.0));
        }
    }
}
