#include "link/roce/outlet.h"

#include "base/descriptor.h"
#include "link/roce/codec.h"
#include "link/roce/endpoint.h"
#include "link/roce/wire.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/errqueue.h>
#include <linux/filter.h>
#include <linux/in6.h>
#include <netinet/udp.h>
#include <sys/syscall.h>
#include <unistd.h>

/* So many superpackets in a row that want the same options are worth the calls that set them. */
#define HABIT 16

#define CONTROL_SIZE (CMSG_SPACE(sizeof(struct in6_pktinfo)) + 4 * CMSG_SPACE(sizeof(int)))

/* Each can be set on a socket, and overridden for a datagram. */
enum option { TRAFFIC_CLASS, HOP_LIMIT, SEGMENT_SIZE, OPTIONS };

struct options {
	int of[OPTIONS];
};

static const struct option_name {
	int level, name, message_type;
} option_names[][OPTIONS] = {
	[false] = { { SOL_IPV6, IPV6_TCLASS, IPV6_TCLASS },
		    { SOL_IPV6, IPV6_UNICAST_HOPS, IPV6_HOPLIMIT },
		    { SOL_UDP, UDP_SEGMENT, UDP_SEGMENT } },
	[true] = { { SOL_IP, IP_TOS, IP_TOS },
		   { SOL_IP, IP_TTL, IP_TTL },
		   { SOL_UDP, UDP_SEGMENT, UDP_SEGMENT } },
};

static const struct options usual = { { ANYV_USUAL_TRAFFIC_CLASS, ANYV_USUAL_HOP_LIMIT, 0 } };

struct anyv_outlet {
	int fd;
	union ibv_gid source;
	uint16_t port;
	struct options set, lately;
	int pipe[2];	 /* empty between calls; or -1 */
	unsigned streak; /* of superpackets that wanted `lately` */
	struct mmsghdr messages[ANYV_MAX_SUPERPACKETS];
	struct label {
		union anyv_wire_sockaddr name;
		_Alignas(struct cmsghdr) uint8_t control[CONTROL_SIZE];
	} labels[ANYV_MAX_SUPERPACKETS];
};

int anyv_outlet_open(struct anyv_wire_interface *interface)
{
	struct sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
	struct sock_fprog deaf;
	union anyv_wire_sockaddr name;
	socklen_t size = anyv_sockaddr_of(&interface->addresses[0], &name);
	int fd = anyv_wire_socket(interface, name.any.sa_family);
	bool ipv4 = name.any.sa_family == AF_INET;

	if (fd < 0)
		return fd;
	memset(&deaf, 0, sizeof(deaf));
	deaf.len = 1;
	deaf.filter = &drop;
	name.ipv4.sin_port = 0; /* both families have it there */
	if (setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &deaf, sizeof(deaf)) ||
	    anyv_socket_set(fd, ipv4 ? SOL_IP : SOL_IPV6, ipv4 ? IP_RECVERR : IPV6_RECVERR, 1) ||
	    bind(fd, &name.any, size) || getsockname(fd, &name.any, &size) ||
	    !(interface->outlet = calloc(1, sizeof(*interface->outlet)))) {
		int error = -errno;

		anyv_fd_drop(&fd);
		return error;
	}
	interface->outlet->fd = fd;
	interface->outlet->source = interface->addresses[0];
	interface->outlet->port = ntohs(name.ipv4.sin_port);
	interface->outlet->set = usual;
	interface->outlet->pipe[0] = interface->outlet->pipe[1] = -1;
	return 0;
}

static bool open_pipe(struct anyv_outlet *outlet)
{
	int *ends = outlet->pipe;

	if (ends[0] < 0 && !pipe2(ends, O_CLOEXEC | O_NONBLOCK)) {
		ends[0] = anyv_fd_keep(ends[0]);
		ends[1] = anyv_fd_keep(ends[1]);
	}
	return ends[0] >= 0 && ends[1] >= 0;
}

static void close_pipe(struct anyv_outlet *outlet)
{
	anyv_fd_drop(&outlet->pipe[0]);
	anyv_fd_drop(&outlet->pipe[1]);
}

void anyv_outlet_close(struct anyv_wire_interface *interface)
{
	if (!interface->outlet)
		return;
	close_pipe(interface->outlet);
	anyv_fd_drop(&interface->outlet->fd);
}

/* Multicast has options of its own. */
static bool uses_outlet(const struct anyv_wire_route *route)
{
	return anyv_gid_equal(&route->source, &route->interface->outlet->source) &&
	       !anyv_gid_is_multicast(&route->destination);
}

uint16_t anyv_outlet_source_port(const struct anyv_wire_route *route)
{
	return uses_outlet(route) ? route->interface->outlet->port : ANYV_ROCE_PORT;
}

static struct options options_of(const struct anyv_superpacket *superpacket)
{
	return (struct options){ {
		[TRAFFIC_CLASS] = superpacket->route.traffic_class,
		[HOP_LIMIT] = superpacket->route.hop_limit ? superpacket->route.hop_limit
							   : ANYV_USUAL_HOP_LIMIT,
		[SEGMENT_SIZE] = superpacket->segments > 1 ? (int)superpacket->segment_size : 0,
	} };
}

static void add_control(struct msghdr *message, int level, int type, const void *value, size_t size)
{
	uint8_t *end = (uint8_t *)message->msg_control + message->msg_controllen;
	struct cmsghdr header = { .cmsg_len = CMSG_LEN(size),
				  .cmsg_level = level,
				  .cmsg_type = type };

	memcpy(end, &header, sizeof(header));
	memcpy(end + CMSG_LEN(0), value, size);
	message->msg_controllen += CMSG_SPACE(size);
}

static void name_source(struct msghdr *message, const struct anyv_wire_route *route)
{
	const union ibv_gid *source = &route->source;

	if (anyv_gid_is_ipv4(source)) {
		struct in_pktinfo from = { .ipi_ifindex = (int)route->interface->ifindex };

		memcpy(&from.ipi_spec_dst, source->raw + 12, 4);
		add_control(message, SOL_IP, IP_PKTINFO, &from, sizeof(from));
	} else {
		struct in6_pktinfo from = { .ipi6_ifindex = route->interface->ifindex };

		memcpy(&from.ipi6_addr, source, sizeof(*source));
		add_control(message, SOL_IPV6, IPV6_PKTINFO, &from, sizeof(from));
	}
}

/* Says what the socket, which has the options `set`, does not know already. */
static void describe(struct msghdr *message, struct label *label,
		     const struct anyv_superpacket *superpacket, const struct options *set)
{
	bool ipv4 = anyv_gid_is_ipv4(&superpacket->route.source);
	struct options wanted = options_of(superpacket);
	uint16_t segment_size = (uint16_t)wanted.of[SEGMENT_SIZE];
	uint32_t flow_label = htonl(superpacket->route.flow_label);

	*message = (struct msghdr){
		.msg_name = &label->name,
		.msg_namelen = anyv_sockaddr_of(&superpacket->route.destination, &label->name),
		.msg_iov = superpacket->pieces,
		.msg_iovlen = superpacket->piece_count,
		.msg_control = label->control,
	};
	for (enum option i = 0; i < SEGMENT_SIZE; i++)
		if (wanted.of[i] != set->of[i])
			add_control(message, option_names[ipv4][i].level,
				    option_names[ipv4][i].message_type, &wanted.of[i], sizeof(int));
	if (segment_size != set->of[SEGMENT_SIZE])
		add_control(message, SOL_UDP, UDP_SEGMENT, &segment_size, sizeof(segment_size));
	if (flow_label && !ipv4)
		add_control(message, SOL_IPV6, IPV6_FLOWINFO, &flow_label, sizeof(flow_label));
}

static void learn_from(struct anyv_outlet *outlet, const struct anyv_superpacket *superpacket)
{
	const struct option_name *names =
		option_names[anyv_gid_is_ipv4(&superpacket->route.source)];
	struct options wanted = options_of(superpacket);

	if (memcmp(&wanted, &outlet->lately, sizeof(wanted)) != 0) {
		outlet->lately = wanted;
		outlet->streak = 0;
	}
	if (++outlet->streak != HABIT)
		return;
	for (enum option i = 0; i < OPTIONS; i++)
		if (wanted.of[i] != outlet->set.of[i] &&
		    !anyv_socket_set(outlet->fd, names[i].level, names[i].name, wanted.of[i]))
			outlet->set.of[i] = wanted.of[i];
}

/* The simpler the call, the less the kernel has to copy in. */
static long send_one(int fd, const struct msghdr *message, int flags)
{
	if (message->msg_controllen || message->msg_iovlen > 1)
		return syscall(SYS_sendmsg, fd, message, flags);
	return syscall(SYS_sendto, fd, message->msg_iov->iov_base, message->msg_iov->iov_len, flags,
		       message->msg_name, message->msg_namelen);
}

static long send_messages(struct anyv_outlet *outlet, int fd, unsigned count, int flags)
{
	if (count > 1)
		return syscall(SYS_sendmmsg, fd, outlet->messages, count, flags);
	return send_one(fd, &outlet->messages[0].msg_hdr, flags) < 0 ? -1 : 1;
}

/* The pages go into a pipe, and from there into a datagram that has been opened with its address.
 * Whatever stops that, the ordinary call will either get past or report. */
static bool splice_out(struct anyv_outlet *outlet, int fd,
		       const struct anyv_superpacket *superpacket, int flags)
{
	struct msghdr opening = outlet->messages[0].msg_hdr;
	struct iovec nothing = { 0 };
	long size = (long)superpacket->size;

	opening.msg_iov = &nothing;
	if (open_pipe(outlet) &&
	    syscall(SYS_vmsplice, outlet->pipe[1], superpacket->pieces, 1, SPLICE_F_NONBLOCK) ==
		    size &&
	    send_one(fd, &opening, flags | MSG_MORE) == 0) {
		if (syscall(SYS_splice, outlet->pipe[0], NULL, fd, NULL, size, 0) == size)
			return true;
		/* If the datagram is still open, the next superpacket must not land in it. */
		syscall(SYS_sendto, fd, NULL, 0, MSG_DONTWAIT, NULL, 0);
	}
	close_pipe(outlet);
	/* Part of it may have gone. And if this keeps failing, few slots are left to try with. */
	anyv_pool_retire(superpacket->originals.qpn, superpacket->originals.first_psn);
	return false;
}

long anyv_outlet_send(const struct anyv_superpacket *superpackets, unsigned count, int flags)
{
	const struct anyv_wire_interface *interface = superpackets->route.interface;
	struct anyv_outlet *outlet = interface->outlet;
	bool own = uses_outlet(&superpackets->route);
	int fd = own ? outlet->fd : interface->watch.fd;
	unsigned alike = 0;
	long sent;

	do {
		struct msghdr *message = &outlet->messages[alike].msg_hdr;

		describe(message, &outlet->labels[alike], &superpackets[alike],
			 own ? &outlet->set : &usual);
		if (!own)
			name_source(message, &superpackets[alike].route);
	} while (++alike < count && superpackets[alike].route.interface == interface &&
		 uses_outlet(&superpackets[alike].route) == own && !superpackets[alike].spliced);
	sent = superpackets->spliced && splice_out(outlet, fd, superpackets, flags)
		       ? 1
		       : send_messages(outlet, fd, alike, flags);
	for (long i = 0; own && i < sent; i++)
		learn_from(outlet, &superpackets[i]);
	return sent;
}

static bool take_icmp(const struct anyv_outlet *outlet)
{
	union anyv_wire_sockaddr name;
	union {
		struct cmsghdr header;
		uint8_t space[2 * CONTROL_SIZE];
	} controls;
	bool any = false;

	for (;;) {
		struct msghdr message = { .msg_name = &name,
					  .msg_namelen = sizeof(name),
					  .msg_control = &controls,
					  .msg_controllen = sizeof(controls) };

		if (syscall(SYS_recvmsg, outlet->fd, &message, MSG_ERRQUEUE | MSG_DONTWAIT) < 0)
			break;
		for (struct cmsghdr *control = CMSG_FIRSTHDR(&message); control;
		     control = CMSG_NXTHDR(&message, control)) {
			const struct sock_extended_err *error = (const void *)CMSG_DATA(control);
			union ibv_gid address = anyv_address_of_sockaddr(&name);

			if (control->cmsg_type !=
				    (control->cmsg_level == SOL_IP ? IP_RECVERR : IPV6_RECVERR) ||
			    error->ee_origin == SO_EE_ORIGIN_LOCAL)
				continue;
			anyv_wire()->receiver->icmp(&address, ntohs(name.ipv4.sin_port),
						    (int)error->ee_errno);
			any = true;
		}
	}
	return any;
}

bool anyv_wire_take_icmp(void)
{
	bool any = false;

	anyv_for_each_interface (interface)
		any |= take_icmp(interface->outlet);
	return any;
}

bool anyv_wire_ping(const struct anyv_path *path)
{
	const struct anyv_wire_interface *interface = anyv_wire_interface_with(&path->sgid);
	union anyv_wire_sockaddr name;
	socklen_t size = anyv_sockaddr_of(&path->dgid, &name);

	if (!interface || !anyv_gid_equal(&path->sgid, &interface->outlet->source))
		return false;
	name.ipv4.sin_port = htons(ANYV_DISCARD_PORT);
	take_icmp(interface->outlet);
	return !syscall(SYS_sendto, interface->outlet->fd, NULL, 0, MSG_DONTWAIT, &name, size);
}
