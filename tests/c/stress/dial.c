/*
 * Connects to each address on stdin, and answers `connected` or `failed errno=N`. Every endpoint
 * stays open to the end, so that a second outcome for any of them shows, and is fatal.
 */
#include "stress.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DIALS = 256, LINGER_MS = 200 };

struct dial {
    struct fid_ep *ep;
    enum { PENDING, CONNECTED, OVER } state;
};

struct dialler {
    struct stack stack;
    struct dial dials[MAX_DIALS];
    size_t count;
};

static void note(struct dial *dial, const struct event *event)
{
    if (dial->state == PENDING && event->error) {
        dial->state = OVER;
        printf("failed errno=%d\n", event->error);
    } else if (dial->state == PENDING && event->type == FI_CONNECTED) {
        dial->state = CONNECTED;
        puts("connected");
    } else if (dial->state == CONNECTED && !event->error && event->type == FI_SHUTDOWN) {
        dial->state = OVER;
    } else {
        die("event %u, errno %d, for a connect in state %d", event->type, event->error,
            dial->state);
    }
}

static void progress(struct dialler *dialler)
{
    struct completion completion;
    struct event event;

    EXPECT(completion_read(dialler->stack.cq, &completion) == -FI_EAGAIN);
    if (!event_read(dialler->stack.eq, &event)) {
        sleep_ms(0.2);
        return;
    }
    for (struct dial *dial = dialler->dials;; dial++) {
        EXPECT(dial < dialler->dials + dialler->count);
        if (&dial->ep->fid == event.fid) {
            note(dial, &event);
            return;
        }
    }
}

void serve_dials(struct options options)
{
    struct fi_info *hints = hints_for(options, FI_EP_MSG, FI_MSG), *info;
    struct dialler dialler = {0};
    char line[sizeof(struct address_text) + 1];

    must("fi_getinfo", options_getinfo(&options, hints, &info));
    fi_freeinfo(hints);
    stack_open(&dialler.stack, info, FI_WAIT_NONE);
    puts("ready addr=0.0.0.0:0 rkey=0 base=0");

    while (fgets(line, sizeof(line), stdin)) {
        struct address to = address_parse(line);

        EXPECT(dialler.count < MAX_DIALS);
        struct dial *dial = &dialler.dials[dialler.count++];
        dial->ep = stack_endpoint_to(&dialler.stack, &to);
        MUST(fi_connect, dial->ep, &to, NULL, 0);
        while (dial->state == PENDING)
            progress(&dialler);
    }

    for (double end = now_ms() + LINGER_MS; now_ms() < end;)
        progress(&dialler);
    for (size_t i = 0; i < dialler.count; i++)
        CLOSE(dialler.dials[i].ep);
    stack_close(&dialler.stack);
}
