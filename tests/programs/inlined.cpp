// Spends 0.6 s of CPU time in a template's member that exists only inlined, and 0.3 s in its caller.
#include "stage.h"
#include "work.h"

namespace physics {

template <typename Real> struct Kernel {
    __attribute__((always_inline)) static void apply(Real seconds) {
        WORK_FOR(cpu_now, seconds); // @apply
    }
};

struct Solver {
    __attribute__((noipa)) void advance(int steps);
};

void Solver::advance(int steps) {
    Kernel<double>::apply(0.2 * steps);
    WORK_FOR(cpu_now, 0.1 * steps);
}

}

int main() {
    gate("start", 0);
    physics::Solver().advance(3);
    return 0;
}
