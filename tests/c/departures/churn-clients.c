/* Starts clients, a few at a time, and kills or stops them at random. */
#define _DEFAULT_SOURCE
#include "churn.h"

#include <rdma/fi_rma.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CLIENTS = 3, WINDOW = 4, PORTS_EACH = 2, TIME_LIMIT_S = 100 };

/* Two clients in three come back on one of the ports that follow this. */
static uint64_t first_port;

/* What a client tells its parent, which may kill it at any moment. */
struct progress {
    atomic_uint connections;
    atomic_uint operations;
};

struct transfer {
    struct request request;
    uint8_t *data; /* where a read goes */
    bool is_read;
    size_t size;
    uint32_t offset;
};

struct client {
    struct node node;
    struct target server;
    fi_addr_t to;
    struct transfer transfers[WINDOW];
    struct inbox inbox;
    struct progress *progress;
    uint64_t state;
};

static ssize_t start_transfer(struct client *client, struct transfer *transfer)
{
    struct fid_ep *ep = client->node.ep;
    struct request *request = &transfer->request;
    size_t size = transfer->size = random_size(&client->state);
    uint32_t offset = transfer->offset = random_below(&client->state, OFFSETS);
    uint64_t at = client->server.base + offset, rkey = client->server.rkey;
    uint32_t kind = size ? random_below(&client->state, 4) : 2;

    transfer->is_read = kind == 0;
    if (kind == 0)
        return fi_read(ep, transfer->data, size, NULL, client->to, at, rkey, request);
    if (kind == 1)
        return fi_write(ep, pattern + offset, size, NULL, client->to, at, rkey, request);
    return fi_tsend(ep, pattern + offset, size, NULL, client->to, tag_of(TAG_DATA, size, offset), request);
}

/* Tells whether the client can go on. */
static bool keep_busy(struct client *client, struct transfer *transfer)
{
    if (transfer->request.is_pending)
        return true;
    if (transfer->request.error)
        return false;
    if (transfer->is_read)
        EXPECT(memcmp(transfer->data, pattern + transfer->offset, transfer->size) == 0);

    ssize_t result = posted(&transfer->request, start_transfer(client, transfer));
    transfer->is_read &= result == 0;
    client->progress->operations += result == 0;
    return result == 0 || result == -FI_EAGAIN;
}

static void make_progress(struct client *client)
{
    if (!node_progress(&client->node))
        sleep_ms(scaled(0.1));
    inbox_take(&client->inbox);
}

/* One life of the client's endpoint, which closes with operations under way. */
static void visit(struct client *client, uint16_t port)
{
    struct node *node = &client->node;
    struct request hello;
    ssize_t result;

    /* While the job is revoked it gets no endpoint. */
    if (node_listen(node, port))
        return sleep_ms(scaled(20));
    /* Otherwise the server's message is never claimed. */
    if (random_below(&client->state, 4))
        inbox_post(&client->inbox, node, TAG_DATA, MAX_SIZE);
    while ((result = fi_tsend(node->ep, &node->address, address_size(&node->address), NULL,
                              client->to, TAG_HELLO, &hello)) == -FI_EAGAIN)
        make_progress(client);

    bool can_go_on = posted(&hello, result) == 0;
    client->progress->connections += can_go_on;
    uint32_t last = client->progress->operations + random_below(&client->state, 24);
    for (int turn = 0; can_go_on && client->progress->operations < last; turn++) {
        make_progress(client);
        can_go_on = keep_busy(client, &client->transfers[turn % WINDOW]);
    }
    CLOSE(node->ep);
    while (node_progress(node))
        continue;
    client->inbox.is_posted = false;
    for (int i = 0; i < WINDOW; i++)
        client->transfers[i] = (struct transfer){.data = client->transfers[i].data};
}

static noreturn void run_client(struct client *client, const struct options *options, int place)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(TIME_LIMIT_S);
    for (int i = 0; i < WINDOW; i++)
        EXPECT((client->transfers[i].data = malloc(MAX_SIZE)));
    node_open(&client->node, options, FI_WAIT_NONE);
    client->to = stack_insert(&client->node.stack, &client->server.address);
    do {
        uint32_t choice = random_below(&client->state, PORTS_EACH + 1);
        visit(client, choice ? (uint16_t)(first_port + place * PORTS_EACH + choice) : 0);
    } while (random_below(&client->state, 3));
    node_close(&client->node);
    exit(EXIT_SUCCESS);
}

struct child {
    pid_t pid;
    struct progress *progress;
    unsigned signal_after; /* so many operations */
    double stopped_until_ms;
};

static unsigned killed, stopped;

static void supervise(struct child *child, uint64_t *state)
{
    int status;

    if (waitpid(child->pid, &status, WNOHANG) == child->pid) {
        if (status && !(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL))
            die("churn: a client ended with the status %#x", status);
        killed += status != 0;
        child->pid = 0;
    } else if (child->stopped_until_ms) {
        if (now_ms() >= child->stopped_until_ms) {
            kill(child->pid, random_below(state, 2) ? SIGCONT : SIGKILL);
            child->stopped_until_ms = 0;
        }
    } else if (child->progress->operations >= child->signal_after) {
        bool stops = random_below(state, 3) == 0;

        kill(child->pid, stops ? SIGSTOP : SIGKILL);
        stopped += stops;
        child->stopped_until_ms = stops ? now_ms() + scaled(random_below(state, 40)) : 0;
        child->signal_after = UINT32_MAX;
    }
}

/* Each line of input is a number of connections to make and leave. */
void run_clients(struct options *options, struct target server, uint64_t seed)
{
    struct progress *all = mmap(NULL, CLIENTS * sizeof(*all), PROT_READ | PROT_WRITE,
                                MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct child children[CLIENTS] = {0};
    const char *core = getenv("FI_AUTHKEY_CORE");
    struct fi_info *offers;
    unsigned wanted = 0, made = 0;

    EXPECT(all != MAP_FAILED && options->port);
    first_port = parse_number(options->port);
    options->port = NULL;
    /* This loads the providers once for all the clients. It starts none of their threads. But verbs
     * would open its device, on which the kernel lets no child post (`ib_safe_file_access`). */
    if (!core || strcmp(core, "verbs") != 0)
        must("fi_getinfo", options_getinfo(options, options_hints(options, FI_TAGGED), &offers));
    puts("ready addr=0.0.0.0:0 rkey=0 base=0");
    for (char *line; (line = next_line(-1));) {
        wanted += parse_number(line);
        for (bool is_running = true; is_running; sleep_ms(scaled(0.5))) {
            is_running = false;
            made = 0;
            for (int i = 0; i < CLIENTS; i++)
                made += all[i].connections;
            for (int i = 0; i < CLIENTS; i++) {
                struct child *child = &children[i];

                if (child->pid)
                    supervise(child, &seed);
                if (!child->pid && made < wanted) {
                    struct client client = {.server = server, .progress = &all[i], .state = seed};

                    *child = (struct child){.progress = &all[i]};
                    child->signal_after = all[i].operations + 1 + random_below(&seed, 40);
                    client.state ^= random_below(&seed, UINT32_MAX);
                    EXPECT((child->pid = fork()) >= 0);
                    if (!child->pid)
                        run_client(&client, options, i);
                }
                is_running |= child->pid != 0;
            }
        }
        printf("departed count=%u killed=%u stopped=%u\n", made, killed, stopped);
    }
}
