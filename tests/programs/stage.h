// How a program talks to its test: through files in the current folder. See src/stage.rs.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

// Tells the test that this rank has come to a point, and its pid.
void reach(const char *point, int rank);
// Whether the test has opened a gate. Ends the program if the test is over.
int is_open(const char *name);
// Reaches a gate, and sleeps until it is open.
void gate(const char *name, int rank);
// Writes a figure down for the test to compare the report with.
void note(const char *name, double value, int rank);

// Seconds on the wall clock, and seconds that this thread has been on a CPU.
double now(void);
double cpu_now(void);
// Computes for so long by the wall clock, however much of the CPU it gets.
void spin(double seconds);
// Ends the program with a failure unless the condition holds.
void require(int condition, const char *what);

#ifdef __cplusplus
}
#endif
