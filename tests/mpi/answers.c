/* Calls that some of Open MPI's routes to libfabric get wrong, abort on or never finish. */
#include "job.h"

/* A type whose only block lies at an offset, in a persistent send and in a collective. */
static void offset_type(struct job *job, int next, int previous)
{
    int64_t values[3], got = 0;
    MPI_Aint offset = 2 * sizeof(*values);
    MPI_Request requests[2];
    MPI_Datatype last;

    block_fill(values, 3, job->rank, next);
    MPI_Type_create_hindexed(1, (int[]){1}, &offset, MPI_INT64_T, &last);
    MPI_Type_commit(&last);
    MPI_Send_init(values, 1, last, next, 0, job->comm, &requests[0]);
    MPI_Recv_init(&got, 1, MPI_INT64_T, previous, 0, job->comm, &requests[1]);
    MPI_Startall(2, requests);
    for (int i = 0; i < 2; i++) {
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        MPI_Request_free(&requests[i]);
    }
    job_expect(job, "a persistent send", got, block_value(previous, job->rank, 2));
    MPI_Type_free(&last);
}

/* A synchronous send must be seen to complete without being waited for. */
static void polled_status(struct job *job, int next, int previous)
{
    MPI_Request request;
    int got;

    MPI_Issend(&job->rank, 1, MPI_INT, next, 1, job->comm, &request);
    MPI_Recv(&got, 1, MPI_INT, previous, 1, job->comm, MPI_STATUS_IGNORE);
    for (int done = 0; !done;)
        MPI_Request_get_status(request, &done, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    job_expect(job, "a synchronous send", got, previous);
}

/* Operations that adapters lack, and a swap with the rank's own memory. */
static void atomics(struct job *job, MPI_Comm comm, int target)
{
    const struct { MPI_Op op; int64_t wanted; } cases[] = {
        {MPI_MAX, 12}, {MPI_MIN, 10}, {MPI_BOR, 14}, {MPI_BAND, 8}, {MPI_BXOR, 6}, {MPI_PROD, 120},
    };
    int64_t cell, twelve = 12, ten = 10, before;
    MPI_Win window;
    int rank;

    MPI_Comm_rank(comm, &rank);
    MPI_Win_create(&cell, sizeof(cell), sizeof(cell), MPI_INFO_NULL, comm, &window);
    for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
        cell = ten;
        MPI_Win_fence(0, window);
        MPI_Accumulate(&twelve, 1, MPI_INT64_T, target, 0, 1, MPI_INT64_T, cases[i].op, window);
        MPI_Win_fence(0, window);
        job_expect(job, "an accumulation", cell, cases[i].wanted);
    }
    cell = ten;
    MPI_Win_fence(0, window);
    MPI_Compare_and_swap(&twelve, &ten, &before, MPI_INT64_T, rank, 0, window);
    MPI_Win_fence(0, window);
    job_expect(job, "a swap's old value", before, ten);
    job_expect(job, "a swap's new value", cell, twelve);
    MPI_Win_free(&window);
}

/* Intel MPI gets this wrong where it registers all memory for such a window. */
static void dynamic_window(struct job *job)
{
    MPI_Aint *size;
    MPI_Win window;
    int is_set;

    MPI_Win_create_dynamic(MPI_INFO_NULL, job->comm, &window);
    MPI_Win_get_attr(window, MPI_WIN_SIZE, &size, &is_set);
    job_expect(job, "a dynamic window's size", is_set ? *size : 1, 0);
    MPI_Win_free(&window);
}

int main(void)
{
    struct job job = job_start("answers");
    int next = (job.rank + 1) % job.size, previous = (job.rank + job.size - 1) % job.size;

    offset_type(&job, next, previous);
    polled_status(&job, next, previous);
    atomics(&job, job.comm, next);
    atomics(&job, MPI_COMM_SELF, 0);
    dynamic_window(&job);
    return job_finish(&job);
}
