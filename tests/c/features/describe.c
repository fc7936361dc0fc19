/* What a stack advertises, as `name=value` lines that leave out which provider it is. */
#include "features.h"

#include <inttypes.h>
#include <stdio.h>

#define SHOW(field, type) printf(#field "=%s\n", fi_tostr(&info->field, type))
#define SHOW_NUMBER(field) printf(#field "=%" PRIu64 "\n", (uint64_t)info->field)

static void show_contexts(const struct fi_info *info)
{
    SHOW(tx_attr->caps, FI_TYPE_CAPS);
    SHOW(tx_attr->mode, FI_TYPE_MODE);
    SHOW(tx_attr->op_flags, FI_TYPE_OP_FLAGS);
    SHOW(tx_attr->msg_order, FI_TYPE_MSG_ORDER);
    SHOW_NUMBER(tx_attr->comp_order);
    SHOW_NUMBER(tx_attr->inject_size);
    SHOW_NUMBER(tx_attr->size);
    SHOW_NUMBER(tx_attr->iov_limit);
    SHOW_NUMBER(tx_attr->rma_iov_limit);

    SHOW(rx_attr->caps, FI_TYPE_CAPS);
    SHOW(rx_attr->mode, FI_TYPE_MODE);
    SHOW(rx_attr->op_flags, FI_TYPE_OP_FLAGS);
    SHOW(rx_attr->msg_order, FI_TYPE_MSG_ORDER);
    SHOW_NUMBER(rx_attr->comp_order);
    SHOW_NUMBER(rx_attr->total_buffered_recv);
    SHOW_NUMBER(rx_attr->size);
    SHOW_NUMBER(rx_attr->iov_limit);
}

static void show_endpoint(const struct fi_info *info)
{
    SHOW(ep_attr->type, FI_TYPE_EP_TYPE);
    SHOW_NUMBER(ep_attr->max_msg_size);
    SHOW_NUMBER(ep_attr->msg_prefix_size);
    SHOW_NUMBER(ep_attr->max_order_raw_size);
    SHOW_NUMBER(ep_attr->max_order_war_size);
    SHOW_NUMBER(ep_attr->max_order_waw_size);
    SHOW_NUMBER(ep_attr->mem_tag_format);
    SHOW_NUMBER(ep_attr->tx_ctx_cnt);
    SHOW_NUMBER(ep_attr->rx_ctx_cnt);
}

static void show_domain(const struct fi_info *info)
{
    SHOW(domain_attr->caps, FI_TYPE_CAPS);
    SHOW(domain_attr->mode, FI_TYPE_MODE);
    SHOW(domain_attr->mr_mode, FI_TYPE_MR_MODE);
    SHOW(domain_attr->threading, FI_TYPE_THREADING);
    SHOW(domain_attr->control_progress, FI_TYPE_PROGRESS);
    SHOW(domain_attr->data_progress, FI_TYPE_PROGRESS);
    SHOW(domain_attr->av_type, FI_TYPE_AV_TYPE);
    SHOW_NUMBER(domain_attr->resource_mgmt);
    SHOW_NUMBER(domain_attr->mr_key_size);
    SHOW_NUMBER(domain_attr->mr_iov_limit);
    SHOW_NUMBER(domain_attr->mr_cnt);
    SHOW_NUMBER(domain_attr->cq_data_size);
    SHOW_NUMBER(domain_attr->cq_cnt);
    SHOW_NUMBER(domain_attr->cntr_cnt);
    SHOW_NUMBER(domain_attr->ep_cnt);
    SHOW_NUMBER(domain_attr->tx_ctx_cnt);
    SHOW_NUMBER(domain_attr->rx_ctx_cnt);
    SHOW_NUMBER(domain_attr->max_ep_tx_ctx);
    SHOW_NUMBER(domain_attr->max_ep_rx_ctx);
    SHOW_NUMBER(domain_attr->max_ep_stx_ctx);
    SHOW_NUMBER(domain_attr->max_ep_srx_ctx);
    SHOW_NUMBER(domain_attr->max_err_data);
}

/* rxm opens the first name on its core domain. It sets the second, so opening that should fail. */
static void show_extensions(struct fid_domain *domain)
{
    static const char *const names[] = {"ofix_flow_ctrl_v1", "ofix_dynamic_rbuf_v2", "no_such_ops"};

    for (size_t i = 0; i < COUNT(names); i++) {
        void *ops;

        printf("fi_open_ops(%s)=%d\n", names[i], fi_open_ops(&domain->fid, names[i], 0, &ops, NULL));
    }
}

void report_describe(struct options options)
{
    uint64_t caps = FI_MSG | FI_RMA | (options.type == FI_EP_RDM ? FI_TAGGED | FI_ATOMIC : 0);
    struct fi_info *hints = options_hints(&options, caps);
    struct fi_info *info;
    struct stack stack;

    /* Let the provider choose these. */
    hints->tx_attr->size = hints->rx_attr->size = 0;
    hints->domain_attr->threading = FI_THREAD_UNSPEC;
    hints->domain_attr->data_progress = FI_PROGRESS_UNSPEC;
    offered("fi_getinfo", options_getinfo(&options, hints, &info));
    fi_freeinfo(hints);

    SHOW(caps, FI_TYPE_CAPS);
    SHOW(mode, FI_TYPE_MODE);
    SHOW(addr_format, FI_TYPE_ADDR_FORMAT);
    show_contexts(info);
    show_endpoint(info);
    show_domain(info);

    stack_open(&stack, info, FI_WAIT_NONE);
    show_extensions(stack.domain);
    stack_close(&stack);
}
