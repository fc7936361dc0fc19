/* A thread that is blocked on the hub's one queue or counter wakes for a message under any key. */
#include "keyring.h"

#include <poll.h>
#include <pthread.h>
#include <stdio.h>

enum { DELAY_MS = 30 };

/* Blocks until the receive may be done. */
typedef void sleeper(struct hub *hub, void *argument);

static void *send_late(void *argument)
{
    struct end *end = argument;
    struct operation send = {0};
    struct completion completion;

    sleep_ms(DELAY_MS);
    MUST(fi_send, end->ep, end->out.data, SMALL, end->out.desc, end->other, &send);
    while (completion_read(end->stack->cq, &completion) == -FI_EAGAIN)
        sleep_ms(1);
    must("send", -completion.error);
    return NULL;
}

static void receive_asleep(struct hub *hub, sleeper *block, void *argument)
{
    for (struct tenant *tenant = hub->tenants; tenant < hub->tenants + hub->count; tenant++) {
        struct end *end = &tenant->inner;
        struct operation receive = {0};
        struct completion completion;
        pthread_t sender;

        MUST(fi_recv, end->ep, end->in.data, SMALL, end->in.desc, FI_ADDR_UNSPEC, &receive);
        EXPECT(pthread_create(&sender, NULL, send_late, &tenant->outer) == 0);
        while (!receive.done) {
            block(hub, argument);
            if (completion_read(hub->stack.cq, &completion) == 0)
                completion_deliver(&completion);
        }
        EXPECT(pthread_join(sender, NULL) == 0);
        EXPECT(!receive.result.error && receive.result.entry.len == SMALL);
    }
}

static void block_in_sread(struct hub *hub, void *unused)
{
    struct completion completion = {0};
    ssize_t result = fi_cq_sread(hub->stack.cq, &completion.entry, 1, NULL, -1);

    (void)unused;
    if (result != -FI_EAGAIN && must("fi_cq_sread", result) == 1)
        completion_deliver(&completion);
}

static void *signal_late(void *queue)
{
    sleep_ms(DELAY_MS);
    MUST(fi_cq_signal, queue);
    return NULL;
}

static void check_sread(struct options options, enum fi_wait_obj wait)
{
    struct hub hub;
    struct fi_cq_tagged_entry entry;
    pthread_t signaller;

    hub_open(&hub, options, hub_hints(&options), wait);
    hub_fill(&hub);
    hub_exchange(&hub, SMALL);
    receive_asleep(&hub, block_in_sread, NULL);

    EXPECT(fi_cq_sread(hub.stack.cq, &entry, 1, NULL, DELAY_MS) == -FI_EAGAIN);
    EXPECT(pthread_create(&signaller, NULL, signal_late, hub.stack.cq) == 0);
    EXPECT(fi_cq_sread(hub.stack.cq, &entry, 1, NULL, -1) == -FI_EAGAIN);
    EXPECT(pthread_join(signaller, NULL) == 0);
    hub_close(&hub);
}

void case_sread(struct options options)
{
    check_sread(options, FI_WAIT_FD);
    check_sread(options, FI_WAIT_UNSPEC);
}

struct descriptor {
    int fd;
    unsigned sleeps;
};

static void block_in_poll(struct hub *hub, void *argument)
{
    struct descriptor *descriptor = argument;
    struct fid *queue = &hub->stack.cq->fid;
    int result = fi_trywait(hub->stack.fabric, &queue, 1);

    if (result == -FI_EAGAIN)
        return;
    must("fi_trywait", result);
    EXPECT(poll(&(struct pollfd){.fd = descriptor->fd, .events = POLLIN}, 1, -1) == 1);
    descriptor->sleeps++;
}

/* The descriptor is from before the domain had any key. */
void case_wait_fd(struct options options)
{
    struct hub hub;
    struct descriptor descriptor = {0};

    hub_open(&hub, options, hub_hints(&options), FI_WAIT_FD);
    MUST(fi_control, &hub.stack.cq->fid, FI_GETWAIT, &descriptor.fd);
    hub_fill(&hub);
    hub_exchange(&hub, SMALL);
    receive_asleep(&hub, block_in_poll, &descriptor);
    /* It neither always said "try again", nor was always ready. */
    EXPECT(descriptor.sleeps > 0 && descriptor.sleeps < 20 * TENANTS);
    hub_close(&hub);
}

static void block_on_counter(struct hub *hub, void *expected)
{
    MUST(fi_cntr_wait, hub->received, ++*(uint64_t *)expected, -1);
}

static void *await_first_receive(void *counter)
{
    MUST(fi_cntr_wait, counter, 1, -1);
    return NULL;
}

/* The wait begins while the domain has one key, and the message comes under a second. */
static void check_wait_before_second_key(struct options options)
{
    struct hub hub;
    struct fi_info *hints = hub_hints(&options);
    pthread_t waiter;

    hints->domain_attr->threading = FI_THREAD_SAFE;
    hub_open(&hub, options, hints, FI_WAIT_NONE);
    EXPECT(hub_count_receives(&hub, FI_WAIT_UNSPEC));
    hub_add(&hub, NULL);
    EXPECT(pthread_create(&waiter, NULL, await_first_receive, hub.received) == 0);
    sleep_ms(DELAY_MS);

    struct tenant *second = hub_add(&hub, NULL);
    hub_send(&hub, &second->outer, &second->inner, SMALL);
    EXPECT(pthread_join(waiter, NULL) == 0);
    hub_close(&hub);
}

void case_counter_wait(struct options options)
{
    struct hub hub;
    uint64_t expected = TENANTS;

    hub_open(&hub, options, hub_hints(&options), FI_WAIT_NONE);
    if (hub_count_receives(&hub, FI_WAIT_UNSPEC)) {
        hub_fill(&hub);
        hub_exchange(&hub, SMALL);
        receive_asleep(&hub, block_on_counter, &expected);
        EXPECT(fi_cntr_wait(hub.received, expected + 1, DELAY_MS) == -FI_ETIMEDOUT);
        if (!hub_is_rdm(&hub))
            check_wait_before_second_key(options);
    } else {
        puts("not offered");
    }
    hub_close(&hub);
}
