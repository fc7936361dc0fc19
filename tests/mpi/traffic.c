/* traffic ROUNDS: exchanges data until the file ROUNDS is removed. */
#include "rounds.h"

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: traffic ROUNDS\n");
        return EXIT_FAILURE;
    }
    struct job job = job_start("traffic");

    rounds_run(&job, argv[1]);
    return job_finish(&job);
}
