/* marker TEXT [FILE]: two ranks exchange numbered messages that are full of TEXT, and check every byte.
 * They go on for as long as FILE exists. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { SIZE = 48 << 10 };

static void fill(char *message, const char *text, int sender, int round)
{
    char unit[128];
    size_t length = snprintf(unit, sizeof unit, "%.64s %d %d ", text, sender, round);
    for (size_t at = 0; at < SIZE; at++)
        message[at] = unit[at % length];
}

int main(int argc, char **argv)
{
    static char sent[SIZE], received[SIZE], expected[SIZE];
    int rank, goes_on = 1, round = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int other = 1 - rank; goes_on; round++) {
        fill(sent, argv[1], rank, round);
        fill(expected, argv[1], other, round);
        MPI_Sendrecv(sent, SIZE, MPI_CHAR, other, 0, received, SIZE, MPI_CHAR, other, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        if (memcmp(received, expected, SIZE))
            MPI_Abort(MPI_COMM_WORLD, 1);
        goes_on = argc > 2 && access(argv[2], F_OK) == 0;
        MPI_Bcast(&goes_on, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    if (rank == 0)
        printf("marker ok rounds=%d\n", round);
    return MPI_Finalize();
}
