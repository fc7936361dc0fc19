/* A data-checked all-to-all, by either of MPI's calls. */
#pragma once

#include "job.h"

typedef void exchange_call(const int64_t *out, int64_t *in, int count, MPI_Comm comm);

static inline void alltoall(const int64_t *out, int64_t *in, int count, MPI_Comm comm)
{
    MPI_Alltoall(out, count, MPI_INT64_T, in, count, MPI_INT64_T, comm);
}

static inline void ialltoall(const int64_t *out, int64_t *in, int count, MPI_Comm comm)
{
    MPI_Request request;

    MPI_Ialltoall(out, count, MPI_INT64_T, in, count, MPI_INT64_T, comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static inline void exchange(struct job *job, exchange_call *call, size_t count)
{
    int64_t *out = values_new(count * job->size);
    int64_t *in = values_new(count * job->size);

    for (int peer = 0; peer < job->size; peer++)
        block_fill(out + peer * count, count, job->rank, peer);
    call(out, in, (int)count, job->comm);
    for (int peer = 0; peer < job->size; peer++)
        block_check(job, "block", in + peer * count, count, peer, job->rank);
    free(out);
    free(in);
}

/* Blocks of 32 bytes, which go eagerly, then of 256 KiB, which need a rendezvous. */
static inline void exchange_both_sizes(struct job *job, exchange_call *call)
{
    exchange(job, call, 4);
    exchange(job, call, 256 * 1024 / sizeof(int64_t));
}

static inline int exchange_main(const char *name, exchange_call *call)
{
    struct job job = job_start(name);

    exchange_both_sizes(&job, call);
    return job_finish(&job);
}
