/*
 * Blocking on a completion queue. The receiver is asleep before the sender first connects, so the
 * connection request itself has to wake it.
 */
#include "features.h"

#include <poll.h>
#include <pthread.h>

enum { SENDER_DELAY_MS = 100, SEED = 7 };

/* Blocks until the side's queue may have something new. */
typedef void sleeper(struct side *side, void *argument);

static void *send_late(void *argument)
{
    struct side *side = argument;
    struct buffer out = buffer_open(&side->stack, SMALL, ACCESS_LOCAL);
    struct operation send = {0};
    ssize_t result;

    pattern_fill(out.data, SMALL, SEED);
    sleep_ms(SENDER_DELAY_MS);
    while ((result = fi_send(side->ep, out.data, SMALL, out.desc, side->other, &send)) ==
           -FI_EAGAIN) {
        side_progress(side);
        sleep_ms(1);
    }
    must("fi_send", result);
    while (!send.done)
        side_progress(side);
    must("completion", -send.result.error);
    buffer_close(&out);
    return NULL;
}

static void receive_asleep(struct pair *pair, sleeper *block, void *argument)
{
    struct side *side = &pair->b;
    struct buffer in = buffer_open(&side->stack, SMALL, ACCESS_LOCAL);
    struct operation receive = {0};
    pthread_t sender;

    MUST(fi_recv, side->ep, in.data, SMALL, in.desc, FI_ADDR_UNSPEC, &receive);
    EXPECT(pthread_create(&sender, NULL, send_late, &pair->a) == 0);
    while (!receive.done) {
        block(side, argument);
        side_progress(side);
    }
    EXPECT(pthread_join(sender, NULL) == 0);
    EXPECT(pair_await(pair, &receive).len == SMALL);
    pattern_check(in.data, SMALL, SEED);
    buffer_close(&in);
}

static void block_in_sread(struct side *side, void *unused)
{
    struct completion completion = {0};

    (void)unused;
    EXPECT(MUST(fi_cq_sread, side->stack.cq, &completion.entry, 1, NULL, -1) == 1);
    completion_deliver(&completion);
}

void case_cq_sread(struct options options)
{
    struct pair pair;
    struct fi_cq_tagged_entry entry;

    pair_open(&pair, options, hints_for(options, FI_EP_RDM, FI_MSG), FI_WAIT_FD);
    pair_enable(&pair);
    EXPECT(fi_cq_sread(pair.b.stack.cq, &entry, 1, NULL, 20) == -FI_EAGAIN);
    receive_asleep(&pair, block_in_sread, NULL);
    pair_close(&pair);
}

static void block_in_poll(struct side *side, void *fd)
{
    struct fid *queue = &side->stack.cq->fid;
    int result = fi_trywait(side->stack.fabric, &queue, 1);

    if (result == -FI_EAGAIN)
        return;
    must("fi_trywait", result);
    EXPECT(poll(&(struct pollfd){.fd = *(int *)fd, .events = POLLIN}, 1, -1) == 1);
}

void case_cq_wait_fd(struct options options)
{
    struct pair pair;
    int fd;

    pair_open(&pair, options, hints_for(options, FI_EP_RDM, FI_MSG), FI_WAIT_FD);
    pair_enable(&pair);
    OFFERED(fi_control, &pair.b.stack.cq->fid, FI_GETWAIT, &fd);
    receive_asleep(&pair, block_in_poll, &fd);
    pair_close(&pair);
}

static void block_in_wait_set(struct side *side, void *set)
{
    (void)side;
    MUST(fi_wait, set, -1);
}

void case_wait_set(struct options options)
{
    struct pair pair;
    struct stack *stack = &pair.b.stack;
    struct fid_wait *set;

    pair_open(&pair, options, hints_for(options, FI_EP_RDM, FI_MSG), FI_WAIT_NONE);
    OFFERED(fi_wait_open, stack->fabric, &(struct fi_wait_attr){.wait_obj = FI_WAIT_FD}, &set);

    struct fi_cq_attr attr = stack_cq_attr(stack, FI_WAIT_SET);
    attr.wait_set = set;
    CLOSE(stack->cq);
    OFFERED(fi_cq_open, stack->domain, &attr, &stack->cq, NULL);
    pair_enable(&pair);
    receive_asleep(&pair, block_in_wait_set, set);

    pair_close_endpoints(&pair);
    CLOSE(stack->cq);
    CLOSE(set);
    pair_close(&pair);
}
