/* The steps of connecting an MSG pair. */
#include "features.h"

void pair_listen(struct pair *pair, struct options options, uint64_t caps, enum fi_wait_obj wait)
{
    pair_open(pair, options, hints_for(options, FI_EP_MSG, caps), wait);
    pair->b.address = stack_listen(&pair->b.stack);
}

void pair_dial(struct pair *pair, const void *data, size_t size)
{
    pair->a.ep = stack_endpoint_to(&pair->a.stack, &pair->b.address);
    MUST(fi_enable, pair->a.ep);
    MUST(fi_connect, pair->a.ep, &pair->b.address, data, size);
}

void pair_accept(struct pair *pair, struct event *request, const void *data, size_t size)
{
    if (!pair->b.ep)
        pair->b.ep = stack_endpoint(&pair->b.stack, request->info);
    MUST(fi_enable, pair->b.ep);
    MUST(fi_accept, pair->b.ep, data, size);
    fi_freeinfo(request->info);
}

struct event pair_await_connected(struct pair *pair)
{
    struct event connected = pair_expect_event(pair, &pair->a, FI_CONNECTED);

    EXPECT(connected.fid == &pair->a.ep->fid);
    EXPECT(pair_expect_event(pair, &pair->b, FI_CONNECTED).fid == &pair->b.ep->fid);
    return connected;
}

void pair_connect(struct pair *pair)
{
    pair_dial(pair, NULL, 0);

    struct event request = pair_expect_event(pair, &pair->b, FI_CONNREQ);
    EXPECT(request.fid == &pair->b.stack.pep->fid);
    pair_accept(pair, &request, NULL, 0);
    pair_await_connected(pair);
}

/* Connections advance only while their queue is read, so both sides keep reading. */
static void read_ahead(struct side *side)
{
    if (!side->has_event)
        side->has_event = event_read(side->stack.eq, &side->event);
}

struct event pair_event(struct pair *pair, struct side *side)
{
    while (!side->has_event) {
        read_ahead(&pair->a);
        read_ahead(&pair->b);
        pair_progress(pair);
    }
    side->has_event = false;
    return side->event;
}

struct event pair_expect_event(struct pair *pair, struct side *side, uint32_t type)
{
    struct event event = pair_event(pair, side);

    must("event", -event.error);
    EXPECT(event.type == type);
    return event;
}
