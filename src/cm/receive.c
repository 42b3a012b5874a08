#include "cm/receive.h"

#include "cm/channel.h"
#include "cm/route.h"
#include "link/roce/counters.h"
#include "observe/log.h"

#include <errno.h>
#include <string.h>

void anyv_arrival_answer(const struct anyv_mad_arrival *arrival, struct anyv_cm_message *answer)
{
	struct anyv_path back = anyv_path_reversed(arrival->path);
	uint8_t mad[ANYV_MAD_SIZE];

	back.hop_limit = ANYV_CM_HOP_LIMIT;
	answer->transaction = arrival->message.transaction;
	answer->local_id = arrival->message.remote_id;
	answer->remote_id = arrival->message.local_id;
	answer->service = arrival->message.service;
	anyv_cm_encode(answer, mad);
	(void)anyv_gsi_send(arrival->from, &back, mad);
}

bool anyv_arrival_forward(const struct anyv_mad_arrival *arrival, anyv_member to)
{
	struct anyv_cm_message marked = arrival->message;
	uint8_t mad[ANYV_MAD_SIZE];

	if (arrival->from != ANYV_WIRE || marked.forwarded || !to || to == anyv_member_self())
		return false;
	marked.forwarded = 1;
	anyv_cm_encode(&marked, mad);
	return anyv_gsi_forward(to, arrival->path, mad) != -EHOSTUNREACH;
}

bool anyv_arrival_is_stale(const struct anyv_mad_arrival *arrival, uint64_t qpn)
{
	struct anyv_connection *old =
		anyv_connection_find(ANYV_BY_REMOTE_QP, qpn, arrival->from, arrival->path);

	if (!old || old->remote_guid != arrival->message.guid)
		return false;
	anyv_explain(
		"RDMA CM: %s offers QP %#x, which is still connected; the new connection is rejected, and the old one ends if it was established",
		anyv_gid_text(&arrival->path->sgid).text, old->remote_qpn);
	anyv_connection_disconnect(old);
	return true;
}

void anyv_arrival_learn_peer(const struct anyv_mad_arrival *arrival, uint64_t qpn,
			     struct anyv_connection *connection, struct anyv_cm_event *event)
{
	const struct anyv_cm_message *message = &arrival->message;

	connection->remote_guid = message->guid;
	connection->remote_qpn = (uint32_t)qpn;
	connection->send_psn = (uint32_t)message->psn;
	/* The reads that the peer initiates are those that we respond to. */
	connection->responder_resources = (uint8_t)message->initiator_depth;
	connection->initiator_depth = (uint8_t)message->responder_resources;
	connection->rnr_retry_count = (uint8_t)message->rnr_retry_count;
	anyv_connection_index(connection, ANYV_BY_REMOTE_QP);
	event->rdma.param.conn = (struct rdma_conn_param){
		.responder_resources = connection->responder_resources,
		.initiator_depth = connection->initiator_depth,
		.flow_control = (uint8_t)message->flow_control,
		.retry_count = (uint8_t)message->retry_count,
		.rnr_retry_count = connection->rnr_retry_count,
		.srq = (uint8_t)message->srq,
		.qp_num = connection->remote_qpn,
	};
	event->ece.vendor_id = (uint32_t)message->ece_vendor;
	event->ece.options = (uint32_t)message->ece_options;
}

static void on_first_rep(struct anyv_connection *connection, const struct anyv_mad_arrival *arrival)
{
	const struct anyv_cm_message *rep = &arrival->message;
	struct anyv_cm_event event = { .rdma.event = RDMA_CM_EVENT_CONNECT_RESPONSE };
	uint64_t qpn = connection->id->qp_type == IBV_QPT_XRC_SEND ? rep->eecn : rep->qpn;

	connection->remote_id = (uint32_t)rep->local_id;
	anyv_connection_enter(connection, ANYV_REP_RECEIVED);
	if (anyv_arrival_is_stale(arrival, qpn)) {
		anyv_connection_reject(connection, ANYV_CM_REJ_STALE, NULL, 0);
		anyv_connection_report(connection, RDMA_CM_EVENT_REJECTED, ANYV_CM_REJ_STALE, NULL);
		return;
	}
	anyv_arrival_learn_peer(arrival, qpn, connection, &event);
	connection->ack_timeout = anyv_cm_ack_timeout(connection->ack_timeout, rep->ack_delay);
	memcpy(event.private_data, rep->private_data, sizeof(event.private_data));
	(void)anyv_event_channel_post(connection->id, &event, anyv_cm_private_size(ANYV_CM_REP));
}

static void on_rep(struct anyv_connection *connection, const struct anyv_mad_arrival *arrival)
{
	struct anyv_cm_message mra = { .kind = ANYV_CM_MRA,
				       .subject = ANYV_CM_ABOUT_REP,
				       .service_timeout = ANYV_CM_SERVICE_TIMEOUT };
	struct anyv_cm_message rtu = { .kind = ANYV_CM_RTU };

	if (connection->passive)
		return;
	if (connection->state == ANYV_REQ_SENT)
		on_first_rep(connection, arrival);
	else if (connection->state == ANYV_REP_RECEIVED)
		(void)anyv_connection_send(connection, &mra);
	else if (connection->state == ANYV_ESTABLISHED)
		(void)anyv_connection_send(connection, &rtu);
	else if (connection->concluded)
		anyv_connection_repeat(connection);
}

static void on_sidr_rep(struct anyv_connection *connection, const struct anyv_cm_message *rep)
{
	struct anyv_cm_event event = { .rdma.event = RDMA_CM_EVENT_ESTABLISHED };

	if (connection->state != ANYV_REQ_SENT)
		return;
	anyv_connection_enter(connection, ANYV_TIME_WAIT);
	if (rep->reason != ANYV_CM_SIDR_OK) {
		anyv_connection_report(connection, RDMA_CM_EVENT_UNREACHABLE, (int)rep->reason,
				       rep);
		return;
	}
	if (rep->qkey != RDMA_UDP_QKEY) {
		anyv_explain("RDMA CM: the peer's Q_Key is %#x; this port space uses %#x",
			     (unsigned)rep->qkey, RDMA_UDP_QKEY);
		anyv_connection_report(connection, RDMA_CM_EVENT_ADDR_ERROR, -EINVAL, rep);
		return;
	}
	anyv_route_ah_attr(connection->id, &event.rdma.param.ud.ah_attr);
	event.rdma.param.ud.qp_num = (uint32_t)rep->qpn;
	event.rdma.param.ud.qkey = RDMA_UDP_QKEY;
	memcpy(event.private_data, rep->private_data, sizeof(event.private_data));
	(void)anyv_event_channel_post(connection->id, &event,
				      anyv_cm_private_size(ANYV_CM_SIDR_REP));
}

static void on_mra(struct anyv_connection *connection, const struct anyv_cm_message *mra)
{
	if ((connection->state == ANYV_REQ_SENT && mra->subject == ANYV_CM_ABOUT_REQ) ||
	    (connection->state == ANYV_REP_SENT && mra->subject == ANYV_CM_ABOUT_REP))
		anyv_connection_be_patient(connection, mra->service_timeout);
}

static void on_rej(struct anyv_connection *connection, const struct anyv_cm_message *rej)
{
	if (connection->state > ANYV_DREQ_SENT)
		return;
	anyv_detail("RDMA CM: %s rejected the connection with reason %u",
		    anyv_gid_text(&connection->path.dgid).text, (unsigned)rej->reason);
	anyv_connection_enter(connection, ANYV_TIME_WAIT);
	anyv_connection_report(connection, RDMA_CM_EVENT_REJECTED, (int)rej->reason, rej);
}

static void on_rtu(struct anyv_connection *connection)
{
	if (connection->state != ANYV_REP_SENT)
		return;
	anyv_connection_enter(connection, ANYV_ESTABLISHED);
	anyv_connection_report(connection, RDMA_CM_EVENT_ESTABLISHED, 0, NULL);
}

static void on_dreq(struct anyv_connection *connection, const struct anyv_mad_arrival *arrival)
{
	struct anyv_cm_message drep = { .kind = ANYV_CM_DREP };

	if (connection->state == ANYV_TIME_WAIT) {
		anyv_arrival_answer(arrival, &drep);
		return;
	}
	/* As on Linux, one that crosses ours also waits for the program to disconnect again. */
	if (arrival->message.qpn != connection->local_qpn ||
	    (connection->state != ANYV_REP_SENT && connection->state != ANYV_ESTABLISHED &&
	     connection->state != ANYV_DREQ_SENT))
		return;
	connection->transaction = arrival->message.transaction;
	anyv_connection_enter(connection, ANYV_DREQ_RECEIVED);
	if (connection->id)
		anyv_connection_report(connection, RDMA_CM_EVENT_DISCONNECTED, 0, NULL);
	else
		anyv_connection_disconnect(connection); /* no program is left to answer */
}

static void on_drep(struct anyv_connection *connection)
{
	if (connection->state != ANYV_DREQ_SENT && connection->state != ANYV_DREQ_RECEIVED)
		return;
	anyv_connection_enter(connection, ANYV_TIME_WAIT);
	anyv_connection_report(connection, RDMA_CM_EVENT_DISCONNECTED, 0, NULL);
}

/* A requester that gives up before any answer knows only its own id. */
static bool is_withdrawal(const struct anyv_cm_message *message)
{
	return message->kind == ANYV_CM_REJ && !message->remote_id &&
	       message->reason == ANYV_CM_REJ_TIMEOUT;
}

static struct anyv_connection *connection_for(const struct anyv_mad_arrival *arrival)
{
	const struct anyv_cm_message *message = &arrival->message;
	bool withdrawal = is_withdrawal(message);
	struct anyv_connection *connection = anyv_connection_find(
		withdrawal ? ANYV_BY_REMOTE_ID : ANYV_BY_LOCAL_ID,
		withdrawal ? message->local_id : message->remote_id, arrival->from, arrival->path);

	if (!connection || connection->datagram != (message->kind == ANYV_CM_SIDR_REP))
		return NULL;
	if (connection->state != ANYV_REQ_SENT && connection->remote_id != message->local_id)
		return NULL;
	return connection;
}

/* The connection is another member's, or it is forgotten, or its process has died. */
static void on_stranger(const struct anyv_mad_arrival *arrival)
{
	const struct anyv_cm_message *message = &arrival->message;
	struct anyv_cm_message drep = { .kind = ANYV_CM_DREP };
	struct anyv_cm_message rej = { .kind = ANYV_CM_REJ,
				       .subject = ANYV_CM_ABOUT_REP,
				       .reason = ANYV_CM_REJ_INVALID_COMM_ID };

	if (is_withdrawal(message)) {
		for (unsigned slot = 0; arrival->from == ANYV_WIRE && slot < ANYV_SLOTS; slot++) {
			anyv_member member = anyv_member_at(slot);

			if (member && anyv_port_wire_listener(member))
				anyv_arrival_forward(arrival, member);
		}
		return;
	}
	if (anyv_arrival_forward(arrival, anyv_member_at(anyv_cm_id_slot(message->remote_id))))
		return;
	if (message->kind == ANYV_CM_DREQ)
		anyv_arrival_answer(arrival, &drep);
	else if (message->kind == ANYV_CM_REP)
		anyv_arrival_answer(arrival, &rej);
}

void anyv_cm_mad_received(anyv_member from, const struct anyv_path *path,
			  const uint8_t mad[ANYV_MAD_SIZE])
{
	struct anyv_mad_arrival arrival = { .from = from, .path = path };
	const struct anyv_cm_message *message = &arrival.message;
	struct anyv_connection *connection;

	if (!anyv_cm_decode(mad, &arrival.message) || anyv_gid_is_multicast(&path->dgid) ||
	    anyv_gid_is_multicast(&path->sgid)) {
		anyv_wire_drop(ANYV_WIRE_MALFORMED, &path->sgid,
			       "it is for QP1, but no unicast CM message");
		return;
	}
	if (message->kind == ANYV_CM_REQ || message->kind == ANYV_CM_SIDR_REQ) {
		anyv_arrival_request(&arrival);
		return;
	}
	connection = connection_for(&arrival);
	if (!connection) {
		on_stranger(&arrival);
		return;
	}
	if (from != ANYV_WIRE && connection->state == ANYV_REQ_SENT &&
	    (message->kind == ANYV_CM_REP || message->kind == ANYV_CM_SIDR_REP))
		anyv_route_follow_answer(connection->id, path, (uint8_t)message->mtu);
	switch (message->kind) {
	case ANYV_CM_MRA:
		on_mra(connection, message);
		break;
	case ANYV_CM_REJ:
		on_rej(connection, message);
		break;
	case ANYV_CM_REP:
		on_rep(connection, &arrival);
		break;
	case ANYV_CM_RTU:
		on_rtu(connection);
		break;
	case ANYV_CM_DREQ:
		on_dreq(connection, &arrival);
		break;
	case ANYV_CM_DREP:
		on_drep(connection);
		break;
	default:
		on_sidr_rep(connection, message);
	}
}
