/* Attaches to simulation.c from another job, and reads its state by RMA until it is cut off. */
#include "common.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { FRAME_MS = 250, CONNECT_SECONDS = 30, CUT_MS = 5000 };

/* Returns 0 or an error. */
static ssize_t fetch(struct net *net, struct fid_ep *ep, fi_addr_t simulation,
                     const struct ticket *ticket, struct region *copy)
{
    time_t deadline = time(NULL) + CONNECT_SECONDS;
    struct fi_cq_entry entry;
    ssize_t result;

    /* The first read makes the connection, which needs polling. */
    while ((result = fi_read(ep, copy->data, sizeof(struct rod), fi_mr_desc(copy->mr), simulation,
                             ticket->base, ticket->rkey, NULL)) == -FI_EAGAIN) {
        if ((result = net_poll(net, &entry)) != -FI_EAGAIN)
            return result;
        if (time(NULL) > deadline)
            return -FI_ETIMEDOUT;
        nap(1);
    }
    return result ? result : net_await(net);
}

/* On verbs a read may overlap a step, and so mix two. For a picture that is good enough. */
static void show(const struct rod *rod)
{
    printf("step %" PRIu64 ":", rod->step);
    for (int i = 0; i < ROD_CELLS; i++)
        printf(" %.2f", rod->heat[i]);
    printf("\n");
}

int main(int argc, char **argv)
{
    if (argc != 1 + TICKET_WORDS)
        die("usage: viewer " TICKET_USAGE);

    struct ticket ticket = ticket_parse(argv + 1);
    struct net net;
    fi_addr_t simulation;
    ssize_t result;

    setvbuf(stdout, NULL, _IOLBF, 0);
    net_open_to(&net, FI_EP_RDM, &ticket);
    CHECK(net.authkey->subscribe, net.domain, net.eq);
    /* -FI_ENOKEY here means that this job isn't on the key's list. */
    struct fid_ep *ep = net_endpoint(&net, net.info, NULL);
    struct region copy = region_open(&net, sizeof(struct rod), FI_READ, NULL);
    if (CHECK(fi_av_insert, net.av, net.info->dest_addr, 1, &simulation, 0, NULL) != 1)
        die("the ticket's address is no good");

    while ((result = fetch(&net, ep, simulation, &ticket, &copy)) == 0) {
        show(copy.data);
        nap(FRAME_MS);
    }

    /* If the other end cuts first, a read fails like any on a lost connection. The event says why. */
    struct fi_authkey_cut_entry cut;
    uint32_t event;
    if (fi_eq_sread(net.eq, &event, &cut, sizeof(cut), CUT_MS, 0) < 0 || event != FI_AUTHKEY_CUT)
        die("reading: %s", fi_strerror((int)-result));
    printf("cut off: %s\n", cut.reason);

    CHECK(fi_close, &ep->fid);
    region_close(&copy);
    net_close(&net);
    return EXIT_SUCCESS;
}
