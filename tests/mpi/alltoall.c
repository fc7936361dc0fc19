/* Every rank connects to every other at once. */
#include "exchange.h"

int main(void)
{
    return exchange_main("alltoall", alltoall);
}
