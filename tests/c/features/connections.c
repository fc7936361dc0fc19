/* Connection management on MSG endpoints. */
#include "features.h"

enum { CONNECT_SEED = 1, ANSWER_SEED };

/* Connects with as much data as fits, and returns the checked request. */
static struct event request_with_data(struct pair *pair, size_t size)
{
    uint8_t data[MAX_CM_DATA];

    EXPECT(size > 0 && size <= sizeof(data));
    pattern_fill(data, size, CONNECT_SEED);
    pair_dial(pair, data, size);

    struct event request = pair_expect_event(pair, &pair->b, FI_CONNREQ);
    EXPECT(request.size == size);
    pattern_check(request.data, size, CONNECT_SEED);
    return request;
}

void case_accept_data(struct options options)
{
    struct pair pair;
    uint8_t data[MAX_CM_DATA];

    pair_listen(&pair, options, FI_MSG, FI_WAIT_NONE);
    size_t size = stack_cm_data_size(&pair.b.stack);
    struct event request = request_with_data(&pair, size);

    pattern_fill(data, size, ANSWER_SEED);
    pair_accept(&pair, &request, data, size);
    struct event connected = pair_await_connected(&pair);
    EXPECT(connected.size == size);
    pattern_check(connected.data, size, ANSWER_SEED);

    pair_exchange(&pair, SMALL);
    pair_close(&pair);
}

static struct event expect_refusal(struct pair *pair)
{
    struct event event = pair_event(pair, &pair->a);

    if (event.error != FI_ECONNREFUSED)
        die("expected a refusal, got event %u, errno %d", event.type, event.error);
    EXPECT(event.fid == &pair->a.ep->fid);
    CLOSE(pair->a.ep);
    return event;
}

void case_reject_data(struct options options)
{
    struct pair pair;
    uint8_t data[MAX_CM_DATA];

    pair_listen(&pair, options, FI_MSG, FI_WAIT_NONE);
    size_t size = stack_cm_data_size(&pair.b.stack);
    struct event request = request_with_data(&pair, size);

    pattern_fill(data, size, ANSWER_SEED);
    MUST(fi_reject, pair.b.stack.pep, request.info->handle, data, size);
    fi_freeinfo(request.info);
    struct event refusal = expect_refusal(&pair);
    EXPECT(refusal.size == size);
    pattern_check(refusal.data, size, ANSWER_SEED);

    /* A rejection applies to one request only. */
    pair_connect(&pair);
    pair_exchange(&pair, SMALL);
    pair_close(&pair);
}

void case_no_listener(struct options options)
{
    struct pair pair;

    pair_listen(&pair, options, FI_MSG, FI_WAIT_NONE);
    CLOSE(pair.b.stack.pep);
    pair_dial(&pair, NULL, 0);
    expect_refusal(&pair);
    pair_close(&pair);
}

void case_shutdown(struct options options)
{
    for (int by_caller = 0; by_caller <= 1; by_caller++) {
        struct pair pair;
        struct side *leaving = by_caller ? &pair.a : &pair.b;
        struct side *staying = by_caller ? &pair.b : &pair.a;

        pair_start(&pair, options, FI_EP_MSG, FI_MSG);
        pair_exchange(&pair, SMALL);
        MUST(fi_shutdown, leaving->ep, 0);
        EXPECT(pair_expect_event(&pair, staying, FI_SHUTDOWN).fid == &staying->ep->fid);
        pair_close(&pair);
    }
}

static void expect_peer(struct fid_ep *ep, struct address expected)
{
    struct address address = {.v6 = {0}};
    size_t size = sizeof(address);

    MUST(fi_getpeer, ep, &address, &size);
    EXPECT(size == address_size(&expected) && address_equal(&address, &expected));
}

void case_names(struct options options)
{
    struct pair pair;
    struct address unused;
    size_t size = 0;

    pair_start(&pair, options, FI_EP_MSG, FI_MSG);
    expect_peer(pair.a.ep, pair.b.address);
    expect_peer(pair.a.ep, address_of(&pair.b.ep->fid));
    expect_peer(pair.b.ep, address_of(&pair.a.ep->fid));

    EXPECT(fi_getname(&pair.b.stack.pep->fid, &unused, &size) == -FI_ETOOSMALL);
    EXPECT(size == address_size(&pair.b.address));
    pair_close(&pair);
}
