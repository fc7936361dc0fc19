/* The first communication is a non-blocking collective, where MPI most easily misses an error. */
#include "exchange.h"

int main(void)
{
    return exchange_main("ialltoall", ialltoall);
}
