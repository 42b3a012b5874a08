/* The outgoing batch. There is one for the process, so that packets leave in the order in which
 * they were added, whichever threads add and flush them. Its lock is taken after every other. */
#include "link/roce/send.h"

#include "fabric/member.h"
#include "link/roce/codec.h"
#include "link/roce/counters.h"
#include "link/roce/depot.h"
#include "link/roce/endpoint.h"
#include "link/roce/outlet.h"
#include "link/roce/wire.h"
#include "observe/log.h"

#include <errno.h>
#include <linux/in6.h>
#include <netinet/ip.h>
#include <pthread.h>

#define MAX_PIECES UIO_MAXIOV

/* Little enough to be still in the cache, where its ICRCs put it, when the kernel copies it. */
#define MAX_BATCH_SIZE (192 * 1024)

/* Up to here, copying a payload costs less than a piece of its own costs the kernel. */
#define COPY_LIMIT 1024

static struct {
	pthread_mutex_t lock;
	_Atomic bool pending; /* lets a flush of nothing skip the lock */
	unsigned max_segments;
	unsigned train_count, piece_count;
	size_t size, arena_used;
	struct anyv_train trains[ANYV_MAX_TRAINS];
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
	batch.max_segments = ANYV_MAX_SEGMENTS;
	empty_batch();
}

static void lose_train(const struct anyv_train *train, int error)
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

static void send_batch(void)
{
	int saved_errno = errno;
	int flags = 0;
	unsigned packets = 0;

	for (struct anyv_train *train = batch.trains; train < batch.trains + batch.train_count;
	     train++)
		anyv_train_seal(train, anyv_outlet_source_port(&train->route));
	for (unsigned next = 0; next < batch.train_count;) {
		long sent = anyv_outlet_send(&batch.trains[next], batch.train_count - next, flags);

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

void anyv_wire_acknowledged(uint32_t qpn, uint32_t psn)
{
	if (!anyv_depot_has_loans() || pthread_mutex_lock(&batch.lock))
		return;
	anyv_depot_settle(qpn, psn);
	pthread_mutex_unlock(&batch.lock);
}

void anyv_wire_lost_track(uint32_t qpn)
{
	if (!anyv_depot_has_loans() || pthread_mutex_lock(&batch.lock))
		return;
	anyv_depot_write_off(qpn, ANYV_ANY_PSN);
	pthread_mutex_unlock(&batch.lock);
}

static bool last_train_takes(const struct anyv_wire_route *route, size_t size)
{
	if (!batch.train_count)
		return false;

	const struct anyv_train *train = &batch.trains[batch.train_count - 1];

	return size <= train->segment_size && train->segments < batch.max_segments &&
	       train->size == train->segments * train->segment_size &&
	       train->size + size <= ANYV_MAX_TRAIN_SIZE &&
	       memcmp(&train->route, route, sizeof(*route)) == 0;
}

/* Makes room in the last train for a packet. */
static void reserve(const struct anyv_wire_route *route, const struct anyv_packet *packet,
		    size_t size, unsigned pieces)
{
	bool joins = last_train_takes(route, size);
	bool full = batch.train_count == ANYV_MAX_TRAINS ||
		    batch.size + ANYV_MAX_TRAIN_SIZE > MAX_BATCH_SIZE;

	if ((full && !joins) || batch.piece_count + pieces > MAX_PIECES) {
		send_batch();
		joins = false;
	}
	if (!joins)
		batch.trains[batch.train_count++] =
			(struct anyv_train){ .route = *route,
					     .segment_size = size,
					     .pieces = &batch.pieces[batch.piece_count],
					     .originals = { packet->src_qpn, packet->psn, 0 } };

	struct anyv_train *train = &batch.trains[batch.train_count - 1];

	if (!(packet->flags & ANYV_ORIGINAL) || packet->src_qpn != train->originals.qpn)
		train->originals.qpn = 0;
	train->originals.last_psn = packet->psn;
	train->segments++;
	train->size += size;
	batch.size += size;
	atomic_store_explicit(&batch.pending, true, memory_order_relaxed);
}

/* Adds bytes to the last train. One packet's trailer and the next one's headers become one piece.
 */
static void append(void *bytes, size_t size)
{
	struct anyv_train *train = &batch.trains[batch.train_count - 1];

	if (train->piece_count) {
		struct iovec *last = &batch.pieces[batch.piece_count - 1];

		if ((uint8_t *)last->iov_base + last->iov_len == bytes) {
			last->iov_len += size;
			return;
		}
	}
	batch.pieces[batch.piece_count++] = (struct iovec){ bytes, size };
	train->piece_count++;
}

static uint8_t *append_arena(size_t size)
{
	uint8_t *bytes = batch.arena + batch.arena_used;

	batch.arena_used += size;
	append(bytes, size);
	return bytes;
}

static void add_packet(const struct anyv_wire_route *route, const struct anyv_packet *packet,
		       const struct iovec *payload, unsigned pieces)
{
	uint32_t traits = anyv_opcode_traits(packet->opcode);
	size_t padding = anyv_padding(packet->length);
	/* The owner may be writing what a READ reads, and the ICRC must match what is sent. */
	bool copied = packet->length <= COPY_LIMIT || traits & ANYV_IS_RESPONSE ||
		      pieces > ANYV_MAX_SEGMENTS;
	uint8_t *trailer;

	reserve(route, packet, anyv_packet_size(packet), copied ? 1 : pieces + 2);
	anyv_packet_encode(packet, append_arena(anyv_headers_size(traits)));
	for (const struct iovec *piece = payload; pieces--; piece++) {
		if (piece->iov_len && copied)
			memcpy(append_arena(piece->iov_len), piece->iov_base, piece->iov_len);
		else if (piece->iov_len)
			append(piece->iov_base, piece->iov_len);
	}
	trailer = append_arena(padding + ANYV_ICRC_SIZE);
	memset(trailer, 0, padding);
	memset(trailer + padding, packet->flags & ANYV_CORRUPT ? 0xff : 0, ANYV_ICRC_SIZE);
	if (anyv_depot_has_loans() && packet->src_qpn && !(packet->flags & ANYV_ORIGINAL) &&
	    !(traits & (ANYV_IS_RESPONSE | ANYV_IS_CNP)))
		anyv_depot_write_off(packet->src_qpn, packet->psn);
}

/* Only a service that slows down for a congestion mark may invite one. */
static uint8_t ecn_field(uint8_t opcode)
{
	unsigned service = opcode & ANYV_SERVICE_MASK;

	return service == ANYV_RC || service == ANYV_XRC ? IPTOS_ECN_ECT0 : IPTOS_ECN_NOT_ECT;
}

static bool is_routable(const struct anyv_wire_route *route)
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

static struct anyv_wire_route route_of(const struct anyv_path *path,
				       const struct anyv_packet *packet)
{
	return (struct anyv_wire_route){
		.source = path->sgid,
		.destination = anyv_address_of_gid(&path->dgid),
		.flow_label = path->flow_label & IPV6_FLOWINFO_FLOWLABEL,
		.slot = (uint16_t)anyv_qpn_slot(packet->dest_qpn),
		.traffic_class = (uint8_t)((path->traffic_class & ~IPTOS_ECN_MASK) |
					   ecn_field(packet->opcode)),
		.hop_limit = path->hop_limit,
	};
}

static bool lock_for(const struct anyv_wire_route *route)
{
	return anyv_endpoint_is_open() && is_routable(route) && !pthread_mutex_lock(&batch.lock);
}

void anyv_wire_send(const struct anyv_path *path, const struct anyv_packet *packet,
		    const struct iovec *payload, unsigned pieces)
{
	struct anyv_wire_route route = route_of(path, packet);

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
	struct anyv_wire_route route = route_of(path, request);

	if (!lock_for(&route))
		return;

	bool follows = !batch.train_count && batch.max_segments > 1 &&
		       anyv_packet_size(request) > anyv_packet_size(ack);

	if (!follows)
		add_packet(&route, ack, NULL, 0);
	add_packet(&route, request, payload, pieces);
	if (follows)
		add_packet(&route, ack, NULL, 0);
	pthread_mutex_unlock(&batch.lock);
}
