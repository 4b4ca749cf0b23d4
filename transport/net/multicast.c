#include "multicast.h"

#include <errno.h>
#include <net/if.h>

bool mr_address_is_group(const struct mr_address *address)
{
    return mr_address_is_v6(address) ? IN6_IS_ADDR_MULTICAST(&address->v6.sin6_addr)
                                     : IN_MULTICAST(ntohl(address->v4.sin_addr.s_addr));
}

static int refuse_options(const struct mr_address *address, const struct mr_spec *spec)
{
    if (!mr_spec_value(spec, "interface") && !mr_spec_value(spec, "ttl"))
        return 0;
    return mr_fail(MR_EINVAL, "interface= and ttl= are for multicast, and %s is not a group",
                   mr_address_text(address).text);
}

/* Returns the interface's index, or 0 for the routing table's choice. */
static int find_interface(const struct mr_address *group, const struct mr_spec *spec)
{
    const char *name = mr_spec_value(spec, "interface");
    if (!name)
        return mr_address_is_v6(group) ? (int)group->v6.sin6_scope_id : 0;
    int index = (int)if_nametoindex(name);
    if (!index && errno != ENODEV && errno != ENXIO)
        return mr_fail(MR_EIO, "interface: cannot look '%s' up: %s", name, mr_strerror(errno));
    return index ? index
                 : mr_fail(MR_EINVAL, "interface: none is named '%s'; 'ip link' lists them", name);
}

int mr_multicast_join(int fd, struct mr_address *group, const struct mr_spec *spec)
{
    if (!mr_address_is_group(group))
        return refuse_options(group, spec);
    int index = find_interface(group, spec);
    if (index < 0)
        return index;
    bool is_v6 = mr_address_is_v6(group);
    int level = is_v6 ? IPPROTO_IPV6 : IPPROTO_IP;
    if (is_v6 && !index && IN6_IS_ADDR_MC_LINKLOCAL(&group->v6.sin6_addr))
        return mr_fail(MR_EINVAL, "a link-local group needs interface=");
    if (is_v6)
        group->v6.sin6_scope_id = (uint32_t)index;
    struct group_req request = {.gr_interface = (uint32_t)index};
    memcpy(&request.gr_group, &group->v6, group->size);
    if (setsockopt(fd, level, MCAST_JOIN_GROUP, &request, sizeof request) < 0)
        return mr_fail(MR_EINVAL, "cannot join the group: %s%s", mr_strerror(errno),
                       index ? "" : "; name an interface with interface=");
    /* Otherwise it hears the group on every interface where any program has joined. */
    mr_set_option(fd, SOL_SOCKET, SO_BINDTOIFINDEX, index);
    mr_set_option(fd, IPPROTO_IP, IP_MULTICAST_ALL, false);
    mr_set_option(fd, SOL_SOCKET, SO_REUSEADDR, true);
    return 0;
}

static bool aim_v4(int fd, int index, int ttl)
{
    const struct ip_mreqn request = {.imr_ifindex = index};
    return setsockopt(fd, IPPROTO_IP, IP_MULTICAST_IF, &request, sizeof request) == 0 &&
           mr_set_option(fd, IPPROTO_IP, IP_MULTICAST_TTL, ttl);
}

static bool aim_v6(int fd, int index, int ttl)
{
    return mr_set_option(fd, IPPROTO_IPV6, IPV6_MULTICAST_IF, index) &&
           mr_set_option(fd, IPPROTO_IPV6, IPV6_MULTICAST_HOPS, ttl);
}

int mr_multicast_aim(int fd, const struct mr_address *group, const struct mr_spec *spec)
{
    if (!mr_address_is_group(group))
        return refuse_options(group, spec);
    int64_t ttl = 1;
    int rc = mr_spec_integer(spec, "ttl", 0, UINT8_MAX, &ttl);
    if (rc < 0)
        return rc;
    int index = find_interface(group, spec);
    if (index < 0)
        return index;
    if (!(mr_address_is_v6(group) ? aim_v6 : aim_v4)(fd, index, (int)ttl))
        return mr_fail(MR_EINVAL, "cannot send to the group: %s", mr_strerror(errno));
    return 0;
}
