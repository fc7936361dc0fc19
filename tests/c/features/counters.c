#include "features.h"

enum { MESSAGES = 5, WAIT_MS = 1000 };

static struct fid_cntr *counted_endpoint(struct side *side, uint64_t events)
{
    struct fi_cntr_attr attr = {.events = FI_CNTR_EVENTS_COMP, .wait_obj = FI_WAIT_UNSPEC};
    struct fid_cntr *counter;

    OFFERED(fi_cntr_open, side->stack.domain, &attr, &counter, NULL);
    side->ep = stack_endpoint(&side->stack, side->stack.info);
    MUST(fi_ep_bind, side->ep, &counter->fid, events);
    return counter;
}

static void check_counter(struct fid_cntr *counter)
{
    MUST(fi_cntr_wait, counter, MESSAGES, WAIT_MS);
    EXPECT(fi_cntr_read(counter) == MESSAGES && fi_cntr_readerr(counter) == 0);
    EXPECT(fi_cntr_wait(counter, MESSAGES + 1, 10) == -FI_ETIMEDOUT);
    MUST(fi_cntr_add, counter, 2);
    EXPECT(fi_cntr_read(counter) == MESSAGES + 2);
}

void case_counters(struct options options)
{
    struct pair pair;

    pair_open(&pair, options, hints_for(options, FI_EP_RDM, FI_MSG), FI_WAIT_UNSPEC);
    struct fid_cntr *sent = counted_endpoint(&pair.a, FI_SEND);
    struct fid_cntr *received = counted_endpoint(&pair.b, FI_RECV);
    pair_enable(&pair);

    for (int i = 0; i < MESSAGES; i++)
        pair_send(&pair, &pair.a, &pair.b, SMALL);
    check_counter(sent);
    check_counter(received);

    pair_close_endpoints(&pair);
    CLOSE(sent);
    CLOSE(received);
    pair_close(&pair);
}
