/* Mistakes on which the bare stack crashes. Each must get an error, and leave everything usable. */
#include "features/features.h"

#include <rdma/fi_ext_authkey.h>
#include <rdma/fi_rma.h>
#include <stdlib.h>
#include <unistd.h>

enum { TIME_LIMIT_S = 60, UNKNOWN = 1 << 20 };

#define GIVES(error, call) EXPECT((call) == -(error))

static char scratch[256];

long offered(const char *call, long result)
{
    return must(call, result);
}

static void check_lookups(struct side *side)
{
    struct fid_av *av = side->stack.av;
    struct fi_authkey_ops *ops;
    struct fi_authkey_peer peer;
    size_t size = sizeof(scratch);

    MUST(fi_av_lookup, av, side->other, scratch, &size);
    GIVES(FI_EINVAL, fi_av_lookup(av, UNKNOWN, scratch, &size));
    GIVES(FI_EINVAL, fi_av_lookup(av, side->other + 1, scratch, &size));
    GIVES(FI_EINVAL, fi_av_lookup(av, side->other, NULL, &size));
    GIVES(FI_EINVAL, fi_av_lookup(av, side->other, scratch, NULL));
    EXPECT(!fi_av_straddr(av, &side->address, NULL, &size));
    EXPECT(fi_av_straddr(av, &side->address, scratch, &size));

    MUST(fi_open_ops, &side->stack.domain->fid, FI_AUTHKEY_OPS_1, 0, (void **)&ops, NULL);
    GIVES(FI_EINVAL, ops->peer(side->stack.domain, &side->ep->fid, UNKNOWN, &peer));
    must("peer", ops->peer(side->stack.domain, &side->ep->fid, side->other, &peer));
}

static void check_changes(struct pair *pair)
{
    struct fid_av *av = pair->a.stack.av;
    fi_addr_t numbers[3];
    int errors[3];

    GIVES(FI_EINVAL, fi_av_insert(av, NULL, 1, numbers, 0, NULL));
    GIVES(FI_EINVAL, fi_av_insertsvc(av, NULL, "1", numbers, 0, NULL));
    GIVES(FI_EINVAL, fi_av_insertsvc(av, "192.0.2.1", NULL, numbers, 0, NULL));
    EXPECT(fi_av_insertsvc(av, "192.0.2.1", "1", numbers, 0, NULL) == 1);
    GIVES(FI_EINVAL, fi_av_remove(av, NULL, 1, 0));
    GIVES(FI_EINVAL, fi_av_remove(av, &(fi_addr_t){UNKNOWN}, 1, 0));
    MUST(fi_av_remove, av, numbers, 1, 0);
    GIVES(FI_EINVAL, fi_av_remove(av, numbers, 1, 0));

    GIVES(FI_EINVAL, fi_av_insertsym(av, "192.0.2.1", 1, "0", 2, numbers, 0, NULL));
    GIVES(FI_EINVAL, fi_av_insertsym(av, "192.0.2.1", 1, "65535", 3, numbers, 0, NULL));
    GIVES(FI_EINVAL, fi_av_insertsym(av, "0.0.0.0", 2, "1", 1, numbers, 0, NULL));
    GIVES(FI_EINVAL, fi_av_insertsym(av, "255.255.255.255", 3, "1", 1, numbers, 0, NULL));
    EXPECT(fi_av_insertsym(av, "192.0.2.1", 1, "65533", 3, numbers, 0, NULL) == 3);
    MUST(fi_av_remove, av, numbers, 3, 0);

    /* A good address works although it follows bad ones. */
    struct sockaddr_in addresses[3] = {{.sin_family = AF_INET}, {0}, pair->a.address.v4};
    EXPECT(fi_av_insert(av, addresses, 3, numbers, FI_SYNC_ERR, errors) == 1);
    EXPECT(numbers[0] == FI_ADDR_NOTAVAIL && numbers[1] == FI_ADDR_NOTAVAIL);
    EXPECT(errors[0] && errors[1] && !errors[2]);
    MUST(fi_av_remove, av, &numbers[2], 1, 0);
}

/* An RDM endpoint is bound to the queue of another, which is in use, and is not yet enabled. */
static void check_disabled(struct pair *pair)
{
    struct stack *stack = &pair->a.stack;
    struct fid_ep *ep = stack_endpoint(stack, stack->info);
    struct fi_context2 context;

    GIVES(FI_EOPBADSTATE, fi_recv(ep, NULL, 0, NULL, FI_ADDR_UNSPEC, &context));
    GIVES(FI_EOPBADSTATE, fi_inject(ep, scratch, 1, pair->a.other));
    GIVES(FI_EOPBADSTATE, fi_inject_write(ep, scratch, 1, pair->a.other, 0, 0));
    GIVES(FI_EOPBADSTATE, fi_cancel(&ep->fid, &context));
    GIVES(FI_EINVAL, fi_ep_bind(ep, &stack->cq->fid, FI_RECV));
    pair_exchange(pair, SMALL);

    MUST(fi_enable, ep);
    MUST(fi_cancel, &ep->fid, &context);
    MUST(fi_recv, ep, NULL, 0, NULL, FI_ADDR_UNSPEC, &context);
    CLOSE(ep);
    MUST(fi_enable, pair->a.ep);
}

static void check_missing_queue(struct stack *stack)
{
    struct fid_ep *ep;

    MUST(fi_endpoint, stack->domain, stack->info, &ep, NULL);
    MUST(fi_ep_bind, ep, &stack->av->fid, 0);
    MUST(fi_ep_bind, ep, &stack->cq->fid, FI_TRANSMIT);
    GIVES(FI_ENOCQ, fi_enable(ep));
    GIVES(FI_EAGAIN, fi_cq_read(stack->cq, scratch, 1));
    MUST(fi_ep_bind, ep, &stack->cq->fid, FI_RECV);
    MUST(fi_enable, ep);
    CLOSE(ep);
}

static void check_sends_refused(struct fid_ep *ep)
{
    GIVES(FI_EOPBADSTATE, fi_send(ep, scratch, 1, NULL, FI_ADDR_UNSPEC, NULL));
    GIVES(FI_EOPBADSTATE, fi_inject(ep, scratch, 1, 0));
    GIVES(FI_EOPBADSTATE, fi_inject_write(ep, scratch, 1, 0, 0, 0));
}

/* An MSG endpoint goes through each step up to its connection. */
static void check_unconnected(struct options options)
{
    struct pair pair;
    struct stack *stack = &pair.a.stack;
    struct operation receive = {0};

    pair_listen(&pair, options, FI_MSG | FI_RMA, FI_WAIT_NONE);
    MUST(fi_endpoint, stack->domain, stack->info, &pair.a.ep, NULL);
    struct fid_ep *ep = pair.a.ep;
    check_sends_refused(ep);
    MUST(fi_ep_bind, ep, &stack->eq->fid, 0);
    MUST(fi_ep_bind, ep, &stack->cq->fid, FI_TRANSMIT);
    GIVES(FI_ENOCQ, fi_enable(ep));
    GIVES(FI_EOPBADSTATE, fi_recv(ep, NULL, 0, NULL, FI_ADDR_UNSPEC, &receive));
    MUST(fi_ep_bind, ep, &stack->cq->fid, FI_RECV);
    MUST(fi_enable, ep);
    check_sends_refused(ep);
    MUST(fi_recv, ep, scratch, 1, NULL, FI_ADDR_UNSPEC, &receive);
    MUST(fi_connect, ep, &pair.b.address, NULL, 0);
    check_sends_refused(ep);

    struct event request = pair_expect_event(&pair, &pair.b, FI_CONNREQ);
    pair.b.ep = stack_endpoint(&pair.b.stack, request.info);
    check_sends_refused(pair.b.ep);
    MUST(fi_accept, pair.b.ep, NULL, 0);
    fi_freeinfo(request.info);
    pair_await_connected(&pair);
    MUST(fi_inject, pair.b.ep, "!", 1, 0);
    EXPECT(pair_await(&pair, &receive).len == 1);
    pair_exchange(&pair, SMALL);
    pair_close(&pair);
}

static void check_names_and_options(struct fid *fid, int option)
{
    size_t value, size = sizeof(value);

    GIVES(FI_EINVAL, fi_getname(fid, scratch, NULL));
    GIVES(FI_ETOOSMALL, fi_getname(fid, NULL, &(size_t){0}));
    GIVES(FI_EINVAL, fi_setname(fid, NULL, sizeof(struct sockaddr_in)));
    GIVES(FI_EINVAL, fi_getopt(fid, FI_OPT_ENDPOINT, option, NULL, &size));
    GIVES(FI_EINVAL, fi_getopt(fid, FI_OPT_ENDPOINT, option, &value, NULL));
    GIVES(FI_ETOOSMALL, fi_getopt(fid, FI_OPT_ENDPOINT, option, &value, &(size_t){1}));
    MUST(fi_getopt, fid, FI_OPT_ENDPOINT, option, &value, &size);
    GIVES(FI_EINVAL, fi_setopt(fid, FI_OPT_ENDPOINT, option, NULL, size));
    address_of(fid);
}

static void check_waiting(struct stack *stack, struct stack *bare)
{
    struct fi_cq_attr attr = stack_cq_attr(stack, FI_WAIT_FD);
    struct fid_cq *cq;
    int fd;

    MUST(fi_cq_open, stack->domain, &attr, &cq, NULL);
    EXPECT(fi_cq_strerror(cq, FI_EIO, NULL, scratch, sizeof(scratch)));
    GIVES(FI_EINVAL, fi_cq_readerr(cq, NULL, 0));
    GIVES(FI_EAGAIN, fi_cq_readerr(cq, &(struct fi_cq_err_entry){0}, 0));
    GIVES(FI_EAGAIN, fi_cq_sread(cq, scratch, 1, NULL, 0));
    GIVES(FI_EINVAL, fi_control(&cq->fid, FI_GETWAITOBJ, NULL));
    MUST(fi_control, &cq->fid, FI_GETWAIT, &fd);
    MUST(fi_trywait, stack->fabric, &(struct fid *){&cq->fid}, 1);
    CLOSE(cq);

    attr.wait_obj = FI_WAIT_SET;
    GIVES(FI_EINVAL, fi_cq_open(stack->domain, &attr, &cq, NULL));

    /* The stack's queues have no wait object. */
    GIVES(FI_ENODATA, fi_control(&stack->eq->fid, FI_GETWAIT, &fd));
    GIVES(FI_EINVAL, fi_trywait(stack->fabric, &(struct fid *){&bare->cq->fid}, 1));
    GIVES(FI_EINVAL, fi_trywait(stack->fabric, NULL, 1));
    GIVES(FI_EINVAL, fi_wait_open(stack->fabric, NULL, &(struct fid_wait *){NULL}));
    if (stack->av) {
        GIVES(FI_EINVAL, fi_trywait(stack->fabric, &(struct fid *){&stack->cq->fid}, 1));
        GIVES(FI_EOPBADSTATE, fi_cq_sread(stack->cq, scratch, 1, NULL, 1));
        GIVES(FI_EOPBADSTATE, fi_cq_signal(stack->cq));
    }
}

static void check_bindings(struct stack *stack, struct stack *bare, struct stack *other_type)
{
    struct fid_ep *ep;

    MUST(fi_endpoint, stack->domain, stack->info, &ep, NULL);
    GIVES(FI_EINVAL, fi_ep_bind(ep, &bare->cq->fid, FI_RECV));
    GIVES(FI_EINVAL, fi_ep_bind(ep, &other_type->cq->fid, FI_RECV));
    MUST(fi_ep_bind, ep, &stack->cq->fid, FI_RECV);
    if (stack->av) {
        GIVES(FI_EINVAL, fi_ep_bind(ep, &bare->av->fid, 0));
        GIVES(FI_EOPBADSTATE, fi_enable(ep));
        GIVES(FI_EAGAIN, fi_cq_read(stack->cq, scratch, 1));
    }
    CLOSE(ep);
}

static void check_domains(struct stack *stack)
{
    struct fi_info *nameless = fi_dupinfo(stack->info);
    struct fi_cq_attr attr = stack_cq_attr(stack, FI_WAIT_NONE);
    struct fid_domain *domain;
    struct fid_cq *cq;
    struct fid_mr *mr;
    struct fid_av *av;
    struct fi_av_attr av_attr = {.type = FI_AV_TABLE};
    struct fid_ep *srx;
    struct fi_mr_attr region = {
        .mr_iov = &(struct iovec){scratch, 1}, .iov_count = 1, .access = FI_SEND};

    free(nameless->domain_attr->name);
    nameless->domain_attr->name = NULL;
    GIVES(FI_EINVAL, fi_domain(stack->fabric, nameless, &domain, NULL));
    fi_freeinfo(nameless);
    MUST(fi_domain, stack->fabric, stack->info, &domain, NULL);

    MUST(fi_cq_open, domain, &attr, &cq, NULL);
    GIVES(FI_EBUSY, fi_close(&domain->fid));
    CLOSE(cq);

    GIVES(FI_EINVAL, fi_av_open(domain, NULL, &av, NULL));
    GIVES(FI_EINVAL, fi_av_open(domain, &av_attr, NULL, NULL));
    MUST(fi_av_open, domain, &av_attr, &av, NULL);
    CLOSE(av);
    GIVES(FI_EINVAL, fi_srx_context(domain, NULL, &srx, NULL));
    GIVES(FI_EINVAL, fi_srx_context(domain, stack->info->rx_attr, NULL, NULL));
    /* rxm takes only another provider's shared context. */
    if (!stack->av) {
        MUST(fi_srx_context, domain, stack->info->rx_attr, &srx, NULL);
        CLOSE(srx);
    }

    region.iface = (enum fi_hmem_iface)UNKNOWN;
    GIVES(FI_EINVAL, fi_mr_regattr(domain, &region, 0, &mr));
    region.iface = FI_HMEM_SYSTEM;
    MUST(fi_mr_regattr, domain, &region, 0, &mr);
    CLOSE(mr);
    GIVES(FI_EINVAL, fi_mr_regv(domain, NULL, 1, FI_SEND, 0, 1, 0, &mr, NULL));
    GIVES(FI_EINVAL, fi_mr_regattr(domain, &(struct fi_mr_attr){.iov_count = 1}, 0, &mr));
    MUST(fi_mr_regv, domain, &(struct iovec){scratch, 1}, 1, FI_SEND, 0, 1, 0, &mr, NULL);
    GIVES(FI_EBUSY, fi_close(&domain->fid));
    CLOSE(mr);
    CLOSE(domain);
}

int main(int argc, char **argv)
{
    struct options options = options_parse(argc, argv);
    bool is_rdm = options.type == FI_EP_RDM;
    struct pair pair, bare, other_type;

    if (options.operand_count != 1)
        die("usage: misuse BARE_PROVIDER [--type rdm|msg] [--provider NAME]");
    alarm(TIME_LIMIT_S);
    pair_start(&pair, options, options.type, FI_MSG | FI_RMA);
    pair_exchange(&pair, SMALL);
    pair_open(&other_type, options, hints_for(options, is_rdm ? FI_EP_MSG : FI_EP_RDM, FI_MSG),
              FI_WAIT_NONE);
    if (!is_rdm)
        check_unconnected(options);
    options.provider = options.operands[0];
    pair_open(&bare, options, hints_for(options, options.type, FI_MSG), FI_WAIT_NONE);

    if (is_rdm) {
        check_lookups(&pair.a);
        check_changes(&pair);
        check_disabled(&pair);
        check_missing_queue(&pair.a.stack);
        check_names_and_options(&pair.a.ep->fid, FI_OPT_MIN_MULTI_RECV);
    } else {
        struct fid_pep *pep;

        MUST(fi_passive_ep, pair.a.stack.fabric, pair.a.stack.info, &pep, NULL);
        check_names_and_options(&pep->fid, FI_OPT_CM_DATA_SIZE);
        GIVES(FI_EOPBADSTATE, fi_cancel(&pep->fid, NULL));
        CLOSE(pep);
        check_names_and_options(&pair.a.ep->fid, FI_OPT_CM_DATA_SIZE);
        GIVES(FI_EINVAL, fi_getpeer(pair.a.ep, scratch, NULL));
    }
    check_waiting(&pair.a.stack, &bare.a.stack);
    check_bindings(&pair.a.stack, &bare.a.stack, &other_type.a.stack);
    check_domains(&pair.a.stack);

    pair_exchange(&pair, SMALL);
    pair_close(&pair);
    pair_close(&bare);
    pair_close(&other_type);
}
