/* Progress and checked transfers, all on the calling thread. */
#include "keyring.h"

#include <rdma/fi_rma.h>
#include <sched.h>
#include <string.h>

static void progress(struct hub *hub, struct stack *stack)
{
    struct completion completion;
    int result = completion_read(stack->cq, &completion);

    if (result == -FI_EACCES)
        hub->alarms++;
    else if (result != -FI_EAGAIN && must("fi_cq_read", result) == 0)
        completion_deliver(&completion);
}

void hub_progress(struct hub *hub)
{
    progress(hub, &hub->stack);
    for (unsigned i = 0; i < hub->count; i++)
        progress(hub, &hub->tenants[i].client);
    sched_yield();
}

int hub_await(struct hub *hub, struct operation *operation)
{
    while (!operation->done)
        hub_progress(hub);
    return operation->result.error;
}

/* A connection advances only while both of its event queues are read. */
static void peek(struct stack *stack)
{
    _Alignas(struct fi_eq_cm_entry) uint8_t entry[sizeof(struct fi_eq_cm_entry) + MAX_CM_DATA];
    uint32_t type;

    fi_eq_read(stack->eq, &type, entry, sizeof(entry), FI_PEEK);
}

struct event hub_event(struct hub *hub, struct stack *stack)
{
    struct event event;

    while (!event_read(stack->eq, &event)) {
        peek(&hub->stack);
        for (unsigned i = 0; i < hub->count; i++)
            peek(&hub->tenants[i].client);
        hub_progress(hub);
    }
    return event;
}

bool is_filled(const struct buffer *buffer, size_t size, uint8_t value)
{
    for (size_t i = 0; i < size; i++)
        if (buffer->data[i] != value)
            return false;
    return true;
}

void hub_send(struct hub *hub, struct end *from, struct end *to, size_t size)
{
    static unsigned serial;
    uint8_t value = (uint8_t)(1 + serial++ % 255);
    struct operation send = {0}, receive = {0};
    ssize_t result;

    memset(from->out.data, value, size);
    MUST(fi_recv, to->ep, to->in.data, size, to->in.desc, FI_ADDR_UNSPEC, &receive);
    TRY(hub, result, fi_send, from->ep, from->out.data, size, from->out.desc, from->other, &send);
    must("fi_send", result);
    must("send", -hub_await(hub, &send));
    must("receive", -hub_await(hub, &receive));
    EXPECT(receive.result.entry.len == size && is_filled(&to->in, size, value));
}

void hub_exchange(struct hub *hub, size_t size)
{
    for (struct tenant *tenant = hub->tenants; tenant < hub->tenants + hub->count; tenant++) {
        hub_send(hub, &tenant->outer, &tenant->inner, size);
        hub_send(hub, &tenant->inner, &tenant->outer, size);
    }
}

static int access_region(struct hub *hub, struct end *from, const struct buffer *region, bool write)
{
    struct buffer *local = write ? &from->out : &from->in;
    struct operation operation = {0};
    struct fi_msg_rma rma = {
        .msg_iov = &(struct iovec){local->data, SMALL},
        .desc = &local->desc,
        .iov_count = 1,
        .addr = from->other,
        .rma_iov = &(struct fi_rma_iov){region->base, SMALL, region->rkey},
        .rma_iov_count = 1,
        .context = &operation,
    };
    ssize_t result;

    if (write)
        TRY(hub, result, fi_writemsg, from->ep, &rma, FI_COMPLETION | FI_DELIVERY_COMPLETE);
    else
        TRY(hub, result, fi_readmsg, from->ep, &rma, FI_COMPLETION);
    return result ? (int)-result : hub_await(hub, &operation);
}

int hub_write(struct hub *hub, struct end *from, const struct buffer *region)
{
    return access_region(hub, from, region, true);
}

int hub_read(struct hub *hub, struct end *from, const struct buffer *region)
{
    return access_region(hub, from, region, false);
}
