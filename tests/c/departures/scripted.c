/* A node that a test scripts through stdin. See ../README.md for the commands. */
#include "node.h"

#include <poll.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { MAX_REQUESTS = 256, PAGE = 4096, TIME_LIMIT_S = 120, SLEEP_LIMIT_MS = 30000 };

static struct options options;
static struct node node;
static struct buffer region;
static struct request requests[MAX_REQUESTS];
static size_t started, awaited;
static bool is_paused;

static void open_node(uint16_t port)
{
    node_open(&node, &options, FI_WAIT_FD);
    /* The region is the start of a page that has been registered whole, which a cache remembers. */
    region = buffer_open(&node.stack, PAGE, ACCESS_REMOTE);
    CLOSE(region.mr);
    MUST(fi_mr_reg, node.stack.domain, region.data, sizeof(uint64_t), ACCESS_REMOTE, 0, region.rkey,
         0, &region.mr, NULL);
    region.rkey = fi_mr_key(region.mr);
    MUST(node_listen, &node, port);
}

static void close_node(void)
{
    CLOSE(node.ep);
    buffer_close(&region);
    node_close(&node);
}

static const char *word(void)
{
    const char *text = strtok(NULL, " ");

    EXPECT(text);
    return text;
}

static uint64_t number(void)
{
    return parse_number(word());
}

static fi_addr_t peer(void)
{
    struct address address = address_parse(word());

    return stack_insert(&node.stack, &address);
}

static void progress(void)
{
    if (!node_progress(&node))
        sleep_ms(0.2);
}

static void await(struct request *request)
{
    while (request->is_pending)
        progress();
}

static void answer(ssize_t result)
{
    if (result)
        printf("failed errno=%ld", labs(result));
    else
        printf("ok");
}

static struct request *next_request(void)
{
    EXPECT(started - awaited < MAX_REQUESTS);
    return &requests[started % MAX_REQUESTS];
}

static void do_post(void)
{
    fi_addr_t to = peer();
    size_t size = number();
    uint64_t tag = number();
    struct request *request = next_request();
    ssize_t result;

    while ((result = fi_tsend(node.ep, pattern_of(tag), size, NULL, to, tag, request)) == -FI_EAGAIN)
        progress();
    started += posted(request, result) == 0;
    is_paused = strtok(NULL, " ") != NULL;
    answer(result);
}

/* The same, from two buffers of half the size. */
static void do_post_halves(void)
{
    fi_addr_t to = peer();
    size_t half = number() / 2;
    uint64_t tag = number();
    uint8_t *data = (uint8_t *)pattern_of(tag);
    struct iovec halves[] = {{data, half}, {data + half, half}};
    struct request *request = next_request();
    ssize_t result;

    while ((result = fi_tsendv(node.ep, halves, NULL, 2, to, tag, request)) == -FI_EAGAIN)
        progress();
    started += posted(request, result) == 0;
    answer(result);
}

static void do_add(void)
{
    static uint64_t one = 1, before;
    fi_addr_t to = peer();
    uint64_t rkey = number();
    uint64_t base = number();
    struct request *request = next_request();
    ssize_t result;

    while ((result = fi_fetch_atomic(node.ep, &one, 1, NULL, &before, NULL, to, base, rkey,
                                     FI_UINT64, FI_SUM, request)) == -FI_EAGAIN)
        progress();
    started += posted(request, result) == 0;
    answer(result);
}

static void do_read(void)
{
    static uint8_t data[PAGE];
    fi_addr_t from = peer();
    uint64_t rkey = number();
    uint64_t base = number();
    size_t size = number();
    struct request request;
    ssize_t result;

    EXPECT(size <= PAGE);
    while ((result = fi_read(node.ep, data, size, NULL, from, base, rkey, &request)) == -FI_EAGAIN)
        progress();
    posted(&request, result);
    await(&request);
    answer(result ? result : request.error);
}

static void do_await(void)
{
    EXPECT(awaited < started);
    await(&requests[awaited % MAX_REQUESTS]);
    answer(requests[awaited++ % MAX_REQUESTS].error);
}

static void do_peek(void)
{
    struct request request;
    struct fi_msg_tagged message = {.addr = FI_ADDR_UNSPEC, .tag = number(), .context = &request};

    do {
        progress();
        must("fi_trecvmsg", posted(&request, fi_trecvmsg(node.ep, &message, FI_PEEK | FI_COMPLETION)));
        await(&request);
    } while (request.error == FI_ENOMSG);
    answer(request.error);
}

static void print_sender(fi_addr_t source)
{
    struct fi_authkey_peer sender;
    int result = node.ops ? node.ops->peer(node.stack.domain, &node.ep->fid, source, &sender) : -1;

    if (result)
        printf(" job=? errno=%d", -result);
    else
        printf(" job=%s", sender.job);
}

static void do_claim(void)
{
    size_t size = number();
    uint64_t tag = number();
    uint8_t *data = allocate(size);
    struct request request;

    must("fi_trecv", posted(&request, fi_trecv(node.ep, data, size, NULL, FI_ADDR_UNSPEC, tag, 0, &request)));
    await(&request);
    answer(request.error);
    if (!request.error) {
        EXPECT(memcmp(data, pattern_of(tag), request.size) == 0);
        printf(" size=%zu", request.size);
        print_sender(request.source);
    }
    free(data);
}

/* Starts a receive, and makes no call until the next command. */
static void do_expect(void)
{
    static uint8_t data[MAX_SIZE];
    uint64_t tag = number();
    struct request *request = next_request();
    ssize_t result = fi_trecv(node.ep, data, sizeof(data), NULL, FI_ADDR_UNSPEC, tag, 0, request);

    started += posted(request, result) == 0;
    is_paused = true;
    answer(result);
}

/* Reads the queue once, and makes no call until the next command. */
static void do_step(void)
{
    node_progress(&node);
    is_paused = true;
    answer(0);
}

static void do_know(void)
{
    peer();
    answer(0);
}

static void do_reopen(void)
{
    uint16_t port = ntohs(node.address.v4.sin_port);

    CLOSE(node.ep);
    while (node_progress(&node))
        continue;
    awaited = started = 0;
    MUST(node_listen, &node, port);
    answer(0);
}

static void do_pause(void)
{
    is_paused = true;
    answer(0);
}

/* Sends as libfabric's manual has a program do that never polls. Fails if a sleep lasts. */
static void do_sleepy_post(void)
{
    fi_addr_t to = peer();
    struct fid *queue = &node.stack.cq->fid;
    struct pollfd wait = {.events = POLLIN};
    ssize_t result;

    MUST(fi_control, queue, FI_GETWAIT, &wait.fd);
    while ((result = fi_tinject(node.ep, pattern, 1, to, 0)) == -FI_EAGAIN) {
        if (fi_trywait(node.stack.fabric, &queue, 1) == 0 && poll(&wait, 1, SLEEP_LIMIT_MS) == 0) {
            result = -FI_ETIMEDOUT;
            break;
        }
        node_progress(&node);
    }
    answer(result);
}

static void do_limit(void)
{
    static int first_free;
    struct rlimit limit;

    if (!first_free)
        close(first_free = dup(STDIN_FILENO));
    EXPECT(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = first_free + number();
    EXPECT(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    answer(0);
}

static void do_kill(void)
{
    raise(SIGKILL);
}

static const struct {
    const char *name;
    void (*run)(void);
} COMMANDS[] = {
    {"post", do_post},     {"add", do_add},     {"await", do_await},
    {"peek", do_peek},     {"claim", do_claim}, {"know", do_know},
    {"reopen", do_reopen}, {"pause", do_pause}, {"sleepy-post", do_sleepy_post},
    {"limit", do_limit},   {"kill", do_kill},   {"read", do_read},
    {"post-halves", do_post_halves}, {"expect", do_expect}, {"step", do_step},
};

static void run(char *line)
{
    const char *name = strtok(line, " ");

    for (size_t i = 0; i < COUNT(COMMANDS); i++) {
        if (strcmp(name, COMMANDS[i].name) == 0) {
            is_paused = false;
            alarm(TIME_LIMIT_S);
            COMMANDS[i].run();
            alarm(0);
            putchar('\n');
            return;
        }
    }
    die("scripted: unknown command '%s'", name);
}

int main(int argc, char **argv)
{
    options = options_parse(argc, argv);
    setvbuf(stdout, NULL, _IOLBF, 0);
    pattern_make();
    open_node(options.port ? (uint16_t)parse_number(options.port) : 0);
    node_announce(&node, &region);

    for (char *line; (line = next_line(1));) {
        if (*line)
            run(line);
        while (!is_paused && node_progress(&node))
            continue;
    }
    close_node();
    return EXIT_SUCCESS;
}
