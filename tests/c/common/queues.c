#include "queues.h"

#include "util.h"

#include <rdma/fi_errno.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

int completion_read(struct fid_cq *cq, struct completion *completion)
{
    *completion = (struct completion){0};

    ssize_t result = fi_cq_read(cq, &completion->entry, 1);
    if (result != -FI_EAVAIL)
        return result == 1 ? 0 : result == 0 ? -FI_EAGAIN : (int)result;

    struct fi_cq_err_entry error = {0};
    /* Another thread may have taken it. */
    if ((result = fi_cq_readerr(cq, &error, 0)) == -FI_EAGAIN)
        return -FI_EAGAIN;
    must("fi_cq_readerr", result);
    completion->entry.op_context = error.op_context;
    completion->entry.flags = error.flags;
    /* Some providers report the errno negated. */
    completion->error = abs(error.err);
    return 0;
}

struct operation *completion_deliver(const struct completion *completion)
{
    struct operation *operation = completion->entry.op_context;

    if (operation) {
        operation->done = true;
        operation->result = *completion;
    }
    return operation;
}

static void event_read_error(struct fid_eq *eq, struct event *event)
{
    struct fi_eq_err_entry error = {.err_data = event->data, .err_data_size = MAX_CM_DATA};

    MUST(fi_eq_readerr, eq, &error, 0);
    EXPECT(error.err && error.err_data_size <= MAX_CM_DATA);
    event->error = abs(error.err);
    event->fid = error.fid;
    event->size = error.err_data ? error.err_data_size : 0;
    if (event->size)
        memmove(event->data, error.err_data, event->size);
}

bool event_read(struct fid_eq *eq, struct event *event)
{
    alignas(struct fi_eq_cm_entry) uint8_t raw[sizeof(struct fi_eq_cm_entry) + MAX_CM_DATA];
    struct fi_eq_cm_entry entry;
    uint32_t type = 0;

    ssize_t size = fi_eq_read(eq, &type, raw, sizeof(raw), 0);
    if (size == -FI_EAGAIN)
        return false;

    *event = (struct event){0};
    if (size == -FI_EAVAIL) {
        event_read_error(eq, event);
        return true;
    }

    EXPECT((size_t)must("fi_eq_read", size) >= sizeof(entry));
    memcpy(&entry, raw, sizeof(entry));
    event->type = type;
    event->fid = entry.fid;
    event->info = type == FI_CONNREQ ? entry.info : NULL;
    event->size = (size_t)size - sizeof(entry);
    memcpy(event->data, raw + sizeof(entry), event->size);
    return true;
}
