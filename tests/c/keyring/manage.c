/* The calls on shared keys, and on peers. */
#include "keyring.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { HOUR = 3600, MINUTE = 60, OTHER_UID = 4242 };

/* What list_keys says of one key. Times are in seconds from now, and 0 if it isn't there. */
struct sighting {
    const char *key;
    uint64_t lasts, guest_lasts, uid_lasts;
    size_t members;
};

static void sight(const struct fi_authkey_listing *listing, void *context)
{
    struct sighting *sighting = context;
    uint64_t now = (uint64_t)time(NULL);

    if (strcmp(listing->key, sighting->key) != 0)
        return;
    sighting->lasts = listing->expires - now;
    sighting->members = listing->allowed_count;
    for (size_t i = 0; i < listing->allowed_count; i++) {
        const struct fi_authkey_allowance *allowed = &listing->allowed[i];

        if (allowed->member.job && strcmp(allowed->member.job, "guest") == 0)
            sighting->guest_lasts = allowed->expires - now;
        if (!allowed->member.job && allowed->member.uid == OTHER_UID)
            sighting->uid_lasts = allowed->expires - now;
    }
}

static struct sighting look_for(struct hub *hub, const char *key)
{
    struct sighting sighting = {.key = key};

    must("list_keys", hub->ops->list_keys(hub->stack.domain, sight, &sighting));
    return sighting;
}

static bool is_about(uint64_t seconds, uint64_t expected)
{
    return seconds <= expected + 1 && seconds + MINUTE > expected;
}

static int try_key(struct hub *hub, const char *key)
{
    struct fi_info *info = hub_info(hub, key);
    struct fid_pep *listener;
    struct fid_ep *ep;
    int result = hub_is_rdm(hub) ? fi_endpoint(hub->stack.domain, info, &ep, NULL)
                                 : fi_passive_ep(hub->stack.fabric, info, &listener, NULL);

    fi_freeinfo(info);
    if (result)
        return result;
    if (hub_is_rdm(hub))
        MUST(fi_ep_bind, ep, &hub->stack.av->fid, 0);
    return fi_close(hub_is_rdm(hub) ? &ep->fid : &listener->fid);
}

/* Of a tenant's client, once it has sent something. */
static struct fi_authkey_peer identify(struct hub *hub, struct tenant *tenant)
{
    struct fid *ep = &tenant->inner.ep->fid;
    struct fi_authkey_peer peer;

    if (hub_is_rdm(hub))
        EXPECT(hub->ops->peer(hub->stack.domain, ep, tenant->inner.other, &peer) == -FI_ENOTCONN);
    hub_exchange(hub, SMALL);
    must("peer", hub->ops->peer(hub->stack.domain, ep, tenant->inner.other, &peer));
    EXPECT(hub->ops->peer(hub->stack.domain, &hub->stack.cq->fid, 0, &peer) == -FI_EINVAL);

    struct address named = address_from(peer.addr, peer.addrlen);
    struct address client = address_of(&tenant->outer.ep->fid);
    EXPECT(address_equal(&named, &client));
    return peer;
}

void case_manage(struct options options)
{
    static const struct fi_authkey_member guest = {.job = "guest"}, user = {.uid = OTHER_UID};
    struct hub hub;
    char key[FI_AUTHKEY_KEY_SIZE], second[FI_AUTHKEY_KEY_SIZE];

    hub_open(&hub, options, hub_hints(&options), FI_WAIT_NONE);
    struct fid_domain *domain = hub.stack.domain;
    const struct fi_authkey_ops *ops = hub.ops;

    must("create_key", ops->create_key(domain, 2 * HOUR, key));
    must("create_key", ops->create_key(domain, HOUR, second));
    must("allow", ops->allow(domain, key, &guest, HOUR));
    must("allow", ops->allow(domain, key, &user, 0));
    struct sighting seen = look_for(&hub, key);
    EXPECT(seen.members == 3 && is_about(seen.lasts, 2 * HOUR));
    EXPECT(is_about(seen.guest_lasts, HOUR) && is_about(seen.uid_lasts, 2 * HOUR));

    must("revoke", ops->revoke(domain, key, &guest));
    seen = look_for(&hub, key);
    EXPECT(seen.members == 2 && !seen.guest_lasts);

    struct fi_authkey_peer peer = identify(&hub, hub_add(&hub, key));
    EXPECT(strcmp(peer.method, "tpm") == 0 && peer.uid == getuid() && *peer.node);
    EXPECT(strcmp(peer.job, getenv("FI_AUTHKEY_JOB")) == 0);

    EXPECT(ops->revoke(domain, second, &guest) == -FI_ENOENT);
    must("open", try_key(&hub, second));
    must("revoke", ops->revoke(domain, second, NULL));
    EXPECT(try_key(&hub, second) == -FI_ENOKEY && !look_for(&hub, second).lasts);

    EXPECT(ops->allow(domain, second, &guest, 0) == -FI_ENOKEY);
    EXPECT(ops->allow(domain, key, &(struct fi_authkey_member){.job = "a/b"}, 0) == -FI_EINVAL);
    EXPECT(ops->allow(domain, "no key", &guest, 0) == -FI_EINVAL);
    EXPECT(ops->allow(domain, NULL, &guest, 0) == -FI_EINVAL);
    EXPECT(ops->allow(domain, key, NULL, 0) == -FI_EINVAL);
    EXPECT(ops->allow(domain, key, &guest, UINT64_MAX) == -FI_EINVAL);
    EXPECT(ops->create_key(domain, 0, second) == -FI_EINVAL);
    EXPECT(ops->create_key(domain, UINT64_MAX, second) == -FI_EINVAL);
    EXPECT(ops->create_key(domain, HOUR, NULL) == -FI_EINVAL);
    EXPECT(ops->create_key(NULL, HOUR, second) == -FI_EINVAL);
    EXPECT(ops->list_keys(domain, NULL, NULL) == -FI_EINVAL);
    hub_close(&hub);
}

/* Under the key method. */
void case_no_agent(struct options options)
{
    struct hub hub;
    char key[FI_AUTHKEY_KEY_SIZE];

    hub_open(&hub, options, hub_hints(&options), FI_WAIT_NONE);
    EXPECT(hub.ops->create_key(hub.stack.domain, HOUR, key) == -FI_EOPNOTSUPP);
    EXPECT(try_key(&hub, "authkey-shared-1-000102030405060708090a0b0c0d0e0f") == -FI_ENOKEY);
    EXPECT(try_key(&hub, "authkey-shared-1-00") == -FI_EINVAL);

    struct fi_authkey_peer peer = identify(&hub, hub_add(&hub, NULL));
    EXPECT(strcmp(peer.method, "key") == 0 && peer.uid == FI_AUTHKEY_NO_UID);
    EXPECT(!*peer.job && !*peer.node);
    hub_close(&hub);
}
