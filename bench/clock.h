/*
 * A simulated clock, for the programs that callgrind counts.
 *
 * rxm reads its event queue every 10 ms of wall-clock time, so valgrind's slowness and the
 * machine's load would decide how many of those reads a batch pays for. During a batch the program
 * advances its thread's monotonic clock instead, by about what the work takes without valgrind: the
 * reads still count, at their native rate, and equally often for every stack.
 */
#pragma once

#include <stdint.h>

/* This thread's monotonic time. Zero means the real clock. */
extern _Thread_local int64_t simulated_ns;
