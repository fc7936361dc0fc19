/*
 * A server that keeps a note for each client job, on FI_EP_MSG.
 *
 * Each client has its own shared key, and a listener and a region with that key. So no client can
 * reach another's note, whatever it knows, though all are in one domain with one completion queue.
 */
#include "common.h"

#include <stdio.h>
#include <stdlib.h>

enum { KEY_SECONDS = 24 * 60 * 60 };

struct client {
    const char *job;
    char key[FI_AUTHKEY_KEY_SIZE];
    struct region note;
    struct fid_pep *listener;
    struct fid_ep *ep; /* its newest connection, or NULL */
};

static void invite(struct net *net, struct client *client, const char *job)
{
    client->job = job;
    CHECK(net->authkey->create_key, net->domain, KEY_SECONDS, client->key);
    CHECK(net->authkey->allow, net->domain, client->key, &(struct fi_authkey_member){.job = job}, 0);

    client->note =
        region_open(net, NOTE_SIZE, FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE, client->key);

    struct fi_info *info = net_info_with_key(net, client->key);
    CHECK(fi_passive_ep, net->fabric, info, &client->listener, client);
    CHECK(fi_pep_bind, client->listener, &net->eq->fid, 0);
    CHECK(fi_listen, client->listener);
    fi_freeinfo(info);

    ticket_print(net, job, client->key, &client->listener->fid, &client->note);
}

static void hang_up(struct client *client)
{
    if (client->ep)
        CHECK(fi_close, &client->ep->fid);
    client->ep = NULL;
}

static void dismiss(struct net *net, struct client *client)
{
    hang_up(client);
    CHECK(fi_close, &client->listener->fid);
    region_close(&client->note);
    /* A key outlives the job that made it. This fails if it has ended already. */
    net->authkey->revoke(net->domain, client->key, NULL);
}

/* Only a caller that has proved its right to the listener's key gets this far. */
static void answer(struct net *net, struct client *client, struct fi_info *request)
{
    struct fi_authkey_peer peer;

    CHECK(net->authkey->peer, net->domain, request->handle, FI_ADDR_UNSPEC, &peer);
    printf("call for %s: method %s, job %s, uid %u, node %s\n", client->job, peer.method, peer.job,
           peer.uid, peer.node);

    hang_up(client);
    /* The request's info carries the listener's key. */
    client->ep = net_endpoint(net, request, client);
    /* An empty message says that the note has changed. */
    CHECK(fi_recv, client->ep, client->note.data, 0, fi_mr_desc(client->note.mr), FI_ADDR_UNSPEC,
          client);
    if (fi_accept(client->ep, NULL, 0))
        hang_up(client);
    fi_freeinfo(request);
}

static void serve_connections(struct net *net)
{
    struct fi_eq_cm_entry entry;
    struct fi_eq_err_entry error = {0};
    uint32_t event;
    ssize_t result = fi_eq_read(net->eq, &event, &entry, sizeof(entry), 0);

    if (result == -FI_EAGAIN)
        return;
    if (result == -FI_EAVAIL) {
        CHECK(fi_eq_readerr, net->eq, &error, 0);
        fprintf(stderr, "a connection failed: %s\n", fi_strerror(error.err));
        return;
    }
    check("fi_eq_read", result);
    if (event == FI_CONNREQ)
        answer(net, entry.fid->context, entry.info);
    else if (event == FI_SHUTDOWN)
        hang_up(entry.fid->context);
}

/*
 * One read serves every key. An error concerns one client, which has hung up or been cut off, and
 * the others carry on.
 */
static void serve_completions(struct net *net)
{
    struct fi_cq_entry entry;

    while (net_poll(net, &entry) == 1) {
        struct client *client = entry.op_context;

        printf("note of %s: %.*s\n", client->job, NOTE_SIZE, (char *)client->note.data);
    }
}

int main(int argc, char **argv)
{
    if (argc < 3)
        die("usage: server HOST JOB...");

    int count = argc - 2;
    struct client clients[count];
    struct net net;

    setvbuf(stdout, NULL, _IOLBF, 0);
    net_open_at(&net, FI_EP_MSG, argv[1]);
    for (int i = 0; i < count; i++) {
        clients[i] = (struct client){0};
        invite(&net, &clients[i], argv[2 + i]);
    }

    /* Until the input ends. */
    while (!input_is_ready(1) || getchar() != EOF) {
        serve_completions(&net);
        serve_connections(&net);
    }

    for (int i = 0; i < count; i++)
        dismiss(&net, &clients[i]);
    net_close(&net);
    return EXIT_SUCCESS;
}
