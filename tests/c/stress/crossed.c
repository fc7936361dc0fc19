/* Two ends that dial each other at the same moment. */
#include "stress.h"

enum { QUIET_MS = 5 };

/* One end's transfers: a message each way. */
struct leg {
    struct side *side;
    struct buffer out, in;
    struct operation send, receive;
    bool posted;
};

static void cross_rdm(struct options options)
{
    struct pair pair;
    struct leg legs[] = {{.side = &pair.a}, {.side = &pair.b}};

    pair_start(&pair, options, FI_EP_RDM, FI_MSG);
    for (unsigned i = 0; i < COUNT(legs); i++) {
        struct leg *leg = &legs[i];

        leg->out = buffer_open(&leg->side->stack, SMALL, ACCESS_LOCAL);
        leg->in = buffer_open(&leg->side->stack, SMALL, ACCESS_LOCAL);
        pattern_fill(leg->out.data, SMALL, i);
        MUST(fi_recv, leg->side->ep, leg->in.data, SMALL, leg->in.desc, FI_ADDR_UNSPEC,
             &leg->receive);
    }
    for (; !legs[0].posted || !legs[1].posted; pair_progress(&pair)) {
        for (struct leg *leg = legs; leg < legs + COUNT(legs); leg++) {
            if (leg->posted)
                continue;
            ssize_t result = fi_send(leg->side->ep, leg->out.data, SMALL, leg->out.desc,
                                     leg->side->other, &leg->send);
            leg->posted = result != -FI_EAGAIN && must("fi_send", result) == 0;
        }
    }
    for (unsigned i = 0; i < COUNT(legs); i++) {
        pair_await(&pair, &legs[i].send);
        pair_await(&pair, &legs[i].receive);
        pattern_check(legs[i].in.data, SMALL, !i);
        buffer_close(&legs[i].out);
        buffer_close(&legs[i].in);
    }
    pair_close(&pair);
}

/* One end's two connections, and how many FI_CONNECTED events each has had. */
struct junction {
    struct side *side;
    struct fid_ep *accepted;
    int dialled_events, accepted_events;
};

/* Returns whether both connections are up. */
static bool junction_progress(struct junction *junction)
{
    struct side *side = junction->side;
    struct event event;

    side_progress(side);
    if (event_read(side->stack.eq, &event)) {
        must("event", -event.error);
        if (event.type == FI_CONNREQ) {
            EXPECT(!junction->accepted);
            junction->accepted = stack_endpoint(&side->stack, event.info);
            MUST(fi_accept, junction->accepted, NULL, 0);
            fi_freeinfo(event.info);
        } else {
            bool dialled = event.fid == &side->ep->fid;

            EXPECT(event.type == FI_CONNECTED);
            EXPECT(++*(dialled ? &junction->dialled_events : &junction->accepted_events) == 1);
        }
    }
    return junction->dialled_events && junction->accepted_events;
}

static void cross_msg(struct options options)
{
    struct pair pair;
    struct junction a = {.side = &pair.a}, b = {.side = &pair.b};

    pair_listen(&pair, options, FI_MSG, FI_WAIT_NONE);
    pair.a.address = stack_listen(&pair.a.stack);
    pair.b.ep = stack_endpoint_to(&pair.b.stack, &pair.a.address);
    pair_dial(&pair, NULL, 0);
    MUST(fi_connect, pair.b.ep, &pair.a.address, NULL, 0);

    while (junction_progress(&a) + junction_progress(&b) < 2)
        sleep_ms(0.1);
    for (double end = now_ms() + QUIET_MS; now_ms() < end; sleep_ms(0.1))
        EXPECT(junction_progress(&a) && junction_progress(&b));
    CLOSE(a.accepted);
    CLOSE(b.accepted);
    pair_close(&pair);
}

void case_crossed(struct options options)
{
    for (unsigned round = operand(options); round; round--)
        (options.type == FI_EP_RDM ? cross_rdm : cross_msg)(options);
}
