/* Connections and address vector entries, and the requests that lead to connections. */
#include "peer.h"

#include <stdio.h>
#include <stdlib.h>

static struct link *link_new(struct peer *peer, const struct address *address, struct fid_ep *ep)
{
    struct link *link = allocate(sizeof(*link));

    link->state = LINK_PENDING;
    link->address = *address;
    link->ep = ep;
    link->handle = FI_ADDR_UNSPEC;
    link->next = peer->links;
    peer->links = link;
    return link;
}

static struct link *connection_new(struct peer *peer, const struct address *address,
                                   struct fid_ep *ep)
{
    MUST(fi_enable, ep);
    transfers_post_receives(peer, ep);
    return link_new(peer, address, ep);
}

static void connection_close(struct link *link)
{
    link->state = LINK_DOWN;
    CLOSE(link->ep);
}

int link_connect(struct peer *peer, const struct address *address, struct bytes data,
                 struct link **link)
{
    *link = connection_new(peer, address, stack_endpoint_to(&peer->stack, address));

    int result = fi_connect((*link)->ep, address, data.data, data.size);
    if (result)
        connection_close(*link);
    return result;
}

int link_find(struct peer *peer, const struct address *address, struct link **link)
{
    for (*link = peer->links; *link; *link = (*link)->next)
        if ((*link)->state != LINK_DOWN && address_equal(&(*link)->address, address))
            return 0;

    if (!peer->rdm_ep)
        return link_connect(peer, address, (struct bytes){0}, link);

    *link = link_new(peer, address, peer->rdm_ep);
    (*link)->handle = stack_insert(&peer->stack, address);
    (*link)->state = LINK_UP;
    return 0;
}

bool link_settle(struct peer *peer, struct link *link, double deadline)
{
    while (link->state == LINK_PENDING && progress_until(peer, deadline))
        continue;

    bool settled = link->state != LINK_PENDING;
    if (!settled || link->outcome.error)
        connection_close(link);
    return settled;
}

static void drop_oldest_request(struct peer *peer)
{
    struct request *request = peer->held;

    peer->held = request->next;
    fi_freeinfo(request->event.info);
    free(request);
}

int link_accept(struct peer *peer, struct bytes data)
{
    struct fi_info *info = peer->held->event.info;
    struct address caller = address_from(info->dest_addr, info->dest_addrlen);
    struct link *link = connection_new(peer, &caller, stack_endpoint(&peer->stack, info));

    int result = fi_accept(link->ep, data.data, data.size);
    if (result)
        connection_close(link);
    drop_oldest_request(peer);
    return result;
}

int link_reject(struct peer *peer, struct bytes data)
{
    int result = fi_reject(peer->stack.pep, peer->held->event.info->handle, data.data, data.size);

    drop_oldest_request(peer);
    return result;
}

static void on_request(struct peer *peer, const struct event *event)
{
    struct request **last = &peer->held;

    while (*last)
        last = &(*last)->next;
    *last = allocate(sizeof(**last));
    (*last)->event = *event;
    peer->requests++;
    if (peer->options.manual)
        return;

    int result = link_accept(peer, (struct bytes){0});
    if (result)
        fprintf(stderr, "peer: fi_accept: %s\n", fi_strerror(-result));
}

static void on_link_event(struct peer *peer, struct link *link, const struct event *event)
{
    bool connected = !event->error && event->type == FI_CONNECTED;

    if (link->state == LINK_PENDING) {
        link->outcome = *event;
        if (!connected && !event->error)
            link->outcome.error = FI_ECONNABORTED;
    }
    link->state = connected ? LINK_UP : LINK_DOWN;
    peer->connections += connected;
    peer->shutdowns += !event->error && event->type == FI_SHUTDOWN;
}

void links_on_event(struct peer *peer, const struct event *event)
{
    if (!event->error && event->type == FI_CONNREQ) {
        on_request(peer, event);
        return;
    }
    for (struct link *link = peer->links; link; link = link->next)
        if (link->ep && &link->ep->fid == event->fid)
            on_link_event(peer, link, event);
}

void links_close(struct peer *peer)
{
    /* The caller may be gone, so these rejections may fail. */
    while (peer->held)
        link_reject(peer, (struct bytes){0});

    while (peer->links) {
        struct link *link = peer->links;

        peer->links = link->next;
        if (!peer->rdm_ep)
            connection_close(link);
        free(link);
    }
}
