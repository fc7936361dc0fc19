#include "features.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* No wait in a case has a limit of its own: SIGALRM ends one that hangs. */
enum { TIME_LIMIT_S = 60 };

struct entry {
    const char *name;
    feature *run;
};

static const struct entry CASES[] = {
    {"msg", case_msg},
    {"msg-large", case_msg_large},
    {"tagged", case_tagged},
    {"tagged-large", case_tagged_large},
    {"self", case_self},
    {"rma", case_rma},
    {"atomics", case_atomics},
    {"counters", case_counters},
    {"collectives", case_collectives},
    {"cq-sread", case_cq_sread},
    {"cq-wait-fd", case_cq_wait_fd},
    {"wait-set", case_wait_set},
    {"auto-progress", case_auto_progress},
    {"threads", case_threads},
    {"eq-user-events", case_eq_user_events},
    {"eq-wait-fd", case_eq_wait_fd},
    {"eq-sread", case_eq_sread},
    {"eq-order", case_eq_order},
    {"connected-msg", case_connected_msg},
    {"connected-rma", case_connected_rma},
    {"shared-receive", case_shared_receive},
    {"accept-data", case_accept_data},
    {"reject-data", case_reject_data},
    {"shutdown", case_shutdown},
    {"names", case_names},
    {"no-listener", case_no_listener},
    {"close-listener", case_close_listener},
    {"close-connecting", case_close_connecting},
    {"rdm-cycles", case_rdm_cycles},
    {"msg-cycles", case_msg_cycles},
};

/* The bare stack crashes in these, so `list` leaves them out. */
static const struct entry UNLISTED[] = {
    {"reopen-sread", case_reopen_sread},
    {"reopen-counter", case_reopen_counter},
    {"reopen-poll-list", case_reopen_poll_list},
    {"reopen-wait-set", case_reopen_wait_set},
};

static void report_list(struct options options)
{
    (void)options;
    for (size_t i = 0; i < COUNT(CASES); i++)
        puts(CASES[i].name);
}

/* These print something for the caller to judge. */
static const struct entry REPORTS[] = {
    {"list", report_list},
    {"describe", report_describe},
    {"keys", report_keys},
};

static feature *find(const struct entry *entries, size_t count, const char *name)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(entries[i].name, name) == 0)
            return entries[i].run;
    return NULL;
}

long offered(const char *call, long result)
{
    if (result != -FI_ENOSYS && result != -FI_ENODATA && result != -FI_EOPNOTSUPP)
        return must(call, result);
    printf("not offered: %s: %s\n", call, fi_strerror((int)-result));
    exit(EXIT_NOT_OFFERED);
}

int main(int argc, char **argv)
{
    struct options options = options_parse(argc, argv);

    if (options.operand_count != 1)
        die("usage: features CASE|list|describe|keys [--provider NAME] [--addr IP] "
            "[--type rdm|msg] [--hmem]");

    const char *name = options.operands[0];
    feature *run = find(CASES, COUNT(CASES), name);
    if (!run)
        run = find(UNLISTED, COUNT(UNLISTED), name);
    if (!run && !(run = find(REPORTS, COUNT(REPORTS), name)))
        die("features: no case '%s'; `features list` prints them", name);

    setvbuf(stdout, NULL, _IOLBF, 0);
    alarm(TIME_LIMIT_S);
    run(options);
    return EXIT_SUCCESS;
}
