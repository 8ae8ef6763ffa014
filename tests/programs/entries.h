// Logs when a rank enters and leaves the call of each round, from which a test works out the true waits.
#pragma once

#include "job.h"

static inline void log_round(double entered) {
    static FILE *file;
    const double left = now();
    if (!file) {
        char name[32];
        snprintf(name, sizeof name, "rounds.%d", rank);
        require((file = fopen(name, "w")) != NULL, "the log can be made");
    }
    fprintf(file, "%.9f %.9f\n", entered, left);
    fflush(file);
}

#define LOGGED(statement)                                                                                      \
    do {                                                                                                       \
        const double entered = now();                                                                          \
        statement;                                                                                             \
        log_round(entered);                                                                                    \
    } while (0)
