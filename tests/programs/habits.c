// habits dozing|scribbling|forking: keeps a habit until `stop` opens, and notes the share of the time that it
// and its children were on a CPU.
#include <fcntl.h>
#include <string.h>
#include <sys/times.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stage.h"

__attribute__((noipa)) static void doze(void) {
    spin(0.003);
    require(usleep(7000) == 0, "it sleeps");
}

__attribute__((noipa)) static void scribble(void) {
    static char page[1 << 16];
    int file = open("scribbles", O_WRONLY | O_CREAT, 0600);
    for (int round = 0; round < 1000; round++)
        require(pwrite(file, page, sizeof page, 0) > 0, "it writes");
    close(file);
}

static void fork_a_worker(void) {
    if (fork() == 0) {
        spin(0.05);
        _exit(0);
    }
    wait(NULL);
}

int main(int argc, char **argv) {
    require(argc == 2, "a habit is named");
    void (*habit)(void) = !strcmp(argv[1], "dozing") ? doze : !strcmp(argv[1], "scribbling") ? scribble : fork_a_worker;
    reach("start", 0);
    double start = now();
    while (!is_open("stop"))
        habit();
    struct tms used;
    times(&used);
    double ticks = used.tms_utime + used.tms_stime + used.tms_cutime + used.tms_cstime;
    note("cpu_share", ticks / sysconf(_SC_CLK_TCK) / (now() - start), 0);
    return 0;
}
