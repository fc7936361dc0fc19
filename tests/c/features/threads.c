/* Automatic progress, and several threads sharing two endpoints. */
#include "features.h"

#include <pthread.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <sched.h>
#include <stdatomic.h>

enum { THREADS = 4, ROUNDS = 50, SETTLE_MS = 200 };

/* Any thread may read any thread's completion. */
struct shared_operation {
    struct fi_context2 context;
    atomic_bool done;
};

struct worker {
    pthread_t thread;
    struct side *from;
    struct side *to;
    unsigned tag;
    struct buffer out;
    struct buffer in;
};

static void reap(struct side *side)
{
    struct completion completion;
    int result = completion_read(side->stack.cq, &completion);

    if (result == -FI_EAGAIN) {
        sched_yield();
        return;
    }
    must("fi_cq_read", result);
    must("completion", -completion.error);
    ((struct shared_operation *)completion.entry.op_context)->done = true;
}

static void *work(void *argument)
{
    struct worker *worker = argument;
    struct buffer *out = &worker->out, *in = &worker->in;

    for (unsigned round = 0; round < ROUNDS; round++) {
        struct shared_operation send = {0}, receive = {0};
        unsigned seed = worker->tag * ROUNDS + round;
        ssize_t result;

        pattern_fill(out->data, SMALL, seed);
        MUST(fi_trecv, worker->to->ep, in->data, SMALL, in->desc, FI_ADDR_UNSPEC, worker->tag, 0,
             &receive);
        while ((result = fi_tsend(worker->from->ep, out->data, SMALL, out->desc,
                                  worker->from->other, worker->tag, &send)) == -FI_EAGAIN)
            reap(worker->from);
        must("fi_tsend", result);
        while (!send.done)
            reap(worker->from);
        while (!receive.done)
            reap(worker->to);
        pattern_check(in->data, SMALL, seed);
    }
    return NULL;
}

static void pair_start_automatic(struct pair *pair, struct options options, uint64_t caps)
{
    struct fi_info *hints = hints_for(options, FI_EP_RDM, caps);

    hints->domain_attr->threading = FI_THREAD_SAFE;
    hints->domain_attr->data_progress = FI_PROGRESS_AUTO;
    pair_open(pair, options, hints, FI_WAIT_NONE);
    pair_enable(pair);
}

/* Nothing calls into `b` here: only its own progress thread can accept and answer. */
void case_auto_progress(struct options options)
{
    struct pair pair;
    struct side *a = &pair.a;
    struct shared_operation read = {0};
    ssize_t result;

    /* Without FI_ATOMIC, rxm's thread serves connections but not data. */
    pair_start_automatic(&pair, options, FI_MSG | FI_RMA | FI_ATOMIC);
    struct buffer local = buffer_open(&a->stack, SMALL, ACCESS_LOCAL);
    struct buffer region = buffer_open(&pair.b.stack, SMALL, ACCESS_REMOTE);

    pattern_fill(region.data, SMALL, 1);
    while ((result = fi_read(a->ep, local.data, SMALL, local.desc, a->other, region.base,
                             region.rkey, &read)) == -FI_EAGAIN)
        reap(a);
    must("fi_read", result);
    while (!read.done)
        reap(a);
    pattern_check(local.data, SMALL, 1);

    /* On verbs, rxm 2.6 crashes if a shutdown overtakes a receive that its thread hasn't handled. */
    sleep_ms(SETTLE_MS);
    buffer_close(&local);
    buffer_close(&region);
    pair_close(&pair);
}

void case_threads(struct options options)
{
    struct pair pair;
    struct worker workers[THREADS];

    pair_start_automatic(&pair, options, FI_TAGGED);
    for (unsigned i = 0; i < THREADS; i++) {
        struct worker *worker = &workers[i];

        worker->tag = i;
        worker->from = i % 2 ? &pair.a : &pair.b;
        worker->to = i % 2 ? &pair.b : &pair.a;
        worker->out = buffer_open(&worker->from->stack, SMALL, ACCESS_LOCAL);
        worker->in = buffer_open(&worker->to->stack, SMALL, ACCESS_LOCAL);
        EXPECT(pthread_create(&worker->thread, NULL, work, worker) == 0);
    }
    for (struct worker *worker = workers; worker < workers + THREADS; worker++) {
        EXPECT(pthread_join(worker->thread, NULL) == 0);
        buffer_close(&worker->out);
        buffer_close(&worker->in);
    }
    pair_close(&pair);
}
