/* Under MPI_THREAD_MULTIPLE, several threads of each rank open its connections at once. */
#include "job.h"

#include <dlfcn.h>
#include <pthread.h>

enum { THREADS = 4, BLOCK = 32 * 1024 };

struct worker {
    pthread_t thread;
    struct job job;
    int tag;
};

/* Each thread goes round the other ranks, from a different one. */
static void *work(void *argument)
{
    struct worker *worker = argument;
    struct job *job = &worker->job;
    int64_t *out = values_new(BLOCK), *in = values_new(BLOCK);

    for (int turn = 0; turn < job->size - 1; turn++) {
        int distance = 1 + (turn + worker->tag) % (job->size - 1);
        int to = (job->rank + distance) % job->size;
        int from = (job->rank + job->size - distance) % job->size;

        block_fill(out, BLOCK, job->rank * THREADS + worker->tag, to);
        MPI_Sendrecv(out, BLOCK, MPI_INT64_T, to, worker->tag, in, BLOCK, MPI_INT64_T, from,
                     worker->tag, job->comm, MPI_STATUS_IGNORE);
        block_check(job, "block", in, BLOCK, from * THREADS + worker->tag, job->rank);
    }
    free(out);
    free(in);
    return NULL;
}

/* The version of the libfabric that MPI has loaded, as MAJOR.MINOR, on stderr. */
static void name_libfabric(void)
{
    void *library = dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD);
    uint32_t (*version)(void) = NULL;

    if (library)
        *(void **)&version = dlsym(library, "fi_version");
    if (version)
        fprintf(stderr, "libfabric %u.%u\n", version() >> 16, version() & 0xffff);
}

int main(void)
{
    struct job job = {.name = "threads"};
    struct worker workers[THREADS];
    int level;

    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level);
    job_use(&job, MPI_COMM_WORLD);
    job_expect(&job, "thread level", level, MPI_THREAD_MULTIPLE);
    name_libfabric();

    for (int i = 0; i < THREADS; i++) {
        workers[i] = (struct worker){.job = job, .tag = i};
        if (pthread_create(&workers[i].thread, NULL, work, &workers[i]))
            MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(workers[i].thread, NULL);
        job.mismatches += workers[i].job.mismatches;
    }
    return job_finish(&job);
}
