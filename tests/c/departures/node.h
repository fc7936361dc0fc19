/* An RDM endpoint whose messages can be checked, for the programs `scripted` and `churn`. */
#pragma once

#include "common/options.h"
#include "common/stack.h"
#include "common/util.h"

#include <rdma/fi_errno.h>
#include <rdma/fi_ext_authkey.h>
#include <rdma/fi_tagged.h>

/* A message is a part of `pattern`. Its tag says where that starts. */
enum { MAX_SIZE = 4 << 20, OFFSETS = 4096, PATTERN_SIZE = MAX_SIZE + OFFSETS };
extern uint8_t *pattern;

struct node {
    struct stack stack;
    struct fid_ep *ep;
    struct address address;
    struct fi_authkey_ops *ops; /* null on a bare stack */
    unsigned denials;           /* reads of the queue that returned -FI_EACCES */
};

/* An operation, which must outlive its completion or the endpoint. */
struct request {
    struct fi_context2 context;
    bool is_pending;
    int error; /* positive errno, or 0 */
    size_t size;
    uint64_t tag;
    fi_addr_t source;
};

void pattern_make(void);
const uint8_t *pattern_of(uint64_t tag);
/* The next of a seeded series of numbers below `limit`. */
uint32_t random_below(uint64_t *state, uint32_t limit);

/* ofi_rxm registers the buffers of this node's messages itself. */
void node_open(struct node *node, const struct options *options, enum fi_wait_obj wait);
/* Opens the endpoint, on `port` unless that is 0. Returns 0 or a negative errno. */
int node_listen(struct node *node, uint16_t port);
void node_close(struct node *node);
/* Prints the line with which a test learns the node's address. */
void node_announce(const struct node *node, const struct buffer *region);

/* Reads one completion into its request, and tells whether the queue had anything. */
bool node_progress(struct node *node);
/* Notes the result of a call that posts `request`, and gives that result. */
ssize_t posted(struct request *request, ssize_t result);

/* Prints the process's descriptors, and the bytes that it has allocated. */
void print_usage(void);
/* Gives a line from stdin without its newline: "" if none is there yet, and null at the end. */
char *next_line(int timeout_ms);
