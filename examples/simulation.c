/*
 * A simulation that other jobs can watch, on FI_EP_RDM. It takes commands while it runs:
 *
 *     allow JOB     lets that job read the state, and prints its ticket
 *     revoke JOB    cuts that job off
 *
 * Viewers get a window: a shared key, with one endpoint and one read-only region. Whatever else the
 * job has open, such as MPI, keeps the job's own key, and is out of their reach.
 */
#include "common.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { KEY_SECONDS = 24 * 60 * 60, STEP_MS = 5 };

struct window {
    char key[FI_AUTHKEY_KEY_SIZE];
    struct region copy;
    struct fid_ep *ep; /* NULL until the first viewer is allowed */
};

/* Heat spreads along a rod from its first cell. */
static void advance(struct rod *rod)
{
    for (int i = ROD_CELLS - 1; i > 0; i--)
        rod->heat[i] += (rod->heat[i - 1] - rod->heat[i]) / 1000;
    rod->step++;
}

static void window_open(struct net *net, struct window *window)
{
    CHECK(net->authkey->create_key, net->domain, KEY_SECONDS, window->key);
    window->copy = region_open(net, sizeof(struct rod), FI_REMOTE_READ, window->key);

    struct fi_info *info = net_info_with_key(net, window->key);
    window->ep = net_endpoint(net, info, NULL);
    fi_freeinfo(info);
}

static void window_close(struct net *net, struct window *window)
{
    CHECK(fi_close, &window->ep->fid);
    region_close(&window->copy);
    /* A key outlives the job that made it. This fails if it has ended already. */
    net->authkey->revoke(net->domain, window->key, NULL);
}

/* A mistyped command must not end the run. The provider prints why it refuses one. */
static void obey(struct net *net, struct window *window, char *line)
{
    const char *verb = strtok(line, " \n");
    struct fi_authkey_member viewer = {.job = strtok(NULL, " \n")};

    if (viewer.job && strcmp(verb, "allow") == 0) {
        if (!window->ep)
            window_open(net, window);
        if (net->authkey->allow(net->domain, window->key, &viewer, 0) == 0)
            ticket_print(net, viewer.job, window->key, &window->ep->fid, &window->copy);
    } else if (viewer.job && strcmp(verb, "revoke") == 0 && window->ep) {
        if (net->authkey->revoke(net->domain, window->key, &viewer) == 0)
            printf("revoked %s\n", viewer.job);
    } else {
        fprintf(stderr, "say `allow JOB`, and later `revoke JOB`\n");
    }
}

static void serve_viewers(struct net *net, struct window *window, const struct rod *rod)
{
    struct fi_cq_entry entry;
    struct fi_authkey_cut_entry cut;
    uint32_t event;

    memcpy(window->copy.data, rod, sizeof(*rod));

    /* Polling lets viewers connect and read. A cut fails it once, and the next call works again. */
    ssize_t result = net_poll(net, &entry);
    if (result != -FI_EAGAIN && result != -FI_EACCES)
        check("fi_cq_read", result);

    if (fi_eq_read(net->eq, &event, &cut, sizeof(cut), 0) > 0 && event == FI_AUTHKEY_CUT)
        printf("cut off %s at step %" PRIu64 ": %s\n", cut.peer.addrlen ? cut.peer.job : "everyone",
               rod->step, cut.reason);
}

int main(int argc, char **argv)
{
    if (argc != 2)
        die("usage: simulation HOST");

    struct rod rod = {.heat = {100}};
    struct window window = {0};
    struct net net;
    char line[256];

    setvbuf(stdout, NULL, _IOLBF, 0);
    /* input_is_ready can't see a line that stdio has read ahead. */
    setvbuf(stdin, NULL, _IONBF, 0);
    net_open_at(&net, FI_EP_RDM, argv[1]);
    CHECK(net.authkey->subscribe, net.domain, net.eq);

    for (;;) {
        advance(&rod);
        if (window.ep)
            serve_viewers(&net, &window, &rod);
        if (!input_is_ready(STEP_MS))
            continue;
        if (!fgets(line, sizeof(line), stdin))
            break;
        obey(&net, &window, line);
    }

    printf("finished at step %" PRIu64 "\n", rod.step);
    if (window.ep)
        window_close(&net, &window);
    net_close(&net);
    return EXIT_SUCCESS;
}
