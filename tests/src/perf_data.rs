//! Writes a perf.data file, in the form for pipes, with the samples that hardware could have taken.
//!
//! It has one process on two nodes of two CPUs, whose code and data are in files that do not exist.

pub const PID: u32 = 700;
pub const CODE: u64 = 0x40_0000;
/// The start of `first.dat`, which `second.dat` follows.
pub const DATA: u64 = 0x10_0000_0000;
pub const DATA_BYTES: u64 = 1 << 30;
/// Loads a sample, on a processor of 2 GHz.
pub const PERIOD: u64 = 100;

/// Values of `perf_mem_data_src`, as Intel's driver in Linux makes them.
pub mod source {
    const TLB_HIT: u64 = 0x1a << 26;
    const NO_SNOOP: u64 = 2 << 19;
    const fn load(level: u64, number: u64) -> u64 {
        2 | (level | 2) << 5 | number << 33 | TLB_HIT
    }
    pub const L1: u64 = load(0x8, 1) | NO_SNOOP;
    pub const MODIFIED: u64 = load(0x40, 3) | 0x10 << 19;
    pub const DRAM: u64 = load(0x80, 0xd) | NO_SNOOP;
    pub const REMOTE_DRAM: u64 = load(0x100, 0xd) | 1 << 37 | NO_SNOOP;
    pub const LOCKED_DRAM: u64 = DRAM | 2 << 24;
    pub const DRAM_AFTER_TLB_MISS: u64 = DRAM & !TLB_HIT | 0x14 << 26;
    pub const STORE: u64 = 4 | 0xa << 5 | 1 << 19;
}

/// Thread `PID + n` runs on CPU `n`.
#[derive(Clone, Copy)]
pub struct Access {
    pub cpu: u32,
    /// From `CODE`. Each instruction counts as a function.
    pub instruction: u64,
    /// From `DATA`.
    pub offset: u64,
    pub source: u64,
    pub cycles: u64,
}

pub struct PerfData {
    pub bytes: Vec<u8>,
    time_ns: u64,
    /// The time from one sample to the next.
    pub step_ns: u64,
}

fn words(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|it| it.to_le_bytes()).collect()
}

fn padded(text: &str) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    bytes.resize((bytes.len() + 1).next_multiple_of(8), 0);
    bytes
}

fn string(text: &str) -> Vec<u8> {
    [
        (padded(text).len() as u32).to_le_bytes().to_vec(),
        padded(text),
    ]
    .concat()
}

impl Default for PerfData {
    fn default() -> Self {
        let mut file = Self {
            bytes: [b"PERFILE2".to_vec(), words(&[16])].concat(),
            time_ns: 1_000_000_000,
            step_ns: 100_000,
        };
        // A raw event of 64 bytes, with the instruction, thread, time, address, CPU, weight and source.
        file.record(
            64,
            0,
            &[words(&[
                4 | 64 << 32,
                0x1cd,
                PERIOD,
                0xc08f,
                0,
                0,
                0,
                30,
                1,
            ])],
        );
        file.record(80, 0, &[words(&[3]), string("elsewhere")]);
        file.record(80, 0, &[words(&[8]), string("Some CPU @ 2.00GHz")]);
        let node =
            |id: u32, cpus| [id.to_le_bytes().to_vec(), words(&[1, 1]), string(cpus)].concat();
        file.record(
            80,
            0,
            &[
                words(&[14]),
                2_u32.to_le_bytes().to_vec(),
                node(0, "0-1"),
                node(1, "2-3"),
            ],
        );
        let ids = u64::from(PID) << 32 | u64::from(PID);
        file.record(3, 0, &[words(&[ids]), padded("solver")]);
        file.record(
            1,
            2,
            &[words(&[ids, CODE, 1 << 20, 0]), padded("/absent/solver")],
        );
        for (start, path) in [
            (DATA, "/absent/first.dat"),
            (DATA + DATA_BYTES, "/absent/second.dat"),
        ] {
            file.record(
                1,
                2 | 1 << 13,
                &[words(&[ids, start, DATA_BYTES, 0]), padded(path)],
            );
        }
        file
    }
}

impl PerfData {
    pub fn record(&mut self, kind: u64, misc: u64, parts: &[Vec<u8>]) {
        let mut body = parts.concat();
        body.resize(body.len().next_multiple_of(8), 0);
        self.bytes
            .extend(words(&[kind | misc << 32 | (8 + body.len() as u64) << 48]));
        self.bytes.extend(body);
    }

    pub fn sample(&mut self, it: Access) {
        self.time_ns += self.step_ns;
        let ids = u64::from(PID + it.cpu) << 32 | u64::from(PID);
        let (instruction, address) = (CODE + it.instruction, DATA + it.offset);
        let fields = [
            instruction,
            ids,
            self.time_ns,
            address,
            it.cpu.into(),
            it.cycles,
            it.source,
        ];
        self.record(9, 2, &[words(&fields)]);
    }
}
