/* An MSG client that doesn't listen. It prints the errno with which each connect ended, or 0. */
#define _GNU_SOURCE
#include "common/options.h"
#include "common/queues.h"
#include "common/stack.h"
#include "common/util.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { TIME_LIMIT_S = 60, MAX_DESCRIPTORS = 256 };

static bool is_out_of_threads;

int pthread_create(pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *), void *argument)
{
    __typeof__(pthread_create) *create = dlsym(RTLD_NEXT, "pthread_create");

    return is_out_of_threads ? FI_EAGAIN : create(thread, attr, run, argument);
}

static void open_stack(struct stack *stack, const struct options *options)
{
    struct fi_info *hints = options_hints(options, FI_MSG);
    struct fi_info *info;

    must("fi_getinfo", options_getinfo(options, hints, &info));
    fi_freeinfo(hints);
    stack_open(stack, info, FI_WAIT_NONE);
}

static int dial(struct stack *stack, struct fid_ep *ep, const struct address *listener)
{
    struct event event = {.error = -fi_connect(ep, listener, NULL, 0)};

    while (!event.error && !event_read(stack->eq, &event))
        sleep_ms(1);
    printf("%d\n", event.error);
    return event.error;
}

/* Connects with only `left` descriptors free. The fabric is new, so it has no thread yet. */
static int dial_with_descriptors(const struct options *options, const struct address *listener,
                                 int left)
{
    struct stack stack;
    int taken[MAX_DESCRIPTORS], count = 0;

    open_stack(&stack, options);
    struct fid_ep *ep = stack_endpoint_to(&stack, listener);
    while ((taken[count] = dup(STDIN_FILENO)) >= 0)
        count++;
    EXPECT(left <= count);
    while (left--)
        close(taken[--count]);

    int error = dial(&stack, ep, listener);
    while (count)
        close(taken[--count]);
    CLOSE(ep);
    stack_close(&stack);
    return error;
}

int main(int argc, char **argv)
{
    struct options options = options_parse(argc, argv);
    struct stack stack;

    if (options.operand_count != 2)
        die("usage: caller plain|handle|descriptors|threads IP:PORT [--addr IP] [--port N]");

    const char *mode = options.operands[0];
    struct address listener = address_parse(options.operands[1]);

    alarm(TIME_LIMIT_S);
    if (strcmp(mode, "descriptors") == 0) {
        EXPECT(setrlimit(RLIMIT_NOFILE, &(struct rlimit){MAX_DESCRIPTORS, MAX_DESCRIPTORS}) == 0);
        for (int left = 0; dial_with_descriptors(&options, &listener, left); left++)
            continue;
        return 0;
    }

    open_stack(&stack, &options);
    if (strcmp(mode, "handle") == 0) {
        /* Only the passive endpoint, whose address the active one takes over, has the port. */
        MUST(fi_passive_ep, stack.fabric, stack.info, &stack.pep, NULL);
        stack.info->handle = &stack.pep->fid;
        address_set_port(stack.info->src_addr, 0);
    }
    struct fid_ep *ep = stack_endpoint(&stack, stack.info);
    is_out_of_threads = strcmp(mode, "threads") == 0;
    dial(&stack, ep, &listener);
    CLOSE(ep);
    stack_close(&stack);
}
