#include "cm/connection.h"

#include "base/loop.h"
#include "base/random.h"
#include "cm/address.h"
#include "cm/channel.h"
#include "observe/log.h"
#include "transport/packet.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BUCKETS (1U << ANYV_CONNECTION_BUCKET_BITS)

/* A member drops a request only when its backlog is full, so it is asked again sooner than the
 * wire is. These early repeats do not count as retries. */
#define FIRST_LOCAL_INTERVAL (16 * ANYV_MS)

#define REPEATS_AT_EXIT 2

static uint32_t key_of(const struct anyv_connection *connection, enum anyv_connection_key key)
{
	if (key == ANYV_BY_LOCAL_ID)
		return connection->local_id;
	return key == ANYV_BY_REMOTE_ID ? connection->remote_id : connection->remote_qpn;
}

static struct anyv_list *bucket_of(enum anyv_connection_key key, uint32_t value)
{
	if (!anyv_process.cm->hash_multiplier)
		anyv_process.cm->hash_multiplier = anyv_random() | 1;
	return &anyv_process.cm->connections[key][(value * anyv_process.cm->hash_multiplier) >>
						  (32 - ANYV_CONNECTION_BUCKET_BITS)];
}

static struct anyv_connection *connection_of(struct anyv_node *node, enum anyv_connection_key key)
{
	return ANYV_CONTAINER(node - key, struct anyv_connection, in_table);
}

void anyv_connection_index(struct anyv_connection *connection, enum anyv_connection_key key)
{
	anyv_list_append(bucket_of(key, key_of(connection, key)), &connection->in_table[key]);
}

void anyv_connection_unindex(struct anyv_connection *connection, enum anyv_connection_key key)
{
	anyv_list_remove(bucket_of(key, key_of(connection, key)), &connection->in_table[key]);
}

struct anyv_connection *anyv_connection_find(enum anyv_connection_key key, uint64_t value,
					     anyv_member from, const struct anyv_path *path)
{
	anyv_list_for_each (node, bucket_of(key, (uint32_t)value)) {
		struct anyv_connection *connection = connection_of(node, key);

		if (key_of(connection, key) == value && connection->peer == from &&
		    (from != ANYV_WIRE || anyv_gid_equal(&connection->path.dgid, &path->sgid)))
			return connection;
	}
	return NULL;
}

static uint32_t unused_local_id(void)
{
	uint32_t slot = anyv_member_slot(anyv_member_self());

	for (;;) {
		uint32_t candidate =
			slot << (32 - ANYV_SLOT_BITS) | anyv_random() >> ANYV_SLOT_BITS;
		bool used = false;

		anyv_list_for_each (node, bucket_of(ANYV_BY_LOCAL_ID, candidate))
			used |= connection_of(node, ANYV_BY_LOCAL_ID)->local_id == candidate;
		if (!used)
			return candidate;
	}
}

static uint64_t new_transaction(const struct anyv_connection *connection)
{
	return (uint64_t)anyv_random() << 32 | connection->local_id;
}

void anyv_connection_report(struct anyv_connection *connection, enum rdma_cm_event_type type,
			    int status, const struct anyv_cm_message *message)
{
	struct anyv_cm_event event = { .rdma = { .event = type, .status = status } };

	if (type == RDMA_CM_EVENT_DISCONNECTED) {
		if (connection->disconnected)
			return;
		connection->disconnected = true;
	}
	if (message)
		memcpy(event.private_data, message->private_data, sizeof(event.private_data));
	if (connection->id && anyv_id_hears_events(connection->id))
		(void)anyv_event_channel_post(connection->id, &event,
					      message ? anyv_cm_private_size(message->kind) : 0);
}

static void give_up(struct anyv_connection *connection)
{
	bool leaving = connection->state == ANYV_DREQ_SENT;

	if (connection->id)
		anyv_explain("RDMA CM: no answer from %s after %u retries; the id %s",
			     anyv_gid_text(&connection->path.dgid).text, connection->max_retries,
			     anyv_connection_describe(connection));
	anyv_connection_enter(connection, ANYV_TIME_WAIT);
	anyv_connection_report(connection,
			       leaving ? RDMA_CM_EVENT_DISCONNECTED : RDMA_CM_EVENT_UNREACHABLE,
			       -ETIMEDOUT, NULL);
}

static void on_timer(struct anyv_timer *timer)
{
	struct anyv_connection *connection = ANYV_CONTAINER(timer, struct anyv_connection, timer);

	if (connection->state == ANYV_TIME_WAIT) {
		if (connection->disconnected)
			anyv_connection_report(connection, RDMA_CM_EVENT_TIMEWAIT_EXIT, 0, NULL);
		/* It stays with its id, so that an exit can still repeat its last word. */
		anyv_connection_unindex(connection, ANYV_BY_REMOTE_ID);
		if (!connection->id)
			anyv_connection_free(connection);
		return;
	}
	if (connection->interval < connection->response_time) {
		connection->interval =
			ANYV_MIN(connection->interval * 2, connection->response_time);
	} else if (connection->retries++ == connection->max_retries) {
		give_up(connection);
		return;
	}
	anyv_connection_repeat(connection);
	anyv_timer_start(timer, anyv_now() + connection->interval);
}

struct anyv_connection *anyv_connection_create(struct anyv_id *id, anyv_member peer)
{
	struct anyv_connection *connection =
		anyv_event_channel_reserve(id) ? calloc(1, sizeof(*connection)) : NULL;

	if (!connection)
		return NULL;
	connection->id = id;
	connection->datagram = id->qp_type == IBV_QPT_UD;
	connection->peer = peer;
	connection->path = id->route.path;
	connection->local_id = unused_local_id();
	connection->local_guid = be64toh(anyv_id_identity(id)->guid);
	connection->transaction = new_transaction(connection);
	connection->receive_psn = anyv_random() & ANYV_PSN_MASK;
	connection->ack_timeout = id->route.packet_life + 1;
	connection->response_time = anyv_cm_duration(ANYV_CM_RESPONSE_TIMEOUT);
	connection->max_retries = ANYV_CM_RETRIES;
	connection->timer.fire = on_timer;
	anyv_connection_index(connection, ANYV_BY_LOCAL_ID);
	id->connection = connection;
	if (peer == ANYV_WIRE)
		anyv_process.cm->used_wire = true;
	return connection;
}

void anyv_connection_free(struct anyv_connection *connection)
{
	anyv_timer_cancel(&connection->timer);
	for (enum anyv_connection_key key = 0; key < ANYV_KEYS; key++)
		anyv_connection_unindex(connection, key);
	if (connection->id) {
		connection->id->connection = NULL;
	} else {
		anyv_list_remove(&anyv_process.cm->orphans, &connection->in_orphans);
		anyv_process.cm->orphan_count--;
	}
	free(connection);
}

static int send_from(struct anyv_connection *connection, struct anyv_cm_message *message,
		     uint8_t mad[ANYV_MAD_SIZE])
{
	message->local_id = connection->local_id;
	message->remote_id = connection->remote_id;
	if (!message->transaction)
		message->transaction = connection->transaction;
	anyv_cm_encode(message, mad);
	return anyv_gsi_send(connection->peer, &connection->path, mad);
}

int anyv_connection_send(struct anyv_connection *connection, struct anyv_cm_message *message)
{
	uint8_t mad[ANYV_MAD_SIZE];

	return send_from(connection, message, mad);
}

/* A datagram that cannot be sent is like one that is lost: a retry or a death report follows. */
void anyv_connection_repeat(struct anyv_connection *connection)
{
	(void)anyv_gsi_send(connection->peer, &connection->path, connection->sent);
}

void anyv_connection_enter(struct anyv_connection *connection, enum anyv_connection_state state)
{
	connection->state = state;
	anyv_timer_cancel(&connection->timer);
	/* From here on the peer may connect its QP afresh. */
	if (state > ANYV_ESTABLISHED)
		anyv_connection_unindex(connection, ANYV_BY_REMOTE_QP);
	if (state == ANYV_TIME_WAIT)
		anyv_timer_start(&connection->timer, anyv_now() + ANYV_CM_TIME_WAIT);
}

int anyv_connection_ask(struct anyv_connection *connection, struct anyv_cm_message *message,
			enum anyv_connection_state state)
{
	anyv_connection_enter(connection, state);
	connection->retries = 0;
	connection->interval = state == ANYV_REQ_SENT && connection->peer != ANYV_WIRE
				       ? FIRST_LOCAL_INTERVAL
				       : connection->response_time;
	anyv_timer_start(&connection->timer, anyv_now() + connection->interval);
	return send_from(connection, message, connection->sent);
}

void anyv_connection_be_patient(struct anyv_connection *connection, uint64_t service_timeout)
{
	connection->interval = anyv_cm_duration(service_timeout) + connection->response_time;
	anyv_timer_start(&connection->timer, anyv_now() + connection->interval);
}

void anyv_connection_conclude(struct anyv_connection *connection, struct anyv_cm_message *message)
{
	message->service = connection->service;
	(void)send_from(connection, message, connection->sent);
	connection->concluded = true;
	anyv_connection_enter(connection, ANYV_TIME_WAIT);
}

void anyv_connection_reject(struct anyv_connection *connection, enum anyv_cm_reason reason,
			    const void *data, uint8_t size)
{
	struct anyv_cm_message message = { .kind = ANYV_CM_REJ,
					   .subject = ANYV_CM_ABOUT_OTHER,
					   .reason = reason };

	if (connection->state == ANYV_REQ_RECEIVED)
		message.subject = ANYV_CM_ABOUT_REQ;
	if (connection->state == ANYV_REP_RECEIVED)
		message.subject = ANYV_CM_ABOUT_REP;
	/* The peer may not have told us its id yet; it finds the request by ours and our GUID. */
	if (reason == ANYV_CM_REJ_TIMEOUT) {
		message.guid = connection->local_guid;
		message.info_length = sizeof(message.guid);
	}
	if (connection->datagram) {
		message.kind = ANYV_CM_SIDR_REP;
		message.reason = ANYV_CM_SIDR_REJECTED;
	}
	if (size)
		memcpy(message.private_data, data, size);
	anyv_connection_conclude(connection, &message);
}

void anyv_connection_disconnect(struct anyv_connection *connection)
{
	struct anyv_cm_message message = { .kind = ANYV_CM_DREP };

	if (connection->state == ANYV_ESTABLISHED) {
		connection->transaction = new_transaction(connection);
		message.kind = ANYV_CM_DREQ;
		message.qpn = connection->remote_qpn;
		(void)anyv_connection_ask(connection, &message, ANYV_DREQ_SENT);
	} else if (connection->state == ANYV_DREQ_RECEIVED) {
		(void)send_from(connection, &message, connection->sent);
		connection->let_go = true;
		anyv_connection_enter(connection, ANYV_TIME_WAIT);
	}
}

static void wind_up(struct anyv_connection *connection)
{
	/* An XRC receive QP may outlive its id, and goes on serving. */
	bool stays_connected = connection->state == ANYV_ESTABLISHED && connection->id &&
			       connection->id->qp_type == IBV_QPT_XRC_RECV;

	if (stays_connected || (connection->state == ANYV_REQ_SENT && connection->datagram))
		anyv_connection_enter(connection, ANYV_TIME_WAIT);
	else if (connection->state == ANYV_REQ_SENT)
		anyv_connection_reject(connection, ANYV_CM_REJ_TIMEOUT, NULL, 0);
	else if (connection->state < ANYV_ESTABLISHED)
		anyv_connection_reject(connection, ANYV_CM_REJ_CONSUMER, NULL, 0);
	else
		anyv_connection_disconnect(connection);
}

void anyv_connection_abandon(struct anyv_connection *connection)
{
	wind_up(connection);
	if (connection->state == ANYV_TIME_WAIT)
		anyv_connection_enter(connection, ANYV_TIME_WAIT); /* its timer may have run out */
	connection->id->connection = NULL;
	connection->id = NULL;
	anyv_list_append(&anyv_process.cm->orphans, &connection->in_orphans);
	if (++anyv_process.cm->orphan_count > ANYV_CM_MAX_ORPHANS)
		anyv_connection_free(ANYV_CONTAINER(anyv_process.cm->orphans.first,
						    struct anyv_connection, in_orphans));
}

/* `action` must not free the connection. */
static void for_each_with(anyv_member peer, void (*action)(struct anyv_connection *connection))
{
	for (unsigned i = 0; i < BUCKETS; i++) {
		anyv_list_for_each (node, &anyv_process.cm->connections[ANYV_BY_LOCAL_ID][i]) {
			struct anyv_connection *connection = connection_of(node, ANYV_BY_LOCAL_ID);

			if (connection->peer == peer)
				action(connection);
		}
	}
}

/* The program hears what the dead peer's kernel would have sent on closing its ids. */
static void lose_peer(struct anyv_connection *connection)
{
	struct anyv_cm_message empty = { .kind = connection->datagram ? ANYV_CM_SIDR_REP
								      : ANYV_CM_REJ };
	enum anyv_connection_state was = connection->state;

	if (was >= ANYV_DREQ_RECEIVED || (connection->datagram && connection->passive))
		return;
	anyv_connection_enter(connection,
			      was == ANYV_ESTABLISHED ? ANYV_DREQ_RECEIVED : ANYV_TIME_WAIT);
	if (was >= ANYV_ESTABLISHED)
		anyv_connection_report(connection, RDMA_CM_EVENT_DISCONNECTED, 0, NULL);
	else if (connection->datagram)
		anyv_connection_report(connection, RDMA_CM_EVENT_UNREACHABLE, ANYV_CM_SIDR_REJECTED,
				       &empty);
	else
		anyv_connection_report(connection, RDMA_CM_EVENT_REJECTED, ANYV_CM_REJ_CONSUMER,
				       &empty);
}

void anyv_cm_member_died(anyv_member member)
{
	for_each_with(member, lose_peer);
}

static void repeat_last_word(struct anyv_connection *connection)
{
	if (connection->concluded || connection->let_go || connection->state == ANYV_DREQ_SENT)
		anyv_connection_repeat(connection);
}

/* Members notice an exit by themselves; a peer on the wire has to be told. No kernel will repeat
 * what is lost, so that is done in advance. */
__attribute__((destructor)) void anyv_cm_tell_the_wire(void)
{
	if (!anyv_process.cm->used_wire || getpid() != anyv_process.base->pid ||
	    !anyv_loop_lock_anywhere())
		return;
	for_each_with(ANYV_WIRE, wind_up);
	for (unsigned i = 0; i < REPEATS_AT_EXIT; i++)
		for_each_with(ANYV_WIRE, repeat_last_word);
	anyv_loop_unlock();
}

const char *anyv_connection_describe(const struct anyv_connection *connection)
{
	static const char *const descriptions[] = {
		[ANYV_REQ_SENT] = "awaits the answer to its request",
		[ANYV_REQ_RECEIVED] = "holds a request to accept or reject",
		[ANYV_REP_SENT] = "has accepted, and awaits the peer's confirmation",
		[ANYV_REP_RECEIVED] = "holds a response to establish or reject",
		[ANYV_ESTABLISHED] = "is connected",
		[ANYV_DREQ_SENT] = "is disconnecting",
		[ANYV_DREQ_RECEIVED] = "was disconnected by its peer",
		[ANYV_TIME_WAIT] = "has had its connection, which is over",
	};

	return descriptions[connection->state];
}
