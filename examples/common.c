#include "common.h"

#include <inttypes.h>
#include <netdb.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { QUEUE_SIZE = 64 };

ssize_t check(const char *what, ssize_t result)
{
    if (result < 0)
        die("%s: %s", what, fi_strerror((int)-result));
    return result;
}

void die(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    exit(EXIT_FAILURE);
}

static void *allocated(void *memory)
{
    if (!memory)
        die("out of memory");
    return memory;
}

static struct fi_info *hints_for(enum fi_ep_type type)
{
    struct fi_info *hints = allocated(fi_allocinfo());

    /* A provider that doesn't know auth_key may ignore it, so ask for this one by name. */
    hints->fabric_attr->prov_name = allocated(strdup("authkey"));
    hints->caps = FI_MSG | FI_RMA;
    hints->ep_attr->type = type;
    hints->tx_attr->size = hints->rx_attr->size = QUEUE_SIZE;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_RAW | FI_ORDER_SAW;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    return hints;
}

static void net_open(struct net *net, const char *host, const char *port, uint64_t flags,
                     struct fi_info *hints)
{
    struct fi_eq_attr eq_attr = {.wait_obj = FI_WAIT_UNSPEC};
    struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_NONE};
    struct fi_av_attr av_attr = {.type = FI_AV_TABLE};

    *net = (struct net){0};
    if (fi_getinfo(FI_VERSION(1, 17), host, port, flags, hints, &net->info))
        die("no authkey provider for %s; check the address, and use `authkey run`", host);
    fi_freeinfo(hints);

    CHECK(fi_fabric, net->info->fabric_attr, &net->fabric, NULL);
    CHECK(fi_eq_open, net->fabric, &eq_attr, &net->eq, NULL);
    CHECK(fi_domain, net->fabric, net->info, &net->domain, NULL);
    CHECK(fi_cq_open, net->domain, &cq_attr, &net->cq, NULL);
    if (net->info->ep_attr->type == FI_EP_RDM)
        CHECK(fi_av_open, net->domain, &av_attr, &net->av, NULL);
    CHECK(fi_open_ops, &net->domain->fid, FI_AUTHKEY_OPS_1, 0, (void **)&net->authkey, NULL);
}

void net_open_at(struct net *net, enum fi_ep_type type, const char *host)
{
    net_open(net, host, NULL, FI_SOURCE, hints_for(type));
}

void net_open_to(struct net *net, enum fi_ep_type type, const struct ticket *ticket)
{
    struct fi_info *hints = hints_for(type);

    hints->domain_attr->auth_key = allocated(strdup(ticket->key));
    hints->domain_attr->auth_key_size = strlen(ticket->key);
    net_open(net, ticket->host, ticket->port, 0, hints);
}

void net_close(struct net *net)
{
    if (net->av)
        CHECK(fi_close, &net->av->fid);
    CHECK(fi_close, &net->cq->fid);
    CHECK(fi_close, &net->domain->fid);
    CHECK(fi_close, &net->eq->fid);
    CHECK(fi_close, &net->fabric->fid);
    fi_freeinfo(net->info);
}

struct fi_info *net_info_with_key(const struct net *net, const char *key)
{
    struct fi_info *info = allocated(fi_dupinfo(net->info));

    /* fi_freeinfo frees the key too. */
    info->ep_attr->auth_key = allocated(strdup(key));
    info->ep_attr->auth_key_size = strlen(key);
    return info;
}

struct fid_ep *net_endpoint(struct net *net, struct fi_info *info, void *context)
{
    struct fid_ep *ep;

    CHECK(fi_endpoint, net->domain, info, &ep, context);
    CHECK(fi_ep_bind, ep, net->av ? &net->av->fid : &net->eq->fid, 0);
    CHECK(fi_ep_bind, ep, &net->cq->fid, FI_TRANSMIT | FI_RECV);
    CHECK(fi_enable, ep);
    return ep;
}

ssize_t net_poll(struct net *net, struct fi_cq_entry *entry)
{
    struct fi_cq_err_entry error = {0};
    ssize_t result = fi_cq_read(net->cq, entry, 1);

    if (result != -FI_EAVAIL)
        return result;
    CHECK(fi_cq_readerr, net->cq, &error, 0);
    return -abs(error.err);
}

ssize_t net_await(struct net *net)
{
    struct fi_cq_entry entry;
    ssize_t result;

    while ((result = net_poll(net, &entry)) == -FI_EAGAIN)
        nap(1);
    return result < 0 ? result : 0;
}

struct region region_open(struct net *net, size_t size, uint64_t access, const char *key)
{
    static uint64_t last_rkey;

    /* Whole pages, because verbs' cache may open all of a page to a region's peers. */
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t rounded = (size + page - 1) / page * page;
    struct region region = {.data = memset(allocated(aligned_alloc(page, rounded)), 0, rounded)};
    struct fi_mr_attr attr = {
        .mr_iov = &(struct iovec){region.data, size},
        .iov_count = 1,
        .access = access,
        .requested_key = ++last_rkey,
        .auth_key = (uint8_t *)key,
        .auth_key_size = key ? strlen(key) : 0,
    };

    CHECK(fi_mr_regattr, net->domain, &attr, 0, &region.mr);
    return region;
}

void region_close(struct region *region)
{
    CHECK(fi_close, &region->mr->fid);
    free(region->data);
}

void ticket_print(const struct net *net, const char *job, const char *key, struct fid *endpoint,
                  const struct region *region)
{
    struct sockaddr_storage address;
    size_t size = sizeof(address);
    char host[INET6_ADDRSTRLEN], port[sizeof("65535")];
    uint64_t base = net->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)region->data : 0;

    CHECK(fi_getname, endpoint, &address, &size);
    if (getnameinfo((struct sockaddr *)&address, (socklen_t)size, host, sizeof(host), port,
                    sizeof(port), NI_NUMERICHOST | NI_NUMERICSERV))
        die("the endpoint has no IP address");
    printf("ticket for %s: %s %s %s %" PRIu64 " %" PRIu64 "\n", job, key, host, port,
           fi_mr_key(region->mr), base);
}

static uint64_t number(const char *word)
{
    char *end;
    uint64_t value = strtoull(word, &end, 10);

    if (end == word || *end)
        die("not a number: '%s'", word);
    return value;
}

struct ticket ticket_parse(char **words)
{
    return (struct ticket){words[0], words[1], words[2], number(words[3]), number(words[4])};
}

bool input_is_ready(int ms)
{
    return poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, ms) > 0;
}

void nap(int ms)
{
    poll(NULL, 0, ms);
}
