/*
 * flushed FILE: a put that has been flushed is in the target's memory, with no further MPI call there.
 * Rank 0 puts and then creates FILE. The last rank calls MPI only until it sees that.
 */
#define _DEFAULT_SOURCE
#include "job.h"

#include <unistd.h>

enum { BLOCK = 64, ROUNDS = 20 };

int main(int argc, char **argv)
{
    if (argc != 2)
        return EXIT_FAILURE;
    struct job job = job_start("flushed");
    int64_t *exposed = values_new(BLOCK), *block = values_new(BLOCK);
    int last = job.size - 1, ignored;
    MPI_Win window;

    MPI_Win_create(exposed, BLOCK * sizeof(*exposed), sizeof(*exposed), MPI_INFO_NULL, job.comm, &window);
    MPI_Win_lock_all(0, window);
    for (int round = 0; round < ROUNDS; round++) {
        /* The sizes cover an injected write and an ordinary one. */
        int count = round % 2 ? BLOCK : 1;

        MPI_Barrier(job.comm);
        if (job.rank == 0) {
            block_fill(block, count, 0, round);
            MPI_Put(block, count, MPI_INT64_T, last, 0, count, MPI_INT64_T, window);
            MPI_Win_flush(last, window);
            fclose(fopen(argv[1], "w"));
        } else if (job.rank == last) {
            /* The pause lets a flush that returns too early do so before anything is received. */
            while (usleep(5000), unlink(argv[1]))
                MPI_Iprobe(MPI_ANY_SOURCE, 1, job.comm, &ignored, MPI_STATUS_IGNORE);
            block_check(&job, "a flushed put", exposed, count, 0, round);
        }
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    return job_finish(&job);
}
