/* The ranks start as many again with MPI_Comm_spawn, and all exchange data. */
#include "exchange.h"
#include "sides.h"

int main(int argc, char **argv)
{
    struct job job = job_start("spawn");
    MPI_Comm parents, sides;

    (void)argc;
    MPI_Comm_get_parent(&parents);
    int spawned = parents != MPI_COMM_NULL;
    if (spawned)
        sides = parents;
    else
        MPI_Comm_spawn(argv[0], MPI_ARGV_NULL, job.size, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &sides,
                       MPI_ERRCODES_IGNORE);

    sides_merge(&job, sides, spawned);
    exchange_both_sizes(&job, alltoall);
    return sides_finish(&job, sides);
}
