/* Makes one all-to-all, and prints `memory MIB`: the mean of the ranks' peak resident sizes. */
#include "exchange.h"

#include <string.h>

static double peak_mib(void)
{
    FILE *status = fopen("/proc/self/status", "r");
    char line[256];
    double kib = 0;

    while (status && fgets(line, sizeof(line), status))
        if (strncmp(line, "VmHWM:", 6) == 0)
            kib = atof(line + 6);
    return kib / 1024;
}

int main(void)
{
    struct job job = job_start("memory");

    exchange(&job, alltoall, 4096 / sizeof(int64_t));
    double mine = peak_mib(), sum;

    MPI_Reduce(&mine, &sum, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (job.rank == 0)
        printf("memory %f\n", sum / job.size);
    return job_finish(&job);
}
