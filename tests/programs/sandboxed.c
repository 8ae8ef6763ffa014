// Runs under a seccomp filter that kills on the system calls by which the kernel's probe trampolines work.
#include <seccomp.h>

#include "job.h"

// x86-64's numbers, which older headers lack. Other architectures leave them unused.
enum { SYSCALL_URETPROBE = 335, SYSCALL_UPROBE = 336 };

int main(void) {
    join_world();
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
    require(seccomp_rule_add(filter, SCMP_ACT_KILL_PROCESS, SYSCALL_URETPROBE, 0) == 0, "the rule is valid");
    require(seccomp_rule_add(filter, SCMP_ACT_KILL_PROCESS, SYSCALL_UPROBE, 0) == 0, "the rule is valid");
    require(seccomp_load(filter) == 0, "the filter loads");
    gate("start", rank);
    for (int i = 0; i < 10; i++)
        MPI_Barrier(WORLD);
    puts("survived");
    return leave_world();
}
