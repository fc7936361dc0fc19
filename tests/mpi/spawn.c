/* spawn ROUNDS: the ranks start as many again, and all exchange data as rounds.h describes. */
#include "rounds.h"
#include "sides.h"

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: spawn ROUNDS\n");
        return EXIT_FAILURE;
    }
    struct job job = job_start("spawn");
    MPI_Comm parents, sides;

    MPI_Comm_get_parent(&parents);
    int spawned = parents != MPI_COMM_NULL;
    if (spawned)
        sides = parents;
    else
        MPI_Comm_spawn(argv[0], argv + 1, job.size, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &sides,
                       MPI_ERRCODES_IGNORE);

    sides_merge(&job, sides, spawned);
    rounds_run(&job, argv[1]);
    return sides_finish(&job, sides);
}
