#include "observe/log.h"
#include "ulp/rds/link_state.h"
#include "ulp/rds/session.h"

#include <errno.h>
#include <stdlib.h>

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
		link->ack_due |=
			envelope->flags & ANYV_RDS_ACK_REQUIRED ||
			(link->local && anyv_rds_is_spooled(link->session->station->registry,
							    envelope->destination));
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

/* Linux has had the same limit since 4.11. A peer without it would repeat a message that reset the
 * link, so one that is too long becomes an empty one for nobody. */
static struct anyv_rds_message *start_message(const struct anyv_rds_link *link)
{
	struct anyv_rds_envelope envelope = link->assembly.envelope;

	if (envelope.length > ANYV_RDS_MAX_MESSAGE) {
		anyv_explain("RDS: dropped a message of %u bytes from %s: the limit is %d",
			     envelope.length, anyv_rds_address_text(&link->session->peer).text,
			     ANYV_RDS_MAX_MESSAGE);
		anyv_rds_readdress_to_nobody(&envelope);
	}
	return anyv_rds_message_new(&envelope);
}

static void take_fragment(struct anyv_rds_link *link, struct anyv_buffer *buffer,
			  const struct anyv_rds_envelope *envelope)
{
	uint32_t size = buffer->length - ANYV_RDS_HEADER_SIZE, offset = link->assembly.offset;
	const char *rule = anyv_rds_assemble(&link->assembly, envelope, size);

	if (rule) {
		anyv_rds_link_violated(link, rule);
	} else if (!link->incoming && !(link->incoming = start_message(link))) {
		anyv_rds_link_disown(link, -ENOMEM, false);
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

void anyv_rds_link_received(struct anyv_request *request, const struct ibv_wc *wc)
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
	if (rule || header.ack > session->history->sent) {
		anyv_rds_link_violated(
			link, rule ? rule : "it acknowledged a message that was never sent");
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
	    anyv_rds_link_owes_many(link) || !link->local)
		anyv_rds_defer(&session->flush);
}
