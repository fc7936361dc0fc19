/* Probes that go around a host's network stack. README.md has the commands. */
#define _GNU_SOURCE
#include "common/util.h"

#include <arpa/inet.h>
#include <errno.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <netinet/ether.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <stdio.h>
#include <string.h>

#define MARK "authkey probe: "

enum { ROCE_PORT = 4791, SOURCE_PORT = 49152, HOPS = 64, TEXT_SIZE = 96, FRAME_SIZE = 256 };

struct host {
    struct ether_addr mac;
    struct in_addr v4;
    struct in6_addr v6;
};

struct route {
    struct host from, to;
    uint16_t tcp_port;
};

static const struct kind {
    const char *name;
    uint16_t ethertype;
    uint8_t protocol;
} KINDS[] = {
    {"roce4", ETHERTYPE_IP, IPPROTO_UDP},
    {"roce6", ETHERTYPE_IPV6, IPPROTO_UDP},
    {"tcp4", ETHERTYPE_IP, IPPROTO_TCP},
    {"tcp6", ETHERTYPE_IPV6, IPPROTO_TCP},
};

/* It is built from its end, each header going in front of what is there. */
struct frame {
    uint8_t bytes[FRAME_SIZE];
    size_t size;
};

static void prepend(struct frame *frame, const void *data, size_t size)
{
    memmove(frame->bytes + size, frame->bytes, frame->size);
    memcpy(frame->bytes, data, size);
    frame->size += size;
}

/* With no checksum, so that the receiver's stack never answers. */
static void add_transport(struct frame *frame, const struct route *route, uint8_t protocol)
{
    struct tcphdr tcp = {
        .source = htons(SOURCE_PORT),
        .dest = htons(route->tcp_port),
        .doff = sizeof(tcp) / 4,
        .syn = 1,
    };
    struct udphdr udp = {
        .source = htons(SOURCE_PORT),
        .dest = htons(ROCE_PORT),
        .len = htons(sizeof(udp) + frame->size),
    };

    if (protocol == IPPROTO_TCP)
        prepend(frame, &tcp, sizeof(tcp));
    else
        prepend(frame, &udp, sizeof(udp));
}

static void add_ipv4(struct frame *frame, const struct route *route, uint8_t protocol)
{
    struct ip header = {
        .ip_v = 4,
        .ip_hl = sizeof(header) / 4,
        .ip_len = htons(sizeof(header) + frame->size),
        .ip_off = htons(IP_DF),
        .ip_ttl = HOPS,
        .ip_p = protocol,
        .ip_src = route->from.v4,
        .ip_dst = route->to.v4,
    };
    uint16_t words[sizeof(header) / 2];
    uint32_t sum = 0;

    memcpy(words, &header, sizeof(header));
    for (size_t i = 0; i < COUNT(words); i++)
        sum += words[i];
    header.ip_sum = ~(sum % 0xffff);
    prepend(frame, &header, sizeof(header));
}

static void add_ipv6(struct frame *frame, const struct route *route, uint8_t protocol)
{
    struct ip6_hdr header = {.ip6_src = route->from.v6, .ip6_dst = route->to.v6};

    header.ip6_vfc = 6 << 4;
    header.ip6_plen = htons(frame->size);
    header.ip6_nxt = protocol;
    header.ip6_hlim = HOPS;
    prepend(frame, &header, sizeof(header));
}

static void send_probe(int wire, const struct route *route, const struct kind *kind,
                       const char *label, unsigned long round)
{
    struct frame frame = {.size = TEXT_SIZE};
    struct ether_header ethernet = {.ether_type = htons(kind->ethertype)};

    EXPECT(snprintf((char *)frame.bytes, TEXT_SIZE, MARK "%s %s %lu", label, kind->name, round) <
           TEXT_SIZE);
    add_transport(&frame, route, kind->protocol);
    (kind->ethertype == ETHERTYPE_IP ? add_ipv4 : add_ipv6)(&frame, route, kind->protocol);
    memcpy(ethernet.ether_shost, &route->from.mac, ETH_ALEN);
    memcpy(ethernet.ether_dhost, &route->to.mac, ETH_ALEN);
    prepend(&frame, &ethernet, sizeof(ethernet));
    EXPECT(send(wire, frame.bytes, frame.size, 0) == (ssize_t)frame.size);
}

static noreturn void print_arrivals(int wire)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("listening");
    for (;;) {
        char frame[FRAME_SIZE + 1] = {0};
        ssize_t size = recv(wire, frame, FRAME_SIZE, 0);

        EXPECT(size >= 0);
        const char *text = memmem(frame, size, MARK, strlen(MARK));
        if (text)
            puts(text + strlen(MARK));
    }
}

static int open_wire(const char *interface, uint16_t ethertype)
{
    struct sockaddr_ll address = {
        .sll_family = AF_PACKET,
        .sll_protocol = htons(ethertype),
        .sll_ifindex = if_nametoindex(interface),
    };
    int wire = socket(AF_PACKET, SOCK_RAW, 0), yes = 1;

    if (!address.sll_ifindex || wire < 0 ||
        setsockopt(wire, SOL_PACKET, PACKET_IGNORE_OUTGOING, &yes, sizeof(yes)) != 0 ||
        bind(wire, (struct sockaddr *)&address, sizeof(address)) != 0)
        die("frames: can't open %s: %s", interface, strerror(errno));
    return wire;
}

static struct host host_parse(char **words)
{
    struct host host;

    if (!ether_aton_r(words[0], &host.mac) || inet_pton(AF_INET, words[1], &host.v4) != 1 ||
        inet_pton(AF_INET6, words[2], &host.v6) != 1)
        die("frames: expected MAC IPV4 IPV6, got %s %s %s", words[0], words[1], words[2]);
    return host;
}

int main(int argc, char **argv)
{
    if (argc == 3 && strcmp(argv[1], "listen") == 0)
        print_arrivals(open_wire(argv[2], ETH_P_ALL));
    if (argc != 13 || strcmp(argv[1], "send") != 0)
        die("usage: frames listen INTERFACE\n"
            "       frames send INTERFACE LABEL ROUNDS MS TCP_PORT MAC IPV4 IPV6 MAC IPV4 IPV6");

    int wire = open_wire(argv[2], 0);
    struct route route = {host_parse(argv + 7), host_parse(argv + 10), parse_number(argv[6])};

    for (unsigned long round = 0; round < parse_number(argv[4]); round++) {
        for (size_t i = 0; i < COUNT(KINDS); i++)
            send_probe(wire, &route, &KINDS[i], argv[3], round);
        sleep_ms(parse_number(argv[5]));
    }
}
