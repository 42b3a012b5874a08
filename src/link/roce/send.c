/* The outgoing batch. There is one for the process, so that packets leave in the order in which
 * they were added, whichever threads add and flush them. Its lock is taken after every other. */
#include "link/roce/send.h"

#include "fabric/member.h"
#include "link/roce/codec.h"
#include "link/roce/counters.h"
#include "link/roce/crc.h"
#include "link/roce/endpoint.h"
#include "link/roce/icrc.h"
#include "link/roce/wire.h"
#include "observe/log.h"

#include <errno.h>
#include <linux/in6.h>
#include <netinet/ip.h>
#include <netinet/udp.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_TRAINS 64
#define MAX_PIECES UIO_MAXIOV

/* Little enough to be still in the cache, where the ICRC put it, when the kernel copies it. */
#define MAX_BATCH_SIZE (192 * 1024)

/* The kernel's limits on what one UDP_SEGMENT datagram holds. */
#define MAX_SEGMENTS 64
#define MAX_TRAIN_SIZE (UINT16_MAX - 40 - 8)

/* Up to here, copying a payload costs less than a piece of its own costs the kernel. */
#define COPY_LIMIT 1024

#define CONTROL_SIZE (CMSG_SPACE(sizeof(struct in6_pktinfo)) + 4 * CMSG_SPACE(sizeof(int)))

/* What the packets of a train have in common. It has no padding, so memcmp compares it. */
struct route {
	union ibv_gid source, destination;
	uint32_t flow_label;
	uint16_t slot; /* the receiver steers a whole train by its first packet */
	uint8_t traffic_class;
	uint8_t hop_limit;
};

/* One datagram, which the kernel cuts into packets of one size; only the last may be shorter. */
struct train {
	struct route route;
	size_t segment_size, size;
	unsigned segments;
	union anyv_sockaddr name;
	_Alignas(struct cmsghdr) uint8_t control[CONTROL_SIZE];
};

static struct {
	pthread_mutex_t lock;
	_Atomic bool pending; /* lets a flush of nothing skip the lock */
	unsigned max_segments;
	unsigned train_count, piece_count;
	size_t size, arena_used;
	struct mmsghdr messages[MAX_TRAINS];
	struct train trains[MAX_TRAINS];
	struct iovec pieces[MAX_PIECES];
	uint8_t arena[MAX_BATCH_SIZE]; /* headers, trailers and copied payloads */
} batch;

static void empty_batch(void)
{
	batch.train_count = 0;
	batch.piece_count = 0;
	batch.size = 0;
	batch.arena_used = 0;
	/* Release: whoever sees this may reuse the payloads, which the kernel has read. */
	atomic_store_explicit(&batch.pending, false, memory_order_release);
}

void anyv_sender_open(void)
{
	/* Locking fails, rather than hangs, when exit() has interrupted this thread's own send. */
	batch.lock = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
	batch.max_segments = MAX_SEGMENTS;
	empty_batch();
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

static void address_message(struct msghdr *message, struct train *train)
{
	const struct route *route = &train->route;
	bool ipv4 = anyv_gid_is_ipv4(&route->source);
	int level = ipv4 ? SOL_IP : SOL_IPV6;
	int traffic_class = route->traffic_class;
	int hop_limit = route->hop_limit;
	uint32_t flow_label = htonl(route->flow_label);
	uint16_t segment_size = (uint16_t)train->segment_size;

	message->msg_name = &train->name;
	message->msg_namelen = anyv_sockaddr_of(&route->destination, &train->name);
	message->msg_control = train->control;
	if (ipv4) {
		struct in_pktinfo from = { .ipi_ifindex = (int)anyv_endpoint.ifindex };

		memcpy(&from.ipi_spec_dst, route->source.raw + 12, 4);
		add_control(message, level, IP_PKTINFO, &from, sizeof(from));
	} else {
		struct in6_pktinfo from = { .ipi6_ifindex = anyv_endpoint.ifindex };

		memcpy(&from.ipi6_addr, &route->source, sizeof(route->source));
		add_control(message, level, IPV6_PKTINFO, &from, sizeof(from));
	}
	if (traffic_class != ANYV_USUAL_TRAFFIC_CLASS)
		add_control(message, level, ipv4 ? IP_TOS : IPV6_TCLASS, &traffic_class,
			    sizeof(int));
	if (hop_limit && hop_limit != ANYV_USUAL_HOP_LIMIT)
		add_control(message, level, ipv4 ? IP_TTL : IPV6_HOPLIMIT, &hop_limit, sizeof(int));
	if (flow_label && !ipv4)
		add_control(message, level, IPV6_FLOWINFO, &flow_label, sizeof(flow_label));
	if (train->segments > 1)
		add_control(message, SOL_UDP, UDP_SEGMENT, &segment_size, sizeof(segment_size));
}

static void lose_train(const struct train *train, int error)
{
	const union ibv_gid *destination = &train->route.destination;

	/* Before Linux 6.11, an interface without checksum offload takes no trains. */
	if (error == EIO && train->segments > 1)
		batch.max_segments = 1;
	else if (error == EMSGSIZE || (error == EINVAL && train->segments > 1))
		anyv_explain("a packet of %zu bytes does not fit the route to %s; "
			     "lower the QP's path MTU or raise the network's",
			     train->segment_size, anyv_gid_text(destination).text);
	anyv_wire_drop(ANYV_WIRE_UNSENT, destination, strerror(error));
	anyv_wire_count(ANYV_WIRE_UNSENT, train->segments - 1);
}

/* Not libc's wrappers, where a thread could be cancelled with our locks held. */
static long send_messages(struct mmsghdr *messages, unsigned count, int flags)
{
	int fd = anyv_endpoint.watch.fd;

	if (count > 1)
		return syscall(SYS_sendmmsg, fd, messages, count, flags);
	return syscall(SYS_sendmsg, fd, &messages->msg_hdr, flags) < 0 ? -1 : 1;
}

static void send_batch(void)
{
	int saved_errno = errno;
	int flags = 0;
	unsigned packets = 0;

	for (unsigned i = 0; i < batch.train_count; i++)
		address_message(&batch.messages[i].msg_hdr, &batch.trains[i]);
	for (unsigned next = 0; next < batch.train_count;) {
		long sent = send_messages(&batch.messages[next], batch.train_count - next, flags);

		if (sent < 0 && errno != EINTR) {
			if (errno == EAGAIN)
				flags = MSG_DONTWAIT; /* one wait is enough for a batch */
			lose_train(&batch.trains[next++], errno);
		}
		for (; sent > 0; sent--)
			packets += batch.trains[next++].segments;
	}
	anyv_wire_count(ANYV_WIRE_SENT, packets);
	empty_batch();
	errno = saved_errno;
}

void anyv_wire_flush(void)
{
	if (!anyv_endpoint_is_open() ||
	    !atomic_load_explicit(&batch.pending, memory_order_acquire) ||
	    pthread_mutex_lock(&batch.lock))
		return;
	send_batch();
	pthread_mutex_unlock(&batch.lock);
}

static bool last_train_takes(const struct route *route, size_t size)
{
	if (!batch.train_count)
		return false;

	const struct train *train = &batch.trains[batch.train_count - 1];

	return size <= train->segment_size && train->segments < batch.max_segments &&
	       train->size == train->segments * train->segment_size &&
	       train->size + size <= MAX_TRAIN_SIZE &&
	       memcmp(&train->route, route, sizeof(*route)) == 0;
}

/* Makes room in the last train for a packet, and returns its place there. */
static unsigned reserve(const struct route *route, size_t size, unsigned pieces)
{
	bool joins = last_train_takes(route, size);
	bool full = batch.train_count == MAX_TRAINS || batch.size + MAX_TRAIN_SIZE > MAX_BATCH_SIZE;

	if ((full && !joins) || batch.piece_count + pieces > MAX_PIECES) {
		send_batch();
		joins = false;
	}
	if (!joins) {
		batch.messages[batch.train_count].msg_hdr =
			(struct msghdr){ .msg_iov = &batch.pieces[batch.piece_count] };
		batch.trains[batch.train_count++] =
			(struct train){ .route = *route, .segment_size = size };
	}

	struct train *train = &batch.trains[batch.train_count - 1];

	train->size += size;
	batch.size += size;
	atomic_store_explicit(&batch.pending, true, memory_order_relaxed);
	return train->segments++;
}

/* Adds bytes to the last train. One packet's trailer and the next one's headers become one piece.
 */
static void append(void *bytes, size_t size)
{
	struct msghdr *message = &batch.messages[batch.train_count - 1].msg_hdr;

	if (message->msg_iovlen) {
		struct iovec *last = &batch.pieces[batch.piece_count - 1];

		if ((uint8_t *)last->iov_base + last->iov_len == bytes) {
			last->iov_len += size;
			return;
		}
	}
	batch.pieces[batch.piece_count++] = (struct iovec){ bytes, size };
	message->msg_iovlen++;
}

static uint8_t *append_arena(size_t size)
{
	uint8_t *bytes = batch.arena + batch.arena_used;

	batch.arena_used += size;
	append(bytes, size);
	return bytes;
}

static size_t size_of(const struct anyv_packet *packet)
{
	return anyv_headers_size(anyv_opcode_traits(packet->opcode)) + packet->length +
	       anyv_padding(packet->length) + ANYV_ICRC_SIZE;
}

static void add_packet(const struct route *route, const struct anyv_packet *packet,
		       const struct iovec *payload, unsigned pieces)
{
	uint32_t traits = anyv_opcode_traits(packet->opcode);
	size_t headers = anyv_headers_size(traits);
	size_t padding = anyv_padding(packet->length);
	size_t size = size_of(packet);
	/* The owner may be writing what a READ reads, and the ICRC must match what is sent. */
	bool copied =
		packet->length <= COPY_LIMIT || traits & ANYV_IS_RESPONSE || pieces > MAX_SEGMENTS;
	struct anyv_envelope envelope = {
		.source = route->source,
		.destination = route->destination,
		.source_port = ANYV_ROCE_PORT,
		/* The kernel numbers each train's packets from 0. */
		.id = (uint16_t)reserve(route, size, copied ? 1 : pieces + 2),
	};
	uint8_t *bth = append_arena(headers);

	anyv_packet_encode(packet, bth);
	for (unsigned i = 0; i < pieces; i++) {
		if (payload[i].iov_len && copied)
			memcpy(append_arena(payload[i].iov_len), payload[i].iov_base,
			       payload[i].iov_len);
		else if (payload[i].iov_len)
			append(payload[i].iov_base, payload[i].iov_len);
	}

	uint8_t *pad = append_arena(padding + ANYV_ICRC_SIZE);
	uint8_t *trailer = pad + padding;

	memset(pad, 0, padding);

	uint32_t crc = anyv_icrc_begin(&envelope, bth, copied ? trailer : pad, size);

	if (!copied) {
		for (unsigned i = 0; i < pieces; i++)
			crc = anyv_crc32(crc, payload[i].iov_base, payload[i].iov_len);
		crc = anyv_crc32(crc, pad, padding);
	}
	anyv_icrc_store(packet->flags & ANYV_CORRUPT ? ~crc : crc, trailer);
}

/* Only a service that slows down for a congestion mark may invite one. */
static uint8_t ecn_field(uint8_t opcode)
{
	unsigned service = opcode & ANYV_SERVICE_MASK;

	return service == ANYV_RC || service == ANYV_XRC ? IPTOS_ECN_ECT0 : IPTOS_ECN_NOT_ECT;
}

static bool is_routable(const struct route *route)
{
	const char *why = NULL;

	if (!anyv_endpoint_has(&route->source))
		why = "its source GID is not an address of --net";
	else if (anyv_gid_is_ipv4(&route->source) != anyv_gid_is_ipv4(&route->destination))
		why = "one of its GIDs is IPv4 and the other IPv6";
	if (!why)
		return true;
	/* A multicast may well be meant for this machine alone. */
	if (!anyv_gid_is_multicast(&route->destination))
		anyv_explain("cannot send a packet from %s to %s: %s",
			     anyv_gid_text(&route->source).text,
			     anyv_gid_text(&route->destination).text, why);
	anyv_wire_drop(ANYV_WIRE_UNSENT, &route->destination, why);
	return false;
}

static struct route route_of(const struct anyv_path *path, const struct anyv_packet *packet)
{
	return (struct route){
		.source = path->sgid,
		.destination = anyv_address_of_gid(&path->dgid),
		.flow_label = path->flow_label & IPV6_FLOWINFO_FLOWLABEL,
		.slot = (uint16_t)anyv_qpn_slot(packet->dest_qpn),
		.traffic_class = (uint8_t)((path->traffic_class & ~IPTOS_ECN_MASK) |
					   ecn_field(packet->opcode)),
		.hop_limit = path->hop_limit,
	};
}

static bool lock_for(const struct route *route)
{
	return anyv_endpoint_is_open() && is_routable(route) && !pthread_mutex_lock(&batch.lock);
}

void anyv_wire_send(const struct anyv_path *path, const struct anyv_packet *packet,
		    const struct iovec *payload, unsigned pieces)
{
	struct route route = route_of(path, packet);

	if (!lock_for(&route))
		return;
	add_packet(&route, packet, payload, pieces);
	pthread_mutex_unlock(&batch.lock);
}

/* In a train the shorter packet must come last, and the receiver turns such a pair round. So the
 * acknowledgement follows only where nothing can part the two: in a train that has just begun, and
 * under one hold of the lock. */
void anyv_wire_send_with_ack(const struct anyv_path *path, const struct anyv_packet *request,
			     const struct iovec *payload, unsigned pieces,
			     const struct anyv_packet *ack)
{
	struct route route = route_of(path, request);

	if (!lock_for(&route))
		return;

	bool follows =
		!batch.train_count && batch.max_segments > 1 && size_of(request) > size_of(ack);

	if (!follows)
		add_packet(&route, ack, NULL, 0);
	add_packet(&route, request, payload, pieces);
	if (follows)
		add_packet(&route, ack, NULL, 0);
	pthread_mutex_unlock(&batch.lock);
}
