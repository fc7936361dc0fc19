/* Every rank connects to every other at once. */
#include "exchange.h"

static void alltoall(const int64_t *out, int64_t *in, int count)
{
    MPI_Alltoall(out, count, MPI_INT64_T, in, count, MPI_INT64_T, MPI_COMM_WORLD);
}

int main(void)
{
    return exchange_main("alltoall", alltoall);
}
