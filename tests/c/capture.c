/* Records the IPv4 frames on an interface, shows them, and sends them again. See README.md. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

/* A file has each frame's length, and then its bytes. */
static struct {
    uint32_t length;
    unsigned char bytes[1 << 17];
} frame;
static volatile sig_atomic_t is_stopping;

static void stop(int signal)
{
    is_stopping = signal;
}

static int open_interface(const char *name)
{
    struct sockaddr_ll address = {AF_PACKET, .sll_ifindex = if_nametoindex(name)};
    int fd = socket(AF_PACKET, SOCK_RAW, 0);
    if (fd < 0 || !address.sll_ifindex || bind(fd, (struct sockaddr *)&address, sizeof address))
        err(1, "%s", name);
    return fd;
}

static int read_frame(FILE *file, struct iphdr *header)
{
    if (fread(&frame.length, sizeof frame.length, 1, file) != 1)
        return 0;
    if (frame.length > sizeof frame.bytes || fread(frame.bytes, frame.length, 1, file) != 1)
        errx(1, "the file is damaged");
    memcpy(header, frame.bytes + ETH_HLEN, sizeof *header);
    return 1;
}

/* A ring has each frame as it was on the link. A socket's queue would share the frame's pages with a
 * receiver in this kernel, which decrypts them in place. */
static void record(FILE *file, const char *interface)
{
    enum { BLOCK_SIZE = 1 << 18, BLOCKS = 128, WAIT_MS = 50 };
    struct pollfd ready = {open_interface(interface), POLLIN, 0};
    struct tpacket_req3 request = {BLOCK_SIZE, BLOCKS, BLOCK_SIZE, BLOCKS, .tp_retire_blk_tov = WAIT_MS};
    struct sockaddr_ll all = {AF_PACKET, htons(ETH_P_ALL), .sll_ifindex = if_nametoindex(interface)};
    int version = TPACKET_V3;
    char *ring;
    if (setsockopt(ready.fd, SOL_PACKET, PACKET_VERSION, &version, sizeof version) ||
        setsockopt(ready.fd, SOL_PACKET, PACKET_RX_RING, &request, sizeof request) ||
        (ring = mmap(NULL, BLOCK_SIZE * BLOCKS, PROT_READ | PROT_WRITE, MAP_SHARED, ready.fd, 0)) == MAP_FAILED ||
        bind(ready.fd, (struct sockaddr *)&all, sizeof all))
        err(1, "the ring");
    signal(SIGTERM, stop);
    puts("recording");
    fflush(stdout);
    for (int index = 0;; index = (index + 1) % BLOCKS) {
        char *start = ring + index * BLOCK_SIZE;
        volatile struct tpacket_hdr_v1 *block = &((struct tpacket_block_desc *)start)->hdr.bh1;
        while (!(block->block_status & TP_STATUS_USER) && (!is_stopping || block->num_pkts))
            poll(&ready, 1, WAIT_MS);
        if (!(block->block_status & TP_STATUS_USER))
            break;
        start += block->offset_to_first_pkt;
        for (uint32_t left = block->num_pkts; left; left--) {
            struct tpacket3_hdr *packet = (struct tpacket3_hdr *)start;
            char *bytes = start + packet->tp_mac;
            if (bytes[12] == 8 && bytes[13] == 0) {
                fwrite(&packet->tp_snaplen, sizeof packet->tp_snaplen, 1, file);
                fwrite(bytes, packet->tp_snaplen, 1, file);
            }
            start += packet->tp_next_offset;
        }
        block->num_pkts = 0;
        block->block_status = TP_STATUS_KERNEL;
    }
    struct tpacket_stats_v3 counts;
    socklen_t size = sizeof counts;
    if (getsockopt(ready.fd, SOL_PACKET, PACKET_STATISTICS, &counts, &size) || counts.tp_drops)
        errx(1, "some frames were not recorded");
}

/* The kind is esp, ike, roce, udp, tcp or other. The last column of esp is its SPI. */
static void show(FILE *file)
{
    struct iphdr ip;
    while (read_frame(file, &ip)) {
        char source[INET_ADDRSTRLEN], destination[INET_ADDRSTRLEN];
        uint32_t first;
        memcpy(&first, frame.bytes + ETH_HLEN + 4 * ip.ihl, sizeof first);
        unsigned port = ntohl(first) & 0xffff;
        const char *udp = port == 7462 ? "ike" : port == 4791 ? "roce" : "udp";
        const char *kind = ip.protocol == IPPROTO_ESP   ? "esp"
                           : ip.protocol == IPPROTO_UDP ? udp
                           : ip.protocol == IPPROTO_TCP ? "tcp"
                                                        : "other";
        printf("%s %s %s %08x\n", inet_ntop(AF_INET, &ip.saddr, source, sizeof source),
               inet_ntop(AF_INET, &ip.daddr, destination, sizeof destination), kind, ntohl(first));
    }
}

static void replay(FILE *file, const char *interface, const char *source)
{
    int fd = open_interface(interface);
    struct iphdr ip;
    while (read_frame(file, &ip))
        if (ip.saddr == inet_addr(source) && send(fd, frame.bytes, frame.length, 0) < 0)
            err(1, "send");
}

int main(int argc, char **argv)
{
    int is_record = argc == 4 && !strcmp(argv[1], "record");
    FILE *file = argc > 2 ? fopen(argv[2], is_record ? "w" : "r") : NULL;
    static char buffer[1 << 20];
    if (!file || setvbuf(file, buffer, _IOFBF, sizeof buffer))
        errx(2, "usage: capture record FILE INTERFACE | show FILE | replay FILE INTERFACE SOURCE");
    if (is_record)
        record(file, argv[3]);
    else if (argc == 5 && !strcmp(argv[1], "replay"))
        replay(file, argv[3], argv[4]);
    else
        show(file);
    return fclose(file) != 0;
}
