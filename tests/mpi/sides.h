/* The two sides of an intercommunicator as one job. */
#pragma once

#include "job.h"

static inline void sides_merge(struct job *job, MPI_Comm sides, int second)
{
    MPI_Comm whole;

    MPI_Intercomm_merge(sides, second, &whole);
    job_use(job, whole);
}

static inline int sides_finish(struct job *job, MPI_Comm sides)
{
    job_share_verdict(job);
    MPI_Comm_free(&job->comm);
    MPI_Comm_disconnect(&sides);
    return job_finish_alone(job);
}
