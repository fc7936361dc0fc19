/* A window of shared memory must still work when everything else is pinned to the network. */
#include "job.h"

int main(void)
{
    struct job job = job_start("sharedwin");
    int64_t *mine, *next;
    int rank, size, unit;
    MPI_Aint bytes;
    MPI_Comm node;
    MPI_Win window;

    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &rank);
    MPI_Comm_size(node, &size);
    MPI_Win_allocate_shared(sizeof(*mine), sizeof(*mine), MPI_INFO_NULL, node, &mine, &window);

    MPI_Win_fence(0, window);
    *mine = block_value(rank, 0, 0);
    MPI_Win_fence(0, window);
    MPI_Win_shared_query(window, (rank + 1) % size, &bytes, &unit, &next);
    job_expect(&job, "the next rank's value", *next, block_value((rank + 1) % size, 0, 0));
    MPI_Win_fence(0, window);

    MPI_Win_free(&window);
    MPI_Comm_free(&node);
    return job_finish(&job);
}
