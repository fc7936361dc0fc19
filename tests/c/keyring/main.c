#include "keyring.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* No wait in a case has a limit of its own: SIGALRM ends one that hangs. */
enum { TIME_LIMIT_S = 120 };

static const struct {
    const char *name;
    check *run;
} CASES[] = {
    {"sharing", case_sharing},
    {"strangers", case_strangers},
    {"tables", case_tables},
    {"hints", case_hints},
    {"addresses", case_addresses},
    {"stale-message", case_stale_message},
    {"regions", case_regions},
    {"rkeys", case_rkeys},
    {"limit", case_limit},
    {"descriptors", case_descriptors},
    {"shared-receive", case_shared_receive},
    {"sread", case_sread},
    {"wait-fd", case_wait_fd},
    {"counter-wait", case_counter_wait},
    {"manage", case_manage},
    {"no-agent", case_no_agent},
    {"cut", case_cut},
};

int main(int argc, char **argv)
{
    struct options options = options_parse(argc, argv);

    alarm(TIME_LIMIT_S);
    for (size_t i = 0; i < COUNT(CASES) && options.operand_count; i++) {
        if (strcmp(CASES[i].name, options.operands[0]) == 0) {
            CASES[i].run(options);
            return EXIT_SUCCESS;
        }
    }
    die("usage: keyring CASE [--type rdm|msg] [--addr IP]; main.c lists the cases");
}
