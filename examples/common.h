/* What the examples share: ordinary libfabric set-up, and tickets. Any failure ends the program. */
#pragma once

#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext_authkey.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <stdnoreturn.h>

/* What the server keeps for a client. */
enum { NOTE_SIZE = 256 };

/* The simulation's state. */
enum { ROD_CELLS = 6 };
struct rod {
    uint64_t step;
    double heat[ROD_CELLS];
};

/* Gives the call's result, unless that is an error. */
#define CHECK(function, ...) check(#function, function(__VA_ARGS__))
ssize_t check(const char *what, ssize_t result);
noreturn void die(const char *format, ...);

/* One domain with its queues. */
struct net {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_eq *eq;
    struct fid_domain *domain;
    struct fid_cq *cq;
    struct fid_av *av; /* FI_EP_RDM only */
    struct fi_authkey_ops *authkey;
};

/* Registered memory. */
struct region {
    void *data;
    struct fid_mr *mr;
};

/* What another job needs to reach a region. None of it is secret. */
struct ticket {
    const char *key;
    const char *host;
    const char *port;
    uint64_t rkey;
    uint64_t base;
};

#define TICKET_USAGE "KEY HOST PORT RKEY BASE"
enum { TICKET_WORDS = 5 };

/* Opens a domain on the local address `host`. Each endpoint and region will name its own key. */
void net_open_at(struct net *net, enum fi_ep_type type, const char *host);
/* Opens a domain that can reach the ticket's address. Everything in it has the ticket's key. */
void net_open_to(struct net *net, enum fi_ep_type type, const struct ticket *ticket);
void net_close(struct net *net);

/* A copy of the domain's info, for an endpoint or a listener with `key`. The caller frees it. */
struct fi_info *net_info_with_key(const struct net *net, const char *key);
/* An enabled endpoint, bound to the domain's queues. */
struct fid_ep *net_endpoint(struct net *net, struct fi_info *info, void *context);

/* Like fi_cq_read for one entry, but it also takes an error entry, and returns that error. */
ssize_t net_poll(struct net *net, struct fi_cq_entry *entry);
/* Waits for one completion. Returns 0 or an error. */
ssize_t net_await(struct net *net);

/* Zeroed memory that belongs to `key`, or with NULL to the domain's key. */
struct region region_open(struct net *net, size_t size, uint64_t access, const char *key);
void region_close(struct region *region);

void ticket_print(const struct net *net, const char *job, const char *key, struct fid *endpoint,
                  const struct region *region);
struct ticket ticket_parse(char **words);

/* Whether standard input has a line or has ended, within `ms`. */
bool input_is_ready(int ms);
void nap(int ms);
