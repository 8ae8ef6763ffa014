//! A kernel task, and its ids as the tracer's pid namespace numbers them.

use aya_ebpf::helpers::generated;

use super::BASIC;
use super::maps::setting;
use super::memory::kernel;
use super::registers::Registers;

/// The tracer's own namespace lies at most this deep.
const MAX_NAMESPACE_DEPTH: u32 = 4;
const SECCOMP_FILTER: u32 = 2;
const UNINTERRUPTIBLE: u32 = 2;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Ids {
    pub pid: u32,
    pub tid: u32,
}

impl Ids {
    #[inline(always)]
    pub fn current() -> Self {
        Task::current().ids()
    }
}

#[inline(always)]
pub fn current_cpu() -> u32 {
    // SAFETY: the helper has no preconditions.
    unsafe { generated::bpf_get_smp_processor_id() }
}

/// Unless the kernel is old, the verifier knows the pointer's type, and a field takes no helper.
#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn field<T: bytemuck::Pod>(self, offset: u32) -> T {
        if BASIC {
            return kernel(self.0, offset);
        }
        // SAFETY: the verifier checks the offset against the kernel's own description of the structure.
        unsafe { (self.0.wrapping_add(offset.into()) as *const T).read_volatile() }
    }

    #[inline(always)]
    pub fn current() -> Self {
        if BASIC {
            // SAFETY: the helper has no preconditions.
            return Self(unsafe { generated::bpf_get_current_task() });
        }
        // SAFETY: the helper has no preconditions.
        Self(unsafe { generated::bpf_get_current_task_btf() } as u64)
    }

    /// They lie at the top of the task's kernel stack.
    #[cfg(feature = "basic")]
    #[inline(always)]
    pub fn current_user_registers() -> Option<Registers> {
        use aya_ebpf::btf_maps::PerCpuArray;
        use aya_ebpf::macros::btf_map;

        /// Both as on x86-64, in a kernel without a sanitizer.
        const STACK_BYTES: u64 = 16 << 10;
        type Saved = [u64; 21];
        #[btf_map]
        static REGISTERS: PerCpuArray<Saved, 1> = PerCpuArray::new();

        let copy = REGISTERS.get_ptr_mut(0)?;
        let stack: u64 = Self::current().field(setting!(kernel.task_stack));
        let saved = stack + STACK_BYTES - size_of::<Saved>() as u64;
        // SAFETY: the helper checks the address. An interrupt's probe would write the same bytes.
        unsafe {
            generated::bpf_probe_read_kernel(copy.cast(), size_of::<Saved>() as u32, saved as _)
        };
        Some(Registers(copy.cast()))
    }

    #[cfg(not(feature = "basic"))]
    #[inline(always)]
    pub fn current_user_registers() -> Option<Registers> {
        // SAFETY: the second helper takes the task that the first returns.
        let saved = unsafe { generated::bpf_task_pt_regs(generated::bpf_get_current_task_btf()) };
        Some(Registers(saved as *const u64))
    }

    #[inline(always)]
    pub fn pid(self) -> u32 {
        if setting!(pid_namespace) == 0 {
            return self.field(setting!(kernel.task_tgid));
        }
        number_in_namespace(self.leader().0)
    }

    #[inline(always)]
    pub fn tid(self) -> u32 {
        if setting!(pid_namespace) == 0 {
            return self.host_tid();
        }
        number_in_namespace(self.0)
    }

    #[inline(always)]
    pub fn ids(self) -> Ids {
        Ids {
            pid: self.pid(),
            tid: self.tid(),
        }
    }

    #[inline(always)]
    pub fn leader(self) -> Self {
        Self(self.field(setting!(kernel.task_group_leader)))
    }

    #[inline(always)]
    pub fn name(self) -> [u8; 16] {
        let offset = setting!(kernel.task_comm);
        bytemuck::cast([self.field::<u64>(offset), self.field(offset + 8)])
    }

    /// A CPU's idle task has pid 0 in the initial namespace.
    #[inline(always)]
    pub fn is_idle(self) -> bool {
        self.host_tid() == 0
    }

    /// As the initial namespace numbers it.
    #[inline(always)]
    pub fn host_tid(self) -> u32 {
        self.field(setting!(kernel.task_pid))
    }

    #[inline(always)]
    pub fn is_runnable(self) -> bool {
        self.field::<u32>(setting!(kernel.task_state)) == 0
    }

    /// For an exiting task: whether its process has no other live thread.
    #[inline(always)]
    pub fn is_last_thread(self) -> bool {
        let shared: u64 = self.field(setting!(kernel.task_signal));
        kernel::<u32>(shared, setting!(kernel.signal_live)) == 0
    }

    /// Set as its last thread exits.
    #[inline(always)]
    pub fn peak_pages(self) -> u64 {
        kernel(
            self.field(setting!(kernel.task_signal)),
            setting!(kernel.signal_peak_pages),
        )
    }

    #[inline(always)]
    pub fn is_uninterruptible(self) -> bool {
        self.field::<u32>(setting!(kernel.task_state)) & UNINTERRUPTIBLE != 0
    }

    #[inline(always)]
    pub fn wait_status(self) -> u32 {
        self.field(setting!(kernel.task_exit_code))
    }

    #[inline(always)]
    pub fn thread_pointer(self) -> u64 {
        self.field(setting!(kernel.task_thread_pointer))
    }

    /// On the clock of the events.
    #[inline(always)]
    pub fn started_ns(self) -> u64 {
        self.field(setting!(kernel.task_start_time))
    }

    #[inline(always)]
    pub fn is_ptraced(self) -> bool {
        self.field::<u32>(setting!(kernel.task_ptrace)) != 0
    }

    #[inline(always)]
    pub fn has_seccomp_filter(self) -> bool {
        let offset = setting!(kernel.task_seccomp_mode);
        offset != 0 && kernel::<u32>(self.0, offset) == SECCOMP_FILTER
    }

    /// Those that are executable and not writable; 0 once the task is exiting.
    #[inline(always)]
    pub fn code_pages(self) -> u32 {
        let memory = self.field(setting!(kernel.task_mm));
        kernel::<u64>(memory, setting!(kernel.mm_exec_vm)) as u32
    }

    #[inline(always)]
    pub fn main_stack_top(self) -> u64 {
        kernel(
            self.field(setting!(kernel.task_mm)),
            setting!(kernel.mm_start_stack),
        )
    }
}

/// 0 for a task that the tracer cannot see.
#[inline(never)]
fn number_in_namespace(task: u64) -> u32 {
    let pid: u64 = kernel(task, setting!(kernel.task_thread_pid));
    let deepest: u32 = kernel(pid, setting!(kernel.pid_level));
    for level in 1..=MAX_NAMESPACE_DEPTH {
        if level > deepest {
            break;
        }
        let entry = setting!(kernel.pid_numbers) + level * setting!(kernel.upid_size);
        let namespace: u64 = kernel(pid, entry + setting!(kernel.upid_namespace));
        if kernel::<u32>(namespace, setting!(kernel.namespace_inode)) == setting!(pid_namespace) {
            return kernel(pid, entry);
        }
    }
    0
}
