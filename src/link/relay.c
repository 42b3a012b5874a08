#include "link/relay.h"

#include "base/settings.h"
#include "link/parking.h"
#include "link/roce/wire.h"
#include "link/shm/outbox.h"
#include "link/tap/tap.h"

#include <stdlib.h>

/* For each member. It bounds what the wire can make this process hold. */
enum { MAX_STRAYS = 256, DEFAULT_PKEY = 0xffff };

struct waiting {
	struct anyv_node node;
	anyv_member to;
	unsigned flags;
	struct anyv_path path;
	struct anyv_packet packet;
	char payload[];
};

static struct queue {
	struct anyv_list packets;
	unsigned length;
} queues[ANYV_SLOTS];

static unsigned total_waiting;

static bool put(anyv_member to, unsigned flags, const struct anyv_path *path,
		const struct anyv_packet *packet, const void *payload)
{
	struct anyv_spans spans = { 1, { { (uintptr_t)payload, packet->length, 0 } } };
	struct anyv_peer *peer = anyv_peer_enter(to);
	bool done;

	if (!peer) {
		anyv_peer_connect(to);
		return false;
	}
	done = anyv_outbox_put_packet(peer, flags, path, packet, &spans);
	anyv_peer_leave(peer);
	return done;
}

static int relay(anyv_member to, unsigned flags, const struct anyv_path *path,
		 const struct anyv_packet *packet, const void *payload)
{
	struct queue *queue = &queues[anyv_member_slot(to)];
	struct waiting *waiting;

	if (!anyv_member_alive(to))
		return -EHOSTUNREACH;
	if (!queue->length && put(to, flags, path, packet, payload))
		return 0;
	if ((flags & ANYV_SLOT_FROM_WIRE) && queue->length >= MAX_STRAYS)
		return -ENOBUFS;
	waiting = malloc(sizeof(*waiting) + packet->length);
	if (!waiting)
		return -ENOMEM;
	*waiting = (struct waiting){ .to = to, .flags = flags, .path = *path, .packet = *packet };
	memcpy(waiting->payload, payload, packet->length);
	anyv_list_append(&queue->packets, &waiting->node);
	queue->length++;
	total_waiting++;
	anyv_parking_remind();
	return 0;
}

static void discard_first(struct queue *queue)
{
	free(ANYV_CONTAINER(anyv_list_pop(&queue->packets), struct waiting, node));
	queue->length--;
	total_waiting--;
}

bool anyv_relay_flush(void)
{
	unsigned before = total_waiting;

	for (struct queue *queue = queues; total_waiting && queue < queues + ANYV_SLOTS; queue++) {
		while (queue->length) {
			struct waiting *first =
				ANYV_CONTAINER(queue->packets.first, struct waiting, node);

			if (anyv_member_alive(first->to) &&
			    !put(first->to, first->flags, &first->path, &first->packet,
				 first->payload))
				break;
			discard_first(queue);
		}
	}
	if (total_waiting)
		anyv_parking_remind();
	return total_waiting != before;
}

int anyv_relay_stray(anyv_member to, const struct anyv_path *path, const struct anyv_packet *packet,
		     const void *payload)
{
	return relay(to, ANYV_SLOT_FROM_WIRE, path, packet, payload);
}

int anyv_relay_local(anyv_member to, const struct anyv_packet *packet, const void *payload)
{
	return relay(to, 0, &(struct anyv_path){ 0 }, packet, payload);
}

int anyv_relay_management(anyv_member to, const struct anyv_path *path,
			  const struct anyv_packet *packet, const void *payload)
{
	return relay(to, 0, path, packet, payload);
}

unsigned anyv_relay_backlog(anyv_member to)
{
	return queues[anyv_member_slot(to)].length;
}

void anyv_relay_forget(void)
{
	for (struct queue *queue = queues; total_waiting; queue++)
		while (queue->length)
			discard_first(queue);
}

static struct anyv_packet management_packet(void)
{
	static uint32_t psn;

	return (struct anyv_packet){ .opcode = ANYV_UD | ANYV_SEND_ONLY,
				     .pkey = DEFAULT_PKEY,
				     .dest_qpn = ANYV_GSI_QPN,
				     .src_qpn = ANYV_GSI_QPN,
				     .qkey = ANYV_GSI_QKEY,
				     .psn = psn++ & ANYV_PSN_MASK,
				     .length = ANYV_MAD_SIZE };
}

int anyv_gsi_send(anyv_member to, const struct anyv_path *path, const uint8_t mad[ANYV_MAD_SIZE])
{
	struct anyv_packet packet = management_packet();

	if (to == ANYV_WIRE ? !anyv_settings()->net[0] : !anyv_member_alive(to))
		return -EHOSTUNREACH;
	if (anyv_is_tapped(ANYV_TAP_PACKETS | ANYV_TAP_REJECTS)) {
		/* Even if the datagram is lost, that member's death must be reported. */
		if (to != ANYV_WIRE)
			anyv_peer_connect(to);
		anyv_tap_send((struct anyv_route){ to ? ANYV_ROUTE_LOCAL : ANYV_ROUTE_WIRE, to },
			      path, &packet,
			      &(struct anyv_spans){ 1, { { (uintptr_t)mad, ANYV_MAD_SIZE, 0 } } });
		return 0;
	}
	if (to != ANYV_WIRE)
		return relay(to, 0, path, &packet, mad);
	anyv_wire_send(path, &packet, &(struct iovec){ (void *)mad, ANYV_MAD_SIZE }, 1);
	anyv_wire_flush();
	return 0;
}

int anyv_gsi_forward(anyv_member to, const struct anyv_path *path, const uint8_t mad[ANYV_MAD_SIZE])
{
	struct anyv_packet packet = management_packet();

	return anyv_relay_stray(to, path, &packet, mad);
}
