/* Drives the queues, no more often than the pace allows. */
#include "peer.h"

static const double MIN_POLL_INTERVAL_MS = 0.2;

static void progress(struct peer *peer)
{
    struct completion completion;
    struct event event;
    int result;

    stream_feed(peer);
    while ((result = completion_read(peer->stack.cq, &completion)) == 0)
        transfers_on_completion(peer, &completion);
    if (result != -FI_EAGAIN)
        peer->cq_errors++;

    while (peer->stack.pep && event_read(peer->stack.eq, &event))
        links_on_event(peer, &event);
    while (peer->cut_eq &&
           fi_eq_read(peer->cut_eq, &event.type, &peer->last_cut, sizeof(peer->last_cut), 0) > 0)
        peer->cuts += event.type == FI_AUTHKEY_CUT;
    peer->last_progress_ms = now_ms();
}

void progress_if_due(struct peer *peer)
{
    if (now_ms() >= peer->last_progress_ms + peer->pace_ms)
        progress(peer);
}

bool progress_until(struct peer *peer, double deadline)
{
    double interval = peer->poll_interval_ms ? peer->poll_interval_ms : MIN_POLL_INTERVAL_MS;
    double pause = peer->pace_ms > interval ? peer->pace_ms : interval;
    double due = peer->last_progress_ms + pause;

    if (due > deadline) {
        sleep_ms(deadline - now_ms());
        return false;
    }
    sleep_ms(due - now_ms());
    progress(peer);
    return true;
}
