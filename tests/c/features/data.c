/* Checked data, and the plain transfer that most cases end with. */
#include "features.h"

/* The period is a prime, so that a misplaced page or segment shows. */
static uint8_t pattern_at(size_t index, unsigned seed)
{
    return (uint8_t)(1 + (index + seed) % 251);
}

void pattern_fill(uint8_t *data, size_t size, unsigned seed)
{
    for (size_t i = 0; i < size; i++)
        data[i] = pattern_at(i, seed);
}

void pattern_check(const uint8_t *data, size_t size, unsigned seed)
{
    for (size_t i = 0; i < size; i++)
        if (data[i] != pattern_at(i, seed))
            die("byte %zu of %zu is %u, not %u", i, size, data[i], pattern_at(i, seed));
}

void pair_send(struct pair *pair, struct side *from, struct side *to, size_t size)
{
    static unsigned seed;
    struct buffer out = buffer_open(&from->stack, size, ACCESS_LOCAL);
    struct buffer in = buffer_open(&to->stack, size, ACCESS_LOCAL);
    struct operation send = {0}, receive = {0};

    pattern_fill(out.data, size, ++seed);
    POST(pair, fi_recv, to->ep, in.data, size, in.desc, FI_ADDR_UNSPEC, &receive);
    POST(pair, fi_send, from->ep, out.data, size, out.desc, from->other, &send);
    EXPECT(pair_await(pair, &send).flags & FI_SEND);
    EXPECT(pair_await(pair, &receive).len == size);
    pattern_check(in.data, size, seed);
    buffer_close(&out);
    buffer_close(&in);
}

void pair_exchange(struct pair *pair, size_t size)
{
    pair_send(pair, &pair->a, &pair->b, size);
    pair_send(pair, &pair->b, &pair->a, size);
}
