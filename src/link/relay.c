#include "link/relay.h"

#include "link/parking.h"
#include "link/shm/outbox.h"

#include <stdlib.h>

/* For each member. It bounds what the wire can make this process hold. */
enum { MAX_STRAYS = 256 };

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
