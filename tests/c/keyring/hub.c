/* Opening and closing the hub and its tenants. */
#include "keyring.h"

#include <stdio.h>
#include <string.h>

struct fi_info *hub_hints(const struct options *options)
{
    uint64_t rdm_only = options->type == FI_EP_RDM ? FI_TAGGED | FI_ATOMIC : 0;

    return options_hints(options, FI_MSG | FI_RMA | rdm_only);
}

bool hub_is_rdm(const struct hub *hub)
{
    return hub->options.type == FI_EP_RDM;
}

static void open_stack(struct hub *hub, struct stack *stack, const char *key, enum fi_wait_obj wait)
{
    struct fi_info *info;

    set_domain_key(hub->hints, key);
    must("fi_getinfo", options_getinfo(&hub->options, hub->hints, &info));
    stack_open(stack, info, wait);
}

void hub_open(struct hub *hub, struct options options, struct fi_info *hints,
              enum fi_wait_obj wait)
{
    *hub = (struct hub){.options = options, .hints = hints};
    open_stack(hub, &hub->stack, NULL, wait);
    MUST(fi_open_ops, &hub->stack.domain->fid, FI_AUTHKEY_OPS_1, 0, (void **)&hub->ops, NULL);
    EXPECT(hub->ops->size == sizeof(*hub->ops));
}

bool hub_count_receives(struct hub *hub, enum fi_wait_obj wait)
{
    struct fi_cntr_attr attr = {.events = FI_CNTR_EVENTS_COMP, .wait_obj = wait};
    int result = fi_cntr_open(hub->stack.domain, &attr, &hub->received, NULL);

    return result != -FI_ENOSYS && must("fi_cntr_open", result) == 0;
}

struct fi_info *hub_info(const struct hub *hub, const char *key)
{
    struct fi_info *info = fi_dupinfo(hub->stack.info);

    EXPECT(info);
    set_ep_key(info, key);
    return info;
}

static void open_memory(struct end *end, struct stack *stack, const char *key)
{
    end->stack = stack;
    end->other = FI_ADDR_UNSPEC;
    end->out = buffer_open_keyed(stack, LARGE, ACCESS_LOCAL, key);
    end->in = buffer_open_keyed(stack, LARGE, ACCESS_LOCAL, key);
    end->region = buffer_open_keyed(stack, LARGE, ACCESS_REMOTE, key);
}

static void open_inner(struct hub *hub, struct tenant *tenant, struct fi_info *info)
{
    tenant->inner.ep = stack_endpoint(&hub->stack, info);
    if (hub->received)
        MUST(fi_ep_bind, tenant->inner.ep, &hub->received->fid, FI_RECV);
    MUST(fi_enable, tenant->inner.ep);
}

static void join_rdm(struct hub *hub, struct tenant *tenant, struct fi_info *info)
{
    struct end *inner = &tenant->inner, *outer = &tenant->outer;

    open_inner(hub, tenant, info);
    outer->ep = stack_endpoint(outer->stack, outer->stack->info);
    MUST(fi_enable, outer->ep);
    inner->address = address_of(&inner->ep->fid);
    outer->address = address_of(&outer->ep->fid);
    inner->other = stack_insert(inner->stack, &outer->address);
    outer->other = stack_insert(outer->stack, &inner->address);
}

/* An earlier tenant's shutdown may come first. */
static struct event expect_event(struct hub *hub, struct stack *stack, uint32_t type)
{
    struct event event;

    do
        event = hub_event(hub, stack);
    while (!event.error && event.type == FI_SHUTDOWN);
    must("event", -event.error);
    EXPECT(event.type == type);
    return event;
}

static void join_msg(struct hub *hub, struct tenant *tenant, struct fi_info *info)
{
    struct end *inner = &tenant->inner, *outer = &tenant->outer;

    MUST(fi_passive_ep, hub->stack.fabric, info, &tenant->listener, NULL);
    MUST(fi_pep_bind, tenant->listener, &hub->stack.eq->fid, 0);
    MUST(fi_listen, tenant->listener);
    inner->address = address_of(&tenant->listener->fid);

    outer->ep = stack_endpoint_to(outer->stack, &inner->address);
    MUST(fi_connect, outer->ep, &inner->address, NULL, 0);
    struct event request = expect_event(hub, inner->stack, FI_CONNREQ);
    open_inner(hub, tenant, request.info);
    MUST(fi_accept, inner->ep, NULL, 0);
    fi_freeinfo(request.info);
    expect_event(hub, outer->stack, FI_CONNECTED);
    expect_event(hub, inner->stack, FI_CONNECTED);
}

struct tenant *hub_add(struct hub *hub, const char *key)
{
    EXPECT(hub->count < TENANTS);
    struct tenant *tenant = &hub->tenants[hub->count];

    *tenant = (struct tenant){0};
    if (key)
        snprintf(tenant->key, sizeof(tenant->key), "%s", key);
    else
        snprintf(tenant->key, sizeof(tenant->key), "%c", 'a' + hub->count);
    open_stack(hub, &tenant->client, tenant->key, FI_WAIT_NONE);
    open_memory(&tenant->inner, &hub->stack, tenant->key);
    open_memory(&tenant->outer, &tenant->client, NULL);
    hub->count++;

    struct fi_info *info = hub_info(hub, tenant->key);
    (hub_is_rdm(hub) ? join_rdm : join_msg)(hub, tenant, info);
    fi_freeinfo(info);
    return tenant;
}

void hub_fill(struct hub *hub)
{
    while (hub->count < TENANTS)
        hub_add(hub, NULL);
}

static void close_end(struct end *end)
{
    CLOSE(end->ep);
    buffer_close(&end->out);
    buffer_close(&end->in);
    buffer_close(&end->region);
}

void hub_remove_last(struct hub *hub)
{
    struct tenant *tenant = &hub->tenants[--hub->count];

    close_end(&tenant->inner);
    CLOSE(tenant->listener);
    close_end(&tenant->outer);
    stack_close(&tenant->client);
}

void hub_close(struct hub *hub)
{
    while (hub->count)
        hub_remove_last(hub);
    CLOSE(hub->received);
    stack_close(&hub->stack);
    fi_freeinfo(hub->hints);
}
