/* The memory of sends, RMA and receives, and the log of messages received. */
#include "peer.h"

#include <stdlib.h>
#include <string.h>

enum { RECEIVES_PER_ENDPOINT = 8, FILL = 0xa5 };

struct transfer *transfer_new(struct peer *peer, size_t size)
{
    struct transfer *transfer = allocate(sizeof(*transfer));

    transfer->buffer = buffer_open(&peer->stack, size, ACCESS_LOCAL);
    transfer->next = peer->transfers;
    peer->transfers = transfer;
    return transfer;
}

static ssize_t post_receive(struct transfer *transfer)
{
    struct buffer *buffer = &transfer->buffer;

    return fi_recv(transfer->receiver, buffer->data, buffer->size, buffer->desc, FI_ADDR_UNSPEC,
                   &transfer->operation);
}

void transfers_post_receives(struct peer *peer, struct fid_ep *ep)
{
    for (int i = 0; i < RECEIVES_PER_ENDPOINT; i++) {
        struct transfer *transfer = transfer_new(peer, MAX_MESSAGE);

        transfer->receiver = ep;
        memset(transfer->buffer.data, FILL, transfer->buffer.size);
        must("fi_recv", post_receive(transfer));
    }
}

static void log_message(struct peer *peer, const uint8_t *data, size_t size)
{
    peer->messages = realloc(peer->messages, (peer->message_count + 1) * sizeof(struct bytes));
    EXPECT(peer->messages);
    peer->messages[peer->message_count++] = (struct bytes){duplicate(data, size), size};
}

static bool is_open(const struct peer *peer, const struct fid_ep *ep)
{
    for (const struct link *link = peer->links; link; link = link->next)
        if (link->ep == ep)
            return true;
    return ep == peer->rdm_ep;
}

void transfers_on_completion(struct peer *peer, const struct completion *completion)
{
    struct transfer *transfer = (struct transfer *)completion_deliver(completion);

    /* A failed receive is left as it is, so that whatever reached it counts as touched. */
    if (!transfer || !transfer->receiver || completion->error)
        return;

    log_message(peer, transfer->buffer.data, completion->entry.len);
    memset(transfer->buffer.data, FILL, transfer->buffer.size);
    if (!is_open(peer, transfer->receiver))
        return;

    /* A connection may have ended, or the endpoint been cut off, just after its last message. */
    ssize_t result = post_receive(transfer);
    if (peer->rdm_ep && result != -FI_EACCES)
        must("fi_recv", result);
}

static bool holds_fill(const struct buffer *buffer)
{
    for (size_t i = 0; i < buffer->size; i++)
        if (buffer->data[i] != FILL)
            return false;
    return true;
}

unsigned transfers_touched(const struct peer *peer)
{
    unsigned touched = 0;

    for (const struct transfer *transfer = peer->transfers; transfer; transfer = transfer->next)
        touched += transfer->receiver && !holds_fill(&transfer->buffer);
    return touched;
}

void transfers_close(struct peer *peer)
{
    while (peer->transfers) {
        struct transfer *transfer = peer->transfers;

        peer->transfers = transfer->next;
        buffer_close(&transfer->buffer);
        free(transfer);
    }
    for (size_t i = 0; i < peer->message_count; i++)
        free(peer->messages[i].data);
    free(peer->messages);
}
