/* One domain with its queues, endpoints and memory. Set-up failures are fatal. */
#pragma once

#include "address.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

struct stack {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_eq *eq;
    struct fid_cq *cq;
    struct fid_av *av;   /* RDM only */
    struct fid_pep *pep; /* after stack_listen */
    uint64_t last_mr_key;
};

/* Zeroed, registered memory. */
struct buffer {
    uint8_t *data;
    size_t size;
    struct fid_mr *mr;
    void *desc;
    uint64_t rkey; /* what a peer needs for RMA */
    uint64_t base;
};

#define ACCESS_LOCAL (FI_SEND | FI_RECV | FI_READ | FI_WRITE)
#define ACCESS_REMOTE (FI_REMOTE_READ | FI_REMOTE_WRITE)

/* Closes an object, if it is open, and clears the pointer. */
#define CLOSE(object) ((object) ? (void)MUST(fi_close, &(object)->fid) : (void)0, (object) = NULL)

/* Takes ownership of `info`. Both queues get the wait object `wait`. */
void stack_open(struct stack *stack, struct fi_info *info, enum fi_wait_obj wait);
/* The caller closes its endpoints and buffers first. */
void stack_close(struct stack *stack);

/* The attributes of the stack's completion queue, for a caller that opens its own. */
struct fi_cq_attr stack_cq_attr(const struct stack *stack, enum fi_wait_obj wait);

/* An endpoint bound to the stack's queues, not yet enabled. */
struct fid_ep *stack_endpoint(struct stack *stack, struct fi_info *info);
/* The same, for connecting to `peer` from the stack's IP address. */
struct fid_ep *stack_endpoint_to(struct stack *stack, const struct address *peer);

/* Opens the listener and returns its address. */
struct address stack_listen(struct stack *stack);
size_t stack_cm_data_size(struct stack *stack);

fi_addr_t stack_insert(struct stack *stack, const struct address *peer);

struct buffer buffer_open(struct stack *stack, size_t size, uint64_t access);
/* The same, with an auth_key unless `key` is null. */
struct buffer buffer_open_keyed(struct stack *stack, size_t size, uint64_t access, const char *key);
void buffer_close(struct buffer *buffer);
