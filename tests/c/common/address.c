#include "address.h"

#include "util.h"

#include <arpa/inet.h>
#include <rdma/fi_cm.h>
#include <stdio.h>
#include <string.h>

struct address address_parse(const char *text)
{
    struct address address = {.v6 = {0}};
    char ip[INET6_ADDRSTRLEN];
    char port[sizeof("65535")];

    if (sscanf(text, "[%45[^]]]:%5s", ip, port) == 2 &&
        inet_pton(AF_INET6, ip, &address.v6.sin6_addr) == 1)
        address.any.sa_family = AF_INET6;
    else if (sscanf(text, "%45[^:]:%5s", ip, port) == 2 &&
             inet_pton(AF_INET, ip, &address.v4.sin_addr) == 1)
        address.any.sa_family = AF_INET;
    else
        die("not an address: '%s'", text);

    EXPECT(parse_number(port) <= UINT16_MAX);
    address_set_port(&address, (uint16_t)parse_number(port));
    return address;
}

struct address address_from(const void *sockaddr, size_t size)
{
    struct address address = {.v6 = {0}};

    EXPECT(sockaddr && size <= sizeof(address));
    memcpy(&address, sockaddr, size);
    return address;
}

struct address address_of(struct fid *fid)
{
    struct address address = {.v6 = {0}};
    size_t size = sizeof(address);

    MUST(fi_getname, fid, &address, &size);
    return address;
}

struct address_text address_format(const struct address *address)
{
    struct address_text out;
    char ip[INET6_ADDRSTRLEN];

    if (address->any.sa_family == AF_INET6) {
        inet_ntop(AF_INET6, &address->v6.sin6_addr, ip, sizeof(ip));
        snprintf(out.text, sizeof(out.text), "[%s]:%hu", ip, ntohs(address->v6.sin6_port));
    } else {
        inet_ntop(AF_INET, &address->v4.sin_addr, ip, sizeof(ip));
        snprintf(out.text, sizeof(out.text), "%s:%hu", ip, ntohs(address->v4.sin_port));
    }
    return out;
}

size_t address_size(const struct address *address)
{
    return address->any.sa_family == AF_INET6 ? sizeof(address->v6) : sizeof(address->v4);
}

bool address_equal(const struct address *a, const struct address *b)
{
    return strcmp(address_format(a).text, address_format(b).text) == 0;
}

void address_set_port(struct address *address, uint16_t port)
{
    if (address->any.sa_family == AF_INET6)
        address->v6.sin6_port = htons(port);
    else
        address->v4.sin_port = htons(port);
}
