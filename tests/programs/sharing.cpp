// Two threads count in neighbouring elements of a vector, after `new` has thrown through the probes.
#include <atomic>
#include <cstdint>
#include <new>
#include <vector>

#include <omp.h>

#include "stage.h"

static volatile std::size_t too_much = PTRDIFF_MAX;

int main() {
    gate("start", 0);
    try {
        void *volatile block = ::operator new(too_much);
        require(block == nullptr, "there is no such memory");
    } catch (const std::bad_alloc &) {
        note("caught", 1, 0);
    }
    std::vector<std::atomic<int>> counts(2); // @vector
    double end_s = now() + 1;
#pragma omp parallel num_threads(2)
    for (auto &own = counts[omp_get_thread_num()]; now() < end_s;)
        for (int step = 0; step < 20000; step++)
            own.fetch_add(1, std::memory_order_relaxed); // @count
}
