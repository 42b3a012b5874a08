/* The groups that the UD QP is attached to. */
#include "ulp/ipoib/ipoib.h"

#include "base/hash.h"

#include <arpa/inet.h>

enum { FIRST_MULTICAST_LID = 0xc000 };

struct group {
	union ibv_gid gid;
	uint16_t lid;
	bool attached, kept;
	struct anyv_node node;
};

static struct anyv_list groups;

/* RoCE over IPv4 carries only IPv4 groups, so there the MGID is hashed into 239.192.0.0/14. Groups
 * that collide share datagrams, which the IP stack tells apart. */
void anyv_ipoib_group_address(const struct in6_addr *group, union ibv_gid *gid, uint16_t *lid)
{
	*gid = anyv_ipoib_mgid(group);
	*lid = anyv_ipoib.port.link_layer == IBV_LINK_LAYER_ETHERNET ? 0 : FIRST_MULTICAST_LID;
	if (IN6_IS_ADDR_V4MAPPED((const struct in6_addr *)anyv_ipoib.self.gid.raw)) {
		uint64_t hash = anyv_hash(ANYV_HASH_START, gid->raw, sizeof(gid->raw));
		struct in6_addr carrier =
			anyv_ipv4_mapped(&(in_addr_t){ htonl(0xefc00000 | (hash & 0x3ffff)) });

		memcpy(gid->raw, &carrier, sizeof(carrier));
	}
}

void anyv_ipoib_group_keep(const struct in6_addr *address)
{
	struct group wanted, *group;
	char name[INET6_ADDRSTRLEN];
	int error;

	anyv_ipoib_group_address(address, &wanted.gid, &wanted.lid);
	anyv_list_for_each (node, &groups) {
		group = ANYV_CONTAINER(node, struct group, node);
		if (!memcmp(group->gid.raw, wanted.gid.raw, sizeof(wanted.gid))) {
			group->kept = true;
			return;
		}
	}
	group = malloc(sizeof(*group));
	if (!group)
		anyv_ipoib_fail("out of memory");
	*group = (struct group){ .gid = wanted.gid, .lid = wanted.lid, .kept = true };
	anyv_list_append(&groups, &group->node);
	error = ibv_attach_mcast(anyv_ipoib_qp(), &group->gid, group->lid);
	group->attached = !error;
	if (error)
		anyv_tool_log("cannot join the group %s: %s",
			      inet_ntop(AF_INET6, address, name, sizeof(name)), strerror(error));
}

void anyv_ipoib_groups_leave_others(void)
{
	anyv_list_for_each (node, &groups) {
		struct group *group = ANYV_CONTAINER(node, struct group, node);

		if (group->kept) {
			group->kept = false;
			continue;
		}
		if (group->attached)
			ibv_detach_mcast(anyv_ipoib_qp(), &group->gid, group->lid);
		anyv_list_remove(&groups, node);
		free(group);
	}
}
