#include "node.h"

#include <dirent.h>
#include <inttypes.h>
#include <malloc.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

uint8_t *pattern;

uint32_t random_below(uint64_t *state, uint32_t limit)
{
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*state >> 32) % limit;
}

void pattern_make(void)
{
    uint64_t state = 0;

    pattern = allocate(PATTERN_SIZE);
    for (size_t i = 0; i < PATTERN_SIZE; i += sizeof(state)) {
        random_below(&state, 1);
        memcpy(pattern + i, &state, sizeof(state));
    }
}

const uint8_t *pattern_of(uint64_t tag)
{
    return pattern + tag % OFFSETS;
}

void node_open(struct node *node, const struct options *options, enum fi_wait_obj wait)
{
    struct fi_info *hints = options_hints(options, FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SOURCE);
    struct fi_info *info;

    hints->domain_attr->mr_mode &= ~FI_MR_LOCAL;
    must("fi_getinfo", options_getinfo(options, hints, &info));
    fi_freeinfo(hints);
    *node = (struct node){0};
    stack_open(&node->stack, info, wait);
    if (fi_open_ops(&node->stack.domain->fid, FI_AUTHKEY_OPS_1, 0, (void **)&node->ops, NULL))
        node->ops = NULL;
}

int node_listen(struct node *node, uint16_t port)
{
    struct stack *stack = &node->stack;
    struct address source = address_from(stack->info->src_addr, stack->info->src_addrlen);

    address_set_port(&source, port);
    memcpy(stack->info->src_addr, &source, stack->info->src_addrlen);
    int result = fi_endpoint(stack->domain, stack->info, &node->ep, NULL);
    if (result) {
        node->ep = NULL;
        return result;
    }
    MUST(fi_ep_bind, node->ep, &stack->av->fid, 0);
    MUST(fi_ep_bind, node->ep, &stack->cq->fid, FI_TRANSMIT | FI_RECV);
    MUST(fi_enable, node->ep);
    node->address = address_of(&node->ep->fid);
    return 0;
}

void node_close(struct node *node)
{
    CLOSE(node->ep);
    stack_close(&node->stack);
}

void node_announce(const struct node *node, const struct buffer *region)
{
    printf("ready addr=%s rkey=%" PRIu64 " base=%" PRIu64 "\n", address_format(&node->address).text,
           region->rkey, region->base);
}

bool node_progress(struct node *node)
{
    struct fi_cq_tagged_entry entry = {0};
    struct fi_cq_err_entry error = {0};
    fi_addr_t source = FI_ADDR_NOTAVAIL;
    ssize_t result = fi_cq_readfrom(node->stack.cq, &entry, 1, &source);

    node->denials += result == -FI_EACCES;
    if (result == -FI_EAGAIN || result == -FI_EACCES)
        return result == -FI_EACCES;
    if (result == -FI_EAVAIL) {
        MUST(fi_cq_readerr, node->stack.cq, &error, 0);
        EXPECT(error.err);
        entry.op_context = error.op_context;
    } else {
        must("fi_cq_readfrom", result);
    }

    /* Only the failure of an injected packet has no context. */
    struct request *request = entry.op_context;
    if (!request && error.err)
        return true;
    if (!request || !request->is_pending)
        die("a completion with flags %#" PRIx64 " and error %d is of no pending request",
            entry.flags | error.flags, error.err);
    *request = (struct request){
        .error = abs(error.err), .size = entry.len, .tag = entry.tag, .source = source};
    return true;
}

ssize_t posted(struct request *request, ssize_t result)
{
    request->is_pending = result == 0;
    return result;
}

void print_usage(void)
{
    struct mallinfo2 heap = mallinfo2();
    DIR *folder = opendir("/proc/self/fd");
    int descriptors = 0;

    EXPECT(folder);
    for (struct dirent *entry; (entry = readdir(folder));)
        descriptors += entry->d_name[0] != '.';
    closedir(folder);
    printf("usage descriptors=%d heap=%zu", descriptors, heap.uordblks + heap.hblkhd);
}

char *next_line(int timeout_ms)
{
    static char line[256];
    size_t size = 0;

    if (poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, timeout_ms) > 0) {
        for (; size < sizeof(line) - 1; size++) {
            if (read(STDIN_FILENO, &line[size], 1) != 1)
                return NULL;
            if (line[size] == '\n')
                break;
        }
    }
    line[size] = '\0';
    return line;
}
