/*
 * Blocking on a completion queue. The receiver is asleep before the sender first connects, so the
 * connection request itself has to wake it.
 */
#include "features.h"

#include <malloc.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>

enum { SENDER_DELAY_MS = 100, SEED = 7 };
enum { REOPENINGS = 40, MAX_GROWTH = 32 * 1024 };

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

/* Opens a pair in which the queue of `b` is in the set that this gives. */
static struct fid_wait *open_with_wait_set(struct pair *pair, struct options options)
{
    struct stack *stack = &pair->b.stack;
    struct fid_wait *set;

    pair_open(pair, options, hints_for(options, FI_EP_RDM, FI_MSG), FI_WAIT_NONE);
    OFFERED(fi_wait_open, stack->fabric, &(struct fi_wait_attr){.wait_obj = FI_WAIT_FD}, &set);

    struct fi_cq_attr attr = stack_cq_attr(stack, FI_WAIT_SET);
    attr.wait_set = set;
    CLOSE(stack->cq);
    OFFERED(fi_cq_open, stack->domain, &attr, &stack->cq, NULL);
    return set;
}

void case_wait_set(struct options options)
{
    struct pair pair;
    struct fid_wait *set = open_with_wait_set(&pair, options);

    pair_enable(&pair);
    receive_asleep(&pair, block_in_wait_set, set);

    pair_close_endpoints(&pair);
    CLOSE(pair.b.stack.cq);
    CLOSE(set);
    pair_close(&pair);
}

/* An enabled endpoint on the side's queue, and on `counter` unless that is null. */
static struct fid_ep *open_endpoint(struct side *side, const char *key, struct fid_cntr *counter)
{
    struct fi_info *info = fi_dupinfo(side->stack.info);

    if (key) {
        info->ep_attr->auth_key_size = strlen(key);
        info->ep_attr->auth_key = duplicate(key, strlen(key));
    }
    struct fid_ep *ep = stack_endpoint(&side->stack, info);
    fi_freeinfo(info);
    if (counter)
        MUST(fi_ep_bind, ep, &counter->fid, FI_RECV);
    MUST(fi_enable, ep);
    return ep;
}

/* Opens and closes endpoints, every other one with a key of its own. */
static void reopen(struct side *side, struct fid_cntr *counter)
{
    for (int i = 0; i < REOPENINGS; i++) {
        struct fid_ep *ep = open_endpoint(side, i % 2 ? "another" : NULL, counter);

        CLOSE(ep);
    }
}

/*
 * An endpoint is woken although others on its queue have closed. Then it closes too, and so the
 * second round begins with no endpoint left. Leaves both sides without one.
 */
static void receive_after_closes(struct pair *pair, struct fid_cntr *counter, sleeper *block,
                                 void *argument)
{
    struct side *side = &pair->b;

    for (int round = 0; round < 2; round++) {
        side->ep = open_endpoint(side, NULL, counter);
        reopen(side, counter);
        pair_enable(pair);
        receive_asleep(pair, block, argument);
        pair_close_endpoints(pair);
        reopen(side, counter);
    }
}

void case_reopen_sread(struct options options)
{
    struct pair pair;
    struct fi_cq_tagged_entry entry;

    pair_open(&pair, options, hints_for(options, FI_EP_RDM, FI_MSG), FI_WAIT_FD);
    receive_after_closes(&pair, NULL, block_in_sread, NULL);
    EXPECT(fi_cq_sread(pair.b.stack.cq, &entry, 1, NULL, 20) == -FI_EAGAIN);

    int descriptors = count_descriptors();
    size_t heap = mallinfo2().uordblks;
    for (int i = 0; i < 10; i++)
        reopen(&pair.b, NULL);
    /* A provider's thread may still be closing the last endpoint's. */
    EXPECT(count_descriptors() < descriptors + REOPENINGS);
    EXPECT(mallinfo2().uordblks < heap + MAX_GROWTH);
    pair_close(&pair);
}

static void block_in_counter(struct side *side, void *counter)
{
    (void)side;
    MUST(fi_cntr_wait, counter, 1, -1);
    MUST(fi_cntr_set, counter, 0);
}

void case_reopen_counter(struct options options)
{
    struct pair pair;
    struct fi_cntr_attr attr = {.events = FI_CNTR_EVENTS_COMP, .wait_obj = FI_WAIT_UNSPEC};
    struct fid_cntr *counter;

    pair_open(&pair, options, hints_for(options, FI_EP_RDM, FI_MSG), FI_WAIT_NONE);
    MUST(fi_cntr_open, pair.b.stack.domain, &attr, &counter, NULL);
    receive_after_closes(&pair, counter, block_in_counter, counter);
    EXPECT(fi_cntr_wait(counter, 1, 20) == -FI_ETIMEDOUT);
    CLOSE(counter);
    pair_close(&pair);
}

void case_reopen_poll_list(struct options options)
{
    struct pair pair;
    struct stack *stack = &pair.b.stack;
    struct pollfd entry;
    struct fi_wait_pollfd list = {.fd = &entry};
    enum fi_wait_obj kind;

    pair_open(&pair, options, hints_for(options, FI_EP_RDM, FI_MSG), FI_WAIT_NONE);
    struct fi_cq_attr attr = stack_cq_attr(stack, FI_WAIT_POLLFD);
    CLOSE(stack->cq);
    MUST(fi_cq_open, stack->domain, &attr, &stack->cq, NULL);
    MUST(fi_control, &stack->cq->fid, FI_GETWAITOBJ, &kind);
    EXPECT(kind == FI_WAIT_POLLFD);
    EXPECT(fi_control(&stack->cq->fid, FI_GETWAIT, &list) == -FI_ETOOSMALL && list.nfds == 1);
    MUST(fi_control, &stack->cq->fid, FI_GETWAIT, &list);
    receive_after_closes(&pair, NULL, block_in_poll, &entry.fd);
    pair_close(&pair);
}

void case_reopen_wait_set(struct options options)
{
    struct pair pair;
    struct fid_wait *set = open_with_wait_set(&pair, options);

    receive_after_closes(&pair, NULL, block_in_wait_set, set);
    CLOSE(pair.b.stack.cq);
    EXPECT(fi_wait(set, 20) == -FI_ETIMEDOUT);
    CLOSE(set);
    pair_close(&pair);
}
