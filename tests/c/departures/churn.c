#include "churn.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

uint64_t tag_of(uint64_t kind, size_t size, uint32_t offset)
{
    return kind | (uint64_t)size << 32 | offset;
}

size_t size_of(uint64_t tag)
{
    return (tag & TAG_DETAILS) >> 32;
}

size_t random_size(uint64_t *state)
{
    uint32_t limit = MAX_SIZE >> random_below(state, 23);

    return random_below(state, 8) ? random_below(state, limit + 1) : limit;
}

double scaled(double ms)
{
    const char *slowdown = getenv("SLOWDOWN");

    return slowdown ? ms * (double)parse_number(slowdown) : ms;
}

ssize_t inbox_post(struct inbox *inbox, struct node *node, uint64_t kind, size_t size)
{
    struct request *request = &inbox->request;

    if (!inbox->data)
        EXPECT((inbox->data = malloc(MAX_SIZE)));
    ssize_t result =
        fi_trecv(node->ep, inbox->data, size, NULL, FI_ADDR_UNSPEC, kind, TAG_DETAILS, request);
    inbox->is_posted = posted(request, result) == 0;
    return result;
}

bool inbox_take(struct inbox *inbox)
{
    const struct request *request = &inbox->request;

    if (!inbox->is_posted || request->is_pending)
        return false;
    inbox->is_posted = false;
    if (!request->error && (request->tag & ~TAG_DETAILS) != TAG_HELLO) {
        EXPECT(request->size == size_of(request->tag));
        EXPECT(memcmp(inbox->data, pattern_of(request->tag), request->size) == 0);
    }
    return true;
}

/* Sends numbered messages until its input ends. None of them may fail. */
void stream(const struct options *options, struct target server)
{
    struct node node;
    struct request request;
    uint64_t state = 0;
    uint32_t sent = 0;

    node_open(&node, options, FI_WAIT_NONE);
    MUST(node_listen, &node, 0);
    fi_addr_t to = stack_insert(&node.stack, &server.address);
    node_announce(&node, &(struct buffer){0});
    for (char *line; (line = next_line((int)scaled(5))) && !*line; sent++) {
        uint64_t tag = tag_of(TAG_STREAM, random_size(&state) / 16, sent);
        ssize_t result;

        while ((result = fi_tsend(node.ep, pattern_of(tag), size_of(tag), NULL, to, tag,
                                  &request)) == -FI_EAGAIN)
            if (!node_progress(&node))
                sleep_ms(scaled(0.5));
        must("fi_tsend", posted(&request, result));
        while (request.is_pending)
            if (!node_progress(&node))
                sleep_ms(scaled(0.5));
        EXPECT(!request.error && !node.denials);
    }
    printf("streamed count=%u\n", sent);
    while (next_line((int)scaled(1)))
        node_progress(&node);
    node_close(&node);
}

int main(int argc, char **argv)
{
    struct options options = options_parse(argc, argv);
    char **operands = options.operands;

    setvbuf(stdout, NULL, _IOLBF, 0);
    pattern_make();
    if (options.operand_count == 2 && strcmp(operands[0], "server") == 0) {
        serve(&options, parse_number(operands[1]));
        return EXIT_SUCCESS;
    }
    if (options.operand_count != 5)
        die("usage: churn server SEED, or churn member|clients SEED ADDR RKEY BASE");

    struct target server = {address_parse(operands[2]), parse_number(operands[3]),
                            parse_number(operands[4])};
    if (strcmp(operands[0], "member") == 0)
        stream(&options, server);
    else
        run_clients(&options, server, parse_number(operands[1]));
    return EXIT_SUCCESS;
}
