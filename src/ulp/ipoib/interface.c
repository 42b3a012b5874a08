/* The TUN interface, and what the kernel knows about it: addresses, groups and routes. */
#include "ulp/ipoib/ipoib.h"

#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <libmnl/libmnl.h>
#include <linux/if_tun.h>
#include <linux/rtnetlink.h>

enum { MESSAGE_SIZE = 8192, QUEUE_LENGTH = 4096 };

static unsigned interface_index;
static struct mnl_socket *kernel, *changes;
static struct anyv_source change_source;
static struct in6_addr *addresses;
static size_t address_count;

/* Starts a message whose fixed part has `size` bytes and begins with the address's family. */
static void *begin(void *buffer, uint16_t type, uint16_t flags, size_t size,
		   const struct in6_addr *address)
{
	struct nlmsghdr *message = mnl_nlmsg_put_header(buffer);
	uint8_t *fixed = mnl_nlmsg_put_extra_header(message, size);

	message->nlmsg_type = type;
	message->nlmsg_flags = NLM_F_REQUEST | flags;
	if (address)
		*fixed = IN6_IS_ADDR_V4MAPPED(address) ? AF_INET : AF_INET6;
	return fixed;
}

static void put_address(void *buffer, uint16_t type, const struct in6_addr *address)
{
	size_t skipped = IN6_IS_ADDR_V4MAPPED(address) ? 12 : 0;

	mnl_attr_put(buffer, type, sizeof(*address) - skipped, address->s6_addr + skipped);
}

/* The answer replaces the request. False, with errno, if it is an error. */
static bool ask(struct nlmsghdr *message)
{
	ssize_t length = mnl_socket_sendto(kernel, message, message->nlmsg_len);

	if (length >= 0)
		length = mnl_socket_recvfrom(kernel, message, MESSAGE_SIZE);
	return length >= 0 && mnl_cb_run(message, (size_t)length, 0, 0, NULL, NULL) >= 0;
}

static bool bring_up(uint32_t mtu)
{
	struct nlmsghdr message[MESSAGE_SIZE / sizeof(struct nlmsghdr)] = { 0 };
	struct ifinfomsg *link = begin(message, RTM_NEWLINK, NLM_F_ACK, sizeof(*link), NULL);

	link->ifi_index = (int)interface_index;
	link->ifi_flags = link->ifi_change = IFF_UP | IFF_MULTICAST;
	mnl_attr_put_u32(message, IFLA_MTU, mtu);
	mnl_attr_put_u32(message, IFLA_TXQLEN, QUEUE_LENGTH);
	mnl_attr_put_u32(message, IFLA_GSO_MAX_SEGS, ANYV_MOST_JOINED);
	return ask(message);
}

static bool add_address(const struct anyv_ipoib_prefix *prefix)
{
	struct nlmsghdr message[MESSAGE_SIZE / sizeof(struct nlmsghdr)] = { 0 };
	struct ifaddrmsg *address = begin(message, RTM_NEWADDR, NLM_F_ACK | NLM_F_CREATE,
					  sizeof(*address), &prefix->address);

	address->ifa_prefixlen = prefix->length;
	address->ifa_index = interface_index;
	address->ifa_flags = IFA_F_NODAD;
	put_address(message, IFA_LOCAL, &prefix->address);
	return ask(message);
}

static int take_gateway(const struct nlattr *attribute, void *next_hop)
{
	uint16_t type = mnl_attr_get_type(attribute);
	/* A gateway of the other family comes after that family's number. */
	size_t skipped = type == RTA_VIA ? sizeof(struct rtvia) : 0;
	const char *value = (const char *)mnl_attr_get_payload(attribute) + skipped;

	if (type != RTA_GATEWAY && type != RTA_VIA)
		return MNL_CB_OK;
	if (mnl_attr_get_payload_len(attribute) - skipped == sizeof(in_addr_t))
		*(struct in6_addr *)next_hop = anyv_ipv4_mapped(value);
	else
		memcpy(next_hop, value, sizeof(struct in6_addr));
	return MNL_CB_STOP;
}

struct in6_addr anyv_ipoib_next_hop(const struct in6_addr *destination)
{
	struct nlmsghdr message[MESSAGE_SIZE / sizeof(struct nlmsghdr)] = { 0 };
	struct rtmsg *route = begin(message, RTM_GETROUTE, 0, sizeof(*route), destination);
	struct in6_addr next_hop = *destination;

	put_address(message, RTA_DST, destination);
	mnl_attr_put_u32(message, RTA_OIF, interface_index);
	if (anyv_ipoib_is_multicast(destination) || !ask(message))
		return next_hop;
	if (route->rtm_type == RTN_BROADCAST)
		return anyv_ipoib_all_hosts(destination);
	mnl_attr_parse(message, sizeof(*route), take_gateway, &next_hop);
	return next_hop;
}

static bool is_listed(const struct in6_addr *list, size_t count, const struct in6_addr *address)
{
	for (size_t i = 0; i < count; i++)
		if (IN6_ARE_ADDR_EQUAL(&list[i], address))
			return true;
	return false;
}

bool anyv_ipoib_is_ours(const struct in6_addr *address)
{
	return is_listed(addresses, address_count, address);
}

/* The one that shares the most leading bytes, which is most likely in the target's subnet. */
const struct in6_addr *anyv_ipoib_source_for(const struct in6_addr *target)
{
	const struct in6_addr *best = NULL;
	size_t most = 0;

	for (size_t i = 0; i < address_count; i++) {
		size_t shared = 0;

		while (shared < sizeof(*target) &&
		       addresses[i].s6_addr[shared] == target->s6_addr[shared])
			shared++;
		if (IN6_IS_ADDR_V4MAPPED(&addresses[i]) == IN6_IS_ADDR_V4MAPPED(target) &&
		    shared >= most) {
			best = &addresses[i];
			most = shared;
		}
	}
	return best;
}

static void scan_addresses(void)
{
	struct in6_addr *known = addresses;
	size_t known_count = address_count;
	struct ifaddrs *all;

	if (getifaddrs(&all))
		anyv_ipoib_fail("cannot list the interface's addresses: %s", strerror(errno));
	addresses = NULL;
	address_count = 0;
	for (struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
		int family = entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;
		struct in6_addr address, group;

		if ((family != AF_INET && family != AF_INET6) ||
		    if_nametoindex(entry->ifa_name) != interface_index)
			continue;
		address = family == AF_INET6
				  ? ((struct sockaddr_in6 *)entry->ifa_addr)->sin6_addr
				  : anyv_ipv4_mapped(
					    &((struct sockaddr_in *)entry->ifa_addr)->sin_addr);
		addresses = reallocarray(addresses, address_count + 1, sizeof(address));
		if (!addresses)
			anyv_ipoib_fail("out of memory");
		addresses[address_count++] = address;
		group = anyv_ipoib_solicited_group(&address);
		anyv_ipoib_group_keep(&group);
		if (!is_listed(known, known_count, &address))
			anyv_ipoib_announce(&address);
	}
	freeifaddrs(all);
	free(known);
}

/* Both files start an interface's lines with its index. igmp6 has the group on that line, as bytes
 * in hexadecimal; igmp has each on an indented line below, as a word in memory's order. */
static void scan_groups(const char *path)
{
	FILE *file = fopen(path, "re");
	char line[256], digits[33];
	bool ours = false;

	while (file && fgets(line, sizeof(line), file)) {
		struct in6_addr group;

		if (line[0] != '\t')
			ours = strtoul(line, NULL, 10) == interface_index;
		if (!ours)
			continue;
		if (line[0] == '\t') {
			group = anyv_ipv4_mapped(
				&(in_addr_t){ (in_addr_t)strtoul(line, NULL, 16) });
		} else if (sscanf(line, "%*s %*s %32[0-9a-f]", digits) == 1 &&
			   strlen(digits) == 32) {
			for (size_t i = sizeof(group); i--; digits[2 * i] = '\0')
				group.s6_addr[i] = (uint8_t)strtoul(digits + 2 * i, NULL, 16);
		} else {
			continue;
		}
		anyv_ipoib_group_keep(&group);
	}
	if (file)
		fclose(file);
}

void anyv_ipoib_interface_scan(void)
{
	struct in6_addr broadcast = anyv_ipv4_mapped(&(in_addr_t){ INADDR_BROADCAST });

	anyv_ipoib_group_keep(&broadcast);
	scan_groups("/proc/net/igmp");
	scan_groups("/proc/net/igmp6");
	scan_addresses();
	anyv_ipoib_groups_leave_others();
}

static void take_changes(struct anyv_source *source, uint32_t events)
{
	char ignored;

	(void)events;
	while (recv(source->fd, &ignored, 1, MSG_DONTWAIT) >= 0 || errno == ENOBUFS)
		;
	anyv_ipoib_interface_scan();
	anyv_ipoib_review_routes();
}

static struct mnl_socket *open_netlink(unsigned groups)
{
	struct mnl_socket *netlink = mnl_socket_open2(NETLINK_ROUTE, SOCK_CLOEXEC);

	if (!netlink || mnl_socket_bind(netlink, groups, MNL_SOCKET_AUTOPID))
		anyv_ipoib_fail("cannot open a netlink socket: %s", strerror(errno));
	return netlink;
}

int anyv_ipoib_interface_open(char *name, uint32_t mtu, const struct anyv_ipoib_prefix *prefixes,
			      size_t count)
{
	struct ifreq request = { .ifr_flags = (short)(IFF_TUN | IFF_NO_PI | IFF_VNET_HDR |
						      IFF_TUN_EXCL) };
	int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);

	if (fd < 0)
		anyv_ipoib_fail("cannot open /dev/net/tun: %s", strerror(errno));
	memcpy(request.ifr_name, name, IFNAMSIZ);
	if (ioctl(fd, TUNSETIFF, &request))
		anyv_ipoib_fail("cannot make the interface %s: %s", name,
				errno == EPERM	 ? "this network namespace is not yours; "
						   "`unshare --map-root-user --net` makes one"
				: errno == EBUSY ? "the name is taken"
						 : strerror(errno));
	if (ioctl(fd, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6))
		anyv_ipoib_fail("cannot turn on the interface's offloads: %s", strerror(errno));
	memcpy(name, request.ifr_name, IFNAMSIZ);
	interface_index = if_nametoindex(name);
	kernel = open_netlink(0);
	changes = open_netlink(RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR | RTMGRP_IPV4_ROUTE |
			       RTMGRP_IPV6_ROUTE);
	change_source =
		(struct anyv_source){ .fd = mnl_socket_get_fd(changes), .ready = take_changes };
	if (anyv_reactor_watch(anyv_ipoib.reactor, &change_source, EPOLLIN) || !bring_up(mtu))
		anyv_ipoib_fail("cannot bring %s up: %s", name, strerror(errno));
	for (size_t i = 0; i < count; i++)
		if (!add_address(&prefixes[i]))
			anyv_ipoib_fail(
				"cannot give %s --address number %zu: %s%s", name, i + 1,
				strerror(errno),
				mtu < 1280 ? "; IPv6 needs an MTU of 1280, and the link's is less"
					   : "");
	return fd;
}
