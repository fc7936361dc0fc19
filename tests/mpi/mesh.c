/* Starts, and makes one all-to-all of blocks just large enough to go straight between every pair. */
#include "exchange.h"

int main(void)
{
    struct job job = job_start("mesh");

    exchange(&job, alltoall, 4096 / sizeof(int64_t));
    return job_finish(&job);
}
