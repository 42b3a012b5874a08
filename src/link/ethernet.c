#include "link/ethernet.h"

#include "base/descriptor.h"
#include "device/health.h"
#include "link/dispatch.h"
#include "link/roce/endpoint.h"
#include "link/state.h"

#include <linux/if_packet.h>
#include <linux/sockios.h>
#include <linux/virtio_net.h>
#include <net/if_arp.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FRAMES_PER_BATCH = 64, VLAN_TAG_SIZE = 4, RECEIVE_BUFFER = 16 << 20 };

#define QUEUE_PATIENCE (50 * ANYV_MS)

static struct anyv_ethernet *ethernet(void)
{
	return &anyv_link()->ethernet;
}

/* Its descriptor is above 0 if the port's frames go to an interface. */
static struct anyv_watch *socket_of(const struct anyv_phys_port *port)
{
	return &ethernet()->sockets[port->identity.net];
}

static unsigned ifindex_of(const struct anyv_watch *socket)
{
	return socket->fd > 0 ? anyv_wire()->interfaces[socket - ethernet()->sockets].ifindex : 0;
}

/* With no interface, a port has the MTU that its active_mtu suggests. */
static uint32_t longest_frame(const struct anyv_phys_port *port)
{
	if (port->identity.interface_mtu)
		return (uint32_t)port->identity.interface_mtu + ANYV_FRAME_OVERHEAD;
	return port->identity.active_mtu == IBV_MTU_4096 ? ANYV_MAX_FRAME
							 : ETH_DATA_LEN + ANYV_FRAME_OVERHEAD;
}

static struct anyv_packet packet_of(uint32_t length, const struct anyv_watch *socket)
{
	return (struct anyv_packet){ .opcode = ANYV_OPCODE_FRAME,
				     .dest_qpn = ANYV_MULTICAST_QPN,
				     .length = length,
				     .ifindex = ifindex_of(socket) };
}

/* The kernel has taken the VLAN tag out. There is room before the frame. */
static uint8_t *restore(uint8_t *frame, size_t *size, const struct tpacket_auxdata *notes,
			struct virtio_net_hdr *offload)
{
	const __be16 tag[] = { htons(notes->tp_vlan_tpid), htons(notes->tp_vlan_tci) };

	if (!(notes->tp_status & TP_STATUS_VLAN_VALID))
		return frame;
	*size += sizeof(tag);
	offload->csum_start += sizeof(tag);
	frame = memmove(frame - sizeof(tag), frame, offsetof(struct ether_header, ether_type));
	memcpy(frame + offsetof(struct ether_header, ether_type), tag, sizeof(tag));
	return frame;
}

static void arrive(const struct anyv_watch *socket, const uint8_t *frame, size_t size)
{
	struct anyv_packet packet = packet_of((uint32_t)size, socket);

	anyv_arrive(ANYV_WIRE, ANYV_WIRE, &(struct anyv_path){ .dgid = anyv_frame_group }, &packet,
		    frame);
}

/* GRO has joined the frames of a stream, or a local sender has left the cutting to the hardware. */
static void arrive_cut(const struct anyv_watch *socket, const uint8_t *whole, size_t size,
		       struct virtio_net_hdr offload)
{
	static uint8_t frame[ANYV_MAX_FRAME]; /* under the loop lock */
	size_t length;

	for (unsigned i = 0; (length = anyv_frame_cut(offload, whole, size, i, frame)); i++)
		arrive(socket, frame, length);
}

/* False if none waits. */
static bool take_frame(const struct anyv_watch *socket)
{
	static uint8_t room[VLAN_TAG_SIZE + ETH_HLEN + ETH_MAX_MTU]; /* under the loop lock */
	uint8_t *frame = room + VLAN_TAG_SIZE;
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(sizeof(struct tpacket_auxdata))];
	} control = { 0 };
	struct virtio_net_hdr offload = { 0 };
	struct iovec pieces[] = { { &offload, sizeof(offload) },
				  { frame, sizeof(room) - VLAN_TAG_SIZE } };
	struct msghdr message = { .msg_iov = pieces,
				  .msg_iovlen = ANYV_COUNT(pieces),
				  .msg_control = &control,
				  .msg_controllen = sizeof(control) };
	ssize_t received = syscall(SYS_recvmsg, socket->fd, &message, MSG_DONTWAIT);
	size_t size = (size_t)received - sizeof(offload);
	struct tpacket_auxdata notes;

	if (received < (ssize_t)sizeof(offload) + ETH_HLEN || (message.msg_flags & MSG_TRUNC))
		return received >= 0;
	memcpy(&notes, CMSG_DATA(&control.header), sizeof(notes));
	frame = restore(frame, &size, &notes, &offload);
	if (offload.gso_type) {
		arrive_cut(socket, frame, size, offload);
	} else if (size <= ANYV_MAX_FRAME) {
		/* The sender is local, and has left the checksums to the hardware. */
		anyv_complete_checksum(&offload, frame, (uint32_t)size);
		arrive(socket, frame, size);
	}
	return true;
}

static void take_frames(struct anyv_watch *watch, uint32_t events)
{
	(void)events;
	for (unsigned i = 0; i < FRAMES_PER_BATCH && take_frame(watch); i++)
		continue;
}

/* With protocol 0 it only sends. */
static int bind_socket(const struct anyv_watch *socket, uint16_t protocol)
{
	struct sockaddr_ll name = { .sll_family = AF_PACKET,
				    .sll_protocol = htons(protocol),
				    .sll_ifindex = (int)ifindex_of(socket) };

	return bind(socket->fd, (struct sockaddr *)&name, sizeof(name)) ? -errno : 0;
}

static bool is_ethernet(int fd)
{
	struct sockaddr_ll name = { 0 };

	return !getsockname(fd, (struct sockaddr *)&name, &(socklen_t){ sizeof(name) }) &&
	       name.sll_hatype == ARPHRD_ETHER;
}

static int explain(int error)
{
	return anyv_fail(-error,
			 "--net is \"%s\": cannot use a packet socket there for raw QPs: %s",
			 anyv_settings()->net, strerror(-error));
}

/* Now, since programs give CAP_NET_RAW up once they have their QPs. Loopback and tunnels carry no
 * frames. */
static int open_socket(struct anyv_watch *socket)
{
	int error;

	socket->fd = anyv_fd_keep((int)syscall(SYS_socket, AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, 0));
	error = socket->fd < 0 ? -errno : bind_socket(socket, 0);
	if (!error)
		error = anyv_socket_set(socket->fd, SOL_PACKET, PACKET_VNET_HDR, 1);
	if (error || !is_ethernet(socket->fd))
		anyv_fd_drop(&socket->fd);
	return error ? explain(error) : 0;
}

int anyv_ethernet_attach(void)
{
	int error = 0;

	if (ethernet()->qps++)
		return 0;
	for (unsigned net = 0; !error && net < anyv_wire()->interface_count; net++)
		error = open_socket(&ethernet()->sockets[net]);
	if (error)
		anyv_ethernet_detach();
	return error;
}

void anyv_ethernet_detach(void)
{
	if (--ethernet()->qps)
		return;
	for (unsigned net = 0; net < ANYV_MAX_NETS; net++) {
		struct anyv_watch *socket = &ethernet()->sockets[net];

		if (socket->ready)
			anyv_loop_unwatch(socket);
		if (socket->fd > 0)
			anyv_fd_drop(&socket->fd);
		socket->ready = NULL;
	}
}

/* What this machine sends there comes through the fabric, if at all. */
int anyv_ethernet_listen(const struct anyv_phys_port *port)
{
	struct anyv_watch *socket = socket_of(port);
	const struct packet_mreq all_groups = { .mr_ifindex = (int)ifindex_of(socket),
						.mr_type = PACKET_MR_ALLMULTI };
	int error;

	if (socket->fd <= 0 || socket->ready)
		return 0;
	if (anyv_socket_set(socket->fd, SOL_SOCKET, SO_RCVBUF, RECEIVE_BUFFER) ||
	    anyv_socket_set(socket->fd, SOL_PACKET, PACKET_AUXDATA, 1) ||
	    anyv_socket_set(socket->fd, SOL_PACKET, PACKET_IGNORE_OUTGOING, 1) ||
	    setsockopt(socket->fd, SOL_PACKET, PACKET_ADD_MEMBERSHIP, &all_groups,
		       sizeof(all_groups)) ||
	    bind_socket(socket, ETH_P_ALL))
		return explain(-errno);
	socket->ready = take_frames;
	error = anyv_loop_watch(socket);
	if (error)
		socket->ready = NULL;
	return error;
}

bool anyv_ethernet_frame(const struct anyv_qp *qp, const struct anyv_spans *payload,
			 uint8_t frame[ANYV_MAX_FRAME], struct anyv_packet *packet)
{
	const struct anyv_send *send = anyv_sq_at(&qp->sq, qp->sq.done);

	if (send->length > longest_frame(qp->port)) {
		anyv_explain(
			"QP %#08x sent a frame of %u bytes, which is lost: its port's MTU allows %u",
			qp->verbs.qp_num, (uint32_t)send->length, longest_frame(qp->port));
		return false;
	}
	*packet = packet_of(ANYV_MAX((uint32_t)send->length, ETH_ZLEN), socket_of(qp->port));
	packet->src_qpn = qp->verbs.qp_num;
	memset(frame, 0, ETH_ZLEN);
	anyv_spans_gather(payload, frame);
	if (send->flags & IBV_SEND_IP_CSUM)
		anyv_frame_set_checksums(frame, send->length);
	return true;
}

/* ENOBUFS is a full qdisc, but also a frame that a filter or the far end will never take. So it is
 * worth waiting while frames of ours are queued, and for a short time after. */
static bool may_get_room(const struct anyv_watch *socket, int error, uint64_t *refused_since)
{
	int queued = 0;

	if (error != ENOBUFS)
		return error == EAGAIN;
	syscall(SYS_ioctl, socket->fd, SIOCOUTQ, &queued);
	if (queued || !*refused_since)
		*refused_since = anyv_now();
	return anyv_now() - *refused_since < QUEUE_PATIENCE;
}

static bool send_on(const struct anyv_watch *socket, const void *frame, uint32_t length)
{
	struct iovec pieces[] = { { &(struct virtio_net_hdr){ 0 }, sizeof(struct virtio_net_hdr) },
				  { (void *)frame, length } };
	const struct msghdr message = { .msg_iov = pieces, .msg_iovlen = ANYV_COUNT(pieces) };
	uint64_t *refused_since = &ethernet()->refused_since[socket - ethernet()->sockets];
	int saved_errno = errno;
	int error = syscall(SYS_sendmsg, socket->fd, &message, MSG_DONTWAIT) < 0 ? errno : 0;
	bool waits = may_get_room(socket, error, refused_since);

	if (!error)
		*refused_since = 0;
	else if (!waits)
		anyv_explain("a frame of %u bytes is lost, since its interface refuses it: %s",
			     length, strerror(error));
	errno = saved_errno;
	return !waits;
}

bool anyv_ethernet_send(const struct anyv_packet *packet, const void *frame)
{
	if (!packet->ifindex || (packet->flags & ANYV_CORRUPT))
		return true;
	for (unsigned net = 0; net < ANYV_MAX_NETS; net++)
		if (ifindex_of(&ethernet()->sockets[net]) == packet->ifindex)
			return send_on(&ethernet()->sockets[net], frame, packet->length);
	return true;
}

/* From one interface to another, it is the network's to deliver. */
static bool reaches(anyv_member from, const struct anyv_packet *packet,
		    const struct anyv_phys_port *port)
{
	unsigned ifindex = ifindex_of(socket_of(port));

	if (from == ANYV_WIRE)
		return ifindex == packet->ifindex;
	return !ifindex || !packet->ifindex ||
	       (ifindex == packet->ifindex &&
		anyv_member_netns(from) == anyv_member_netns(anyv_member_self()));
}

void anyv_ethernet_receive(anyv_member from, const struct anyv_packet *packet, const void *frame)
{
	const struct anyv_qp *sender =
		from == anyv_member_self() ? anyv_qp_find(packet->src_qpn) : NULL;

	anyv_for_each_listed_port (device, port)
		if (!anyv_load(&port->down) && packet->length <= longest_frame(port) &&
		    reaches(from, packet, port))
			anyv_frame_steer(port, sender, frame, packet->length);
}
