#include "link/roce/endpoint.h"

#include "base/descriptor.h"
#include "link/roce/codec.h"

#include <errno.h>
#include <linux/in6.h>
#include <netinet/udp.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The kernel lowers this to net.core.rmem_max and wmem_max. */
#define BUFFER_SIZE (16 << 20)

/* A sender waits this long for a full interface queue before it calls its packets lost. It keeps
 * the loop lock: acknowledgements that waited in a queue of ours would die with the process. */
#define SEND_WAIT_US 5000

static const struct socket_option {
	int level, name, value;
	bool ipv6_only;
} socket_options[] = {
	{ SOL_SOCKET, SO_RCVBUF, BUFFER_SIZE, false },
	{ SOL_SOCKET, SO_SNDBUF, BUFFER_SIZE, false },
	/* On an unconnected socket this makes the IPv4 identification known, as the ICRC needs. */
	{ SOL_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO, false },
	/* A new IPv6 address cannot be bound otherwise while it is checked for duplicates. */
	{ SOL_IP, IP_FREEBIND, 1, false },
	{ SOL_IP, IP_TOS, ANYV_USUAL_TRAFFIC_CLASS, false },
	{ SOL_IP, IP_TTL, ANYV_USUAL_HOP_LIMIT, false },
	{ SOL_IP, IP_RECVTOS, 1, false },
	{ SOL_IP, IP_RECVTTL, 1, false },
	{ SOL_IP, IP_MULTICAST_ALL, 0, false },
	{ SOL_IP, IP_MULTICAST_LOOP, 0, false },
	{ SOL_IP, IP_MULTICAST_TTL, ANYV_USUAL_HOP_LIMIT, false },
	{ SOL_UDP, UDP_GRO, 1, false },
	/* RoCE senders leave the UDP checksum out, which IPv6 does not accept unless asked. */
	{ SOL_UDP, UDP_NO_CHECK6_RX, 1, true },
	{ SOL_IPV6, IPV6_V6ONLY, 0, true },
	{ SOL_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO, true },
	{ SOL_IPV6, IPV6_AUTOFLOWLABEL, 0, true },
	{ SOL_IPV6, IPV6_TCLASS, ANYV_USUAL_TRAFFIC_CLASS, true },
	{ SOL_IPV6, IPV6_UNICAST_HOPS, ANYV_USUAL_HOP_LIMIT, true },
	{ SOL_IPV6, IPV6_RECVPKTINFO, 1, true },
	{ SOL_IPV6, IPV6_FLOWINFO, 1, true },
	{ SOL_IPV6, IPV6_RECVHOPLIMIT, 1, true },
	{ SOL_IPV6, IPV6_MULTICAST_ALL, 0, true },
	{ SOL_IPV6, IPV6_MULTICAST_LOOP, 0, true },
	{ SOL_IPV6, IPV6_MULTICAST_HOPS, ANYV_USUAL_HOP_LIMIT, true },
};

int anyv_socket_set(int fd, int level, int option, int value)
{
	return setsockopt(fd, level, option, &value, sizeof(value)) ? -errno : 0;
}

int anyv_wire_socket(const struct anyv_wire_interface *interface, int family)
{
	const struct timeval wait = { .tv_usec = SEND_WAIT_US };
	/* Not socket(), which librspreload would turn into an rsocket. */
	int fd = anyv_fd_keep(
		(int)syscall(SYS_socket, family, SOCK_DGRAM | SOCK_CLOEXEC, IPPROTO_UDP));

	if (fd < 0)
		return -errno;

	int error = anyv_socket_set(fd, SOL_SOCKET, SO_BINDTOIFINDEX, (int)interface->ifindex);

	for (size_t i = 0; i < ANYV_COUNT(socket_options) && !error; i++) {
		const struct socket_option *option = &socket_options[i];

		if (family == AF_INET6 || !option->ipv6_only)
			error = anyv_socket_set(fd, option->level, option->name, option->value);
	}
	/* IPV6_RECVPKTINFO tells of IPv4 packets too. */
	if (!error && family == AF_INET)
		error = anyv_socket_set(fd, SOL_IP, IP_PKTINFO, 1);
	if (!error && setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &wait, sizeof(wait)))
		error = -errno;
	if (error)
		anyv_fd_drop(&fd);
	return error ? error : fd;
}

bool anyv_wire_has(const struct anyv_wire_interface *interface, const union ibv_gid *address)
{
	for (unsigned i = 0; i < interface->address_count; i++)
		if (anyv_gid_equal(&interface->addresses[i], address))
			return true;
	return false;
}

struct anyv_wire_interface *anyv_wire_interface_with(const union ibv_gid *address)
{
	anyv_for_each_interface (interface)
		if (anyv_wire_has(interface, address))
			return interface;
	return NULL;
}

socklen_t anyv_sockaddr_of(const union ibv_gid *address, union anyv_wire_sockaddr *name)
{
	if (anyv_gid_is_ipv4(address)) {
		name->ipv4 = (struct sockaddr_in){ .sin_family = AF_INET,
						   .sin_port = htons(ANYV_ROCE_PORT) };
		memcpy(&name->ipv4.sin_addr, address->raw + 12, 4);
		return sizeof(name->ipv4);
	}
	name->ipv6 = (struct sockaddr_in6){ .sin6_family = AF_INET6,
					    .sin6_port = htons(ANYV_ROCE_PORT) };
	memcpy(&name->ipv6.sin6_addr, address, sizeof(*address));
	return sizeof(name->ipv6);
}

union ibv_gid anyv_address_of_gid(const union ibv_gid *gid)
{
	static const uint8_t prefix[12] = { 0xff, 0x0e, [10] = 0xff, [11] = 0xff };

	if (memcmp(gid->raw, prefix, sizeof(prefix)) == 0 && (gid->raw[12] & 0xf0) == 0xe0)
		return anyv_address_of_ipv4(gid->raw + 12);
	return *gid;
}
