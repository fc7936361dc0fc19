#include "options.h"

#include "util.h"

#include <getopt.h>
#include <stdlib.h>
#include <string.h>

#define API_VERSION FI_VERSION(1, 17)

/* Small enough for soft-RoCE. */
enum { QUEUE_SIZE = 64 };

static enum fi_ep_type parse_type(const char *text)
{
    if (strcmp(text, "rdm") == 0)
        return FI_EP_RDM;
    if (strcmp(text, "msg") == 0)
        return FI_EP_MSG;
    die("--type is rdm or msg, not '%s'", text);
}

struct options options_parse(int argc, char **argv)
{
    static const struct option known[] = {
        {"type", required_argument, NULL, 't'},
        {"provider", required_argument, NULL, 'p'},
        {"addr", required_argument, NULL, 'a'},
        {"port", required_argument, NULL, 'P'},
        {"domain-key", required_argument, NULL, 'd'},
        {"ep-key", required_argument, NULL, 'e'},
        {"manual", no_argument, NULL, 'm'},
        {"tagged", no_argument, NULL, 'T'},
        {"hmem", no_argument, NULL, 'h'},
        {0},
    };
    struct options options = {.type = FI_EP_RDM, .addr = "127.0.0.1"};

    for (int option; (option = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        switch (option) {
        case 't': options.type = parse_type(optarg); break;
        case 'p': options.provider = optarg; break;
        case 'a': options.addr = optarg; break;
        case 'P': options.port = optarg; break;
        case 'd': options.domain_key = optarg; break;
        case 'e': options.ep_key = optarg; break;
        case 'm': options.manual = true; break;
        case 'T': options.tagged = true; break;
        case 'h': options.hmem = true; break;
        default: exit(EXIT_FAILURE);
        }
    }
    options.operands = argv + optind;
    options.operand_count = argc - optind;
    return options;
}

static void set_key(uint8_t **key, size_t *size, const char *text)
{
    free(*key);
    *size = text ? strlen(text) : 0;
    *key = text ? duplicate(text, *size) : NULL;
}

void set_domain_key(struct fi_info *info, const char *text)
{
    set_key(&info->domain_attr->auth_key, &info->domain_attr->auth_key_size, text);
}

void set_ep_key(struct fi_info *info, const char *text)
{
    set_key(&info->ep_attr->auth_key, &info->ep_attr->auth_key_size, text);
}

static char *provider_name(const struct options *options)
{
    if (!options->provider)
        return NULL;

    char *name = duplicate(options->provider, strlen(options->provider) + 1);
    char *rxm = strstr(name, ";ofi_rxm");
    if (rxm && options->type == FI_EP_MSG)
        *rxm = '\0';
    return name;
}

struct fi_info *options_hints(const struct options *options, uint64_t caps)
{
    struct fi_info *hints = fi_allocinfo();

    EXPECT(hints);
    hints->caps = caps | (options->hmem ? FI_HMEM : 0);
    hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
    hints->addr_format = strchr(options->addr, ':') ? FI_SOCKADDR_IN6 : FI_SOCKADDR_IN;
    hints->tx_attr->size = QUEUE_SIZE;
    hints->rx_attr->size = QUEUE_SIZE;
    hints->ep_attr->type = options->type;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED |
                                  FI_MR_PROV_KEY | (options->hmem ? FI_MR_HMEM : 0);
    hints->fabric_attr->prov_name = provider_name(options);
    set_domain_key(hints, options->domain_key);
    set_ep_key(hints, options->ep_key);
    return hints;
}

int options_getinfo(const struct options *options, const struct fi_info *hints,
                    struct fi_info **info)
{
    return fi_getinfo(API_VERSION, options->addr, options->port, FI_SOURCE, hints, info);
}
