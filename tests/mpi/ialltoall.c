/* The first communication is a non-blocking collective, where MPI most easily misses an error. */
#include "exchange.h"

static void ialltoall(const int64_t *out, int64_t *in, int count)
{
    MPI_Request request;

    MPI_Ialltoall(out, count, MPI_INT64_T, in, count, MPI_INT64_T, MPI_COMM_WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

int main(void)
{
    return exchange_main("ialltoall", ialltoall);
}
