#include "ulp/rds/link.h"

#include "observe/log.h"
#include "ulp/rds/assembly.h"
#include "ulp/rds/rdma.h"
#include "ulp/rds/session.h"
#include "ulp/reactor/buffers.h"

#include <errno.h>
#include <stdlib.h>

#define WIRE_DEPTH 256
/* Between two of our processes, a fragment is the longest SEND that needs no system call. */
#define LOCAL_DEPTH 64
#define LOCAL_FRAGMENT_SIZE (16 * 1024 - ANYV_RDS_HEADER_SIZE)
#define RNR_TIMER_320_US 10

#define LINK(pointer) ANYV_CONTAINER(pointer, struct anyv_rds_link, conn)

struct anyv_rds_link {
	struct anyv_conn conn;
	struct anyv_rds_session *session; /* NULL once it is disowned */
	struct anyv_buffers sends, receives;
	uint8_t hello[ANYV_RDS_MAX_HELLO_SIZE];
	uint32_t depth;
	bool local, dialled;

	bool uses_credits;
	uint64_t credits; /* the peer's receives that we may fill */
	uint32_t owed;	  /* ours that it has yet to hear of */

	/* It starts at 0 on each link, since the peer may have lost its count. */
	uint64_t ack;
	bool ack_due, nudge_due, map_due;
	uint32_t map_version;

	struct {
		const uint8_t *data; /* NULL between messages */
		struct anyv_rds_message *message;
		struct anyv_rds_envelope envelope;
		uint32_t offset;
		unsigned fence;
	} out;

	struct anyv_rds_assembly assembly;
	struct anyv_rds_message *incoming; /* whole if the assembly is between messages */
	struct anyv_list held;		   /* buffers that wait behind it */
};

static void disown(struct anyv_rds_link *link, int error, bool replaced)
{
	struct anyv_rds_session *session = link->session;

	link->session = NULL;
	anyv_conn_close(&link->conn, error);
	anyv_rds_session_unlinked(session, replaced);
}

static void violated(struct anyv_rds_link *link, const char *rule)
{
	anyv_explain_cause(rule, "RDS: reset the connection with %s: %s",
			   anyv_rds_address_text(&link->session->peer).text, rule);
	anyv_rds_count(ANYV_RDS_VIOLATIONS, 1);
	disown(link, -EPROTO, false);
}

bool anyv_rds_link_is_sending(const struct anyv_rds_link *link,
			      const struct anyv_rds_message *message)
{
	return link && link->out.message == message;
}

static bool owes_many(const struct anyv_rds_link *link)
{
	return link->uses_credits && link->owed >= link->depth / 4;
}

/* The last credit is kept for returning credits, or both ends could run out. */
static bool may_post(const struct anyv_rds_link *link, bool returns_credits)
{
	return link->conn.state == ANYV_CONN_ESTABLISHED && link->sends.available &&
	       (!link->uses_credits || link->credits > !returns_credits);
}

static void post(struct anyv_rds_link *link, const struct anyv_rds_envelope *envelope,
		 const uint8_t *data, uint32_t size, unsigned flags)
{
	struct anyv_buffer *buffer = anyv_buffer_take(&link->sends);
	struct anyv_rds_header header = { .envelope = *envelope, .ack = link->ack };
	int error;

	if (link->uses_credits) {
		header.credits = (uint8_t)ANYV_MIN(link->owed, UINT8_MAX);
		link->owed -= header.credits;
		link->credits--;
	}
	link->ack_due = false;
	anyv_rds_header_encode(&header, buffer->data);
	if (size)
		memcpy(buffer->data + ANYV_RDS_HEADER_SIZE, data, size);
	if (!link->sends.available)
		flags |= IBV_SEND_SIGNALED;
	error = anyv_buffer_send(&link->sends, buffer, ANYV_RDS_HEADER_SIZE + size, flags,
				 link->conn.queue);
	if (error)
		anyv_conn_close(&link->conn, error);
}

static void send_fragment(struct anyv_rds_link *link)
{
	uint32_t left = link->out.envelope.length - link->out.offset;
	uint32_t size = ANYV_MIN(left, link->assembly.fragment_size);

	/* Linux wakes only for a solicited event. */
	post(link, &link->out.envelope, link->out.data + link->out.offset, size,
	     link->out.fence | (size == left ? IBV_SEND_SOLICITED : 0));
	link->out.fence = 0;
	link->out.offset += size;
	if (size == left)
		memset(&link->out, 0, sizeof(link->out));
}

static bool begin_map(struct anyv_rds_link *link)
{
	struct anyv_rds_table *table = link->session->station->registry->table;
	uint32_t version = table->map_version;

	if (!link->map_due && version == link->map_version)
		return false;
	link->map_due = false;
	link->map_version = version;
	link->out.data = (const uint8_t *)table->congested;
	link->out.envelope.length = ANYV_RDS_MAP_SIZE;
	link->out.envelope.flags = ANYV_RDS_MAP;
	return true;
}

static void number(struct anyv_rds_session *session, struct anyv_rds_message *message)
{
	uint64_t sequence = session->sequences->sent + 1;

	if (message->envelope.sequence) {
		message->envelope.flags |= ANYV_RDS_RETRANSMITTED | ANYV_RDS_ACK_REQUIRED;
		anyv_rds_count(ANYV_RDS_RETRANSMISSIONS, 1);
		return;
	}
	atomic_store_explicit(&session->sequences->sent, sequence, memory_order_release);
	message->envelope.sequence = sequence;
	if (message->record)
		message->record->sequence = sequence;
}

static bool begin_message(struct anyv_rds_link *link)
{
	struct anyv_rds_session *session = link->session;

	while (session->unsent) {
		struct anyv_rds_message *message = ANYV_RDS_MESSAGE(session->unsent);
		struct anyv_rds_operation *operation = message->operation;

		/* The outcome on the last link decides whether this message is to go at all. */
		if (operation && anyv_rds_operation_is_posted(operation))
			return false;
		session->unsent = message->node.next;
		if (anyv_rds_is_cancelled(message))
			continue;
		if (operation)
			link->out.fence = anyv_rds_operation_post(operation, &link->conn);
		if (message->silent)
			continue;
		number(session, message);
		link->out.message = message;
		link->out.data = message->data;
		link->out.envelope = message->envelope;
		return true;
	}
	return false;
}

void anyv_rds_link_flush(struct anyv_rds_link *link)
{
	/* On a local link, the map's flag with no map says to look in shared memory. */
	static const struct anyv_rds_envelope nudge = { .flags = ANYV_RDS_MAP }, bare;

	if (link->nudge_due && may_post(link, false)) {
		link->nudge_due = false;
		post(link, &nudge, NULL, 0, IBV_SEND_SOLICITED);
	}
	while (may_post(link, false) &&
	       (link->out.data || (!link->local && begin_map(link)) || begin_message(link)))
		send_fragment(link);
	if ((link->ack_due || owes_many(link)) && may_post(link, owes_many(link)))
		post(link, &bare, NULL, 0, IBV_SEND_SOLICITED);
}

void anyv_rds_link_nudge(struct anyv_rds_session *session)
{
	/* A new link starts with a nudge. */
	if (session->link) {
		session->link->nudge_due = true;
		anyv_rds_defer(&session->flush);
	} else if (!session->redial.node.linked) {
		anyv_rds_link_dial(session);
	}
}

static void sent(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_buffer *buffer = anyv_buffer_of(request);
	struct anyv_rds_link *link = buffer->owner;
	bool starved = !link->sends.available;

	anyv_buffer_give(&link->sends, buffer);
	if (wc->status)
		anyv_conn_close(&link->conn, -EIO);
	else if (starved && link->session)
		anyv_rds_defer(&link->session->flush);
}

/* Hands over the whole message, if there is one. Returns false if it has to wait. */
static bool hand_over(struct anyv_rds_link *link)
{
	const struct anyv_rds_envelope *envelope = &link->assembly.envelope;
	struct anyv_rds_message *message = link->incoming;

	if (!message || link->assembly.offset)
		return true;
	if (envelope->flags & ANYV_RDS_MAP) {
		if (!link->local)
			anyv_rds_session_map(link->session, (_Atomic uint8_t *)message->data);
		free(message);
	} else if (anyv_rds_session_receive(link->session, message)) {
		link->session->backoff = 0;
		link->ack = envelope->sequence;
		link->ack_due |= !!(envelope->flags & ANYV_RDS_ACK_REQUIRED);
	} else {
		return false;
	}
	link->incoming = NULL;
	return true;
}

static void recycle(struct anyv_rds_link *link, struct anyv_buffer *buffer)
{
	int error;

	if (link->conn.state == ANYV_CONN_CLOSING)
		return;
	if ((error = anyv_buffer_receive(&link->receives, buffer, link->conn.queue)))
		anyv_conn_close(&link->conn, error);
	link->owed++;
}

/* Linux limits a message only by its send buffer, and would repeat one that reset the link. So one
 * that is too long becomes an empty one for nobody. */
static struct anyv_rds_message *start_message(const struct anyv_rds_link *link)
{
	struct anyv_rds_envelope envelope = link->assembly.envelope;

	if (envelope.length > ANYV_RDS_MAX_MESSAGE) {
		anyv_explain("RDS: dropped a message of %u bytes from %s: the limit is %d",
			     envelope.length, anyv_rds_address_text(&link->session->peer).text,
			     ANYV_RDS_MAX_MESSAGE);
		envelope.length = 0;
		envelope.source = 0;
		envelope.destination = ANYV_RDS_RESERVED_PORT;
	}
	return anyv_rds_message_new(&envelope);
}

static void take_fragment(struct anyv_rds_link *link, struct anyv_buffer *buffer,
			  const struct anyv_rds_envelope *envelope)
{
	uint32_t size = buffer->length - ANYV_RDS_HEADER_SIZE, offset = link->assembly.offset;
	const char *rule = anyv_rds_assemble(&link->assembly, envelope, size);

	if (rule) {
		violated(link, rule);
	} else if (!offset && !(link->incoming = start_message(link))) {
		disown(link, -ENOMEM, false);
	} else {
		if (link->incoming->envelope.length)
			memcpy(link->incoming->data + offset, buffer->data + ANYV_RDS_HEADER_SIZE,
			       size);
		recycle(link, buffer);
	}
}

void anyv_rds_link_resume(struct anyv_rds_link *link)
{
	while (link->session && hand_over(link) && link->held.first) {
		struct anyv_buffer *buffer =
			ANYV_CONTAINER(anyv_list_pop(&link->held), struct anyv_buffer, node);
		struct anyv_rds_header header;

		anyv_rds_header_decode(&header, buffer->data, buffer->length);
		take_fragment(link, buffer, &header.envelope);
	}
}

static void received(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_buffer *buffer = anyv_buffer_of(request);
	struct anyv_rds_link *link = buffer->owner;
	struct anyv_rds_session *session = link->session;
	struct anyv_rds_header header;
	const char *rule;

	if (wc->status || !session) {
		anyv_conn_close(&link->conn, -EIO);
		return;
	}
	buffer->length = wc->opcode == IBV_WC_RECV ? wc->byte_len : 0;
	rule = anyv_rds_header_decode(&header, buffer->data, buffer->length);
	if (rule || header.ack > session->sequences->sent) {
		violated(link, rule ? rule : "it acknowledged a message that was never sent");
		return;
	}
	link->credits += header.credits;
	if (header.ack > session->acked) {
		session->backoff = 0;
		anyv_rds_session_acked(session, header.ack);
	}
	if (anyv_rds_is_bare(&header.envelope, buffer->length - ANYV_RDS_HEADER_SIZE)) {
		if (link->local && header.envelope.flags & ANYV_RDS_MAP) {
			session->backoff = 0;
			anyv_rds_defer(&session->station->review);
		}
		recycle(link, buffer);
	} else if (link->incoming && !link->assembly.offset) {
		anyv_list_append(&link->held, &buffer->node);
	} else {
		take_fragment(link, buffer, &header.envelope);
		anyv_rds_link_resume(link);
	}
	if (link->ack_due || link->nudge_due || link->out.data || session->unsent ||
	    owes_many(link) || !link->local)
		anyv_rds_defer(&session->flush);
}

static int prepare(struct anyv_conn *conn, struct rdma_conn_param *param)
{
	struct anyv_rds_link *link = LINK(conn);
	uint32_t size = ANYV_RDS_HEADER_SIZE + link->assembly.fragment_size;
	struct anyv_rds_registry *registry;
	struct anyv_rds_hello hello;
	int error;

	if (!link->session)
		return -ECANCELED;
	registry = link->session->station->registry;
	hello = (struct anyv_rds_hello){
		.sender = registry->address,
		.receiver = link->session->peer,
		.ack = link->local ? registry->self : 0, /* all of IPv6's private data is taken */
		.credits = link->dialled || link->uses_credits ? link->depth : 0,
	};
	param->private_data = link->hello;
	param->private_data_len = anyv_rds_hello_encode(&hello, link->hello);
	error = anyv_buffers_open(&link->sends, conn->pd, link->depth, size, 0, link, sent);
	if (!error)
		error = anyv_buffers_open(&link->receives, conn->pd, link->depth, size, 0, link,
					  received);
	return error ? error : anyv_buffers_receive_all(&link->receives, conn->queue);
}

static void agree(struct anyv_rds_link *link, const struct anyv_rds_hello *hello)
{
	link->uses_credits = hello->credits;
	link->credits += hello->credits;
}

static void established(struct anyv_conn *conn, const struct rdma_conn_param *peer)
{
	struct anyv_rds_link *link = LINK(conn);
	struct anyv_rds_session *session = link->session;

	if (!session)
		return;
	if (link->dialled) {
		struct anyv_rds_hello hello;
		const char *rule =
			anyv_rds_hello_decode(&hello, !IN6_IS_ADDR_V4MAPPED(&session->peer),
					      peer->private_data, peer->private_data_len);

		if (!rule && link->local && hello.ack != session->member)
			rule = "another process answered";
		if (rule) {
			violated(link, rule);
			return;
		}
		agree(link, &hello);
	}
	/* Without credits, running out of receives is routine, and the CM's delay is 655 ms. */
	if (!link->uses_credits)
		ibv_modify_qp(anyv_queue_qp(conn->queue),
			      &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS,
						     .min_rnr_timer = RNR_TIMER_320_US },
			      IBV_QP_STATE | IBV_QP_MIN_RNR_TIMER);
	anyv_rds_count(ANYV_RDS_CONNECTIONS, 1);
	anyv_rds_defer(&session->flush);
}

static void closed(struct anyv_conn *conn, int error)
{
	struct anyv_rds_link *link = LINK(conn);

	if (link->session) {
		anyv_detail("RDS: no connection with %s: %s",
			    anyv_rds_address_text(&link->session->peer).text,
			    error ? strerror(-error) : "it disconnected");
		anyv_rds_session_unlinked(link->session, false);
	}
	anyv_buffers_close(&link->sends);
	anyv_buffers_close(&link->receives);
	free(link->incoming);
	free(link);
}

static struct anyv_rds_link *new_link(struct anyv_rds_session *session)
{
	static const struct anyv_conn_ops ops = { prepare, established, closed };
	struct anyv_rds_link *link = malloc(sizeof(*link));
	bool local = session->route == ANYV_RDS_LOCAL;
	uint32_t depth = local ? LOCAL_DEPTH : WIRE_DEPTH;

	if (!link) {
		anyv_rds_session_unlinked(session, false);
		return NULL;
	}
	*link = (struct anyv_rds_link){
		.conn = { .reactor = anyv_sockets_reactor(),
			  .ops = &ops,
			  .cap = { depth, depth, 1, 1, 0 },
			  .shares_pd = true },
		.session = session,
		.depth = depth,
		.local = local,
		.nudge_due = local,
		.map_due = true,
		.assembly.fragment_size = local ? LOCAL_FRAGMENT_SIZE : ANYV_RDS_FRAGMENT_SIZE,
	};
	anyv_alarm_stop(anyv_sockets_reactor(), &session->redial);
	return session->link = link;
}

void anyv_rds_link_dial(struct anyv_rds_session *session)
{
	struct anyv_rds_link *link = new_link(session);
	struct sockaddr_storage source, destination;

	if (!link)
		return;
	link->dialled = true;
	anyv_rds_address_write(&session->station->registry->address, 0, &source);
	anyv_rds_address_write(&session->peer,
			       link->local ? (uint16_t)session->member :
					     anyv_rds_cm_port(&session->peer),
			       &destination);
	anyv_conn_dial(&link->conn, RDMA_PS_TCP, (struct sockaddr *)&source,
		       (struct sockaddr *)&destination);
}

static bool has_precedence(const struct anyv_rds_session *session)
{
	const struct anyv_rds_registry *registry = session->station->registry;
	int order = memcmp(&registry->address, &session->peer, sizeof(session->peer));

	return order ? order < 0 : registry->self < session->member;
}

const char *anyv_rds_link_accept(struct anyv_rds_session *session,
				 const struct rdma_cm_event *request,
				 const struct anyv_rds_hello *hello)
{
	struct anyv_rds_link *link = session->link;

	if (link && link->dialled && link->conn.state == ANYV_CONN_OPENING &&
	    has_precedence(session))
		return "both ends called at once";
	/* The peer has given up on any link that we have. */
	if (link)
		disown(link, -ECONNRESET, true);
	if (!(link = new_link(session)))
		return "out of memory";
	agree(link, hello);
	anyv_conn_accept(&link->conn, request);
	return NULL;
}
