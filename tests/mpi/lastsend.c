/*
 * A send that opens a connection and goes straight into MPI_Finalize must still arrive.
 *
 * The ranks form a chain that ends at rank 0. Each sleeps, receives, checks, and as its
 * last act sends on, with its own verdict and those before it. So rank 0 reports for them all.
 */
#include "job.h"

#include <time.h>

/* Small enough to go eagerly, so that MPI_Send needn't wait for the receiver. */
enum { BLOCK = 4, VERDICT = BLOCK, LATENESS_MS = 100 };

/* Lateness grows along the chain, so that each receiver is asleep when its sender finishes. */
static void be_late(int position)
{
    long ms = (long)position * LATENESS_MS;

    nanosleep(&(struct timespec){ms / 1000, ms % 1000 * 1000000}, NULL);
}

/* The rank at each position. Odd ranks go first, so that few senders are next to their receiver. */
static int rank_at(int position, int size)
{
    int from_end = size - 1 - position;
    int evens = (size + 1) / 2;

    return from_end < evens ? 2 * from_end : 2 * (from_end - evens) + 1;
}

int main(void)
{
    struct job job = job_start("lastsend");
    int64_t message[BLOCK + 1] = {0};
    int position = 0;

    while (rank_at(position, job.size) != job.rank)
        position++;

    if (position > 0) {
        int from = rank_at(position - 1, job.size);

        be_late(position);
        MPI_Recv(message, BLOCK + 1, MPI_INT64_T, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        block_check(&job, "message", message, BLOCK, from, job.rank);
        job_expect(&job, "earlier mismatches", message[VERDICT], 0);
    }
    if (position < job.size - 1) {
        int to = rank_at(position + 1, job.size);

        block_fill(message, BLOCK, job.rank, to);
        message[VERDICT] = job.mismatches;
        MPI_Send(message, BLOCK + 1, MPI_INT64_T, to, 0, MPI_COMM_WORLD);
    }
    return job_finish_alone(&job);
}
