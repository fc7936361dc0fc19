/* The command-line options that every program takes, and the fi_getinfo call they lead to. */
#pragma once

#include <rdma/fabric.h>
#include <stdbool.h>

struct options {
    enum fi_ep_type type;   /* --type rdm|msg */
    const char *provider;   /* --provider NAME */
    const char *addr;       /* --addr IP */
    const char *port;       /* --port N */
    const char *domain_key; /* --domain-key TEXT */
    const char *ep_key;     /* --ep-key TEXT */
    bool manual;            /* --manual */
    bool tagged;            /* --tagged */
    bool hmem;              /* --hmem */
    char **operands;
    int operand_count;
};

struct options options_parse(int argc, char **argv);

/*
 * Hints that accept every mode verbs needs. MSG hints drop ";ofi_rxm" from the provider's name,
 * so that one name selects a bare stack for both endpoint types.
 */
struct fi_info *options_hints(const struct options *options, uint64_t caps);

/* fi_getinfo for the source address in `options`. */
int options_getinfo(const struct options *options, const struct fi_info *hints,
                    struct fi_info **info);

/* Replace the key in an fi_info; a null `text` means no key. */
void set_domain_key(struct fi_info *info, const char *text);
void set_ep_key(struct fi_info *info, const char *text);
