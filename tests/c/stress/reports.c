/* What a process gets from libfabric, for the caller to judge. */
#include "stress.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_mapped(const char *name)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    char *line = NULL;
    size_t capacity = 0;
    bool found = false;

    EXPECT(maps);
    while (!found && getline(&line, &capacity, maps) > 0)
        found = strstr(line, name);
    free(line);
    fclose(maps);
    return found;
}

void report_library(struct options options)
{
    (void)options;
    printf("%u.%u\n", FI_MAJOR(fi_version()), FI_MINOR(fi_version()));
}

/* A program that names no provider: what it is offered, and its threads while it uses the first. */
void report_choice(struct options options)
{
    struct fi_info *offers;
    struct pair pair;

    MUST(fi_getinfo, FI_VERSION(1, 17), NULL, NULL, 0, NULL, &offers);
    for (const struct fi_info *info = offers; info; info = info->next)
        printf("offer provider=%s domain=%s type=%d\n", info->fabric_attr->prov_name,
               info->domain_attr->name, info->ep_attr->type);
    fi_freeinfo(offers);

    pair_start(&pair, options, options.type, FI_MSG);
    pair_exchange(&pair, SMALL);
    printf("chosen provider=%s threads=%d descriptors=%d\n",
           pair.a.stack.info->fabric_attr->prov_name, count_entries("/proc/self/task"),
           count_entries("/proc/self/fd"));
    printf("plugin=%d\n", is_mapped("libauthkey_fi.so"));
    pair_close(&pair);
}
