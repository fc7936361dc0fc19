#include "stack.h"

#include "util.h"

#include <stdlib.h>
#include <string.h>

enum { CQ_SIZE = 1024, AV_SIZE = 16, PAGE = 4096 };

static bool is_rdm(const struct stack *stack)
{
    return stack->info->ep_attr->type == FI_EP_RDM;
}

struct fi_cq_attr stack_cq_attr(const struct stack *stack, enum fi_wait_obj wait)
{
    /* verbs has no tagged format. */
    return (struct fi_cq_attr){
        .size = CQ_SIZE,
        .format = is_rdm(stack) ? FI_CQ_FORMAT_TAGGED : FI_CQ_FORMAT_DATA,
        .wait_obj = wait,
    };
}

void stack_open(struct stack *stack, struct fi_info *info, enum fi_wait_obj wait)
{
    *stack = (struct stack){.info = info};

    struct fi_eq_attr eq_attr = {.wait_obj = wait};
    struct fi_cq_attr cq_attr = stack_cq_attr(stack, wait);
    struct fi_av_attr av_attr = {.type = FI_AV_TABLE, .count = AV_SIZE};

    MUST(fi_fabric, info->fabric_attr, &stack->fabric, NULL);
    MUST(fi_domain, stack->fabric, info, &stack->domain, NULL);
    MUST(fi_eq_open, stack->fabric, &eq_attr, &stack->eq, NULL);
    MUST(fi_cq_open, stack->domain, &cq_attr, &stack->cq, NULL);
    if (is_rdm(stack))
        MUST(fi_av_open, stack->domain, &av_attr, &stack->av, NULL);
}

void stack_close(struct stack *stack)
{
    CLOSE(stack->pep);
    CLOSE(stack->av);
    CLOSE(stack->cq);
    CLOSE(stack->eq);
    CLOSE(stack->domain);
    CLOSE(stack->fabric);
    fi_freeinfo(stack->info);
    stack->info = NULL;
}

struct fid_ep *stack_endpoint(struct stack *stack, struct fi_info *info)
{
    struct fid_ep *ep;

    MUST(fi_endpoint, stack->domain, info, &ep, NULL);
    MUST(fi_ep_bind, ep, is_rdm(stack) ? &stack->av->fid : &stack->eq->fid, 0);
    MUST(fi_ep_bind, ep, &stack->cq->fid, FI_TRANSMIT | FI_RECV);
    return ep;
}

struct fid_ep *stack_endpoint_to(struct stack *stack, const struct address *peer)
{
    struct fi_info *info = fi_dupinfo(stack->info);
    EXPECT(info);

    /* The stack's own port belongs to its listener. */
    struct address source = address_from(info->src_addr, info->src_addrlen);
    address_set_port(&source, 0);
    memcpy(info->src_addr, &source, info->src_addrlen);

    /* verbs resolves the destination when it creates the endpoint. */
    free(info->dest_addr);
    info->dest_addrlen = address_size(peer);
    info->dest_addr = duplicate(peer, info->dest_addrlen);

    struct fid_ep *ep = stack_endpoint(stack, info);
    fi_freeinfo(info);
    return ep;
}

struct address stack_listen(struct stack *stack)
{
    MUST(fi_passive_ep, stack->fabric, stack->info, &stack->pep, NULL);
    MUST(fi_pep_bind, stack->pep, &stack->eq->fid, 0);
    MUST(fi_listen, stack->pep);
    return address_of(&stack->pep->fid);
}

size_t stack_cm_data_size(struct stack *stack)
{
    size_t value;
    size_t size = sizeof(value);

    MUST(fi_getopt, &stack->pep->fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &value, &size);
    return value;
}

fi_addr_t stack_insert(struct stack *stack, const struct address *peer)
{
    fi_addr_t handle;

    EXPECT(MUST(fi_av_insert, stack->av, peer, 1, &handle, 0, NULL) == 1);
    return handle;
}

struct buffer buffer_open(struct stack *stack, size_t size, uint64_t access)
{
    return buffer_open_keyed(stack, size, access, NULL);
}

struct buffer buffer_open_keyed(struct stack *stack, size_t size, uint64_t access, const char *key)
{
    /* Whole pages, because verbs' cache merges registrations that share one. */
    size_t rounded = (size / PAGE + (size % PAGE || !size)) * PAGE;
    struct buffer buffer = {.data = aligned_alloc(PAGE, rounded), .size = size};

    EXPECT(buffer.data);
    memset(buffer.data, 0, rounded);

    struct iovec memory = {buffer.data, size ? size : 1};
    struct fi_mr_attr attr = {
        .mr_iov = &memory,
        .iov_count = 1,
        .access = access,
        .requested_key = ++stack->last_mr_key,
        .auth_key = (uint8_t *)key,
        .auth_key_size = key ? strlen(key) : 0,
    };
    if (key)
        MUST(fi_mr_regattr, stack->domain, &attr, 0, &buffer.mr);
    else
        MUST(fi_mr_reg, stack->domain, buffer.data, memory.iov_len, access, 0, attr.requested_key,
             0, &buffer.mr, NULL);
    buffer.desc = fi_mr_desc(buffer.mr);
    buffer.rkey = fi_mr_key(buffer.mr);
    if (stack->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR)
        buffer.base = (uintptr_t)buffer.data;
    return buffer;
}

void buffer_close(struct buffer *buffer)
{
    CLOSE(buffer->mr);
    free(buffer->data);
    buffer->data = NULL;
}
