/* One end of a two-party channel, RDM or MSG, with as little as possible in its data path. */
#pragma once

#include "common/options.h"
#include "common/stack.h"

enum { MAX_SIZE = 4 * 1024 * 1024, MAX_IN_FLIGHT = 16 };

/* One direction. Its operations all use the same buffer. */
struct lane {
    struct buffer buffer;
    struct fi_context2 contexts[MAX_IN_FLIGHT];
    unsigned posted;
    unsigned pending;
};

struct channel {
    struct stack stack;
    struct fid_ep *ep;
    fi_addr_t other;
    bool connected;
    struct lane out;
    struct lane in;
};

/* Separates what authkey costs from what any second thread does. channel_open calls it. */
void start_idle_thread_if_asked(void);

/* Returns the address to give the other end. */
struct address channel_open(struct channel *channel, const struct options *options);
/* Both ends call this, exactly one as the caller, then channel_connecting while it holds. */
void channel_join(struct channel *channel, const struct address *other, bool caller);
bool channel_connecting(struct channel *channel);
void channel_close(struct channel *channel);

void channel_receive(struct channel *channel, size_t size);
/* False if the provider wants progress first. */
bool channel_try_send(struct channel *channel, size_t size);
/* Reads the completion queue once. False if it was empty. */
bool channel_poll(struct channel *channel);
