/* Two domains, driven from one thread. */
#include "features.h"

#include <sched.h>

struct fi_info *hints_for(struct options options, enum fi_ep_type type, uint64_t caps)
{
    options.type = type;
    return options_hints(&options, caps);
}

static void side_open(struct side *side, const struct options *options,
                      const struct fi_info *hints, enum fi_wait_obj wait)
{
    struct fi_info *info;

    *side = (struct side){.other = FI_ADDR_UNSPEC};
    offered("fi_getinfo", options_getinfo(options, hints, &info));
    stack_open(&side->stack, info, wait);
}

void pair_open(struct pair *pair, struct options options, struct fi_info *hints,
               enum fi_wait_obj wait)
{
    side_open(&pair->a, &options, hints, wait);
    side_open(&pair->b, &options, hints, wait);
    fi_freeinfo(hints);
}

static void side_enable(struct side *side)
{
    if (!side->ep)
        side->ep = stack_endpoint(&side->stack, side->stack.info);
    MUST(fi_enable, side->ep);
    side->address = address_of(&side->ep->fid);
}

void pair_enable(struct pair *pair)
{
    side_enable(&pair->a);
    side_enable(&pair->b);
    pair->a.other = stack_insert(&pair->a.stack, &pair->b.address);
    pair->b.other = stack_insert(&pair->b.stack, &pair->a.address);
}

void pair_start(struct pair *pair, struct options options, enum fi_ep_type type, uint64_t caps)
{
    if (type == FI_EP_MSG) {
        pair_listen(pair, options, caps, FI_WAIT_NONE);
        pair_connect(pair);
    } else {
        pair_open(pair, options, hints_for(options, type, caps), FI_WAIT_NONE);
        pair_enable(pair);
    }
}

void pair_close_endpoints(struct pair *pair)
{
    CLOSE(pair->a.ep);
    CLOSE(pair->b.ep);
}

void pair_close(struct pair *pair)
{
    pair_close_endpoints(pair);
    stack_close(&pair->a.stack);
    stack_close(&pair->b.stack);
}

void side_progress(struct side *side)
{
    struct completion completion;
    int result = completion_read(side->stack.cq, &completion);

    if (result == -FI_EAGAIN)
        return;
    must("fi_cq_read", result);
    if (completion.entry.flags & FI_REMOTE_WRITE)
        completion.entry.op_context = &side->remote_write;
    completion_deliver(&completion);
}

void pair_progress(struct pair *pair)
{
    side_progress(&pair->a);
    side_progress(&pair->b);
    sched_yield();
}

struct fi_cq_tagged_entry pair_await(struct pair *pair, struct operation *operation)
{
    while (!operation->done)
        pair_progress(pair);
    must("completion", -operation->result.error);
    operation->done = false;
    return operation->result.entry;
}
