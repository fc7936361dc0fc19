/* Endpoints of different keys in one domain. */
#define _GNU_SOURCE

#include "keyring.h"

#include <dlfcn.h>
#include <rdma/fi_rma.h>
#include <string.h>

void case_sharing(struct options options)
{
    struct hub hub;

    hub_open(&hub, options, hub_hints(&options), FI_WAIT_NONE);
    bool counted = hub_count_receives(&hub, FI_WAIT_NONE);
    hub_fill(&hub);
    for (unsigned i = 0; i < TENANTS; i++)
        EXPECT(!address_equal(&hub.tenants[i].inner.address,
                              &hub.tenants[(i + 1) % TENANTS].inner.address));
    hub_exchange(&hub, SMALL);
    hub_exchange(&hub, LARGE);
    EXPECT(!counted || fi_cntr_read(hub.received) == 2 * TENANTS);

    /* What a key has counted outlasts it, and its place can be taken again. */
    hub_remove_last(&hub);
    EXPECT(!counted || fi_cntr_read(hub.received) == 2 * TENANTS);
    hub_add(&hub, "another");
    hub_exchange(&hub, SMALL);
    if (counted) {
        EXPECT(fi_cntr_read(hub.received) == 3 * TENANTS && fi_cntr_readerr(hub.received) == 0);
        MUST(fi_cntr_set, hub.received, 40);
        MUST(fi_cntr_add, hub.received, 2);
        EXPECT(fi_cntr_read(hub.received) == 42);
    }
    EXPECT(fi_close(&hub.stack.cq->fid) == -FI_EBUSY);
    hub_exchange(&hub, SMALL);
    hub_close(&hub);
}

static int dial(struct hub *hub, struct end *from, const struct address *to)
{
    ssize_t result;

    if (hub_is_rdm(hub)) {
        fi_addr_t address = stack_insert(from->stack, to);

        TRY(hub, result, fi_inject, from->ep, "?", 1, address);
        return (int)-result;
    }
    struct fid_ep *ep = stack_endpoint_to(from->stack, to);
    MUST(fi_connect, ep, to, NULL, 0);
    result = hub_event(hub, from->stack).error;
    CLOSE(ep);
    return (int)result;
}

/* A client that is allowed at one of the hub's addresses is refused at the next. */
void case_strangers(struct options options)
{
    struct hub hub;

    hub_open(&hub, options, hub_hints(&options), FI_WAIT_NONE);
    hub_fill(&hub);
    hub_exchange(&hub, SMALL);
    for (unsigned i = 0; i < TENANTS; i++) {
        const struct address *next = &hub.tenants[(i + 1) % TENANTS].inner.address;

        EXPECT(dial(&hub, &hub.tenants[i].outer, next) == FI_EACCES);
    }
    hub_exchange(&hub, SMALL);
    hub_close(&hub);
}

static bool is_ours(void (*function)(void))
{
    Dl_info place;

    EXPECT(dladdr(*(void **)&function, &place));
    return strstr(place.dli_fname, "authkey_fi");
}

#define IS_OURS(function) is_ours((void (*)(void))(function))

static bool runs_our_code(const struct hub *hub)
{
    const struct fid_ep *ep = hub->tenants[0].inner.ep;

    return IS_OURS(ep->msg->send) || IS_OURS(ep->msg->recv) || IS_OURS(ep->rma->write) ||
           IS_OURS(hub->stack.cq->ops->read) ||
           (hub->received && IS_OURS(hub->received->ops->read));
}

/* The data path is the lower provider's own exactly while the domain has one key. */
void case_tables(struct options options)
{
    struct hub hub;

    hub_open(&hub, options, hub_hints(&options), FI_WAIT_NONE);
    bool counted = hub_count_receives(&hub, FI_WAIT_NONE);
    hub_add(&hub, "one");
    hub_add(&hub, "one");
    hub_exchange(&hub, SMALL);
    EXPECT(!runs_our_code(&hub));

    hub_add(&hub, "two");
    hub_exchange(&hub, SMALL);
    EXPECT(runs_our_code(&hub));

    hub_remove_last(&hub);
    hub_progress(&hub);
    hub_exchange(&hub, SMALL);
    EXPECT(!counted || fi_cntr_read(hub.received) == 7);
    EXPECT(!runs_our_code(&hub));
    hub_close(&hub);
}

/* The answer to hints with both keys is itself good as hints, and opens an endpoint. */
void case_hints(struct options options)
{
    struct fi_info *hints, *first, *second;
    struct stack stack;

    options.domain_key = "of the domain";
    options.ep_key = "of the endpoint";
    hints = hub_hints(&options);
    must("fi_getinfo", options_getinfo(&options, hints, &first));
    MUST(fi_getinfo, first->fabric_attr->api_version, NULL, NULL, 0, first, &second);
    EXPECT(second->domain_attr->auth_key_size == strlen(options.domain_key));
    EXPECT(!memcmp(second->domain_attr->auth_key, options.domain_key, strlen(options.domain_key)));
    EXPECT(second->ep_attr->auth_key_size == strlen(options.ep_key));
    EXPECT(!memcmp(second->ep_attr->auth_key, options.ep_key, strlen(options.ep_key)));

    stack_open(&stack, second, FI_WAIT_NONE);
    if (options.type == FI_EP_MSG) {
        stack_listen(&stack);
    } else {
        struct fid_ep *ep = stack_endpoint(&stack, second);

        MUST(fi_enable, ep);
        CLOSE(ep);
    }
    stack_close(&stack);
    fi_freeinfo(first);
    fi_freeinfo(hints);
}
