/* What the MPI programs share: start-up, checked data and the verdict. MPI errors abort. */
#pragma once

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

struct job {
    const char *name;
    MPI_Comm comm;
    int rank;
    int size;
    long mismatches;
};

static inline void job_use(struct job *job, MPI_Comm comm)
{
    job->comm = comm;
    MPI_Comm_rank(comm, &job->rank);
    MPI_Comm_size(comm, &job->size);
}

static inline struct job job_start(const char *name)
{
    struct job job = {.name = name};

    MPI_Init(NULL, NULL);
    job_use(&job, MPI_COMM_WORLD);
    return job;
}

static inline int64_t *values_new(size_t count)
{
    int64_t *values = calloc(count, sizeof(*values));

    if (!values) {
        perror("calloc");
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    }
    return values;
}

/* Element `index` of the block that one rank sends another: never zero, and unique. */
static inline int64_t block_value(int from, int to, size_t index)
{
    return (int64_t)(from + 1) << 44 | (int64_t)to << 28 | (int64_t)index;
}

static inline void block_fill(int64_t *block, size_t count, int from, int to)
{
    for (size_t i = 0; i < count; i++)
        block[i] = block_value(from, to, i);
}

static inline void job_expect(struct job *job, const char *what, int64_t got, int64_t wanted)
{
    if (got != wanted && job->mismatches++ == 0)
        fprintf(stderr, "%s: rank %d: %s: got %lld, wanted %lld\n", job->name, job->rank, what,
                (long long)got, (long long)wanted);
}

static inline void block_check(struct job *job, const char *what, const int64_t *block,
                               size_t count, int from, int to)
{
    for (size_t i = 0; i < count; i++)
        job_expect(job, what, block[i], block_value(from, to, i));
}

/* Finalizes with no further communication, and returns this rank's exit status. */
static inline int job_finish_alone(const struct job *job)
{
    MPI_Finalize();
    if (job->mismatches)
        return EXIT_FAILURE;
    if (job->rank == 0)
        printf("%s ok ranks=%d\n", job->name, job->size);
    return EXIT_SUCCESS;
}

static inline void job_share_verdict(struct job *job)
{
    MPI_Allreduce(MPI_IN_PLACE, &job->mismatches, 1, MPI_LONG, MPI_SUM, job->comm);
}

/* Finalizes after sharing every rank's verdict. */
static inline int job_finish(struct job *job)
{
    job_share_verdict(job);
    return job_finish_alone(job);
}
