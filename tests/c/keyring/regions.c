/* Regions of different keys in one domain, and their descriptors. */
#include "keyring.h"

#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WRITTEN = 0x11, INTRUDING = 0x22 };

/* Each client reaches its own region. A wrong rkey ends a connection, so each then gets one try. */
void case_regions(struct options options)
{
    struct hub hub;
    struct tenant *tenants = hub.tenants;

    hub_open(&hub, options, hub_hints(&options), FI_WAIT_NONE);
    hub_fill(&hub);
    for (struct tenant *tenant = tenants; tenant < tenants + TENANTS; tenant++) {
        memset(tenant->outer.out.data, WRITTEN, SMALL);
        must("write", -hub_write(&hub, &tenant->outer, &tenant->inner.region));
        must("read", -hub_read(&hub, &tenant->outer, &tenant->inner.region));
        EXPECT(is_filled(&tenant->outer.in, SMALL, WRITTEN));
        memset(tenant->outer.out.data, INTRUDING, SMALL);
        memset(tenant->outer.in.data, 0, SMALL);
    }

    /* The first key's region is in the domain that the application holds; the others are not. */
    EXPECT(hub_write(&hub, &tenants[0].outer, &tenants[1].inner.region) != 0);
    EXPECT(hub_write(&hub, &tenants[1].outer, &tenants[0].inner.region) != 0);
    EXPECT(hub_read(&hub, &tenants[2].outer, &tenants[1].inner.region) != 0);
    for (struct tenant *tenant = tenants; tenant < tenants + TENANTS; tenant++) {
        EXPECT(is_filled(&tenant->inner.region, SMALL, WRITTEN));
        EXPECT(is_filled(&tenant->outer.in, SMALL, 0));
    }
    hub_close(&hub);
}

static int try_region(struct hub *hub, const char *key, uint64_t rkey, struct fid_mr **mr)
{
    static _Alignas(4096) uint8_t memory[4096];
    struct fi_mr_attr attr = {
        .mr_iov = &(struct iovec){memory, sizeof(memory)},
        .iov_count = 1,
        .access = ACCESS_REMOTE,
        .requested_key = rkey,
        .auth_key = (uint8_t *)key,
        .auth_key_size = strlen(key),
    };

    return fi_mr_regattr(hub->stack.domain, &attr, 0, mr);
}

static void check_rkeys(struct options options, struct fi_info *hints)
{
    struct hub hub;
    struct fid_mr *first, *again, *second;

    hub_open(&hub, options, hints, FI_WAIT_NONE);
    must("fi_mr_regattr", try_region(&hub, "a", 1, &first));
    /* verbs' cache gives the same object again, which must outlast one close. */
    must("fi_mr_regattr", try_region(&hub, "a", 2, &again));
    CLOSE(again);
    if (hub.stack.info->domain_attr->mr_mode & (FI_MR_PROV_KEY | FI_MR_BASIC)) {
        must("fi_mr_regattr", try_region(&hub, "b", 1, &second));
        EXPECT(fi_mr_key(first) != fi_mr_key(second));
    } else {
        EXPECT(try_region(&hub, "b", 1, &second) == -FI_ENOKEY);
        CLOSE(first);
        must("fi_mr_regattr", try_region(&hub, "b", 1, &second));
    }
    CLOSE(first);
    CLOSE(second);
    hub_close(&hub);
}

/* No two keys have the same rkey, whether the application picks it or the provider does. */
void case_rkeys(struct options options)
{
    /* With FI_ATOMIC, rxm refuses what verbs' cache gives it twice. */
    struct fi_info *hints = options_hints(&options, FI_MSG | FI_RMA);

    hints->domain_attr->mr_mode = FI_MR_BASIC;
    hints->mode |= FI_LOCAL_MR;
    check_rkeys(options, hints);
    check_rkeys(options, options_hints(&options, FI_MSG | FI_RMA));
}

void case_limit(struct options options)
{
    struct hub hub;
    size_t limit;
    char key[32];

    hub_open(&hub, options, hub_hints(&options), FI_WAIT_NONE);
    must("key_limit", hub.ops->key_limit(hub.stack.domain, &limit));
    EXPECT(limit > TENANTS);

    struct fid_mr **regions = allocate((limit + 1) * sizeof(*regions));
    for (size_t i = 0; i <= limit; i++) {
        snprintf(key, sizeof(key), "%zu", i);
        EXPECT(try_region(&hub, key, i, &regions[i]) == (i < limit ? 0 : -FI_ENOSPC));
    }
    CLOSE(regions[1]);
    must("fi_mr_regattr", try_region(&hub, key, limit, &regions[limit]));

    for (size_t i = 0; i < limit; i++)
        CLOSE(regions[i]);
    CLOSE(hub.stack.av);
    CLOSE(hub.stack.cq);
    EXPECT(fi_close(&hub.stack.domain->fid) == -FI_EBUSY);
    CLOSE(regions[limit]);
    free(regions);
    hub_close(&hub);
}

#define REFUSED(call) EXPECT((call) == -FI_EKEYREJECTED)

static void misuse(struct hub *hub, struct end *end, const struct buffer *target, struct buffer *bad)
{
    struct operation context = {0};
    struct iovec iov[] = {{end->out.data, 8}, {bad->data, 8}};
    void *descs[] = {end->out.desc, bad->desc};
    struct fi_msg msg = {iov, descs, 2, end->other, &context, 0};
    uint64_t at = target->base, rkey = target->rkey;

    REFUSED(fi_send(end->ep, bad->data, 8, bad->desc, end->other, &context));
    REFUSED(fi_recv(end->ep, bad->data, 8, bad->desc, FI_ADDR_UNSPEC, &context));
    REFUSED(fi_sendv(end->ep, iov, descs, 2, end->other, &context));
    REFUSED(fi_recvmsg(end->ep, &msg, 0));
    REFUSED(fi_write(end->ep, bad->data, 8, bad->desc, end->other, at, rkey, &context));
    REFUSED(fi_read(end->ep, bad->data, 8, bad->desc, end->other, at, rkey, &context));
    if (!hub_is_rdm(hub))
        return;
    REFUSED(fi_tsend(end->ep, bad->data, 8, bad->desc, end->other, 1, &context));
    REFUSED(fi_trecv(end->ep, bad->data, 8, bad->desc, FI_ADDR_UNSPEC, 1, 0, &context));
    REFUSED(fi_fetch_atomic(end->ep, end->out.data, 1, end->out.desc, bad->data, bad->desc,
                            end->other, at, rkey, FI_UINT64, FI_SUM, &context));
}

void case_descriptors(struct options options)
{
    struct hub hub;

    hub_open(&hub, options, hub_hints(&options), FI_WAIT_NONE);
    hub_fill(&hub);
    hub_exchange(&hub, SMALL);
    for (unsigned i = 0; i < TENANTS; i++) {
        struct tenant *tenant = &hub.tenants[i];

        misuse(&hub, &tenant->inner, &tenant->outer.region, &hub.tenants[(i + 1) % TENANTS].inner.in);
    }
    /* A region that names no key has the job's, which no tenant has. */
    struct buffer keyless = buffer_open(&hub.stack, SMALL, ACCESS_LOCAL);
    misuse(&hub, &hub.tenants[0].inner, &hub.tenants[0].outer.region, &keyless);
    buffer_close(&keyless);

    /* Nothing was posted: these would meet it. */
    hub_exchange(&hub, LARGE);
    hub_close(&hub);
}

static int try_binding(struct hub *hub, struct fid_ep *shared, const char *key)
{
    struct fi_info *info = hub_info(hub, key);
    struct fid_ep *ep;

    info->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
    /* verbs 1.17 resolves a destination when it opens the endpoint. */
    info->dest_addr = duplicate(info->src_addr, info->dest_addrlen = info->src_addrlen);
    ep = stack_endpoint(&hub->stack, info);
    int result = fi_ep_bind(ep, &shared->fid, 0);
    CLOSE(ep);
    fi_freeinfo(info);
    return result;
}

/* MSG only. */
void case_shared_receive(struct options options)
{
    struct hub hub;
    struct fid_ep *shared;
    struct operation context = {0};

    hub_open(&hub, options, hub_hints(&options), FI_WAIT_NONE);
    struct end *tenant = &hub_add(&hub, NULL)->inner;
    struct buffer keyless = buffer_open(&hub.stack, SMALL, ACCESS_LOCAL);
    MUST(fi_srx_context, hub.stack.domain, hub.stack.info->rx_attr, &shared, NULL);

    REFUSED(try_binding(&hub, shared, hub.tenants[0].key));
    must("fi_ep_bind", try_binding(&hub, shared, NULL));
    REFUSED(fi_recv(shared, tenant->in.data, 8, tenant->in.desc, FI_ADDR_UNSPEC, &context));
    MUST(fi_recv, shared, keyless.data, 8, keyless.desc, FI_ADDR_UNSPEC, &context);
    CLOSE(shared);
    buffer_close(&keyless);
    hub_close(&hub);
}
