/*
 * More small sends than the network's buffers hold, straight before MPI_Finalize, must all arrive.
 * The last rank sends. Rank 0 sleeps meanwhile, and then receives and checks them.
 */
#include "job.h"

#include <unistd.h>

/* Small enough to be complete as soon as the provider has a copy. Plain tcp;ofi_rxm loses the last. */
enum { BLOCK = 8, MESSAGES = 5000 };

int main(void)
{
    struct job job = job_start("lastburst");
    int64_t *block = values_new(BLOCK);
    int last = job.size - 1;

    MPI_Barrier(job.comm);
    if (job.rank == 0)
        sleep(1);
    for (int i = 0; i < MESSAGES; i++) {
        if (job.rank == last) {
            block_fill(block, BLOCK, last, i);
            MPI_Send(block, BLOCK, MPI_INT64_T, 0, 0, job.comm);
        } else if (job.rank == 0) {
            MPI_Recv(block, BLOCK, MPI_INT64_T, last, 0, job.comm, MPI_STATUS_IGNORE);
            block_check(&job, "message", block, BLOCK, last, i);
        }
    }
    return job_finish_alone(&job);
}
