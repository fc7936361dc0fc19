/*
 * join accept|connect PORT ROUNDS: two separately started jobs meet, and all their ranks exchange
 * data. The one that accepts writes its port's name to the file PORT. rounds.h describes ROUNDS.
 */
#include "rounds.h"
#include "sides.h"

#include <string.h>

static void port_file(const char *path, const char *mode, char *port)
{
    FILE *file = fopen(path, mode);

    if (!file || (*mode == 'w' ? fprintf(file, "%s\n", port) < 0
                               : !fgets(port, MPI_MAX_PORT_NAME, file)) || fclose(file)) {
        perror(path);
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    }
    port[strcspn(port, "\n")] = '\0';
}

int main(int argc, char **argv)
{
    if (argc != 4) {
        fprintf(stderr, "usage: join accept|connect PORT ROUNDS\n");
        return EXIT_FAILURE;
    }
    struct job job = job_start("join");
    int connects = strcmp(argv[1], "connect") == 0;
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm sides;

    if (job.rank == 0 && !connects)
        MPI_Open_port(MPI_INFO_NULL, port);
    if (job.rank == 0)
        port_file(argv[2], connects ? "r" : "w", port);
    if (connects)
        MPI_Comm_connect(port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &sides);
    else
        MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &sides);
    if (job.rank == 0 && !connects)
        MPI_Close_port(port);

    sides_merge(&job, sides, connects);
    rounds_run(&job, argv[3]);
    return sides_finish(&job, sides);
}
