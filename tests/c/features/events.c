/* Event queues: the application's own events, peeking and blocking. */
#include "features.h"

#include <poll.h>
#include <pthread.h>

enum { CALLER_DELAY_MS = 100 };

static void expect_user_event(struct fid_eq *eq, uint64_t data, uint64_t flags)
{
    struct fi_eq_entry entry = {0};
    uint32_t type;

    EXPECT(MUST(fi_eq_read, eq, &type, &entry, sizeof(entry), flags) == sizeof(entry));
    EXPECT(type == FI_NOTIFY && entry.fid == &eq->fid && entry.context == eq);
    EXPECT(entry.data == data);
}

void case_eq_user_events(struct options options)
{
    enum { EVENTS = 3 };
    struct fi_eq_attr attr = {.flags = FI_WRITE, .wait_obj = FI_WAIT_FD};
    struct pair pair;
    struct fid_eq *eq;
    struct fi_eq_entry entry;
    struct pollfd wait = {.events = POLLIN};
    uint32_t type;

    pair_open(&pair, options, hints_for(options, FI_EP_MSG, FI_MSG), FI_WAIT_NONE);
    OFFERED(fi_eq_open, pair.a.stack.fabric, &attr, &eq, NULL);
    MUST(fi_control, &eq->fid, FI_GETWAIT, &wait.fd);
    EXPECT(fi_eq_sread(eq, &type, &entry, sizeof(entry), 20, 0) == -FI_EAGAIN);
    MUST(fi_trywait, pair.a.stack.fabric, &(struct fid *){&eq->fid}, 1);
    EXPECT(poll(&wait, 1, 0) == 0);

    for (uint64_t i = 0; i < EVENTS; i++) {
        entry = (struct fi_eq_entry){.fid = &eq->fid, .context = eq, .data = i};
        EXPECT(MUST(fi_eq_write, eq, FI_NOTIFY, &entry, sizeof(entry), 0) == sizeof(entry));
    }
    EXPECT(poll(&wait, 1, -1) == 1);
    for (uint64_t i = 0; i < EVENTS; i++) {
        expect_user_event(eq, i, FI_PEEK);
        expect_user_event(eq, i, 0);
    }
    EXPECT(fi_eq_read(eq, &type, &entry, sizeof(entry), 0) == -FI_EAGAIN);

    CLOSE(eq);
    pair_close(&pair);
}

/* Blocks until the side has a connection event without data, and returns it. */
typedef struct event event_sleeper(struct side *side);

static struct event block_in_poll(struct side *side)
{
    struct fid *queue = &side->stack.eq->fid;
    struct pollfd wait = {.events = POLLIN};
    struct event event;

    OFFERED(fi_control, queue, FI_GETWAIT, &wait.fd);
    while (!event_read(side->stack.eq, &event)) {
        int result = fi_trywait(side->stack.fabric, &queue, 1);

        if (result == -FI_EAGAIN)
            continue;
        must("fi_trywait", result);
        EXPECT(poll(&wait, 1, -1) == 1);
    }
    must("event", -event.error);
    return event;
}

static struct event block_in_sread(struct side *side)
{
    struct fi_eq_cm_entry entry;
    uint32_t type;

    MUST(fi_eq_sread, side->stack.eq, &type, &entry, sizeof(entry), -1, 0);
    return (struct event){.type = type, .fid = entry.fid, .info = entry.info};
}

struct caller {
    struct pair *pair;
    event_sleeper *block;
};

static void *call_late(void *argument)
{
    struct caller *caller = argument;

    sleep_ms(CALLER_DELAY_MS);
    pair_dial(caller->pair, NULL, 0);
    EXPECT(caller->block(&caller->pair->a).type == FI_CONNECTED);
    return NULL;
}

/* Each side has a thread, and sleeps through every step of the connection. */
static void connect_asleep(struct options options, event_sleeper *block)
{
    struct pair pair;
    struct caller caller = {&pair, block};
    pthread_t thread;

    pair_listen(&pair, options, FI_MSG, FI_WAIT_FD);
    EXPECT(pthread_create(&thread, NULL, call_late, &caller) == 0);

    struct event request = block(&pair.b);
    EXPECT(request.type == FI_CONNREQ);
    pair_accept(&pair, &request, NULL, 0);
    EXPECT(block(&pair.b).type == FI_CONNECTED);
    EXPECT(pthread_join(thread, NULL) == 0);

    pair_exchange(&pair, SMALL);
    pair_close(&pair);
}

void case_eq_wait_fd(struct options options)
{
    connect_asleep(options, block_in_poll);
}

void case_eq_sread(struct options options)
{
    connect_asleep(options, block_in_sread);
}

/* Reads only the caller's queue, until it connects or has had time to. */
static void let_caller_run(struct pair *pair)
{
    struct event event;

    for (double end = now_ms() + CALLER_DELAY_MS; now_ms() < end; sleep_ms(1))
        if (event_read(pair->a.stack.eq, &event)) {
            EXPECT(!event.error && event.type == FI_CONNECTED);
            return;
        }
}

/* A server that accepts in turn takes any event but FI_CONNECTED after an accept as an error. */
void case_eq_order(struct options options)
{
    struct pair pair;
    struct fi_eq_attr attr = {.flags = FI_WRITE};

    pair_open(&pair, options, hints_for(options, FI_EP_MSG, FI_MSG), FI_WAIT_NONE);
    CLOSE(pair.b.stack.eq);
    OFFERED(fi_eq_open, pair.b.stack.fabric, &attr, &pair.b.stack.eq, NULL);
    pair.b.address = stack_listen(&pair.b.stack);
    pair_dial(&pair, NULL, 0);
    struct event request = pair_expect_event(&pair, &pair.b, FI_CONNREQ);

    /* Under authkey, an unread event holds a place in the queue for the next request. */
    struct fid_eq *eq = pair.b.stack.eq;
    struct fi_eq_entry entry = {.fid = &eq->fid, .context = eq};
    MUST(fi_eq_write, eq, FI_NOTIFY, &entry, sizeof(entry), 0);
    pair_accept(&pair, &request, NULL, 0);
    let_caller_run(&pair);

    struct fid_ep *first = pair.a.ep;
    pair_dial(&pair, NULL, 0);
    let_caller_run(&pair);

    expect_user_event(eq, 0, 0);
    pair_expect_event(&pair, &pair.b, FI_CONNECTED);
    while (!pair.b.has_event) {
        let_caller_run(&pair);
        pair.b.has_event = event_read(eq, &pair.b.event);
    }
    request = pair_expect_event(&pair, &pair.b, FI_CONNREQ);
    MUST(fi_reject, pair.b.stack.pep, request.info->handle, NULL, 0);
    fi_freeinfo(request.info);
    CLOSE(first);
    pair_close(&pair);
}
