/*
 * Times messages between ranks 0 and 1, and prints a line of `NAME MICROSECONDS` for each kind.
 * Any other ranks connect and then sleep, so that two cores can stand for a job of several hosts.
 */
#define _GNU_SOURCE
#include "job.h"

#include <sched.h>
#include <string.h>
#include <unistd.h>

enum { LARGEST = 4 << 20, BATCHES = 9 };
static const double BATCH_SECONDS = 0.01;

static struct job pair;
static char *out, *in;

static void ping_pong(int size)
{
    if (pair.rank == 0)
        MPI_Send(out, size, MPI_CHAR, 1, 0, pair.comm);
    MPI_Recv(in, size, MPI_CHAR, !pair.rank, 0, pair.comm, MPI_STATUS_IGNORE);
    if (pair.rank == 1)
        MPI_Send(out, size, MPI_CHAR, 0, 0, pair.comm);
}

static void allreduce(int size)
{
    int64_t one = 1, sum;

    MPI_Allreduce(&one, &sum, size / (int)sizeof(one), MPI_INT64_T, MPI_SUM, pair.comm);
    job_expect(&pair, "the sum", sum, 2);
}

static void exchange(int size)
{
    in[size - 1] = 0;
    MPI_Sendrecv(out, size, MPI_CHAR, !pair.rank, 1, in, size, MPI_CHAR, !pair.rank, 1, pair.comm,
                 MPI_STATUS_IGNORE);
    job_expect(&pair, "the last byte", in[size - 1], 1 + !pair.rank);
}

static double seconds_each(void (*step)(int), int size, int steps)
{
    MPI_Barrier(pair.comm);
    double start = MPI_Wtime();

    for (int i = 0; i < steps; i++)
        step(size);
    return (MPI_Wtime() - start) / steps;
}

/* The best of several batches, which sheds most of a shared machine's noise. */
static double microseconds(void (*step)(int), int size)
{
    double best = seconds_each(step, size, 20);
    int steps = 2 + (int)(BATCH_SECONDS / seconds_each(step, size, 20));

    MPI_Bcast(&steps, 1, MPI_INT, 0, pair.comm);
    for (int batch = 0; batch < BATCHES; batch++) {
        double each = seconds_each(step, size, steps);

        best = each < best ? each : best;
    }
    return best * 1e6;
}

static void report(const char *name, int size, double value)
{
    if (pair.rank == 0)
        printf("%s-%d %f\n", name, size, value);
}

static void take_a_core(int rank)
{
    cpu_set_t cores;

    CPU_ZERO(&cores);
    CPU_SET(rank, &cores);
    if (sched_setaffinity(0, sizeof(cores), &cores))
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

int main(void)
{
    struct job job = job_start("messages");
    MPI_Request end;
    MPI_Comm split;

    out = memset(values_new(LARGEST / sizeof(int64_t)), 1 + job.rank, LARGEST);
    in = (char *)values_new(LARGEST / sizeof(int64_t));
    MPI_Alltoall(out, 4096, MPI_CHAR, in, 4096, MPI_CHAR, MPI_COMM_WORLD);
    MPI_Comm_split(MPI_COMM_WORLD, job.rank < 2, job.rank, &split);
    if (job.rank < 2) {
        pair.name = job.name;
        job_use(&pair, split);
        take_a_core(job.rank);
        report("latency", 8, microseconds(ping_pong, 8) / 2);
        report("allreduce", 8, microseconds(allreduce, 8));
        for (int size = 1024; size <= LARGEST; size *= 4)
            report("exchange", size, microseconds(exchange, size));
        job.mismatches = pair.mismatches;
    }
    MPI_Ibarrier(MPI_COMM_WORLD, &end);
    for (int done = 0; MPI_Test(&end, &done, MPI_STATUS_IGNORE), !done;)
        usleep(job.rank < 2 ? 100 : 50000);
    return job_finish(&job);
}
