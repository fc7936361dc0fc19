/* A client of server.c. It replaces its note, if given a new one, and reads it back, by RMA. */
#include "common.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct fid_ep *connect_to_server(struct net *net)
{
    /* -FI_ENOKEY here means that this job isn't on the key's list. */
    struct fid_ep *ep = net_endpoint(net, net->info, NULL);
    struct fi_eq_cm_entry entry;
    struct fi_eq_err_entry error = {0};
    uint32_t event;

    CHECK(fi_connect, ep, net->info->dest_addr, NULL, 0);
    ssize_t result = fi_eq_sread(net->eq, &event, &entry, sizeof(entry), -1, 0);
    if (result == -FI_EAVAIL) {
        /* FI_EACCES here means that the listener has another key. */
        CHECK(fi_eq_readerr, net->eq, &error, 0);
        result = -error.err;
    }
    check("connecting", result);
    if (event != FI_CONNECTED)
        die("connecting: the server hung up");
    return ep;
}

int main(int argc, char **argv)
{
    if (argc != 1 + TICKET_WORDS && argc != 2 + TICKET_WORDS)
        die("usage: client " TICKET_USAGE " [TEXT]");

    struct ticket ticket = ticket_parse(argv + 1);
    const char *text = argv[1 + TICKET_WORDS];
    struct net net;

    if (text && strlen(text) > NOTE_SIZE)
        die("a note has at most %d bytes", NOTE_SIZE);
    net_open_to(&net, FI_EP_MSG, &ticket);
    struct fid_ep *ep = connect_to_server(&net);
    struct region note = region_open(&net, NOTE_SIZE, FI_SEND | FI_READ | FI_WRITE, NULL);
    void *desc = fi_mr_desc(note.mr);

    if (text) {
        memcpy(note.data, text, strlen(text));
        CHECK(fi_write, ep, note.data, NOTE_SIZE, desc, 0, ticket.base, ticket.rkey, NULL);
        check("writing", net_await(&net));
        CHECK(fi_send, ep, note.data, 0, desc, 0, NULL);
        check("sending", net_await(&net));
        memset(note.data, 0, NOTE_SIZE);
    }
    CHECK(fi_read, ep, note.data, NOTE_SIZE, desc, 0, ticket.base, ticket.rkey, NULL);
    check("reading", net_await(&net));
    printf("my note: %.*s\n", NOTE_SIZE, (char *)note.data);

    CHECK(fi_close, &ep->fid);
    region_close(&note);
    net_close(&net);
    return EXIT_SUCCESS;
}
