#define _DEFAULT_SOURCE

#include "clock.h"

#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { NS_PER_S = 1000000000 };

_Thread_local int64_t simulated_ns;

/* Takes the place of the C library's, for libfabric too. */
int clock_gettime(clockid_t clock, struct timespec *now)
{
    if (!simulated_ns || clock != CLOCK_MONOTONIC)
        return (int)syscall(SYS_clock_gettime, clock, now);
    *now = (struct timespec){simulated_ns / NS_PER_S, simulated_ns % NS_PER_S};
    return 0;
}
