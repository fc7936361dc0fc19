/* The start of an MPI job: it ends as soon as every rank has taken part in one checked sum. */
#include "../tests/mpi/job.h"

int main(void)
{
    struct job job = job_start("start");
    int ranks = 1;

    MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, job.comm);
    job_expect(&job, "the sum", ranks, job.size);
    return job_finish_alone(&job);
}
