#include "peer.h"

#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void subscribe(struct peer *peer)
{
    struct stack *stack = &peer->stack;

    if (fi_open_ops(&stack->domain->fid, FI_AUTHKEY_OPS_1, 0, (void **)&peer->ops, NULL))
        return;
    MUST(fi_eq_open, stack->fabric, &(struct fi_eq_attr){0}, &peer->cut_eq, NULL);
    must("subscribe", peer->ops->subscribe(stack->domain, peer->cut_eq));
}

static struct address peer_open(struct peer *peer)
{
    uint64_t tagged = peer->options.tagged ? FI_TAGGED | FI_DIRECTED_RECV : 0;
    struct fi_info *hints = options_hints(&peer->options, FI_MSG | FI_RMA | tagged);
    struct fi_info *info;

    must("fi_getinfo", options_getinfo(&peer->options, hints, &info));
    fi_freeinfo(hints);
    stack_open(&peer->stack, info, FI_WAIT_NONE);
    subscribe(peer);
    peer->region = buffer_open(&peer->stack, REGION_SIZE, ACCESS_REMOTE);
    if (peer->options.type == FI_EP_MSG)
        return stack_listen(&peer->stack);

    peer->rdm_ep = stack_endpoint(&peer->stack, info);
    MUST(fi_enable, peer->rdm_ep);
    transfers_post_receives(peer, peer->rdm_ep);
    return address_of(&peer->rdm_ep->fid);
}

static void peer_close(struct peer *peer)
{
    links_close(peer);
    CLOSE(peer->rdm_ep);
    transfers_close(peer);
    buffer_close(&peer->region);
    CLOSE(peer->cut_eq);
    stack_close(&peer->stack);
}

static void await_input(struct peer *peer)
{
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    int interval_ms = peer->poll_interval_ms ? peer->poll_interval_ms : 1;

    sleep_ms(peer->asleep_until_ms - now_ms());
    do
        progress_if_due(peer);
    while (poll(&input, 1, interval_ms) <= 0);
    /* A command such as `status` must not report on queues that were read an interval ago. */
    progress_if_due(peer);
}

static void serve(struct peer *peer)
{
    char *line = NULL;
    size_t capacity = 0;

    /* poll can't see lines that stdio has read ahead. */
    setvbuf(stdin, NULL, _IONBF, 0);
    for (;;) {
        await_input(peer);
        if (getline(&line, &capacity, stdin) < 0)
            break;
        line[strcspn(line, "\n")] = '\0';
        command_run(peer, line);
    }
    free(line);
}

int main(int argc, char **argv)
{
    struct peer peer = {.options = options_parse(argc, argv)};
    const char *interval = getenv("PEER_POLL_INTERVAL_MS");

    if (interval)
        peer.poll_interval_ms = (int)parse_number(interval);
    if (peer.options.operand_count)
        die("peer: commands go on stdin, not the command line");
    if (peer.options.manual && peer.options.type != FI_EP_MSG)
        die("peer: --manual needs --type msg");

    struct address address = peer_open(&peer);
    printf("ready addr=%s rkey=%" PRIu64 " base=%" PRIu64 " provider=%s\n",
           address_format(&address).text, peer.region.rkey, peer.region.base,
           peer.stack.info->fabric_attr->prov_name);
    fflush(stdout);

    serve(&peer);
    peer_close(&peer);
    return EXIT_SUCCESS;
}
