/* Put, get, accumulate and fetch-and-op, under fences and under locks, on both kinds of window. */
#include "job.h"

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

enum { BLOCK = 4096, SUMS = 16 };

/* What each rank exposes. */
struct exposed {
    int64_t put[BLOCK]; /* written by the rank on the left */
    int64_t get[BLOCK]; /* read by the rank on the left */
    int64_t sums[SUMS]; /* every rank adds to these */
    int64_t tickets;    /* every rank takes one */
};

#define DISPLACEMENT(field) ((MPI_Aint)(offsetof(struct exposed, field) / sizeof(int64_t)))

struct window {
    MPI_Win handle;
    struct exposed *memory;
    bool passive;
};

/* Separates local access from remote access. */
static void separate(const struct window *window)
{
    if (window->passive)
        MPI_Barrier(MPI_COMM_WORLD);
    else
        MPI_Win_fence(0, window->handle);
}

static void lock(const struct window *window, int type, int rank)
{
    if (window->passive)
        MPI_Win_lock(type, rank, 0, window->handle);
}

static void unlock(const struct window *window, int rank)
{
    if (window->passive)
        MPI_Win_unlock(rank, window->handle);
}

/* The ranks' tickets for each target must be 0 to size - 1, once each. */
static void check_tickets(struct job *job, const int64_t *taken)
{
    int64_t *issued = values_new(job->size);

    MPI_Alltoall(taken, 1, MPI_INT64_T, issued, 1, MPI_INT64_T, MPI_COMM_WORLD);
    for (int ticket = 0; ticket < job->size; ticket++) {
        int holders = 0;

        for (int rank = 0; rank < job->size; rank++)
            holders += issued[rank] == ticket;
        job_expect(job, "holders of a ticket", holders, 1);
    }
    free(issued);
}

static void exercise(struct job *job, const struct window *window)
{
    static const int64_t one = 1;
    int right = (job->rank + 1) % job->size;
    int left = (job->rank + job->size - 1) % job->size;
    int64_t *out = values_new(BLOCK);
    int64_t *in = values_new(BLOCK);
    int64_t *taken = values_new(job->size);
    int64_t addends[SUMS];

    block_fill(out, BLOCK, job->rank, right);
    for (int i = 0; i < SUMS; i++)
        addends[i] = (job->rank + 1) * (i + 1);

    lock(window, MPI_LOCK_EXCLUSIVE, job->rank);
    memset(window->memory, 0, sizeof(*window->memory));
    block_fill(window->memory->get, BLOCK, job->rank, left);
    unlock(window, job->rank);
    separate(window);

    lock(window, MPI_LOCK_EXCLUSIVE, right);
    MPI_Put(out, BLOCK, MPI_INT64_T, right, DISPLACEMENT(put), BLOCK, MPI_INT64_T, window->handle);
    MPI_Get(in, BLOCK, MPI_INT64_T, right, DISPLACEMENT(get), BLOCK, MPI_INT64_T, window->handle);
    unlock(window, right);
    for (int step = 1; step <= job->size; step++) {
        int target = (job->rank + step) % job->size;

        lock(window, MPI_LOCK_SHARED, target);
        MPI_Accumulate(addends, SUMS, MPI_INT64_T, target, DISPLACEMENT(sums), SUMS, MPI_INT64_T,
                       MPI_SUM, window->handle);
        MPI_Fetch_and_op(&one, &taken[target], MPI_INT64_T, target, DISPLACEMENT(tickets), MPI_SUM,
                         window->handle);
        unlock(window, target);
    }
    separate(window);

    lock(window, MPI_LOCK_EXCLUSIVE, job->rank);
    block_check(job, "put", window->memory->put, BLOCK, left, job->rank);
    for (int i = 0; i < SUMS; i++)
        job_expect(job, "accumulate", window->memory->sums[i],
                   (int64_t)job->size * (job->size + 1) / 2 * (i + 1));
    job_expect(job, "tickets issued", window->memory->tickets, job->size);
    unlock(window, job->rank);
    block_check(job, "get", in, BLOCK, right, job->rank);
    check_tickets(job, taken);

    free(out);
    free(in);
    free(taken);
}

static void on_created_window(struct job *job, bool passive)
{
    struct window window = {.passive = passive};

    MPI_Alloc_mem(sizeof(struct exposed), MPI_INFO_NULL, &window.memory);
    MPI_Win_create(window.memory, sizeof(struct exposed), sizeof(int64_t), MPI_INFO_NULL,
                   MPI_COMM_WORLD, &window.handle);
    exercise(job, &window);
    MPI_Win_free(&window.handle);
    MPI_Free_mem(window.memory);
}

static void on_allocated_window(struct job *job, bool passive)
{
    struct window window = {.passive = passive};

    MPI_Win_allocate(sizeof(struct exposed), sizeof(int64_t), MPI_INFO_NULL, MPI_COMM_WORLD,
                     &window.memory, &window.handle);
    exercise(job, &window);
    MPI_Win_free(&window.handle);
}

int main(void)
{
    struct job job = job_start("onesided");

    on_created_window(&job, false);
    on_created_window(&job, true);
    on_allocated_window(&job, false);
    on_allocated_window(&job, true);
    return job_finish(&job);
}
