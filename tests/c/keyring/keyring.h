/*
 * Self-contained checks of a domain with several keys. The hub has an endpoint and regions for each
 * tenant, on one queue; each tenant's client is a domain of its own, with that one key.
 */
#pragma once

#include "common/options.h"
#include "common/queues.h"
#include "common/stack.h"
#include "common/util.h"

#include <rdma/fi_ext_authkey.h>

enum { TENANTS = 3, SMALL = 64, LARGE = 160 * 1024 };

/* A case returns if every check passed, and exits if not. */
typedef void check(struct options options);

check case_sharing, case_strangers, case_regions, case_rkeys, case_descriptors, case_shared_receive;
check case_tables, case_limit, case_hints, case_sread, case_wait_fd, case_counter_wait;
check case_addresses, case_stale_message;
check case_manage, case_no_agent, case_cut;

/* One end of a tenant's connection. */
struct end {
    struct stack *stack;
    struct fid_ep *ep;
    struct address address;
    fi_addr_t other;
    struct buffer out, in, region;
};

struct tenant {
    char key[FI_AUTHKEY_KEY_SIZE];
    struct fid_pep *listener; /* MSG only */
    struct end inner;         /* the hub's */
    struct end outer;         /* the client's */
    struct stack client;
};

struct hub {
    struct options options;
    struct fi_info *hints;
    struct stack stack;
    struct fi_authkey_ops *ops;
    struct fid_cntr *received; /* bound to each endpoint if the case opens it */
    struct tenant tenants[TENANTS];
    unsigned count;
    unsigned alarms; /* reads of any queue that failed with FI_EACCES */
};

/* Calls a transmit function, making progress while it returns -FI_EAGAIN. */
#define TRY(hub, result, function, ...)                         \
    while (((result) = function(__VA_ARGS__)) == -FI_EAGAIN)    \
    hub_progress(hub)

/* hub.c */
struct fi_info *hub_hints(const struct options *options);
/* Opens a domain with no key, and takes the hints. */
void hub_open(struct hub *hub, struct options options, struct fi_info *hints,
              enum fi_wait_obj wait);
/* Opens a counter of receives. False if the stack has none, as with verbs' own endpoints. */
bool hub_count_receives(struct hub *hub, enum fi_wait_obj wait);
/* Adds a tenant, connected if MSG. With a null key, it gets one that names its place. */
struct tenant *hub_add(struct hub *hub, const char *key);
/* Adds tenants until there are TENANTS. */
void hub_fill(struct hub *hub);
void hub_remove_last(struct hub *hub);
void hub_close(struct hub *hub);
bool hub_is_rdm(const struct hub *hub);
/* A copy of the hub's info for an endpoint with this key. */
struct fi_info *hub_info(const struct hub *hub, const char *key);

/* transfers.c */
void hub_progress(struct hub *hub);
/* Waits for the operation, and returns its error or 0. */
int hub_await(struct hub *hub, struct operation *operation);
/* The next event on one stack, while all make progress. */
struct event hub_event(struct hub *hub, struct stack *stack);
/* Sends one checked message. */
void hub_send(struct hub *hub, struct end *from, struct end *to, size_t size);
/* Sends one each way for each tenant. */
void hub_exchange(struct hub *hub, size_t size);
/* Move SMALL bytes between `from->out` or `from->in` and a region. Return an error or 0. */
int hub_write(struct hub *hub, struct end *from, const struct buffer *region);
int hub_read(struct hub *hub, struct end *from, const struct buffer *region);
bool is_filled(const struct buffer *buffer, size_t size, uint8_t value);
