/* Socket addresses, written IP:PORT or [IPv6]:PORT. */
#pragma once

#include <netinet/in.h>
#include <rdma/fabric.h>
#include <stdbool.h>

struct address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    };
};

struct address_text {
    char text[INET6_ADDRSTRLEN + sizeof("[]:65535")];
};

struct address address_parse(const char *text);
struct address address_from(const void *sockaddr, size_t size);
/* The result of fi_getname. */
struct address address_of(struct fid *fid);

struct address_text address_format(const struct address *address);
size_t address_size(const struct address *address);
bool address_equal(const struct address *a, const struct address *b);
void address_set_port(struct address *address, uint16_t port);
