/* Closing, exiting and forking, mostly with a handshake in flight. */
#include "stress.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WARM_UP_CYCLES = 5, CHILD_LIMIT_S = 30 };

/* Starts a connection from `a` to `b`. Nothing but the provider's threads moves it on. */
static void pair_begin(struct pair *pair, struct options options)
{
    if (options.type == FI_EP_MSG) {
        pair_listen(pair, options, FI_MSG, FI_WAIT_NONE);
        pair_dial(pair, NULL, 0);
    } else {
        pair_start(pair, options, FI_EP_RDM, FI_MSG);
        EXPECT(fi_inject(pair->a.ep, "", 1, pair->a.other) == -FI_EAGAIN);
    }
}

/* From nothing to a few ms, so that each stage of a handshake gets its turn. */
static void pause_for(unsigned round)
{
    sleep_ms(round % 16 * (round % 16) * 0.02);
}

/* Closes the caller first, or the listener, at ever later moments. */
void case_close_knocking(struct options options)
{
    int descriptors = 0;

    for (unsigned round = 0; round < operand(options); round++) {
        struct pair pair;
        struct side *first = round / 16 % 2 ? &pair.b : &pair.a;

        pair_begin(&pair, options);
        pause_for(round);
        CLOSE(first->ep);
        CLOSE(first->stack.pep);
        pair_close(&pair);
        if (round == 0)
            descriptors = count_entries("/proc/self/fd");
    }
    printf("closed descriptors=%d\n", count_entries("/proc/self/fd") - descriptors);
}

/* Leaves everything open. The operand is a round, which sets the moment. */
void case_exit(struct options options)
{
    static struct pair pair;

    pair_begin(&pair, options);
    pause_for(operand(options));
    exit(EXIT_SUCCESS);
}

/* A child that exits once `release` is closed, running every handler and destructor. */
static pid_t fork_child(int release[2])
{
    pid_t child = fork();

    EXPECT(child >= 0);
    if (child)
        return child;
    alarm(CHILD_LIMIT_S);
    close(release[1]);
    EXPECT(read(release[0], &(char){0}, 1) == 0);
    exit(EXIT_SUCCESS);
}

static void reap_child(pid_t child, int release[2])
{
    int status;

    close(release[0]);
    close(release[1]);
    EXPECT(waitpid(child, &status, 0) == child);
    if (status)
        die("the child ended with status %#x", status);
}

/* The parent's connection comes up, whether the child has left or still holds every socket. */
void case_fork(struct options options)
{
    for (unsigned round = 0; round < operand(options); round++) {
        bool child_stays = round / 16 % 2;
        struct pair pair;
        int release[2];

        EXPECT(pipe(release) == 0);
        pair_begin(&pair, options);
        pause_for(round);
        pid_t child = fork_child(release);
        if (!child_stays)
            reap_child(child, release);

        if (options.type == FI_EP_MSG) {
            struct event request = pair_expect_event(&pair, &pair.b, FI_CONNREQ);

            pair_accept(&pair, &request, NULL, 0);
            pair_await_connected(&pair);
        }
        pair_exchange(&pair, SMALL);
        pair_close(&pair);
        if (child_stays)
            reap_child(child, release);
    }
}

struct holdings {
    long heap, descriptors, threads;
};

static struct holdings after_cycles(struct options options, unsigned count)
{
    while (count--) {
        struct pair pair;

        pair_start(&pair, options, options.type, FI_MSG);
        pair_exchange(&pair, SMALL);
        pair_close(&pair);
    }
    /* A thread stays listed for a moment after it has been joined. */
    sleep_ms(100);

    struct mallinfo2 heap = mallinfo2();
    return (struct holdings){(long)(heap.uordblks + heap.hblkhd), count_entries("/proc/self/fd"),
                             count_entries("/proc/self/task")};
}

/* Opens everything from the fabric down, connects, and closes it all. Prints what has grown. */
void case_cycles(struct options options)
{
    struct holdings before = after_cycles(options, WARM_UP_CYCLES);
    struct holdings after = after_cycles(options, operand(options));

    printf("grew heap=%ld descriptors=%ld threads=%ld\n", after.heap - before.heap,
           after.descriptors - before.descriptors, after.threads - before.threads);
}
