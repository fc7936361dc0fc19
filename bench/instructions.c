/*
 * Ping-pong between two endpoints on one thread, for callgrind to count.
 *
 * Set-up and warm-up aren't counted. Each batch ends with a dump labelled `SIZE MESSAGES`, which
 * covers every thread of the process. Prints the version of the running libfabric.
 */
#include "channel.h"
#include "clock.h"
#include "common/util.h"

#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

enum { BATCHES = 5, SOCKET_BUFFER = 200 * 1024, DESCRIPTORS = 256 };

/* `native_ns` is roughly what one message takes over loopback without valgrind. */
static const struct workload {
    size_t size;
    unsigned messages;
    int64_t native_ns;
} WORKLOADS[] = {
    {8, 4000, 10000},
    {1024 * 1024, 200, 250000},
};

/*
 * The kernel tunes TCP buffers by timing, and their size decides how many calls a large message
 * takes. Setting them turns the tuning off. Descriptors that aren't sockets just refuse.
 */
static void fix_socket_buffers(void)
{
    static const int bytes = SOCKET_BUFFER;

    for (int fd = STDERR_FILENO + 1; fd < DESCRIPTORS; fd++) {
        setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof(bytes));
        setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &bytes, sizeof(bytes));
    }
}

static void transfer(struct channel *from, struct channel *to, size_t size)
{
    channel_receive(to, size);
    while (!channel_try_send(from, size)) {
        channel_poll(from);
        channel_poll(to);
    }
    while (from->out.pending || to->in.pending) {
        if (from->out.pending)
            channel_poll(from);
        if (to->in.pending)
            channel_poll(to);
    }
}

static void batch(struct channel *ends, const struct workload *workload)
{
    for (unsigned i = 0; i < workload->messages; i++) {
        transfer(&ends[i % 2], &ends[1 - i % 2], workload->size);
        simulated_ns += workload->native_ns;
    }
}

static void measure(struct channel *ends, const struct workload *workload)
{
    char label[64];

    snprintf(label, sizeof(label), "%zu %u", workload->size, workload->messages);
    batch(ends, workload);
    for (int i = 0; i < BATCHES; i++) {
        CALLGRIND_ZERO_STATS;
        batch(ends, workload);
        CALLGRIND_DUMP_STATS_AT(label);
    }
}

int main(int argc, char **argv)
{
    struct options options = options_parse(argc, argv);
    struct channel ends[2];
    struct address first = channel_open(&ends[0], &options);
    struct address second = channel_open(&ends[1], &options);

    channel_join(&ends[0], &second, true);
    channel_join(&ends[1], &first, false);
    while (!ends[0].connected || !ends[1].connected) {
        channel_connecting(&ends[0]);
        channel_connecting(&ends[1]);
    }
    /* An RDM pair connects on its first message, which needs the real clock. */
    transfer(&ends[0], &ends[1], 1);
    transfer(&ends[1], &ends[0], 1);
    fix_socket_buffers();

    CALLGRIND_START_INSTRUMENTATION;
    simulated_ns = (int64_t)(now_ms() * 1e6);
    for (size_t i = 0; i < COUNT(WORKLOADS); i++)
        measure(ends, &WORKLOADS[i]);
    simulated_ns = 0;
    CALLGRIND_STOP_INSTRUMENTATION;

    channel_close(&ends[0]);
    channel_close(&ends[1]);
    printf("%u.%u\n", FI_MAJOR(fi_version()), FI_MINOR(fi_version()));
    return 0;
}
