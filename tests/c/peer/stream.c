/* Traffic in the background, of each kind that rxm handles in a way of its own. Errors are ignored. */
#include "peer.h"

#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

void stream_start(struct peer *peer, const struct link *link, uint64_t rkey, uint64_t base)
{
    peer->stream = (struct stream){
        .link = link,
        .rkey = rkey,
        .base = base,
        .send = transfer_new(peer, LARGE_MESSAGE),
        .write = transfer_new(peer, REGION_SIZE / 2),
    };
    peer->stream.send->operation.done = peer->stream.write->operation.done = true;
}

void stream_feed(struct peer *peer)
{
    const struct stream *stream = &peer->stream;

    if (!stream->link)
        return;

    struct fid_ep *ep = stream->link->ep;
    fi_addr_t to = stream->link->handle;
    struct transfer *send = stream->send, *write = stream->write;
    /* The region's first half is for the test's own writes. */
    uint64_t at = stream->base + REGION_SIZE / 2;

    if (send->operation.done)
        send->operation.done = fi_tsend(ep, send->buffer.data, send->buffer.size, send->buffer.desc,
                                        to, 0, &send->operation);
    if (write->operation.done) {
        fi_inject_write(ep, "", 1, to, at, stream->rkey);
        write->operation.done = fi_write(ep, write->buffer.data, write->buffer.size,
                                         write->buffer.desc, to, at, stream->rkey, &write->operation);
    }
}

ssize_t stream_claim(struct peer *peer, struct transfer **claim)
{
    if (!peer->claim || !peer->claim->operation.done)
        peer->claim = transfer_new(peer, LARGE_MESSAGE);

    struct buffer *buffer = &(*claim = peer->claim)->buffer;
    peer->claim->operation.done = false;
    return fi_trecv(peer->rdm_ep, buffer->data, buffer->size, buffer->desc, FI_ADDR_UNSPEC, 0, 0,
                    &peer->claim->operation);
}
