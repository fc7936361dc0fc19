#include "stress.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* No wait in a case has a limit of its own: SIGALRM ends one that hangs. */
enum { TIME_LIMIT_S = 300 };

static const struct {
    const char *name;
    feature *run;
} CASES[] = {
    {"huge", case_huge},         {"truncated", case_truncated},
    {"crossed", case_crossed},   {"close-knocking", case_close_knocking},
    {"cycles", case_cycles},     {"exit", case_exit},
    {"fork", case_fork},         {"library", report_library},
    {"choice", report_choice},   {"dial", serve_dials},
};

/* Every stack must offer all that these cases use. */
long offered(const char *call, long result)
{
    return must(call, result);
}

unsigned operand(struct options options)
{
    EXPECT(options.operand_count == 2);
    return (unsigned)parse_number(options.operands[1]);
}

int count_entries(const char *folder)
{
    DIR *directory = opendir(folder);
    int count = 0;

    EXPECT(directory);
    for (struct dirent *entry; (entry = readdir(directory));)
        count += entry->d_name[0] != '.';
    closedir(directory);
    return count;
}

int main(int argc, char **argv)
{
    struct options options = options_parse(argc, argv);

    setvbuf(stdout, NULL, _IOLBF, 0);
    alarm(TIME_LIMIT_S);
    for (size_t i = 0; options.operand_count && i < COUNT(CASES); i++) {
        if (strcmp(CASES[i].name, options.operands[0]) == 0) {
            CASES[i].run(options);
            return EXIT_SUCCESS;
        }
    }
    die("usage: stress CASE [NUMBER] [OPTION...]; tests/c/README.md lists the cases");
}
