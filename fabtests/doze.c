/* Preloaded by `run --doze`. A thread whose polls keep finding nothing waits up to 1 ms in the next
 * one, so that two programs that spin for each other don't each need a core. */
#define _GNU_SOURCE
#include <poll.h>
#include <stddef.h>
#include <sys/epoll.h>

enum { EMPTY_POLLS = 16, DOZE_MS = 1 };

static __thread int empty_polls;

static int effective_timeout(int timeout_ms)
{
    return timeout_ms == 0 && empty_polls >= EMPTY_POLLS ? DOZE_MS : timeout_ms;
}

static int counted(int ready)
{
    empty_polls = ready == 0 && empty_polls < EMPTY_POLLS ? empty_polls + 1 : 0;
    return ready;
}

int epoll_wait(int epoll, struct epoll_event *events, int count, int timeout_ms)
{
    return counted(epoll_pwait(epoll, events, count, effective_timeout(timeout_ms), NULL));
}

int poll(struct pollfd *fds, nfds_t count, int timeout_ms)
{
    int ms = effective_timeout(timeout_ms);
    struct timespec timeout = {ms / 1000, ms % 1000 * 1000000L};

    return counted(ppoll(fds, count, ms < 0 ? NULL : &timeout, NULL));
}
