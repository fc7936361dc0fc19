/* Messages that are too large for 31 bits, or for their buffer. */
#include "stress.h"

enum { SEED = 3, SLACK = 4096 };

void case_huge(struct options options)
{
    const size_t words = ((size_t)1 << 31) / sizeof(uint64_t) + 513;
    const size_t size = words * sizeof(uint64_t);
    struct operation send = {0}, receive = {0};
    struct pair pair;

    pair_start(&pair, options, options.type, FI_MSG);
    struct buffer out = buffer_open(&pair.a.stack, size, ACCESS_LOCAL);
    struct buffer in = buffer_open(&pair.b.stack, size, ACCESS_LOCAL);
    uint64_t *sent = (uint64_t *)out.data, *received = (uint64_t *)in.data;

    for (size_t i = 0; i < words; i++)
        sent[i] = ~i;
    POST(&pair, fi_recv, pair.b.ep, in.data, size, in.desc, FI_ADDR_UNSPEC, &receive);
    POST(&pair, fi_send, pair.a.ep, out.data, size, out.desc, pair.a.other, &send);
    pair_await(&pair, &send);
    EXPECT(pair_await(&pair, &receive).len == size);
    for (size_t i = 0; i < words; i++)
        if (received[i] != ~i)
            die("word %zu of %zu is wrong", i, words);

    buffer_close(&out);
    buffer_close(&in);
    pair_close(&pair);
}

/* Sends a message of the given size into a receive of half that, in a buffer that could hold it. */
void case_truncated(struct options options)
{
    const size_t size = operand(options), room = size / 2;
    struct operation send = {0}, receive = {0};
    struct pair pair;

    pair_start(&pair, options, options.type, FI_MSG);
    pair_send(&pair, &pair.a, &pair.b, size);
    struct buffer out = buffer_open(&pair.a.stack, size, ACCESS_LOCAL);
    struct buffer in = buffer_open(&pair.b.stack, size + SLACK, ACCESS_LOCAL);

    pattern_fill(out.data, size, SEED);
    POST(&pair, fi_recv, pair.b.ep, in.data, room, in.desc, FI_ADDR_UNSPEC, &receive);
    POST(&pair, fi_send, pair.a.ep, out.data, size, out.desc, pair.a.other, &send);
    while (!receive.done)
        pair_progress(&pair);
    if (receive.result.error != FI_ETRUNC)
        die("the receive ended with errno %d and %zu bytes", receive.result.error,
            receive.result.entry.len);

    /* The rest of the message may still be on its way. */
    for (double end = now_ms() + 50; now_ms() < end;)
        pair_progress(&pair);
    for (size_t i = room; i < in.size; i++)
        if (in.data[i])
            die("byte %zu was written, past a receive of %zu", i, room);

    /* Nothing is closed: after a truncated message in segments, that crashes ofi_rxm 2.6. */
}
