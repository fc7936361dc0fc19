/* A server, a member that streams to it, and clients that come and go. See ../README.md. */
#pragma once

#include "node.h"

/* A tag has a kind, the size of its message, and the offset of that in the pattern. */
#define TAG_DATA ((uint64_t)1 << 60)
#define TAG_HELLO ((uint64_t)2 << 60)
#define TAG_STREAM ((uint64_t)3 << 60)
#define TAG_DETAILS (TAG_DATA - 1)

uint64_t tag_of(uint64_t kind, size_t size, uint32_t offset);
size_t size_of(uint64_t tag);
/* From 0 to MAX_SIZE, with each power of two as likely as another. */
size_t random_size(uint64_t *state);

/* So many ms, or longer where $SLOWDOWN says that the machine is so many times slower. */
double scaled(double ms);

/* A receive, which is sometimes too short for its message. */
struct inbox {
    struct request request;
    uint8_t *data;
    bool is_posted;
};

ssize_t inbox_post(struct inbox *inbox, struct node *node, uint64_t kind, size_t size);
/* Tells whether the receive has ended. Dies if it has succeeded with anything but its message. */
bool inbox_take(struct inbox *inbox);

/* The server's address and region, from the operands. */
struct target {
    struct address address;
    uint64_t rkey;
    uint64_t base;
};

void serve(const struct options *options, uint64_t seed);
void stream(const struct options *options, struct target server);
void run_clients(struct options *options, struct target server, uint64_t seed);
