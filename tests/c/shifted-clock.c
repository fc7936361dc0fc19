/*
 * A library to preload, which shifts the clocks that its process sees. The file $SHIFTED_CLOCK holds
 * two 64-bit counts of seconds, for CLOCK_REALTIME and CLOCK_BOOTTIME, and may be changed in place.
 * The kernel's timers are not shifted.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const volatile int64_t *shifts;

__attribute__((constructor)) static void map_shifts(void)
{
    const char *path = getenv("SHIFTED_CLOCK");
    int fd = path ? open(path, O_RDONLY) : -1;

    shifts = mmap(NULL, 2 * sizeof(*shifts), PROT_READ, MAP_SHARED, fd, 0);
    if (shifts == MAP_FAILED)
        abort();
    close(fd);
}

int clock_gettime(clockid_t clock, struct timespec *now)
{
    int status = syscall(SYS_clock_gettime, clock, now);

    /* Another library's constructor may ask before ours has run. */
    if (status == 0 && shifts && clock == CLOCK_REALTIME)
        now->tv_sec += shifts[0];
    if (status == 0 && shifts && clock == CLOCK_BOOTTIME)
        now->tv_sec += shifts[1];
    return status;
}
