/* The commands. Each prints one line; command_run ends and flushes it. */
#include "peer.h"

#include <rdma/fi_rma.h>
#include <stdio.h>
#include <string.h>

/* A command being run: the arguments not yet taken, and when it began. */
struct call {
    struct peer *peer;
    char *rest;
    double start_ms;
};

/* What send, write and read ask for. */
struct transmit {
    enum { SEND, WRITE, READ } kind;
    struct address address;
    uint64_t rkey;
    uint64_t base;
    struct bytes payload; /* for a read, only the size */
    double deadline;
};

static char *take_word(struct call *call)
{
    char *word = call->rest;

    call->rest += strcspn(word, " ");
    if (call->rest == word)
        die("peer: a command or an argument is missing");
    if (*call->rest)
        *call->rest++ = '\0';
    return word;
}

static uint64_t take_number(struct call *call)
{
    return parse_number(take_word(call));
}

static double take_deadline(struct call *call)
{
    return call->start_ms + (double)take_number(call);
}

static struct bytes take_text(struct call *call)
{
    return (struct bytes){(uint8_t *)call->rest, strlen(call->rest)};
}

static struct transmit take_target(struct call *call, int kind)
{
    struct transmit transmit = {.kind = kind, .address = address_parse(take_word(call))};

    if (kind != SEND) {
        transmit.rkey = take_number(call);
        transmit.base = take_number(call);
    }
    return transmit;
}

static void print_data(const char *prefix, const uint8_t *data, size_t size)
{
    printf("%s data=", prefix);
    hex_print(data, size);
}

static void print_failure(const struct call *call, const char *stage, int error)
{
    printf("failed call=%s errno=%d ms=%.0f", stage, error, now_ms() - call->start_ms);
}

static ssize_t post(const struct transmit *transmit, const struct link *link,
                    struct transfer *transfer)
{
    struct buffer *buffer = &transfer->buffer;
    struct fi_msg_rma rma = {
        .msg_iov = &(struct iovec){buffer->data, buffer->size},
        .desc = &buffer->desc,
        .iov_count = 1,
        .addr = link->handle,
        .rma_iov = &(struct fi_rma_iov){transmit->base, buffer->size, transmit->rkey},
        .rma_iov_count = 1,
        .context = &transfer->operation,
    };

    if (transmit->kind == WRITE)
        return fi_writemsg(link->ep, &rma, FI_COMPLETION | FI_DELIVERY_COMPLETE);
    if (transmit->kind == READ)
        return fi_readmsg(link->ep, &rma, FI_COMPLETION);
    return fi_send(link->ep, buffer->data, buffer->size, buffer->desc, link->handle,
                   &transfer->operation);
}

/* Returns a link that came up, or prints the answer and returns null. */
static struct link *reach(struct call *call, const struct transmit *transmit)
{
    struct link *link;
    int result = link_find(call->peer, &transmit->address, &link);

    if (result)
        print_failure(call, "connect", -result);
    else if (!link_settle(call->peer, link, transmit->deadline))
        printf("timeout");
    else if (link->outcome.error)
        print_failure(call, "connect", link->outcome.error);
    else
        return link;
    return NULL;
}

static void run_transmit(struct call *call, const struct transmit *transmit)
{
    struct link *link = reach(call, transmit);
    if (!link)
        return;

    struct transfer *transfer = transfer_new(call->peer, transmit->payload.size);
    const struct operation *operation = &transfer->operation;
    if (transmit->payload.data)
        memcpy(transfer->buffer.data, transmit->payload.data, transmit->payload.size);

    ssize_t result;
    while ((result = post(transmit, link, transfer)) == -FI_EAGAIN &&
           progress_until(call->peer, transmit->deadline))
        continue;
    while (result == 0 && !operation->done && progress_until(call->peer, transmit->deadline))
        continue;

    if (result && result != -FI_EAGAIN)
        print_failure(call, "transmit", (int)-result);
    else if (!operation->done)
        printf("timeout");
    else if (operation->result.error)
        print_failure(call, "completion", operation->result.error);
    else if (transmit->kind == READ)
        print_data("ok", transfer->buffer.data, transfer->buffer.size);
    else
        printf("ok");
}

static void run_with_text(struct call *call, int kind)
{
    struct transmit transmit = take_target(call, kind);

    transmit.deadline = take_deadline(call);
    transmit.payload = take_text(call);
    run_transmit(call, &transmit);
}

static void do_send(struct call *call)
{
    run_with_text(call, SEND);
}

static void do_write(struct call *call)
{
    run_with_text(call, WRITE);
}

static void do_sendhex(struct call *call)
{
    struct transmit transmit = take_target(call, SEND);

    transmit.deadline = take_deadline(call);
    transmit.payload = hex_decode(take_word(call));
    run_transmit(call, &transmit);
}

static void do_read(struct call *call)
{
    struct transmit transmit = take_target(call, READ);

    transmit.payload.size = take_number(call);
    transmit.deadline = take_deadline(call);
    run_transmit(call, &transmit);
}

static void do_recv(struct call *call)
{
    struct peer *peer = call->peer;
    double deadline = take_deadline(call);

    while (peer->messages_shown == peer->message_count) {
        if (!progress_until(peer, deadline)) {
            printf("timeout");
            return;
        }
    }
    struct bytes message = peer->messages[peer->messages_shown++];
    print_data("message", message.data, message.size);
}

static void do_stream(struct call *call)
{
    struct transmit target = take_target(call, WRITE);
    struct link *link;

    EXPECT(call->peer->options.tagged);
    must("link", link_find(call->peer, &target.address, &link));
    stream_start(call->peer, link, target.rkey, target.base);
    printf("ok");
}

static void do_claim(struct call *call)
{
    double deadline = take_deadline(call);
    struct transfer *claim;
    ssize_t result = stream_claim(call->peer, &claim);

    while (result == 0 && !claim->operation.done && progress_until(call->peer, deadline))
        continue;
    if (result || claim->operation.result.error)
        print_failure(call, "claim", result ? (int)-result : claim->operation.result.error);
    else
        printf(claim->operation.done ? "ok" : "timeout");
}

static void do_status(struct call *call)
{
    const struct peer *peer = call->peer;
    size_t used = peer->region.size;

    while (used && !peer->region.data[used - 1])
        used--;

    printf("status messages=");
    for (size_t i = 0; i < peer->message_count; i++) {
        if (i)
            putchar(',');
        hex_print(peer->messages[i].data, peer->messages[i].size);
    }
    printf(" region=");
    hex_print(peer->region.data, used);
    printf(" touched=%u requests=%u connections=%u cq_errors=%u", transfers_touched(peer),
           peer->requests, peer->connections, peer->cq_errors);
}

static void do_who(struct call *call)
{
    struct peer *peer = call->peer;
    struct fi_authkey_peer who;
    struct link *link = peer->links;
    struct fid *fid;

    if (peer->rdm_ep) {
        struct address address = address_parse(take_word(call));

        must("link", link_find(peer, &address, &link));
    }
    EXPECT(peer->ops && (peer->held || link));
    fid = peer->held ? peer->held->event.info->handle : &link->ep->fid;

    int result = peer->ops->peer(peer->stack.domain, fid, link ? link->handle : 0, &who);
    if (result)
        print_failure(call, "who", -result);
    else
        printf("peer method=%s job=%s uid=%u node=%s", who.method, who.job, who.uid, who.node);
}

static void do_cuts(struct call *call)
{
    const struct peer *peer = call->peer;

    printf("cuts count=%u reason=%s job=%s shutdowns=%u", peer->cuts, peer->last_cut.reason,
           peer->last_cut.peer.job, peer->shutdowns);
}

static void do_sleep(struct call *call)
{
    call->peer->asleep_until_ms = take_deadline(call);
    printf("sleeping");
}

static void do_pace(struct call *call)
{
    call->peer->pace_ms = (double)take_number(call);
    printf("ok");
}

static void do_connect(struct call *call)
{
    struct address address = address_parse(take_word(call));
    double deadline = take_deadline(call);
    struct link *link;
    int result = link_connect(call->peer, &address, hex_decode(take_word(call)), &link);

    if (result) {
        print_failure(call, "connect", -result);
    } else if (!link_settle(call->peer, link, deadline)) {
        printf("timeout");
    } else if (link->outcome.error) {
        printf("refused errno=%d", link->outcome.error);
        print_data("", link->outcome.data, link->outcome.size);
    } else {
        struct address local = address_of(&link->ep->fid);

        print_data("connected", link->outcome.data, link->outcome.size);
        printf(" local=%s", address_format(&local).text);
    }
}

static void do_cmsize(struct call *call)
{
    printf("cmsize bytes=%zu", stack_cm_data_size(&call->peer->stack));
}

static struct request *first_unshown(struct request *request)
{
    while (request && request->shown)
        request = request->next;
    return request;
}

static void do_request(struct call *call)
{
    double deadline = take_deadline(call);
    struct request *request;

    while (!(request = first_unshown(call->peer->held))) {
        if (!progress_until(call->peer, deadline)) {
            printf("timeout");
            return;
        }
    }

    const struct fi_info *info = request->event.info;
    struct address caller = address_from(info->dest_addr, info->dest_addrlen);
    request->shown = true;
    print_data("request", request->event.data, request->event.size);
    printf(" peer=%s", address_format(&caller).text);
}

static void answer_request(struct call *call, const char *stage,
                           int (*answer)(struct peer *, struct bytes))
{
    if (!call->peer->held)
        die("peer: no request to %s", stage);

    int result = answer(call->peer, hex_decode(take_word(call)));
    if (result)
        print_failure(call, stage, -result);
    else
        printf("ok");
}

static void do_accept(struct call *call)
{
    answer_request(call, "accept", link_accept);
}

static void do_reject(struct call *call)
{
    answer_request(call, "reject", link_reject);
}

static const struct {
    const char *name;
    void (*run)(struct call *);
    bool msg_only;
} COMMANDS[] = {
    {"send", do_send, false},      {"sendhex", do_sendhex, false}, {"write", do_write, false},
    {"read", do_read, false},      {"recv", do_recv, false},       {"status", do_status, false},
    {"sleep", do_sleep, false},    {"pace", do_pace, false},       {"connect", do_connect, true},
    {"cmsize", do_cmsize, true},   {"request", do_request, true},  {"accept", do_accept, true},
    {"reject", do_reject, true},   {"who", do_who, false},         {"cuts", do_cuts, false},
    {"stream", do_stream, false},  {"claim", do_claim, false},
};

void command_run(struct peer *peer, char *line)
{
    struct call call = {peer, line, now_ms()};
    const char *name = take_word(&call);

    for (size_t i = 0; i < COUNT(COMMANDS); i++) {
        if (strcmp(name, COMMANDS[i].name) != 0)
            continue;
        if (COMMANDS[i].msg_only && peer->rdm_ep)
            die("peer: '%s' needs --type msg", name);
        COMMANDS[i].run(&call);
        putchar('\n');
        fflush(stdout);
        return;
    }
    die("peer: unknown command '%s'", name);
}
