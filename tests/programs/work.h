// Work that stays in the function, and on the line, where it is written.
#pragma once

// A step of a random number generator, which the compiler can neither drop nor shorten.
#define STEP(state)                                                                                            \
    do {                                                                                                       \
        state = state * 6364136223846793005ul + 1;                                                             \
        __asm__ volatile("" : "+r"(state));                                                                    \
    } while (0)

// Computes until the clock has advanced so far, and reads it so seldom that this takes no share of the time.
#define WORK_FOR(clock, seconds)                                                                               \
    for (double end = clock() + (seconds); clock() < end;)                                                     \
        for (unsigned long step = 0, state = 1; step < 100000; step++)                                         \
    STEP(state)
