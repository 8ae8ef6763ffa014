//! Where each architecture's `pt_regs` keeps things, in words.

#[cfg(bpf_target_arch = "x86_64")]
mod layout {
    pub const ARGUMENTS: [usize; 6] = [14, 13, 12, 11, 9, 8];
    pub const RESULT: usize = 10;
    pub const FRAME_POINTER: usize = 4;
    pub const STACK_POINTER: usize = 19;
    pub const INSTRUCTION_POINTER: usize = 16;
    pub const SYSCALL: usize = 15;
    pub const SYSCALL_ARGUMENTS: [usize; 5] = [14, 13, 12, 7, 9];
    pub const FUTEX: i32 = 202;
    /// `read`, `write`, `readv` and `writev`.
    pub const FILE_SYSCALLS: [i32; 4] = [0, 1, 19, 20];
    pub const LINK_REGISTER: Option<usize> = None;
    /// What a call instruction pushes.
    pub const RETURN_ADDRESS_BYTES: u64 = 8;
}

#[cfg(bpf_target_arch = "aarch64")]
mod layout {
    pub const ARGUMENTS: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
    pub const RESULT: usize = 0;
    pub const FRAME_POINTER: usize = 29;
    pub const STACK_POINTER: usize = 31;
    pub const INSTRUCTION_POINTER: usize = 32;
    pub const SYSCALL: usize = 35;
    pub const SYSCALL_ARGUMENTS: [usize; 5] = [34, 1, 2, 3, 4];
    pub const FUTEX: i32 = 98;
    pub const FILE_SYSCALLS: [i32; 4] = [63, 64, 65, 66];
    pub const LINK_REGISTER: Option<usize> = Some(30);
    pub const RETURN_ADDRESS_BYTES: u64 = 0;
}

pub use layout::*;

/// Saved user registers that the verifier lets a program read directly.
#[derive(Clone, Copy)]
pub struct Registers(pub *const u64);

impl Registers {
    #[inline(always)]
    pub fn get(self, word: usize) -> u64 {
        // SAFETY: the constants above lie within `pt_regs`. Volatile keeps each read a plain load
        // at a fixed offset, the only kind that the verifier allows here.
        unsafe { self.0.add(word).read_volatile() }
    }
}
