/*
 * What connections cost, between two processes. It prints `METRIC VALUE` lines.
 *
 * RDM: milliseconds from the first try to send to a new endpoint until that has the message.
 * MSG: milliseconds from fi_connect to FI_CONNECTED as connections pile up, then memory and idle time.
 * The first connection is never timed: it may include the nodes' handshake.
 */
#include "channel.h"

#include "common/queues.h"
#include "common/util.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { NEW_PEERS = 40, FEW = 200, MANY = 2000, WINDOW = 100, IDLE_MS = 2000, SETTLE_MS = 1200 };

/* To the other process. */
static int wire;

static void send_control(const void *data, size_t size)
{
    EXPECT(write(wire, data, size) == (ssize_t)size);
}

static bool receive_control(void *data, size_t size, int flags)
{
    return recv(wire, data, size, flags) == (ssize_t)size;
}

/* Polls as an MPI rank does that shares its core. */
static void spin(struct channel *channel)
{
    if (!channel_poll(channel))
        sched_yield();
}

static void be_new_peers(const struct options *options)
{
    for (int peer = 0; peer <= NEW_PEERS; peer++) {
        struct channel channel;
        struct address address = channel_open(&channel, options);
        double arrived;
        char done;

        channel_receive(&channel, 8);
        send_control(&address, sizeof(address));
        while (channel.in.pending)
            spin(&channel);
        arrived = now_ms();
        send_control(&arrived, sizeof(arrived));
        while (!receive_control(&done, 1, MSG_DONTWAIT))
            spin(&channel);
        channel_close(&channel);
    }
}

static void greet_new_peers(const struct options *options)
{
    struct channel channel;

    channel_open(&channel, options);
    for (int peer = 0; peer <= NEW_PEERS; peer++) {
        struct address address;
        double began, arrived;

        EXPECT(receive_control(&address, sizeof(address), 0));
        channel_join(&channel, &address, true);
        /* rxm looks for requests every 10 ms, so the samples are spread evenly over that period. */
        for (double until = now_ms() + 20 + 10.0 * peer / NEW_PEERS; now_ms() < until;)
            spin(&channel);
        began = now_ms();
        while (!channel_try_send(&channel, 8))
            spin(&channel);
        while (!receive_control(&arrived, sizeof(arrived), MSG_DONTWAIT))
            spin(&channel);
        while (channel.out.pending)
            spin(&channel);
        send_control("", 1);
        if (peer)
            printf("first %f\n", arrived - began);
    }
    channel_close(&channel);
}

static double resident_kib(void)
{
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    double kib;

    EXPECT(file && fscanf(file, "%*[^\n] Rss: %lf", &kib) == 1);
    fclose(file);
    return kib;
}

static double processor_us(pid_t process)
{
    clockid_t clock;
    struct timespec time;

    EXPECT(clock_getcpuclockid(process, &clock) == 0 && clock_gettime(clock, &time) == 0);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

/* That of the launcher and of its first child, which under `authkey run` is the agent. */
static double launcher_us(pid_t launcher)
{
    char path[64];
    int child;

    snprintf(path, sizeof(path), "/proc/%d/task/%d/children", launcher, launcher);
    FILE *file = fopen(path, "r");

    EXPECT(file && fscanf(file, "%d", &child) == 1);
    fclose(file);
    return processor_us(launcher) + processor_us(child);
}

/* Microseconds a second that this process's other threads, and its launcher, run while it sleeps. */
static void report_idling(pid_t launcher)
{
    struct timespec own[2];
    double ours, theirs;

    sleep_ms(SETTLE_MS);
    theirs = launcher_us(launcher);
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &own[0]);
    ours = processor_us(0);
    sleep_ms(IDLE_MS);
    ours = processor_us(0) - ours;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &own[1]);
    ours -= (own[1].tv_sec - own[0].tv_sec) * 1e6 + (own[1].tv_nsec - own[0].tv_nsec) / 1e3;
    printf("idle %f\nidle_launcher %f\n", (ours > 0 ? ours : 0) * 1000 / IDLE_MS,
           (launcher_us(launcher) - theirs) * 1000 / IDLE_MS);
}

/* Sleeps until one more connection is up, accepting if asked to. */
static void await_connection(struct stack *stack)
{
    for (uint32_t type = FI_CONNREQ; type != FI_CONNECTED;) {
        struct fi_eq_cm_entry entry;
        struct fid_ep *ep;

        MUST(fi_eq_sread, stack->eq, &type, &entry, sizeof(entry), 30000, 0);
        if (type != FI_CONNREQ)
            continue;
        ep = stack_endpoint(stack, entry.info);
        MUST(fi_enable, ep);
        MUST(fi_accept, ep, NULL, 0);
        fi_freeinfo(entry.info);
    }
}

static void pile_up(const struct options *options, bool caller, pid_t launcher)
{
    struct fi_info *info;
    struct stack stack;
    struct address address;
    double at_few = 0;

    start_idle_thread_if_asked();
    must("fi_getinfo", options_getinfo(options, options_hints(options, FI_MSG), &info));
    stack_open(&stack, info, FI_WAIT_UNSPEC);
    address = stack_listen(&stack);
    if (caller)
        EXPECT(receive_control(&address, sizeof(address), 0));
    else
        send_control(&address, sizeof(address));

    for (int count = 1; count <= MANY; count++) {
        struct fid_ep *ep = caller ? stack_endpoint_to(&stack, &address) : NULL;
        double began = now_ms();

        if (caller) {
            MUST(fi_enable, ep);
            MUST(fi_connect, ep, &address, NULL, 0);
        }
        await_connection(&stack);
        if (caller && count > MANY - WINDOW)
            printf("connect_many %f\n", now_ms() - began);
        else if (caller && count > FEW - WINDOW && count <= FEW)
            printf("connect %f\n", now_ms() - began);
        if (count == 1)
            printf("memory %f\n", resident_kib());
        if (count == FEW)
            at_few = resident_kib();
    }
    printf("memory_each_%s %f\n", caller ? "caller" : "listener",
           (resident_kib() - at_few) * 1024 / (MANY - FEW));
    report_idling(launcher);
    /* Neither hangs up while the other still measures. */
    send_control("", 1);
    EXPECT(receive_control(&(char){0}, 1, 0));
}

int main(int argc, char **argv)
{
    struct options options = options_parse(argc, argv);
    pid_t launcher = getppid(), child;
    struct rlimit files;
    int pair[2], status;

    EXPECT(getrlimit(RLIMIT_NOFILE, &files) == 0);
    files.rlim_cur = 2 * MANY;
    EXPECT(setrlimit(RLIMIT_NOFILE, &files) == 0);
    EXPECT(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair) == 0);
    EXPECT((child = fork()) >= 0);
    wire = pair[!child];
    close(pair[!!child]);
    /* Both write to one file. */
    setvbuf(stdout, NULL, _IOLBF, 0);

    if (options.type == FI_EP_MSG)
        pile_up(&options, child, launcher);
    else if (child)
        greet_new_peers(&options);
    else
        be_new_peers(&options);
    if (child)
        EXPECT(waitpid(child, &status, 0) == child && status == 0);
    return EXIT_SUCCESS;
}
