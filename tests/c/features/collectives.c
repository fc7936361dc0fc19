/* Joining a group of two, then a barrier and an allreduce. */
#include "features.h"

#include <rdma/fi_collective.h>

enum { MEMBERS = 2, VALUES = 4 };

struct member {
    struct side *side;
    struct fid_av_set *set;
    struct fid_mc *group;
    struct operation operation;
    struct buffer in;
    struct buffer out;
};

static void member_enable(struct side *side)
{
    side->ep = stack_endpoint(&side->stack, side->stack.info);
    MUST(fi_ep_bind, side->ep, &side->stack.eq->fid, 0);
    MUST(fi_enable, side->ep);
    side->address = address_of(&side->ep->fid);
}

/* Both members insert the addresses in the same order, which is what gives them their ranks. */
static void member_make_set(struct member *member, struct pair *pair)
{
    struct stack *stack = &member->side->stack;
    struct fi_av_set_attr attr = {.count = MEMBERS, .stride = 1};
    struct fi_collective_attr query = {.op = FI_SUM, .datatype = FI_UINT64};

    OFFERED(fi_query_collective, stack->domain, FI_ALLREDUCE, &query, 0);
    attr.start_addr = stack_insert(stack, &pair->a.address);
    attr.end_addr = stack_insert(stack, &pair->b.address);
    OFFERED(fi_av_set, stack->av, &attr, &member->set, NULL);
}

static void join(struct pair *pair, struct member *members)
{
    for (struct member *member = members; member < members + MEMBERS; member++) {
        fi_addr_t world;

        MUST(fi_av_set_addr, member->set, &world);
        MUST(fi_join_collective, member->side->ep, world, member->set, 0, &member->group,
             &member->operation);
    }
    for (struct member *member = members; member < members + MEMBERS; member++)
        pair_expect_event(pair, member->side, FI_JOIN_COMPLETE);
}

static void barrier(struct pair *pair, struct member *members)
{
    POST(pair, fi_barrier, members[0].side->ep, fi_mc_addr(members[0].group),
         &members[0].operation);
    for (double end = now_ms() + 50; now_ms() < end;)
        pair_progress(pair);
    EXPECT(!members[0].operation.done);

    POST(pair, fi_barrier, members[1].side->ep, fi_mc_addr(members[1].group),
         &members[1].operation);
    for (int rank = 0; rank < MEMBERS; rank++)
        pair_await(pair, &members[rank].operation);
}

static void allreduce(struct pair *pair, struct member *members)
{
    for (int rank = 0; rank < MEMBERS; rank++) {
        struct member *member = &members[rank];

        member->in = buffer_open(&member->side->stack, VALUES * sizeof(uint64_t), ACCESS_LOCAL);
        member->out = buffer_open(&member->side->stack, VALUES * sizeof(uint64_t), ACCESS_LOCAL);
        for (uint64_t i = 0; i < VALUES; i++)
            ((uint64_t *)member->in.data)[i] = (i + 1) * (rank ? 100 : 1);
        POST(pair, fi_allreduce, member->side->ep, member->in.data, VALUES, member->in.desc,
             member->out.data, member->out.desc, fi_mc_addr(member->group), FI_UINT64, FI_SUM, 0,
             &member->operation);
    }
    for (struct member *member = members; member < members + MEMBERS; member++) {
        pair_await(pair, &member->operation);
        for (uint64_t i = 0; i < VALUES; i++)
            EXPECT(((uint64_t *)member->out.data)[i] == (i + 1) * 101);
        buffer_close(&member->in);
        buffer_close(&member->out);
    }
}

void case_collectives(struct options options)
{
    struct fi_info *hints = hints_for(options, FI_EP_RDM, FI_MSG | FI_COLLECTIVE);
    struct pair pair;
    struct member members[MEMBERS] = {{.side = &pair.a}, {.side = &pair.b}};

    /* rxm's collectives send from buffers of their own, which it must register itself. */
    hints->domain_attr->mr_mode &= ~FI_MR_LOCAL;
    pair_open(&pair, options, hints, FI_WAIT_NONE);
    member_enable(&pair.a);
    member_enable(&pair.b);
    for (int rank = 0; rank < MEMBERS; rank++)
        member_make_set(&members[rank], &pair);

    join(&pair, members);
    barrier(&pair, members);
    allreduce(&pair, members);

    for (int rank = 0; rank < MEMBERS; rank++) {
        CLOSE(members[rank].group);
        CLOSE(members[rank].set);
    }
    pair_close(&pair);
}
