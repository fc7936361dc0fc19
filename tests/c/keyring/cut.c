/*
 * Revokes two of the hub's three keys while every end sends, receives, writes and reads. The second
 * operand names the threading mode.
 */
#include "keyring.h"

#include <pthread.h>
#include <rdma/fi_rma.h>
#include <stdatomic.h>
#include <string.h>

enum { SEND, RECEIVE, WRITE, READ, KINDS, HEADWAY = 8, SURVIVOR = 2, SETTLING_ROUNDS = 100 };

static const struct mode {
    const char *name;
    enum fi_threading threading;
    enum fi_progress progress;
} MODES[] = {
    {"domain", FI_THREAD_DOMAIN, FI_PROGRESS_MANUAL},
    {"completion", FI_THREAD_COMPLETION, FI_PROGRESS_MANUAL},
    {"endpoint", FI_THREAD_ENDPOINT, FI_PROGRESS_MANUAL},
    {"fid", FI_THREAD_FID, FI_PROGRESS_MANUAL},
    {"safe", FI_THREAD_SAFE, FI_PROGRESS_MANUAL},
    {"auto", FI_THREAD_SAFE, FI_PROGRESS_AUTO},
};

/* Any thread may read any thread's completion. */
struct lane {
    struct fi_context2 context;
    atomic_bool busy;
    struct flow *flow;
};

/* One end's traffic. */
struct flow {
    struct end *end;
    const struct buffer *target;
    struct lane lanes[KINDS];
    unsigned sends, injects;
    atomic_uint completed, failed;
    atomic_bool revoked, refused;
};

/* A thread, and the flows on its queue that it keeps going. */
struct pump {
    pthread_t thread;
    struct flow *flows;
    unsigned count;
    atomic_uint *alarms;
};

static atomic_bool stopping;

static ssize_t post(struct flow *flow, int kind)
{
    struct end *end = flow->end;
    const struct buffer *target = flow->target;
    struct lane *lane = &flow->lanes[kind];

    if (kind == SEND)
        return fi_send(end->ep, end->out.data, flow->sends++ % 4 ? SMALL : LARGE, end->out.desc,
                       end->other, lane);
    if (kind == RECEIVE)
        return fi_recv(end->ep, end->in.data, LARGE, end->in.desc, FI_ADDR_UNSPEC, lane);
    if (kind == WRITE)
        return fi_write(end->ep, end->out.data, LARGE / 16, end->out.desc, end->other, target->base,
                        target->rkey, lane);
    return fi_read(end->ep, end->in.data, SMALL, end->in.desc, end->other, target->base,
                   target->rkey, lane);
}

static void feed(struct flow *flow)
{
    for (int kind = 0; kind < KINDS; kind++) {
        struct lane *lane = &flow->lanes[kind];

        if (atomic_exchange(&lane->busy, true))
            continue;
        ssize_t result = post(flow, kind);
        if (result)
            lane->busy = false;
        flow->failed += result && result != -FI_EAGAIN;
    }
    /* Injects keep pace with the rest. After a cut every lane may be waiting for ever, so they go on. */
    if (!flow->refused && (flow->revoked || flow->injects < flow->completed)) {
        flow->injects++;
        flow->refused = fi_inject_write(flow->end->ep, "?", 1, flow->end->other, flow->target->base,
                                        flow->target->rkey) == -FI_EACCES;
    }
}

static void drain(struct pump *pump)
{
    struct completion completion;
    int result;

    while ((result = completion_read(pump->flows->end->stack->cq, &completion)) == 0) {
        struct lane *lane = completion.entry.op_context;

        if (lane) {
            ++*(completion.error ? &lane->flow->failed : &lane->flow->completed);
            lane->busy = false;
        }
    }
    if (result == -FI_EACCES)
        ++*pump->alarms;
    else if (result != -FI_EAGAIN)
        must("fi_cq_read", result);
}

static void *run(void *argument)
{
    struct pump *pump = argument;

    while (!stopping) {
        for (unsigned i = 0; i < pump->count; i++)
            feed(&pump->flows[i]);
        drain(pump);
        sleep_ms(0.2);
    }
    return NULL;
}

/* On verbs, rxm crashes at closing an endpoint that has yet to read a message, with or without authkey. */
static void settle(struct pump *pumps, unsigned count)
{
    for (unsigned round = 0; round < SETTLING_ROUNDS; round++, sleep_ms(2)) {
        for (unsigned i = 0; i < count; i++)
            drain(&pumps[i]);
    }
}

static void flow_start(struct flow *flow, struct end *end, const struct end *other)
{
    flow->end = end;
    flow->target = &other->region;
    for (int kind = 0; kind < KINDS; kind++)
        flow->lanes[kind].flow = flow;
}

static void await_headway(struct flow *flow)
{
    for (unsigned goal = flow->completed + HEADWAY; flow->completed < goal; sleep_ms(1))
        EXPECT(!flow->failed && !flow->refused);
}

static void await_cut_event(struct fid_eq *eq, const struct tenant *tenant)
{
    struct fi_authkey_cut_entry entry;
    uint32_t type;

    /* An RDM endpoint's own event comes first; an earlier tenant's connection may too. */
    do {
        EXPECT(MUST(fi_eq_sread, eq, &type, &entry, sizeof(entry), -1, 0) == sizeof(entry));
        EXPECT(type == FI_AUTHKEY_CUT && strcmp(entry.reason, "key_revoked") == 0);
    } while (entry.fid != &tenant->inner.ep->fid || !entry.peer.addrlen);
    EXPECT(strcmp(entry.peer.method, "tpm") == 0);
}

static struct fi_info *hints_in_mode(const struct options *options)
{
    struct fi_info *hints = hub_hints(options);

    EXPECT(options->operand_count == 2);
    for (const struct mode *mode = MODES; mode < MODES + COUNT(MODES); mode++) {
        if (strcmp(mode->name, options->operands[1]) == 0) {
            hints->domain_attr->threading = mode->threading;
            hints->domain_attr->data_progress = mode->progress;
            return hints;
        }
    }
    die("keyring: no threading mode '%s'", options->operands[1]);
}

void case_cut(struct options options)
{
    static struct flow inner[TENANTS], outer[TENANTS];
    static atomic_uint hub_alarms, client_alarms[TENANTS];
    struct pump pumps[2 * TENANTS];
    unsigned pump_count = 0;
    struct hub hub;
    struct fid_eq *cuts;

    hub_open(&hub, options, hints_in_mode(&options), FI_WAIT_NONE);
    bool counted = hub_count_receives(&hub, FI_WAIT_NONE);
    bool shared = hub.hints->domain_attr->threading == FI_THREAD_SAFE;
    MUST(fi_eq_open, hub.stack.fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_FD}, &cuts, NULL);
    must("subscribe", hub.ops->subscribe(hub.stack.domain, cuts));
    EXPECT(hub.ops->subscribe(hub.stack.domain, cuts) == -FI_EALREADY);

    for (unsigned i = 0; i < TENANTS; i++) {
        char key[FI_AUTHKEY_KEY_SIZE];

        must("create_key", hub.ops->create_key(hub.stack.domain, 3600, key));
        struct tenant *tenant = hub_add(&hub, key);
        flow_start(&inner[i], &tenant->inner, &tenant->outer);
        flow_start(&outer[i], &tenant->outer, &tenant->inner);
        pumps[pump_count++] = (struct pump){.flows = &outer[i], 1, &client_alarms[i]};
        if (shared || i == 0)
            pumps[pump_count++] = (struct pump){.flows = &inner[i], shared ? 1 : TENANTS, &hub_alarms};
    }
    hub_exchange(&hub, SMALL);
    for (unsigned i = 0; i < pump_count; i++)
        EXPECT(pthread_create(&pumps[i].thread, NULL, run, &pumps[i]) == 0);

    /* The first key has the domain that the application holds, and goes last. */
    for (int i = SURVIVOR - 1; i >= 0; i--) {
        unsigned alarms_before = hub_alarms;

        await_headway(&inner[i]);
        await_headway(&outer[i]);
        must("revoke", hub.ops->revoke(hub.stack.domain, hub.tenants[i].key, NULL));
        inner[i].revoked = outer[i].revoked = true;
        await_cut_event(cuts, &hub.tenants[i]);
        while (!inner[i].refused || !outer[i].refused || !client_alarms[i] ||
               hub_alarms == alarms_before)
            sleep_ms(1);
    }
    await_headway(&inner[SURVIVOR]);
    await_headway(&outer[SURVIVOR]);
    EXPECT(!client_alarms[SURVIVOR]);

    stopping = true;
    for (unsigned i = 0; i < pump_count; i++)
        EXPECT(pthread_join(pumps[i].thread, NULL) == 0);
    settle(pumps, pump_count);
    EXPECT(!counted || fi_cntr_readerr(hub.received) >= SURVIVOR);
    CLOSE(cuts);
    for (unsigned i = 0; i < TENANTS; i++) {
        CLOSE(hub.tenants[i].inner.ep);
        CLOSE(hub.tenants[i].outer.ep);
    }
    /* rxm never frees what it registered for an unfinished large message, so its domain is busy. */
    if (!hub_is_rdm(&hub))
        hub_close(&hub);
}
