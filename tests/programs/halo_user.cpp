// Calls MPI 25 times from its own shared library.
#include "halo.hpp"
#include "job.h"

int main() {
    join_world();
    gate("start", rank);
    grid::Halo halo;
    for (int i = 0; i < 25; i++)
        halo.exchange(i);
    return leave_world();
}
