/* Receives from the clients, often late, sends to each that says hello, and checks the member's stream. */
#include "churn.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { INBOXES = 4, REPLIES = 32, QUIET_MS = 300, TIME_LIMIT_S = 140 };

struct reply {
    enum { REPLY_FREE, REPLY_DUE, REPLY_POSTED } state;
    struct request request;
    fi_addr_t to;
    uint64_t tag;
};

static struct node node;
static struct inbox inboxes[INBOXES], hello, member;
static struct reply replies[REPLIES];
static uint64_t state;
static double late_until_ms;
static unsigned received, truncated, lost, replied, unreplied, streamed;

static bool serve_inbox(struct inbox *inbox)
{
    bool has_ended = inbox_take(inbox);
    int error = inbox->request.error;

    if (has_ended) {
        received += !error;
        truncated += error == FI_ETRUNC;
        lost += error && error != FI_ETRUNC;
        if (!random_below(&state, 100))
            late_until_ms = now_ms() + scaled(random_below(&state, 60));
    }
    if (!inbox->is_posted && now_ms() >= late_until_ms) {
        size_t size = random_below(&state, 8) ? MAX_SIZE : 1 + random_size(&state) / 2;
        MUST(inbox_post, inbox, &node, TAG_DATA, size);
    }
    return has_ended;
}

static bool serve_hello(void)
{
    bool has_ended = inbox_take(&hello);

    for (int i = 0; has_ended && !hello.request.error && i < REPLIES; i++) {
        if (replies[i].state == REPLY_FREE) {
            struct address client = address_from(hello.data, hello.request.size);
            uint64_t tag = tag_of(TAG_DATA, random_size(&state), random_below(&state, OFFSETS));

            replies[i] = (struct reply){REPLY_DUE, .to = stack_insert(&node.stack, &client), tag};
            break;
        }
    }
    if (!hello.is_posted)
        MUST(inbox_post, &hello, &node, TAG_HELLO, sizeof(struct address));
    return has_ended;
}

/* Tells whether the reply has yet to end. */
static bool serve_reply(struct reply *reply)
{
    ssize_t result = 0;

    if (reply->state == REPLY_DUE) {
        result = fi_tsend(node.ep, pattern_of(reply->tag), size_of(reply->tag), NULL, reply->to,
                          reply->tag, &reply->request);
        if (posted(&reply->request, result) != -FI_EAGAIN)
            reply->state = REPLY_POSTED;
    }
    if (reply->state == REPLY_POSTED && !reply->request.is_pending) {
        *(result || reply->request.error ? &unreplied : &replied) += 1;
        MUST(fi_av_remove, node.stack.av, &reply->to, 1, 0);
        reply->state = REPLY_FREE;
    }
    return reply->state != REPLY_FREE;
}

static void serve_member(void)
{
    if (inbox_take(&member))
        EXPECT(!member.request.error && (uint32_t)member.request.tag == streamed++);
    if (!member.is_posted)
        MUST(inbox_post, &member, &node, TAG_STREAM, MAX_SIZE);
}

/* Tells whether the clients have given it anything to do. */
static bool serve_once(void)
{
    bool has_progressed = node_progress(&node);
    bool is_busy = serve_hello() || now_ms() < late_until_ms;

    serve_member();
    for (int i = 0; i < INBOXES; i++)
        is_busy |= serve_inbox(&inboxes[i]);
    for (int i = 0; i < REPLIES; i++)
        is_busy |= serve_reply(&replies[i]);
    if (!has_progressed)
        sleep_ms(scaled(0.1));
    return is_busy;
}

/* With no client left, every send must end, and no receive may still be waiting for a client. */
static void settle(void)
{
    alarm(TIME_LIMIT_S);
    for (double busy_ms = now_ms(); now_ms() < busy_ms + scaled(QUIET_MS);)
        if (serve_once())
            busy_ms = now_ms();
    for (int i = 0; i < INBOXES; i++) {
        MUST(fi_cancel, &node.ep->fid, &inboxes[i].request);
        while (inboxes[i].request.is_pending)
            node_progress(&node);
        if (inboxes[i].request.error == FI_ECANCELED)
            inboxes[i].is_posted = false;
    }
    alarm(0);
}

void serve(const struct options *options, uint64_t seed)
{
    state = seed;
    node_open(&node, options, FI_WAIT_NONE);
    /* Clients read this, and write to each place the bytes that are there already. */
    struct buffer region = buffer_open(&node.stack, PATTERN_SIZE, ACCESS_REMOTE);
    memcpy(region.data, pattern, PATTERN_SIZE);
    MUST(node_listen, &node, 0);
    node_announce(&node, &region);

    for (char *line; (line = next_line(0)); serve_once()) {
        if (!*line)
            continue;
        settle();
        print_usage();
        printf(" received=%u truncated=%u lost=%u replied=%u unreplied=%u streamed=%u cuts=%u\n",
               received, truncated, lost, replied, unreplied, streamed, node.denials);
    }
    EXPECT(memcmp(region.data, pattern, PATTERN_SIZE) == 0);
    CLOSE(node.ep);
    buffer_close(&region);
    node_close(&node);
}
