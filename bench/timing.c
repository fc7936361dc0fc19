/*
 * Ping-pong latency and streaming bandwidth between two processes.
 *
 * Prints `latency SIZE MICROSECONDS` (one way) and `bandwidth SIZE MEGABYTES_PER_SECOND`.
 */
#include "channel.h"
#include "common/util.h"

#include <sched.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WARM_UP_MS = 15, MEASURE_MS = 80, POLLS_BEFORE_YIELD = 256, TIME_LIMIT_S = 60 };

static const size_t SIZES[] = {8, 64, 512, 4 << 10, 32 << 10, 256 << 10, 1 << 20, MAX_SIZE};

/* One round: the leader sends a burst and the follower replies once. */
struct pattern {
    size_t size;
    unsigned burst;
    size_t reply_size;
};

/* Yields now and then, in case both processes share a core. */
static void poll_politely(struct channel *channel)
{
    static unsigned idle_polls;

    if (channel_poll(channel))
        idle_polls = 0;
    else if (++idle_polls % POLLS_BEFORE_YIELD == 0)
        sched_yield();
}

static void drain(struct channel *channel, const struct lane *lane)
{
    while (lane->pending)
        poll_politely(channel);
}

static void send_all(struct channel *channel, size_t size, unsigned count)
{
    for (unsigned i = 0; i < count; i++)
        while (!channel_try_send(channel, size))
            poll_politely(channel);
    drain(channel, &channel->out);
}

/* A message's first byte says whether another round follows. */
static void lead_round(struct channel *channel, struct pattern pattern, bool more)
{
    channel->out.buffer.data[0] = more;
    channel_receive(channel, pattern.reply_size);
    send_all(channel, pattern.size, pattern.burst);
    drain(channel, &channel->in);
}

/* Returns the mean time of a round, in microseconds. */
static double lead_for(struct channel *channel, struct pattern pattern, double ms)
{
    double start = now_ms(), elapsed;
    unsigned rounds = 0;

    do {
        lead_round(channel, pattern, true);
        rounds++;
    } while ((elapsed = now_ms() - start) < ms);
    return elapsed * 1e3 / rounds;
}

static double lead(struct channel *channel, struct pattern pattern)
{
    lead_for(channel, pattern, WARM_UP_MS);
    double round_us = lead_for(channel, pattern, MEASURE_MS);
    lead_round(channel, pattern, false);
    return round_us;
}

static void receive_burst(struct channel *channel, struct pattern pattern)
{
    for (unsigned i = 0; i < pattern.burst; i++)
        channel_receive(channel, pattern.size);
}

static void follow(struct channel *channel, struct pattern pattern)
{
    receive_burst(channel, pattern);
    for (bool more = true; more;) {
        drain(channel, &channel->in);
        more = channel->in.buffer.data[0];
        if (more)
            receive_burst(channel, pattern);
        send_all(channel, pattern.reply_size, 1);
    }
}

static void measure(struct channel *channel, size_t size, bool leader)
{
    struct pattern ping_pong = {size, 1, size};
    struct pattern stream = {size, MAX_IN_FLIGHT, 1};

    if (leader) {
        printf("latency %zu %f\n", size, lead(channel, ping_pong) / 2);
        printf("bandwidth %zu %f\n", size, (double)size * stream.burst / lead(channel, stream));
    } else {
        follow(channel, ping_pong);
        follow(channel, stream);
    }
}

/* Also a barrier. */
static struct address swap_addresses(int socket, struct address address)
{
    EXPECT(write(socket, &address, sizeof(address)) == sizeof(address));
    EXPECT(read(socket, &address, sizeof(address)) == sizeof(address));
    return address;
}

static void run(const struct options *options, int socket, bool leader)
{
    struct channel channel;

    alarm(TIME_LIMIT_S);
    struct address own = channel_open(&channel, options);
    struct address other = swap_addresses(socket, own);
    channel_join(&channel, &other, leader);
    while (channel_connecting(&channel))
        sched_yield();

    for (size_t i = 0; i < COUNT(SIZES); i++)
        measure(&channel, SIZES[i], leader);
    swap_addresses(socket, own);
    channel_close(&channel);
}

int main(int argc, char **argv)
{
    struct options options = options_parse(argc, argv);
    int sockets[2], status;

    EXPECT(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
    pid_t follower = fork();
    EXPECT(follower >= 0);

    bool leader = follower > 0;
    close(sockets[!leader]);
    run(&options, sockets[leader], leader);
    if (leader)
        EXPECT(waitpid(follower, &status, 0) == follower && status == 0);
    return 0;
}
