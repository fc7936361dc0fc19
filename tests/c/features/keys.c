/* How the provider treats auth_key fields. Prints `step=RESULT`: 0 or a negative errno. */
#include "features.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char KEY_A[] = "key-a";
static const char KEY_B[] = "key-b";

enum { LONGEST_KEY = 256, MAX_ENDPOINTS = 4 };

/* A keyless fi_info, and its fabric. */
struct base {
    struct fi_info *info;
    struct fid_fabric *fabric;
};

struct endpoint_step {
    const char *name;
    const char *key;
};

static int show(const char *step, int result)
{
    printf("%s=%d\n", step, result);
    return result;
}

static struct fi_info *info_with(const struct base *base, const char *domain_key)
{
    struct fi_info *info = fi_dupinfo(base->info);

    EXPECT(info);
    set_domain_key(info, domain_key);
    set_ep_key(info, NULL);
    return info;
}

/* Null if the domain was refused. */
static struct fid_domain *try_domain(const struct base *base, const char *step, const char *key)
{
    struct fi_info *info = info_with(base, key);
    struct fid_domain *domain;
    int result = show(step, fi_domain(base->fabric, info, &domain, NULL));

    fi_freeinfo(info);
    return result ? NULL : domain;
}

/* Earlier endpoints stay open during later steps. Their fi_info has no domain key. */
static void try_endpoints(const struct base *base, struct fid_domain *domain,
                          const struct endpoint_step *steps, size_t count)
{
    struct fid_ep *endpoints[MAX_ENDPOINTS];
    struct fid_av *av = NULL;

    EXPECT(count <= MAX_ENDPOINTS);
    /* rxm 1.17 crashes when it closes an endpoint that has no address vector. */
    if (base->info->ep_attr->type == FI_EP_RDM)
        MUST(fi_av_open, domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL);
    for (size_t i = 0; i < count; i++) {
        struct fi_info *info = info_with(base, NULL);

        set_ep_key(info, steps[i].key);
        /* verbs 1.17 resolves a destination when it opens the endpoint. */
        if (!av) {
            EXPECT((info->dest_addr = malloc(info->src_addrlen)));
            memcpy(info->dest_addr, info->src_addr, info->src_addrlen);
            info->dest_addrlen = info->src_addrlen;
        }
        if (show(steps[i].name, fi_endpoint(domain, info, &endpoints[i], NULL)))
            endpoints[i] = NULL;
        else if (av)
            MUST(fi_ep_bind, endpoints[i], &av->fid, 0);
        fi_freeinfo(info);
    }
    for (size_t i = 0; i < count; i++)
        CLOSE(endpoints[i]);
    CLOSE(av);
}

static void try_region(struct fid_domain *domain, const char *step, const char *key)
{
    static uint8_t memory[SMALL];
    struct fi_mr_attr attr = {
        .mr_iov = &(struct iovec){memory, sizeof(memory)},
        .iov_count = 1,
        .access = ACCESS_REMOTE,
        .requested_key = 1,
        .auth_key = (uint8_t *)key,
        .auth_key_size = strlen(key),
    };
    struct fid_mr *mr;

    if (show(step, fi_mr_regattr(domain, &attr, 0, &mr)) == 0)
        CLOSE(mr);
}

static void in_keyed_domain(const struct base *base)
{
    static const struct endpoint_step steps[] = {
        {"domain_a_ep_none", NULL},
        {"domain_a_ep_a", KEY_A},
        {"domain_a_ep_b", KEY_B},
    };
    struct fid_domain *domain = try_domain(base, "domain_a", KEY_A);

    if (!domain)
        return;
    try_endpoints(base, domain, steps, COUNT(steps));
    try_region(domain, "domain_a_mr_a", KEY_A);
    try_region(domain, "domain_a_mr_b", KEY_B);
    CLOSE(domain);
}

static void in_keyless_domain(const struct base *base)
{
    static const struct endpoint_step steps[] = {
        {"keyless_ep_a", KEY_A},
        {"keyless_ep_a_again", KEY_A},
        {"keyless_ep_b", KEY_B},
        {"keyless_ep_none", NULL},
    };
    struct fid_domain *domain = try_domain(base, "keyless", NULL);

    if (!domain)
        return;
    try_endpoints(base, domain, steps, COUNT(steps));
    CLOSE(domain);
}

static void with_key_sizes(const struct base *base)
{
    char key[LONGEST_KEY + 2] = {0};
    struct fid_domain *domain;

    memset(key, 'k', LONGEST_KEY);
    domain = try_domain(base, "domain_key_256", key);
    CLOSE(domain);
    key[LONGEST_KEY] = 'k';
    domain = try_domain(base, "domain_key_257", key);
    CLOSE(domain);

    struct fi_info *info = info_with(base, NULL);
    info->domain_attr->auth_key_size = strlen(KEY_A);
    if (show("domain_size_without_key", fi_domain(base->fabric, info, &domain, NULL)) == 0)
        CLOSE(domain);
    fi_freeinfo(info);
}

static bool same_key(const uint8_t *key, size_t size, const char *wanted)
{
    return !wanted || (key && size == strlen(wanted) && memcmp(key, wanted, size) == 0);
}

/* Frees the hints. An answer without the keys in `options` gives -FI_EOTHER. */
static void try_getinfo(const char *step, struct options options, struct fi_info *hints)
{
    struct fi_info *info;
    int result = options_getinfo(&options, hints, &info);

    if (result == 0) {
        const struct fi_domain_attr *domain = info->domain_attr;

        if (!same_key(domain->auth_key, domain->auth_key_size, options.domain_key) ||
            !same_key(info->ep_attr->auth_key, info->ep_attr->auth_key_size, options.ep_key))
            result = -FI_EOTHER;
        fi_freeinfo(info);
    }
    show(step, result);
    fi_freeinfo(hints);
}

static void in_hints(struct options options)
{
    struct options keyed = options;
    keyed.domain_key = KEY_A;
    try_getinfo("getinfo_domain_key", keyed, options_hints(&keyed, FI_MSG));

    keyed = options;
    keyed.ep_key = KEY_A;
    try_getinfo("getinfo_ep_key", keyed, options_hints(&keyed, FI_MSG));

    /* This size is FI_AV_AUTH_KEY, which the 1.17 headers lack. */
    struct fi_info *hints = options_hints(&options, FI_MSG);
    hints->domain_attr->auth_key_size = SIZE_MAX;
    try_getinfo("getinfo_av_auth_key", options, hints);

    try_getinfo("getinfo_dgram", options, hints_for(options, FI_EP_DGRAM, FI_MSG));
}

void report_keys(struct options options)
{
    struct fi_info *hints = options_hints(&options, FI_MSG | FI_RMA);
    struct base base;

    must("fi_getinfo", options_getinfo(&options, hints, &base.info));
    fi_freeinfo(hints);
    MUST(fi_fabric, base.info->fabric_attr, &base.fabric, NULL);

    in_keyed_domain(&base);
    in_keyless_domain(&base);
    with_key_sizes(&base);
    in_hints(options);

    CLOSE(base.fabric);
    fi_freeinfo(base.info);
}
