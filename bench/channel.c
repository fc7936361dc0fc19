#include "channel.h"

#include "common/queues.h"
#include "common/util.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

static void *idle(void *unused)
{
    pause();
    return unused;
}

void start_idle_thread_if_asked(void)
{
    pthread_t thread;

    if (getenv("BENCH_IDLE_THREAD"))
        EXPECT(pthread_create(&thread, NULL, idle, NULL) == 0);
}

struct address channel_open(struct channel *channel, const struct options *options)
{
    struct fi_info *hints = options_hints(options, FI_MSG);
    struct fi_info *info;

    start_idle_thread_if_asked();
    *channel = (struct channel){.other = FI_ADDR_UNSPEC};
    must("fi_getinfo", options_getinfo(options, hints, &info));
    fi_freeinfo(hints);
    stack_open(&channel->stack, info, FI_WAIT_NONE);
    channel->out.buffer = buffer_open(&channel->stack, MAX_SIZE, ACCESS_LOCAL);
    channel->in.buffer = buffer_open(&channel->stack, MAX_SIZE, ACCESS_LOCAL);
    if (options->type == FI_EP_MSG)
        return stack_listen(&channel->stack);

    channel->ep = stack_endpoint(&channel->stack, info);
    MUST(fi_enable, channel->ep);
    return address_of(&channel->ep->fid);
}

void channel_join(struct channel *channel, const struct address *other, bool caller)
{
    if (channel->stack.av) {
        channel->other = stack_insert(&channel->stack, other);
        channel->connected = true;
    } else if (caller) {
        channel->ep = stack_endpoint_to(&channel->stack, other);
        MUST(fi_enable, channel->ep);
        MUST(fi_connect, channel->ep, other, NULL, 0);
    }
}

bool channel_connecting(struct channel *channel)
{
    struct event event;

    if (channel->connected || !event_read(channel->stack.eq, &event))
        return !channel->connected;

    must("event", -event.error);
    if (event.type == FI_CONNREQ) {
        channel->ep = stack_endpoint(&channel->stack, event.info);
        MUST(fi_enable, channel->ep);
        MUST(fi_accept, channel->ep, NULL, 0);
        fi_freeinfo(event.info);
    }
    channel->connected = event.type == FI_CONNECTED;
    return !channel->connected;
}

void channel_close(struct channel *channel)
{
    CLOSE(channel->ep);
    buffer_close(&channel->out.buffer);
    buffer_close(&channel->in.buffer);
    stack_close(&channel->stack);
}

void channel_receive(struct channel *channel, size_t size)
{
    struct lane *lane = &channel->in;

    MUST(fi_recv, channel->ep, lane->buffer.data, size, lane->buffer.desc, FI_ADDR_UNSPEC,
         &lane->contexts[lane->posted++ % MAX_IN_FLIGHT]);
    lane->pending++;
}

bool channel_try_send(struct channel *channel, size_t size)
{
    struct lane *lane = &channel->out;
    ssize_t result = fi_send(channel->ep, lane->buffer.data, size, lane->buffer.desc,
                             channel->other, &lane->contexts[lane->posted % MAX_IN_FLIGHT]);

    if (result == -FI_EAGAIN)
        return false;
    must("fi_send", result);
    lane->posted++;
    lane->pending++;
    return true;
}

bool channel_poll(struct channel *channel)
{
    struct completion completion;
    int result = completion_read(channel->stack.cq, &completion);

    if (result == -FI_EAGAIN)
        return false;
    must("fi_cq_read", result);
    must("completion", -completion.error);
    (completion.entry.flags & FI_RECV ? &channel->in : &channel->out)->pending--;
    return true;
}
