// with_pid PID COMMAND...: runs the command as a child with that pid, which has to be free.
#include <linux/sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stage.h"

int main(int argc, char **argv) {
    require(argc > 2, "a pid and a command are given");
    pid_t wanted = atoi(argv[1]);
    struct clone_args how = {.exit_signal = SIGCHLD, .set_tid = (unsigned long)&wanted, .set_tid_size = 1};
    long child = syscall(SYS_clone3, &how, sizeof how);
    require(child >= 0, "the pid is free");
    if (child == 0)
        return execv(argv[2], argv + 2);
    int status;
    return wait(&status) < 0 || status != 0;
}
