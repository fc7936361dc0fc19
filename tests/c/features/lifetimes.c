/* Closing objects at awkward moments, and leaving nothing behind. */
#include "features.h"

#include <dirent.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { CYCLES = 50, WARM_UP_CYCLES = 2, SETTLE_MS = 3000 };

void case_close_listener(struct options options)
{
    struct pair pair;

    pair_listen(&pair, options, FI_MSG, FI_WAIT_NONE);
    /* This connects only where the listener has a TCP port. */
    int silent = socket(pair.b.address.any.sa_family, SOCK_STREAM, 0);
    bool is_connected = connect(silent, &pair.b.address.any, address_size(&pair.b.address)) == 0;
    pair_dial(&pair, NULL, 0);

    struct event request = pair_expect_event(&pair, &pair.b, FI_CONNREQ);
    CLOSE(pair.b.stack.pep);
    /* The bare core would keep that socket for ever. */
    if (is_connected && strcmp(pair.b.stack.info->fabric_attr->prov_name, "authkey") == 0)
        EXPECT(recv(silent, &(char){0}, 1, 0) <= 0);
    close(silent);
    pair_accept(&pair, &request, NULL, 0);
    pair_await_connected(&pair);
    pair_exchange(&pair, SMALL);
    pair_close(&pair);
}

/* Abandons connections after ever longer pauses, to catch each stage of a handshake. */
void case_close_connecting(struct options options)
{
    static const double pauses_ms[] = {0, 0, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20};
    struct pair pair;

    pair_listen(&pair, options, FI_MSG, FI_WAIT_NONE);
    for (size_t i = 0; i < COUNT(pauses_ms); i++) {
        pair_dial(&pair, NULL, 0);
        sleep_ms(pauses_ms[i]);
        CLOSE(pair.a.ep);
    }

    /* The listener may get requests for the abandoned connections. Only the last one carries data. */
    pair_dial(&pair, "!", 1);
    for (;;) {
        struct event event = pair_event(&pair, &pair.b);

        if (event.error || event.type != FI_CONNREQ)
            continue;
        if (event.size) {
            pair_accept(&pair, &event, NULL, 0);
            break;
        }
        /* The caller is gone, so this may fail. */
        fi_reject(pair.b.stack.pep, event.info->handle, NULL, 0);
        fi_freeinfo(event.info);
    }

    /* A closed endpoint has no more events: the caller's first is the live one's. */
    EXPECT(pair_expect_event(&pair, &pair.a, FI_CONNECTED).fid == &pair.a.ep->fid);
    while (pair_event(&pair, &pair.b).fid != &pair.b.ep->fid)
        continue;
    pair_exchange(&pair, SMALL);
    pair_close(&pair);
}

int count_descriptors(void)
{
    DIR *directory = opendir("/proc/self/fd");
    int count = 0;

    EXPECT(directory);
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

static void cycle(struct options options, enum fi_ep_type type, int times)
{
    for (int i = 0; i < times; i++) {
        struct pair pair;

        pair_start(&pair, options, type, FI_MSG);
        pair_exchange(&pair, SMALL);
        pair_close(&pair);
    }
}

static void cycles(struct options options, enum fi_ep_type type)
{
    /* The first cycles open what lasts as long as the process. */
    cycle(options, type, WARM_UP_CYCLES);
    int before = count_descriptors();
    cycle(options, type, CYCLES);

    /* A provider's thread may still be closing things. */
    double deadline = now_ms() + SETTLE_MS;
    while (count_descriptors() > before) {
        if (now_ms() > deadline)
            die("%d more descriptors after %d cycles", count_descriptors() - before, CYCLES);
        sleep_ms(10);
    }
}

void case_rdm_cycles(struct options options)
{
    cycles(options, FI_EP_RDM);
}

void case_msg_cycles(struct options options)
{
    cycles(options, FI_EP_MSG);
}
