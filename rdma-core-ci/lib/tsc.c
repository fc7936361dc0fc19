/* Prints the rate of this machine's time-stamp counter in kHz, which an emulated guest's shares. */
#include <stdio.h>
#include <time.h>
#include <unistd.h>
#include <x86intrin.h>

struct reading {
    double ticks, ms;
};

/* Returns the quickest of many readings, in which no other process is likely to have run. */
static struct reading read_both(void)
{
    struct reading best = {0};
    unsigned long long quickest = -1;

    for (int i = 0; i < 100; i++) {
        struct timespec now;
        unsigned long long before = __rdtsc();

        clock_gettime(CLOCK_MONOTONIC, &now);
        unsigned long long taken = __rdtsc() - before;
        if (taken < quickest) {
            quickest = taken;
            best = (struct reading){before, now.tv_sec * 1e3 + now.tv_nsec / 1e6};
        }
    }
    return best;
}

int main(void)
{
    struct reading first = read_both();

    usleep(50000);
    struct reading second = read_both();
    printf("%.0f\n", (second.ticks - first.ticks) / (second.ms - first.ms));
}
