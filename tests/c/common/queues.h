/* Reading completion and event queues, with their error entries folded in. */
#pragma once

#include <rdma/fi_eq.h>
#include <stdbool.h>

enum { MAX_CM_DATA = 1024 };

struct completion {
    struct fi_cq_tagged_entry entry;
    int error; /* positive errno, or 0 */
};

/* The context of a posted operation. It must outlive the operation. */
struct operation {
    struct fi_context2 context;
    bool done;
    struct completion result;
};

struct event {
    uint32_t type; /* meaningless when `error` is set */
    int error;     /* positive errno, or 0 */
    struct fid *fid;
    struct fi_info *info; /* FI_CONNREQ only; the caller frees it */
    size_t size;
    uint8_t data[MAX_CM_DATA];
};

/* Returns 0 with a completion, else what fi_cq_read returned: usually -FI_EAGAIN. */
int completion_read(struct fid_cq *cq, struct completion *completion);

/* Marks the completion's operation done and returns it, or null if it has none. */
struct operation *completion_deliver(const struct completion *completion);

/* Reads one connection or join event, if there is one. */
bool event_read(struct fid_eq *eq, struct event *event);
