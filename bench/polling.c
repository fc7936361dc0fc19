/*
 * Polls connected endpoints that have nothing to report, for callgrind to count.
 *
 * Usage: bench-polling COUNT [OPTION...]
 *
 * Under authkey the COUNT endpoints each have their own key, and share one domain and one queue. On
 * a bare stack each has its own domain and queue. A sweep reads every queue once. Each batch ends
 * with a dump labelled `COUNT SWEEPS`, which covers every thread of the process. Prints the version
 * of the running libfabric.
 */
#include "channel.h"
#include "clock.h"
#include "common/queues.h"
#include "common/util.h"

#include <rdma/fi_errno.h>
#include <stdio.h>
#include <string.h>
#include <valgrind/callgrind.h>

/* `NATIVE_NS` is roughly what polling one endpoint takes without valgrind. */
enum { MAX_LINKS = 8, BATCHES = 5, POLLS_PER_BATCH = 40000, NATIVE_NS = 1000 };

struct end {
    struct stack *stack;
    struct fid_ep *ep;
    fi_addr_t other;
    struct operation receive;
};

/* Only the near end is polled while instructions are counted. */
struct link {
    struct end near;
    struct end far;
};

static struct stack *open_stack(struct stack *stack, const struct options *options)
{
    struct fi_info *hints = options_hints(options, FI_MSG);
    struct fi_info *info;

    must("fi_getinfo", options_getinfo(options, hints, &info));
    fi_freeinfo(hints);
    stack_open(stack, info, FI_WAIT_NONE);
    return stack;
}

static void open_rdm(struct end *end)
{
    end->ep = stack_endpoint(end->stack, end->stack->info);
    MUST(fi_enable, end->ep);
}

static void join_rdm(struct link *link)
{
    open_rdm(&link->near);
    open_rdm(&link->far);

    struct address near = address_of(&link->near.ep->fid);
    struct address far = address_of(&link->far.ep->fid);
    link->near.other = stack_insert(link->near.stack, &far);
    link->far.other = stack_insert(link->far.stack, &near);
}

/* Takes one event, if there is one, and tells whether it was FI_CONNECTED. */
static bool becomes_connected(struct end *end)
{
    struct event event;

    if (!event_read(end->stack->eq, &event))
        return false;
    must("event", -event.error);
    if (event.type == FI_CONNREQ) {
        end->ep = stack_endpoint(end->stack, event.info);
        MUST(fi_enable, end->ep);
        MUST(fi_accept, end->ep, NULL, 0);
        fi_freeinfo(event.info);
    }
    return event.type == FI_CONNECTED;
}

static void join_msg(struct link *link)
{
    struct address far = stack_listen(link->far.stack);

    link->near.ep = stack_endpoint_to(link->near.stack, &far);
    MUST(fi_enable, link->near.ep);
    MUST(fi_connect, link->near.ep, &far, NULL, 0);
    for (int connected = 0; connected < 2;)
        connected += becomes_connected(&link->near) + becomes_connected(&link->far);
}

static void progress(struct end *end)
{
    struct completion completion;
    int result = completion_read(end->stack->cq, &completion);

    if (result == -FI_EAGAIN)
        return;
    must("fi_cq_read", result);
    must("completion", -completion.error);
    completion_deliver(&completion);
}

/* Messages are empty, so they need no memory. */
static void post_receive(struct end *end)
{
    end->receive.done = false;
    MUST(fi_recv, end->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, &end->receive);
}

/* Completes the receive that is posted at `to`. */
static void deliver(struct end *from, struct end *to)
{
    for (ssize_t result = -FI_EAGAIN; !to->receive.done; progress(from), progress(to)) {
        if (result == -FI_EAGAIN)
            result = fi_inject(from->ep, NULL, 0, from->other);
        if (result != -FI_EAGAIN)
            must("fi_inject", result);
    }
}

/* Leaves the link connected, with a receive posted at its near end. */
static void establish(struct link *link)
{
    if (link->near.stack->av)
        join_rdm(link);
    else
        join_msg(link);
    /* An RDM pair connects on its first message. */
    post_receive(&link->far);
    deliver(&link->near, &link->far);
    post_receive(&link->near);
}

static void batch(const struct stack *polled, unsigned queues, unsigned count)
{
    struct fi_cq_tagged_entry entry;

    for (unsigned sweep = 0; sweep < POLLS_PER_BATCH / count; sweep++) {
        for (unsigned i = 0; i < queues; i++)
            EXPECT(fi_cq_read(polled[i].cq, &entry, 1) == -FI_EAGAIN);
        simulated_ns += count * NATIVE_NS;
    }
}

static void measure(const struct stack *polled, unsigned queues, unsigned count)
{
    char label[64];

    snprintf(label, sizeof(label), "%u %u", count, POLLS_PER_BATCH / count);
    CALLGRIND_START_INSTRUMENTATION;
    simulated_ns = (int64_t)(now_ms() * 1e6);
    batch(polled, queues, count);
    for (int i = 0; i < BATCHES; i++) {
        CALLGRIND_ZERO_STATS;
        batch(polled, queues, count);
        CALLGRIND_DUMP_STATS_AT(label);
    }
    simulated_ns = 0;
    CALLGRIND_STOP_INSTRUMENTATION;
}

int main(int argc, char **argv)
{
    static struct stack near[MAX_LINKS], far[MAX_LINKS];
    static struct link links[MAX_LINKS];
    struct options options = options_parse(argc, argv);

    EXPECT(options.provider && options.operand_count == 1);
    uint64_t count = parse_number(options.operands[0]);
    EXPECT(1 <= count && count <= MAX_LINKS);
    bool keyed = strcmp(options.provider, "authkey") == 0;
    unsigned queues = keyed ? 1 : count;

    start_idle_thread_if_asked();
    for (unsigned i = 0; i < count; i++) {
        struct link *link = &links[i];
        char key[32];

        link->near.stack = i < queues ? open_stack(&near[i], &options) : &near[0];
        link->far.stack = open_stack(&far[i], &options);
        snprintf(key, sizeof(key), "key %u", i);
        set_ep_key(link->near.stack->info, keyed ? key : NULL);
        set_ep_key(link->far.stack->info, keyed ? key : NULL);
        establish(link);
    }

    measure(near, queues, count);

    /* Shows that the reads which were counted serve every endpoint. */
    for (unsigned i = 0; i < count; i++)
        deliver(&links[i].far, &links[i].near);

    for (unsigned i = 0; i < count; i++) {
        CLOSE(links[i].near.ep);
        CLOSE(links[i].far.ep);
        stack_close(&far[i]);
    }
    for (unsigned i = 0; i < queues; i++)
        stack_close(&near[i]);
    printf("%u.%u\n", FI_MAJOR(fi_version()), FI_MINOR(fi_version()));
    return 0;
}
