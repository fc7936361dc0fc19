/* Self-contained checks of one libfabric feature each, between two domains of one process. */
#pragma once

#include "common/options.h"
#include "common/queues.h"
#include "common/stack.h"
#include "common/util.h"

/* The exit status of a case that the stack doesn't offer. */
enum { EXIT_NOT_OFFERED = 77 };

enum { SMALL = 64, LARGE = 5 * 1024 * 1024 + 3 };

/* A case returns if the feature worked, and exits if not. */
typedef void feature(struct options options);

feature case_msg, case_msg_large, case_tagged, case_tagged_large, case_self, case_connected_msg,
    case_shared_receive;
feature case_rma, case_connected_rma, case_atomics, case_counters, case_collectives;
feature case_cq_sread, case_cq_wait_fd, case_wait_set, case_auto_progress, case_threads;
feature case_eq_user_events, case_eq_wait_fd, case_eq_sread, case_eq_order;
feature case_accept_data, case_reject_data, case_shutdown, case_names, case_no_listener;
feature case_close_listener, case_close_connecting, case_rdm_cycles, case_msg_cycles;
feature case_reopen_sread, case_reopen_counter, case_reopen_poll_list, case_reopen_wait_set;
feature report_describe, report_keys;

struct side {
    struct stack stack;
    struct fid_ep *ep;
    struct address address;
    fi_addr_t other;               /* the other side in this side's address vector */
    struct operation remote_write; /* completed by a write that carries remote CQ data */
    struct event event;            /* read, but not yet returned by pair_event */
    bool has_event;
};

/* Where it matters, `a` connects or sends and `b` listens or receives. */
struct pair {
    struct side a;
    struct side b;
};

/* Like MUST, but exits EXIT_NOT_OFFERED if the error says that there is no such feature. */
#define OFFERED(function, ...) offered(#function, function(__VA_ARGS__))
long offered(const char *call, long result);

/* Calls a transmit function, making progress while it returns -FI_EAGAIN. */
#define POST(pair, function, ...)                                  \
    do {                                                           \
        ssize_t posted;                                            \
        while ((posted = function(__VA_ARGS__)) == -FI_EAGAIN)     \
            pair_progress(pair);                                   \
        must(#function, posted);                                   \
    } while (0)

/* pair.c */
struct fi_info *hints_for(struct options options, enum fi_ep_type type, uint64_t caps);
/* Opens both stacks, without endpoints, and frees the hints. */
void pair_open(struct pair *pair, struct options options, struct fi_info *hints,
               enum fi_wait_obj wait);
/* RDM: creates the endpoints that are missing, enables both and exchanges their addresses. */
void pair_enable(struct pair *pair);
/* An RDM or MSG pair, ready to transfer. */
void pair_start(struct pair *pair, struct options options, enum fi_ep_type type, uint64_t caps);
void pair_close_endpoints(struct pair *pair);
void pair_close(struct pair *pair);
void side_progress(struct side *side);
void pair_progress(struct pair *pair);
/* Waits for the operation to succeed, and makes it ready for reuse. */
struct fi_cq_tagged_entry pair_await(struct pair *pair, struct operation *operation);

/* dial.c */
/* Opens an MSG pair in which `b` listens. */
void pair_listen(struct pair *pair, struct options options, uint64_t caps, enum fi_wait_obj wait);
void pair_dial(struct pair *pair, const void *data, size_t size);
/* Accepts with `b`'s endpoint, creating it if it is missing. Frees the request's info. */
void pair_accept(struct pair *pair, struct event *request, const void *data, size_t size);
/* Waits for both FI_CONNECTED events, and returns `a`'s. */
struct event pair_await_connected(struct pair *pair);
void pair_connect(struct pair *pair);
/* The next event on one side, while both make progress. */
struct event pair_event(struct pair *pair, struct side *side);
struct event pair_expect_event(struct pair *pair, struct side *side, uint32_t type);

/* lifetimes.c */
int count_descriptors(void);

/* data.c */
void pattern_fill(uint8_t *data, size_t size, unsigned seed);
void pattern_check(const uint8_t *data, size_t size, unsigned seed);
/* Sends one checked message. */
void pair_send(struct pair *pair, struct side *from, struct side *to, size_t size);
/* Sends one each way. */
void pair_exchange(struct pair *pair, size_t size);
