/* Untagged and tagged messages. */
#include "features.h"

#include <rdma/fi_tagged.h>

static void untagged(struct options options, enum fi_ep_type type, size_t size)
{
    struct pair pair;

    pair_start(&pair, options, type, FI_MSG);
    pair_exchange(&pair, size);
    pair_close(&pair);
}

void case_msg(struct options options)
{
    untagged(options, FI_EP_RDM, SMALL);
}

void case_msg_large(struct options options)
{
    untagged(options, FI_EP_RDM, LARGE);
}

void case_connected_msg(struct options options)
{
    untagged(options, FI_EP_MSG, SMALL);
    untagged(options, FI_EP_MSG, LARGE);
}

/* The receives are posted in the opposite order to the sends, so only the tags can match them. */
static void tagged(struct options options, size_t size)
{
    enum { TAGS = 3 };
    struct pair pair;
    struct buffer out[TAGS], in[TAGS];
    struct operation sends[TAGS] = {0}, receives[TAGS] = {0};

    pair_start(&pair, options, FI_EP_RDM, FI_TAGGED);
    for (unsigned tag = 0; tag < TAGS; tag++) {
        out[tag] = buffer_open(&pair.a.stack, size, ACCESS_LOCAL);
        pattern_fill(out[tag].data, size, tag);
        POST(&pair, fi_tsend, pair.a.ep, out[tag].data, size, out[tag].desc, pair.a.other, tag,
             &sends[tag]);
    }
    for (unsigned tag = TAGS; tag-- > 0;) {
        in[tag] = buffer_open(&pair.b.stack, size, ACCESS_LOCAL);
        POST(&pair, fi_trecv, pair.b.ep, in[tag].data, size, in[tag].desc, FI_ADDR_UNSPEC, tag, 0,
             &receives[tag]);
    }
    for (unsigned tag = 0; tag < TAGS; tag++) {
        struct fi_cq_tagged_entry entry = pair_await(&pair, &receives[tag]);

        EXPECT(entry.tag == tag && entry.len == size);
        pattern_check(in[tag].data, size, tag);
        pair_await(&pair, &sends[tag]);
        buffer_close(&out[tag]);
        buffer_close(&in[tag]);
    }
    pair_close(&pair);
}

void case_tagged(struct options options)
{
    tagged(options, SMALL);
}

void case_tagged_large(struct options options)
{
    tagged(options, LARGE);
}

void case_self(struct options options)
{
    struct pair pair;

    pair_start(&pair, options, FI_EP_RDM, FI_MSG);
    pair.a.other = stack_insert(&pair.a.stack, &pair.a.address);
    pair_send(&pair, &pair.a, &pair.a, SMALL);
    pair_send(&pair, &pair.a, &pair.a, LARGE);
    pair_close(&pair);
}

static struct fid_ep *accept_sharing(struct pair *pair, struct fid_ep *shared)
{
    pair_dial(pair, NULL, 0);

    struct event request = pair_expect_event(pair, &pair->b, FI_CONNREQ);
    request.info->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
    pair->b.ep = stack_endpoint(&pair->b.stack, request.info);
    MUST(fi_ep_bind, pair->b.ep, &shared->fid, 0);
    pair_accept(pair, &request, NULL, 0);
    pair_await_connected(pair);
    return pair->b.ep;
}

/* Two accepted connections take their buffers from one shared receive context. */
void case_shared_receive(struct options options)
{
    enum { CONNECTIONS = 2 };
    struct pair pair;
    struct fid_ep *shared, *callers[CONNECTIONS], *accepted[CONNECTIONS];

    pair_listen(&pair, options, FI_MSG, FI_WAIT_NONE);
    OFFERED(fi_srx_context, pair.b.stack.domain, pair.b.stack.info->rx_attr, &shared, NULL);
    for (int i = 0; i < CONNECTIONS; i++) {
        accepted[i] = accept_sharing(&pair, shared);
        callers[i] = pair.a.ep;
    }

    pair.b.ep = shared;
    for (int i = 0; i < CONNECTIONS; i++) {
        pair.a.ep = callers[i];
        pair_send(&pair, &pair.a, &pair.b, SMALL);
    }

    pair.a.ep = NULL;
    for (int i = 0; i < CONNECTIONS; i++) {
        CLOSE(callers[i]);
        CLOSE(accepted[i]);
    }
    pair_close(&pair);
}
