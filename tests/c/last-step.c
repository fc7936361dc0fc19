/*
 * A library to preload, which kills its own process at step $LAST_STEP of a handshake. The tcp
 * core passes each message to `send`: the moments before and after each are the steps, from 1.
 */
#define _GNU_SOURCE
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/socket.h>

static void step(void)
{
    static atomic_int steps;
    const char *last = getenv("LAST_STEP");

    if (last && ++steps == atoi(last))
        raise(SIGKILL);
}

ssize_t send(int fd, const void *data, size_t size, int flags)
{
    int domain = AF_UNSPEC;

    getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof(domain)});
    if (domain == AF_INET)
        step();
    ssize_t sent = sendto(fd, data, size, flags, NULL, 0);
    if (domain == AF_INET && sent >= 0)
        step();
    return sent;
}
