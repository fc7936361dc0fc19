/* RMA and atomics. */
#include "features.h"

#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>

static void write_then_read(struct pair *pair, size_t size)
{
    static const uint64_t CQ_DATA = 0x1badcafe; /* verbs carries 32 bits */
    struct side *a = &pair->a, *b = &pair->b;
    struct buffer local = buffer_open(&a->stack, size, ACCESS_LOCAL);
    struct buffer region = buffer_open(&b->stack, size, ACCESS_REMOTE);
    struct buffer spare = buffer_open(&b->stack, SMALL, ACCESS_LOCAL);
    struct operation operation = {0}, consumed = {0};

    if ((b->stack.info->mode | b->stack.info->rx_attr->mode) & FI_RX_CQ_DATA)
        POST(pair, fi_recv, b->ep, spare.data, SMALL, spare.desc, FI_ADDR_UNSPEC, &consumed);

    pattern_fill(local.data, size, 1);
    POST(pair, fi_writedata, a->ep, local.data, size, local.desc, CQ_DATA, a->other, region.base,
         region.rkey, &operation);
    pair_await(pair, &operation);
    struct fi_cq_tagged_entry entry = pair_await(pair, &b->remote_write);
    EXPECT((entry.flags & FI_REMOTE_CQ_DATA) && entry.data == CQ_DATA);
    pattern_check(region.data, size, 1);

    pattern_fill(region.data, size, 2);
    POST(pair, fi_read, a->ep, local.data, size, local.desc, a->other, region.base, region.rkey,
         &operation);
    pair_await(pair, &operation);
    pattern_check(local.data, size, 2);

    /* The spare receive may still be posted. */
    pair_close_endpoints(pair);
    buffer_close(&local);
    buffer_close(&region);
    buffer_close(&spare);
}

static void rma(struct options options, enum fi_ep_type type)
{
    static const size_t sizes[] = {SMALL, LARGE};

    for (size_t i = 0; i < COUNT(sizes); i++) {
        struct pair pair;

        pair_start(&pair, options, type, FI_MSG | FI_RMA);
        write_then_read(&pair, sizes[i]);
        pair_close(&pair);
    }
}

void case_rma(struct options options)
{
    rma(options, FI_EP_RDM);
}

void case_connected_rma(struct options options)
{
    rma(options, FI_EP_MSG);
}

void case_atomics(struct options options)
{
    struct operands {
        uint64_t value, compare, result;
    };
    struct pair pair;
    struct side *a = &pair.a;
    struct operation operation = {0};
    size_t count;

    pair_start(&pair, options, FI_EP_RDM, FI_MSG | FI_ATOMIC);
    OFFERED(fi_atomicvalid, a->ep, FI_UINT64, FI_SUM, &count);

    struct buffer local = buffer_open(&a->stack, sizeof(struct operands), ACCESS_LOCAL);
    struct buffer region = buffer_open(&pair.b.stack, sizeof(uint64_t), ACCESS_REMOTE);
    struct operands *operands = (struct operands *)local.data;
    uint64_t *target = (uint64_t *)region.data;

    *target = 100;
    operands->value = 20;
    POST(&pair, fi_atomic, a->ep, &operands->value, 1, local.desc, a->other, region.base,
         region.rkey, FI_UINT64, FI_SUM, &operation);
    pair_await(&pair, &operation);

    operands->value = 3;
    POST(&pair, fi_fetch_atomic, a->ep, &operands->value, 1, local.desc, &operands->result,
         local.desc, a->other, region.base, region.rkey, FI_UINT64, FI_SUM, &operation);
    pair_await(&pair, &operation);
    EXPECT(operands->result == 120);

    *operands = (struct operands){.value = 7, .compare = 123};
    POST(&pair, fi_compare_atomic, a->ep, &operands->value, 1, local.desc, &operands->compare,
         local.desc, &operands->result, local.desc, a->other, region.base, region.rkey, FI_UINT64,
         FI_CSWAP, &operation);
    pair_await(&pair, &operation);
    EXPECT(operands->result == 123 && *target == 7);

    buffer_close(&local);
    buffer_close(&region);
    pair_close(&pair);
}
