// A library for plugins_host.c.
#include "stage.h"
#include "work.h"

static __attribute__((noinline)) void hidden_work(double seconds) { WORK_FOR(cpu_now, seconds); }

void run(double seconds) {
    hidden_work(seconds);
    hidden_work(seconds / 100);
}
