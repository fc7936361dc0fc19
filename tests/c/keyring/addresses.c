/* One address vector for endpoints of several keys. RDM only. */
#include "keyring.h"


enum { FILLERS = 40, SETTLE_MS = 300 };

static void expect_source(struct hub *hub, struct tenant *tenant)
{
    struct end *inner = &tenant->inner, *outer = &tenant->outer;
    struct operation receive = {0};
    struct fi_cq_tagged_entry entry;
    fi_addr_t source;
    ssize_t result;

    MUST(fi_recv, inner->ep, inner->in.data, SMALL, inner->in.desc, FI_ADDR_UNSPEC, &receive);
    TRY(hub, result, fi_inject, outer->ep, "?", 1, outer->other);
    must("fi_inject", result);
    while ((result = fi_cq_readfrom(hub->stack.cq, &entry, 1, &source)) == -FI_EAGAIN)
        fi_cq_read(outer->stack->cq, &entry, 0);
    EXPECT(result == 1 && source == inner->other);
}

/* Keys that come later find gaps and repeats in the vector, and follow its later changes. */
void case_addresses(struct options options)
{
    struct fi_info *hints = hub_hints(&options);
    fi_addr_t fillers[FILLERS];
    struct hub hub;

    hints->caps |= FI_SOURCE;
    hub_open(&hub, options, hints, FI_WAIT_NONE);
    struct fid_av *av = hub.stack.av;
    struct address filler = hub_add(&hub, NULL)->outer.address;
    for (uint16_t i = 0; i < FILLERS; i++) {
        address_set_port(&filler, 1 + i);
        fillers[i] = stack_insert(&hub.stack, &filler);
    }
    EXPECT(MUST(fi_av_insert, av, &filler, 1, NULL, 0, NULL) == 1);
    MUST(fi_av_remove, av, &fillers[FILLERS - 1], 1, 0);
    MUST(fi_av_remove, av, &fillers[30], 2, 0);
    MUST(fi_av_remove, av, &fillers[5], 1, 0);
    EXPECT(hub_add(&hub, NULL)->inner.other == fillers[5]);

    MUST(fi_av_remove, av, &fillers[2], 1, 0);
    EXPECT(MUST(fi_av_insertsym, av, options.addr, 1, "100", 4, NULL, 0, NULL) == 4);
    EXPECT(MUST(fi_av_insertsvc, av, options.addr, "200", &fillers[0], 0, NULL) == 1);
    hub_add(&hub, NULL);

    hub_exchange(&hub, SMALL);
    for (unsigned i = 0; i < TENANTS; i++)
        expect_source(&hub, &hub.tenants[i]);
    CLOSE(hub.tenants[0].inner.ep);
    EXPECT(fi_close(&av->fid) == -FI_EBUSY);
    hub_close(&hub);
}

static void settle(struct hub *hub)
{
    for (double end = now_ms() + SETTLE_MS; now_ms() < end;)
        hub_progress(hub);
}

/*
 * A client leaves a message unclaimed, and rxm frees its connection. The message still points
 * there, and takes its source from whichever connection has that place when it is claimed. A large
 * one would be read through that connection too.
 */
void case_stale_message(struct options options)
{
    struct fi_info *hints = hub_hints(&options);
    struct operation receive = {0};
    struct fi_cq_tagged_entry entry;
    fi_addr_t source;
    struct hub hub;
    ssize_t result;

    hints->caps |= FI_SOURCE;
    hub_open(&hub, options, hints, FI_WAIT_NONE);
    struct tenant *other = hub_add(&hub, NULL), *leaver = hub_add(&hub, NULL);
    struct end *inner = &leaver->inner;

    hub_send(&hub, &leaver->outer, inner, SMALL);
    TRY(&hub, result, fi_inject, leaver->outer.ep, "?", 1, leaver->outer.other);
    must("fi_inject", result);
    settle(&hub);
    CLOSE(leaver->outer.ep);
    settle(&hub);
    hub_send(&hub, &other->outer, &other->inner, SMALL);

    MUST(fi_recv, inner->ep, inner->in.data, SMALL, inner->in.desc, FI_ADDR_UNSPEC, &receive);
    while ((result = fi_cq_readfrom(hub.stack.cq, &entry, 1, &source)) == -FI_EAGAIN)
        continue;
    EXPECT(result == 1 && source != other->inner.other);
    hub_close(&hub);
}
