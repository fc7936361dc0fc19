/* A libfabric process that a test scripts through stdin. See ../README.md for the commands. */
#pragma once

#include "common/options.h"
#include "common/queues.h"
#include "common/stack.h"
#include "common/util.h"

#include <rdma/fi_ext_authkey.h>

enum { MAX_MESSAGE = 16 * 1024, LARGE_MESSAGE = 512 * 1024, REGION_SIZE = 4096 };

struct bytes {
    uint8_t *data;
    size_t size;
};

/* An operation with its memory. Kept until exit, since one that timed out may still complete. */
struct transfer {
    struct operation operation; /* first, so that a completion's context is also the transfer */
    struct buffer buffer;
    struct fid_ep *receiver; /* null unless this is a receive */
    struct transfer *next;
};

/* A way to reach one address: a connection (MSG), or an address vector's entry (RDM). */
struct link {
    enum { LINK_PENDING, LINK_UP, LINK_DOWN } state;
    struct address address;
    struct fid_ep *ep;
    fi_addr_t handle;
    struct event outcome; /* the event that ended LINK_PENDING */
    struct link *next;
};

struct request {
    struct event event;
    bool shown;
    struct request *next;
};

struct stream {
    const struct link *link;
    uint64_t rkey;
    uint64_t base;
    struct transfer *send;
    struct transfer *write;
};

struct peer {
    struct options options;
    struct stack stack;
    struct fi_authkey_ops *ops; /* null on a bare stack */
    struct fid_ep *rdm_ep;
    struct buffer region;

    struct transfer *transfers;
    struct link *links;   /* newest first */
    struct request *held; /* oldest first */

    struct stream stream;
    struct transfer *claim;

    struct bytes *messages;
    size_t message_count;
    size_t messages_shown;

    unsigned requests;
    unsigned connections;
    unsigned cq_errors;
    unsigned shutdowns;
    unsigned cuts;
    struct fi_authkey_cut_entry last_cut;
    struct fid_eq *cut_eq;

    int poll_interval_ms; /* 0 unless $PEER_POLL_INTERVAL_MS is set */
    double pace_ms;
    double last_progress_ms;
    double asleep_until_ms;
};

/* commands.c */
void command_run(struct peer *peer, char *line);

/* progress.c */
void progress_if_due(struct peer *peer);
/* Pauses, then makes progress. Returns false once the deadline has passed. */
bool progress_until(struct peer *peer, double deadline);

/* transfers.c */
struct transfer *transfer_new(struct peer *peer, size_t size);
void transfers_post_receives(struct peer *peer, struct fid_ep *ep);
void transfers_on_completion(struct peer *peer, const struct completion *completion);
unsigned transfers_touched(const struct peer *peer);
void transfers_close(struct peer *peer);

/* links.c */
/* The newest link to `address` that isn't down, or a new one. Returns 0 or fi_connect's error. */
int link_find(struct peer *peer, const struct address *address, struct link **link);
int link_connect(struct peer *peer, const struct address *address, struct bytes data,
                 struct link **link);
/* Waits while the link is pending, and closes it unless it came up. Returns false on timeout. */
bool link_settle(struct peer *peer, struct link *link, double deadline);
/* Answer the oldest held request. They return 0 or a negative errno. */
int link_accept(struct peer *peer, struct bytes data);
int link_reject(struct peer *peer, struct bytes data);
void links_on_event(struct peer *peer, const struct event *event);
void links_close(struct peer *peer);

/* stream.c */
void stream_start(struct peer *peer, const struct link *link, uint64_t rkey, uint64_t base);
void stream_feed(struct peer *peer);
/* Posts a receive for one of another peer's large messages. */
ssize_t stream_claim(struct peer *peer, struct transfer **claim);

/* hex.c */
/* Decodes in place; "-" is empty. */
struct bytes hex_decode(char *text);
void hex_print(const uint8_t *data, size_t size);
