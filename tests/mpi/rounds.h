/* Traffic that a test can watch and stop. */
#pragma once

#include "exchange.h"

#include <fcntl.h>
#include <unistd.h>

/* Returns whether the file is still there. */
static inline int round_count(const char *path)
{
    int file = open(path, O_WRONLY | O_APPEND);

    return file >= 0 && write(file, ".", 1) == 1 && close(file) == 0;
}

/* Rounds of all-to-alls. After each, rank 0 adds a byte to the file `path`, or all stop without it. */
static inline void rounds_run(struct job *job, const char *path)
{
    for (int more = 1; more;) {
        exchange_both_sizes(job, alltoall);
        exchange_both_sizes(job, ialltoall);
        if (job->rank == 0)
            more = round_count(path);
        MPI_Bcast(&more, 1, MPI_INT, 0, job->comm);
    }
}
