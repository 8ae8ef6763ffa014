#pragma once

namespace grid {
struct Halo {
    int exchanges = 0;
    double exchange(double edge);
};
}
