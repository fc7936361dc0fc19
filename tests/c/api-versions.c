/* Prints each API version for which fi_getinfo offers an RDM endpoint when it is given no hints. */
#include <rdma/fabric.h>
#include <stdio.h>

static void try(unsigned major, unsigned minor)
{
    struct fi_info *all, *info;

    if (fi_getinfo(FI_VERSION(major, minor), NULL, NULL, 0, NULL, &all))
        return;
    for (info = all; info && info->ep_attr->type != FI_EP_RDM;)
        info = info->next;
    if (info)
        printf("%u.%u\n", major, minor);
    fi_freeinfo(all);
}

int main(void)
{
    try(0, 0);
    for (unsigned major = 1; major <= 2; major++)
        for (unsigned minor = 0; minor <= 22; minor++)
            try(major, minor);
    return 0;
}
