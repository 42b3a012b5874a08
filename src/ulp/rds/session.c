#include "ulp/rds/session.h"

#include "base/timer.h"
#include "ulp/rds/inbox.h"
#include "ulp/rds/link.h"
#include "ulp/rds/outbox.h"
#include "ulp/rds/rdma.h"
#include "ulp/rds/relay.h"
#include "ulp/rds/spool.h"
#include "ulp/rds/station.h"

#include <errno.h>
#include <linux/rds.h>
#include <stdlib.h>
#include <time.h>

#define ACK_INTERVAL 32 /* messages */
#define MAX_PONGS 4096

struct anyv_rds_message *anyv_rds_message_new(const struct anyv_rds_envelope *envelope)
{
	struct anyv_rds_message *message = malloc(sizeof(*message) + envelope->length);

	if (message)
		*message =
			(struct anyv_rds_message){ .envelope = *envelope, .data = message->bytes };
	return message;
}

static void uncharge(struct anyv_rds_message *message)
{
	struct anyv_rds_socket *socket = message->socket;

	message->socket = NULL;
	if (socket)
		anyv_rds_outbox_discharge(socket, anyv_rds_charge(message));
}

static bool is_pong(const struct anyv_rds_message *message)
{
	return message->envelope.source == ANYV_RDS_PING_PORT;
}

void anyv_rds_session_remove(struct anyv_rds_session *session, struct anyv_rds_message *message)
{
	if (session->unsent == &message->node)
		session->unsent = message->node.next;
	anyv_list_remove(&session->queue, &message->node);
	session->pongs -= is_pong(message);
	if (message->operation)
		anyv_rds_operation_orphan(message->operation);
	if (message->relay)
		anyv_rds_relay_release(message->relay, message->record_end);
	uncharge(message);
	free(message);
}

void anyv_rds_session_cancel(struct anyv_rds_session *session, struct anyv_rds_message *message)
{
	if (message->record)
		message->record->cancelled = true;
	message->cancelled = true;
	if (anyv_rds_link_is_sending(session->link, message))
		uncharge(message);
	else
		anyv_rds_session_remove(session, message);
}

void anyv_rds_session_acked(struct anyv_rds_session *session, uint64_t ack)
{
	session->acked = ANYV_MAX(session->acked, ack);
	anyv_list_for_each (node, &session->queue) {
		struct anyv_rds_message *message = ANYV_RDS_MESSAGE(node);
		uint64_t sequence = message->envelope.sequence;

		if (anyv_rds_link_is_sending(session->link, message) ||
		    !((sequence && sequence <= session->acked) || anyv_rds_is_cancelled(message)))
			break;
		anyv_rds_session_remove(session, message);
	}
}

void anyv_rds_session_queue(struct anyv_rds_session *session, struct anyv_rds_message *message)
{
	struct anyv_rds_socket *socket = message->socket;

	if (socket)
		anyv_rds_outbox_charge(socket, anyv_rds_charge(message));
	if (++session->unrequested >= ACK_INTERVAL ||
	    (socket && socket->sending >= socket->settings->send_limit / 2)) {
		message->envelope.flags |= ANYV_RDS_ACK_REQUIRED;
		session->unrequested = 0;
	}
	session->pongs += is_pong(message);
	anyv_list_append(&session->queue, &message->node);
	if (!session->unsent)
		session->unsent = &message->node;
}

static void queue_empty(struct anyv_rds_session *session, uint16_t source, uint16_t destination,
			uint8_t flags)
{
	struct anyv_rds_message *message = anyv_rds_message_new(&(struct anyv_rds_envelope){
		.source = source, .destination = destination, .flags = flags });

	if (!message)
		return;
	anyv_rds_session_queue(session, message);
	anyv_rds_defer(&session->flush);
}

/* Linux acknowledges only a message that asks, and has no socket on the reserved port. */
void anyv_rds_exchange_acks(struct anyv_rds_socket *socket)
{
	if (!socket->station)
		return;
	anyv_list_for_each (node, &socket->station->sessions) {
		struct anyv_rds_session *session = ANYV_RDS_SESSION(node);
		struct anyv_node *last = session->queue.last;

		if (socket->sending && last && session->route != ANYV_RDS_SELF &&
		    ANYV_RDS_MESSAGE(last)->envelope.source != ANYV_RDS_RESERVED_PORT)
			queue_empty(session, ANYV_RDS_RESERVED_PORT, ANYV_RDS_RESERVED_PORT,
				    ANYV_RDS_ACK_REQUIRED);
		if (session->link)
			anyv_rds_link_acknowledge(session->link);
	}
}

void anyv_rds_cancel(struct anyv_rds_socket *socket, const struct in6_addr *peer, uint16_t port)
{
	struct anyv_rds_station *station = socket->station;

	anyv_rds_operations_cancel(socket, peer, port);
	anyv_list_for_each (entry, &station->sessions) {
		struct anyv_rds_session *session = ANYV_RDS_SESSION(entry);

		if (peer && !anyv_rds_same(peer, &session->peer))
			continue;
		anyv_list_for_each (node, &session->queue) {
			struct anyv_rds_message *message = ANYV_RDS_MESSAGE(node);

			/* A request for acknowledgements must not keep calling a dead host. */
			if (message->socket == socket
				    ? !peer || message->envelope.destination == port
				    : node == session->queue.first && !message->relay &&
					      message->envelope.source == ANYV_RDS_RESERVED_PORT)
				anyv_rds_session_cancel(session, message);
		}
		if (session->relay)
			anyv_rds_nudge_member(station, station->registry->table->gateway);
		anyv_rds_defer(&session->flush);
	}
}

static bool is_for_spool(const struct anyv_rds_session *session,
			 const struct anyv_rds_message *message)
{
	struct anyv_rds_spool *spool;
	int error = anyv_rds_spool_find(session->registry, message->envelope.destination, &spool);

	/* It may have reached an earlier socket on that port. */
	return error ? error != -ESRCH
		     : (int32_t)(message->binds - spool->header->bind_number) >= 0;
}

/* It copies, since the link may be in the middle of the message. */
static void divert(struct anyv_rds_session *session, struct anyv_rds_message *message)
{
	struct anyv_rds_registry *own = session->station->registry;
	struct anyv_rds_message *copy;
	struct anyv_rds_session *self;

	if (message->cancelled || !is_for_spool(session, message))
		return;
	if (message->operation) {
		anyv_rds_operation_abort(message->operation, RDS_RDMA_DROPPED);
	} else if (anyv_rds_route_self(session->station, &session->peer, &self) ||
		   !(copy = anyv_rds_message_new(&message->envelope))) {
		return;
	} else {
		memcpy(copy->data, message->data, message->envelope.length);
		copy->socket = message->socket;
		copy->origin = (struct anyv_rds_origin){ own->address, own->self, session->member };
		anyv_rds_session_queue(self, copy);
		anyv_rds_defer(&self->flush);
	}
	anyv_rds_session_cancel(session, message);
}

void anyv_rds_session_divert(struct anyv_rds_session *session, uint16_t port)
{
	anyv_list_for_each (node, &session->queue)
		if (ANYV_RDS_MESSAGE(node)->envelope.destination == port)
			divert(session, ANYV_RDS_MESSAGE(node));
}

bool anyv_rds_session_receive(struct anyv_rds_session *session, struct anyv_rds_message *message)
{
	struct anyv_rds_envelope envelope = message->envelope;
	int relayed;

	/* An old number without the flag is from a peer that has started afresh. */
	if (envelope.flags & ANYV_RDS_RETRANSMITTED &&
	    envelope.sequence < session->history->expected) {
		anyv_rds_count(ANYV_RDS_DUPLICATES, 1);
		free(message);
		return true;
	}
	message->origin = anyv_rds_origin_of(session);
	if (anyv_rds_was_just_relayed(session, &envelope)) {
		free(message);
	} else if (envelope.destination == ANYV_RDS_PING_PORT) {
		anyv_rds_count(ANYV_RDS_PINGS, 1);
		if (envelope.source && session->pongs < MAX_PONGS &&
		    !anyv_rds_map_has(session->congested, envelope.source))
			queue_empty(session, ANYV_RDS_PING_PORT, envelope.source, 0);
		free(message);
	} else if (session->route == ANYV_RDS_WIRE &&
		   (relayed = anyv_rds_relay_forward(session, message)) != -ESRCH) {
		if (relayed)
			return false;
		free(message);
	} else if (!anyv_rds_deliver(session->station, session->station->registry, message,
				     false)) {
		return false;
	}
	atomic_store_explicit(&session->history->expected, envelope.sequence + 1,
			      memory_order_release);
	return true;
}

bool anyv_rds_session_congested(struct anyv_rds_session *session, uint16_t port)
{
	if (anyv_likely(!anyv_rds_map_has(session->congested, port)))
		return false;
	if (session->registry && anyv_rds_is_spooled(session->registry, port)) {
		anyv_rds_retry(session->station);
	} else if (session->route == ANYV_RDS_SELF && !anyv_rds_bound(session->registry, port)) {
		/* A process that was killed has left its mark. */
		return false;
	}
	anyv_rds_map_set(session->seen, port, true);
	session->watching = true;
	return true;
}

void anyv_rds_session_map(struct anyv_rds_session *session, const _Atomic uint8_t *map)
{
	uint8_t *seen = (uint8_t *)session->seen;
	uint64_t cleared = 0, any = 0;

	/* A change during this copy is announced after it. */
	for (size_t at = 0; at < ANYV_RDS_MAP_SIZE; at += sizeof(uint64_t)) {
		uint64_t before, now = 0;

		if (map)
			memcpy(&now, (const void *)(map + at), sizeof(now));
		memcpy(&before, seen + at, sizeof(before));
		memcpy(seen + at, &now, sizeof(now));
		cleared |= before & ~now;
		any |= now;
	}
	session->watching = any;
	if (session->route == ANYV_RDS_WIRE)
		anyv_rds_relays_share_map(session);
	if (cleared)
		anyv_list_for_each (node, &session->station->bound)
			anyv_rds_socket_uncongested(ANYV_RDS_SOCKET(node), le64toh(cleared));
}

static bool answer_own_ping(struct anyv_rds_session *session, const struct anyv_rds_message *ping)
{
	struct anyv_rds_message *pong = anyv_rds_message_new(
		&(struct anyv_rds_envelope){ .destination = ping->envelope.source });

	if (pong) {
		pong->origin.address = session->peer;
		if (!anyv_rds_deliver(session->station, session->station->registry, pong, false)) {
			free(pong);
			return false;
		}
	}
	anyv_rds_count(ANYV_RDS_PINGS, 1);
	return true;
}

static bool deliver_own(struct anyv_rds_session *session, struct anyv_rds_message *message)
{
	struct anyv_rds_socket *sender = message->socket;
	size_t charge = anyv_rds_charge(message);

	anyv_list_remove(&session->queue, &message->node);
	message->origin.address = session->station->registry->address;
	if (!anyv_rds_deliver(session->station, session->registry, message, false)) {
		anyv_list_prepend(&session->queue, &message->node);
		return false;
	}
	session->unsent = session->queue.first;
	if (sender)
		anyv_rds_outbox_discharge(sender, charge);
	return true;
}

static void flush_self(struct anyv_rds_session *session)
{
	while (session->unsent) {
		struct anyv_rds_message *message = ANYV_RDS_MESSAGE(session->unsent);
		uint16_t port = message->envelope.destination;

		if ((message->operation &&
		     !anyv_rds_operation_perform(message->operation,
						 anyv_rds_bound(session->registry, port))) ||
		    message->silent ||
		    (port == ANYV_RDS_PING_PORT && answer_own_ping(session, message)))
			anyv_rds_session_remove(session, message);
		else if (port == ANYV_RDS_PING_PORT || !deliver_own(session, message))
			return;
	}
}

void anyv_rds_session_flush(struct anyv_rds_session *session)
{
	if (session->route == ANYV_RDS_SELF)
		flush_self(session);
	else if (session->route == ANYV_RDS_RELAYED)
		anyv_rds_relay_send(session);
	else if (session->link)
		anyv_rds_link_flush(session->link);
	else if (session->queue.first && !anyv_alarm_is_set(&session->redial))
		anyv_rds_link_dial(session);
}

static void run_flush(struct anyv_task *task)
{
	anyv_rds_session_flush(ANYV_CONTAINER(task, struct anyv_rds_session, flush));
}

void anyv_rds_session_review(struct anyv_rds_session *session)
{
	if (session->watching && session->congested != session->seen)
		anyv_rds_session_map(session, session->congested);
	if (session->route == ANYV_RDS_WIRE)
		anyv_rds_session_acked(session, 0);
	if (session->link)
		anyv_rds_link_resume(session->link);
	anyv_rds_session_flush(session);
}

static void destroy(struct anyv_rds_session *session)
{
	if (session->route == ANYV_RDS_LOCAL)
		anyv_list_for_each (node, &session->queue)
			divert(session, ANYV_RDS_MESSAGE(node));
	anyv_list_for_each (node, &session->queue) {
		struct anyv_rds_message *message = ANYV_RDS_MESSAGE(node);

		if (message->operation)
			anyv_rds_operation_abort(message->operation, RDS_RDMA_DROPPED);
		anyv_rds_session_remove(session, message);
	}
	anyv_rds_session_map(session, NULL);
	anyv_task_cancel(anyv_sockets_reactor(), &session->flush);
	anyv_list_remove(&session->station->sessions, &session->node);
	session->station->recent = NULL;
	free(session);
}

/* A local link is kept up, because its loss is how a death shows. */
static void redial(struct anyv_alarm *alarm)
{
	struct anyv_rds_session *session = ANYV_CONTAINER(alarm, struct anyv_rds_session, redial);
	struct anyv_rds_station *station = session->station;
	anyv_rds_member member = session->member;

	if (session->route == ANYV_RDS_WIRE) {
		anyv_rds_session_acked(session, 0);
		if (session->queue.first)
			anyv_rds_link_dial(session);
		else if (!anyv_rds_relays_use(session))
			destroy(session);
	} else if (anyv_rds_is_alive(session->registry, member)) {
		anyv_rds_link_dial(session);
	} else {
		bool neighbour = session->registry == station->registry;

		destroy(session);
		if (neighbour)
			anyv_rds_member_died(station, member);
	}
}

void anyv_rds_session_unlinked(struct anyv_rds_session *session, bool replaced)
{
	uint64_t noise = anyv_now() * 0x9e3779b97f4a7c15ULL >> 32;

	session->link = NULL;
	session->history->linked = false;
	session->unsent = session->queue.first;
	if (replaced)
		return;
	/* A peer that stays away must not keep senders out for good. */
	if (session->route == ANYV_RDS_WIRE)
		anyv_rds_session_map(session, NULL);
	/* At random, so that two ends which reject each other's calls fall out of step. */
	session->backoff = ANYV_MIN(2 * session->backoff + ANYV_MS, ANYV_SECOND);
	anyv_alarm_start(anyv_sockets_reactor(), &session->redial, noise % session->backoff + 1);
}

/* A peer drops a retransmission whose number is below the last that it heard from this address,
 * even before a reboot. The clock stays ahead of any such number. */
static void start_numbering(struct anyv_rds_history *history)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	history->sent =
		ANYV_MAX(history->sent, (uint64_t)now.tv_sec * ANYV_SECOND + (uint64_t)now.tv_nsec);
}

void anyv_rds_session_promote(struct anyv_rds_session *session)
{
	struct anyv_rds_history *shared =
		anyv_rds_peer_history(session->station->registry, &session->peer);

	session->route = ANYV_RDS_WIRE;
	session->congested = session->seen;
	if (shared)
		session->history = shared;
	start_numbering(session->history);
}

int anyv_rds_session_open(struct anyv_rds_station *station, enum anyv_rds_route route,
			  const struct in6_addr *peer, anyv_rds_member member,
			  struct anyv_rds_session **made)
{
	struct anyv_rds_session *session = calloc(1, sizeof(*session));
	int error;

	if (!session)
		return -ENOMEM;
	session->station = station;
	session->route = route;
	session->peer = *peer;
	session->member = member;
	session->history = &session->own_history;
	session->flush.run = run_flush;
	session->redial.ring = redial;
	if (route == ANYV_RDS_WIRE) {
		anyv_rds_session_promote(session);
	} else if (route != ANYV_RDS_RELAYED) {
		session->registry = anyv_rds_registry_find(peer);
		session->congested = session->registry->table->congested;
	} else if ((error = anyv_rds_relay_attach(session))) {
		free(session);
		return error;
	}
	anyv_list_append(&station->sessions, &session->node);
	*made = session;
	return 0;
}
