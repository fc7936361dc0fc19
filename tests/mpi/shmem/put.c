/* Each process of an OpenSHMEM job writes its number to the next. */
#include <shmem.h>
#include <stdio.h>

static long received = -1;

int main(void)
{
    shmem_init();
    int me = shmem_my_pe(), size = shmem_n_pes();

    shmem_long_p(&received, me, (me + 1) % size);
    shmem_barrier_all();
    if (received != (me + size - 1) % size)
        shmem_global_exit(1);
    if (me == 0)
        printf("put ok ranks=%d\n", size);
    shmem_finalize();
    return 0;
}
