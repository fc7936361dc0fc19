/*
 * join accept|connect PORT ROUNDS: two separately started jobs meet, and all their ranks exchange
 * data. The one that accepts writes its port's name to the file PORT. rounds.h describes ROUNDS.
 */
#include "rounds.h"
#include "sides.h"

#include <string.h>
#include <time.h>

static void port_write(const char *path, const char *port)
{
    FILE *file = fopen(path, "w");

    if (!file || fprintf(file, "%s\n", port) < 0 || fclose(file)) {
        perror(path);
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    }
}

/* Waits until the file holds a whole line. */
static void port_read(const char *path, char *port)
{
    for (;; nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL)) {
        FILE *file = fopen(path, "r");
        char *end = file && fgets(port, MPI_MAX_PORT_NAME, file) ? strchr(port, '\n') : NULL;

        if (file)
            fclose(file);
        if (end) {
            *end = '\0';
            return;
        }
    }
}

/* The job that connects sends first, so that a denial is its error and not the other's. */
static void greet(const struct job *job, MPI_Comm sides, int connects)
{
    if (job->rank == 0 && connects)
        MPI_Ssend(NULL, 0, MPI_BYTE, 0, 0, sides);
    else if (job->rank == 0)
        MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, sides, MPI_STATUS_IGNORE);
    MPI_Barrier(job->comm);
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

    if (job.rank == 0 && connects) {
        port_read(argv[2], port);
    } else if (job.rank == 0) {
        MPI_Open_port(MPI_INFO_NULL, port);
        port_write(argv[2], port);
    }
    if (connects)
        MPI_Comm_connect(port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &sides);
    else
        MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &sides);
    if (job.rank == 0 && !connects)
        MPI_Close_port(port);

    greet(&job, sides, connects);
    sides_merge(&job, sides, connects);
    rounds_run(&job, argv[3]);
    return sides_finish(&job, sides);
}
