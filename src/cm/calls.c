/* The program's moves in a connection. */
#include "base/adapter.h"
#include "cm/address.h"
#include "cm/channel.h"
#include "cm/connection.h"
#include "device/allowance.h"
#include "observe/log.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#define MAX_RETRY_COUNT 7
#define PERMISSIVE_LID 0xffff

/* A server such as qperf tells its client the port before it listens, and counts on the time that
 * a request takes through two kernels. So a port that is only bound is given a moment, and so is
 * the one that was reached last, where perftest listens anew. Under --check so is any other, since
 * a server may be waiting for a completion that is then late. */
enum { LISTEN_LOOKS = 100, LISTEN_LOOK_INTERVAL_US = 1000, NOT_LISTENING_YET = 1 };

static bool is_in(const struct anyv_id *id, enum anyv_connection_state state)
{
	return id->connection && id->connection->state == state;
}

static int check_private_size(const char *call, unsigned size, unsigned limit)
{
	if (size > limit)
		return anyv_fail(EINVAL, "%s: private_data_len is %u; this message holds %u bytes",
				 call, size, limit);
	return 0;
}

/* Linux leaves the depths of RDMA_PS_IB for the QP to refuse, since UC has no use for them. */
static int settle_depth(const struct anyv_id *id, const char *field, enum anyv_limit limit,
			uint8_t offered, uint8_t *depth)
{
	const struct ibv_context *context = id->endpoint.rdma.verbs;
	uint8_t most = context ? (uint8_t)anyv_allowed(context, limit) : ANYV_MAX_RD_ATOMIC;

	if (*depth == RDMA_MAX_INIT_DEPTH)
		*depth = ANYV_MIN(offered, most);
	if (*depth <= most || !anyv_cm_is_stream_space(id->endpoint.rdma.ps))
		return 0;
	return anyv_fail(EINVAL, "%s: %s is %u; %s%s allows 0..%u (%s)",
			 id->passive ? "rdma_accept" : "rdma_connect", field, *depth,
			 anyv_adapter_name() ? "adapter " : "the device", anyv_settings()->adapter,
			 most, anyv_limit_table[limit].name);
}

static int settle(struct anyv_id *id, const struct rdma_conn_param *given,
		  struct rdma_conn_param *param)
{
	static const struct rdma_conn_param defaults = { .responder_resources = RDMA_MAX_RESP_RES,
							 .initiator_depth = RDMA_MAX_INIT_DEPTH,
							 .retry_count = MAX_RETRY_COUNT,
							 .rnr_retry_count = MAX_RETRY_COUNT };
	const struct anyv_connection *request = id->connection;
	const struct ibv_qp *qp = id->endpoint.rdma.qp;
	int error;

	*param = given ? *given : defaults;
	if (qp) {
		param->qp_num = qp->qp_num;
		param->srq = qp->srq != NULL;
	}
	if (!param->private_data)
		param->private_data_len = 0;
	param->retry_count = ANYV_MIN(param->retry_count, MAX_RETRY_COUNT);
	param->rnr_retry_count = ANYV_MIN(param->rnr_retry_count, MAX_RETRY_COUNT);
	error = settle_depth(id, "responder_resources", ANYV_LIMIT_RD_ATOM,
			     request ? request->responder_resources : UINT8_MAX,
			     &param->responder_resources);
	return error ? error
		     : settle_depth(id, "initiator_depth", ANYV_LIMIT_INIT_RD_ATOM,
				    request ? request->initiator_depth : UINT8_MAX,
				    &param->initiator_depth);
}

int anyv_cm_settle(struct rdma_cm_id *rdma, const struct rdma_conn_param *given,
		   struct rdma_conn_param *settled)
{
	int error = anyv_id_enter(rdma);

	return anyv_id_leave(error ? error : settle(anyv_id_of(rdma), given, settled));
}

/* What a REQ and a REP both say of the sender's QP. */
static void describe_qp(struct anyv_connection *connection, const struct rdma_conn_param *param,
			struct anyv_cm_message *message)
{
	connection->local_qpn = param->qp_num & 0xffffff;
	connection->responder_resources = param->responder_resources;
	connection->initiator_depth = param->initiator_depth;
	message->guid = connection->local_guid;
	message->qpn = connection->local_qpn;
	message->psn = connection->receive_psn;
	message->responder_resources = param->responder_resources;
	message->initiator_depth = param->initiator_depth;
	message->flow_control = param->flow_control & 1;
	message->rnr_retry_count = param->rnr_retry_count;
	message->srq = param->srq != 0;
	message->ece_options = connection->id->endpoint.local_ece.options;
}

static void describe_request(struct anyv_id *id, const struct rdma_conn_param *param,
			     struct anyv_cm_message *message)
{
	const struct anyv_path *path = &id->route.path;

	describe_qp(id->connection, param, message);
	id->connection->retry_count = param->retry_count;
	message->ece_vendor = id->endpoint.local_ece.vendor_id;
	message->retry_count = param->retry_count;
	message->transport = id->qp_type == IBV_QPT_UC ? ANYV_CM_UC : ANYV_CM_RC;
	if (id->qp_type == IBV_QPT_XRC_SEND) {
		message->transport = ANYV_CM_EXTENDED;
		message->extended_transport = ANYV_CM_EXTENDED_XRC;
		message->responder_resources = message->srq = 0;
		message->retry_count = message->rnr_retry_count = 0;
	}
	message->local_cm_timeout = ANYV_CM_RESPONSE_TIMEOUT;
	message->remote_cm_timeout = ANYV_CM_RESPONSE_TIMEOUT;
	message->cm_retries = ANYV_CM_RETRIES;
	message->ack_timeout = anyv_cm_ack_timeout(id->connection->ack_timeout, ANYV_CM_ACK_DELAY);
	message->mtu = id->route.mtu;
	message->rate = id->route.rate;
	message->local_gid = path->sgid;
	message->remote_gid = path->dgid;
	message->local_lid = path->slid ? path->slid : PERMISSIVE_LID;
	message->remote_lid = path->slid ? path->dlid : PERMISSIVE_LID;
	message->flow_label = path->flow_label;
	message->traffic_class = path->traffic_class;
	message->hop_limit = path->hop_limit;
	message->sl = path->sl;
	message->subnet_local = path->hop_limit <= 1;
}

/* Answers for a namespace of the fabric in which nothing listens on the port. */
static int refuse_locally(struct anyv_id *id, const struct anyv_port *wanted)
{
	bool datagram = id->qp_type == IBV_QPT_UD;
	struct anyv_cm_event event = {
		.rdma = { .event = datagram ? RDMA_CM_EVENT_UNREACHABLE : RDMA_CM_EVENT_REJECTED,
			  .status = datagram ? ANYV_CM_SIDR_UNSUPPORTED
					     : ANYV_CM_REJ_INVALID_SERVICE },
	};

	anyv_detail("rdma_connect: nothing in this fabric listens on %s port %u",
		    anyv_gid_text(&wanted->address).text, wanted->number);
	id->state = ANYV_ID_USED;
	return anyv_event_channel_post(
		id, &event, anyv_cm_private_size(datagram ? ANYV_CM_SIDR_REP : ANYV_CM_REJ));
}

static bool may_listen_soon(const struct anyv_id *id, const struct anyv_port *wanted)
{
	return anyv_settings()->check || anyv_port_is_bound(id->peer_netns, wanted) ||
	       wanted->number == anyv_process.cm->last_reached;
}

static int send_request(struct anyv_id *id, const struct rdma_conn_param *param, bool patient)
{
	const struct rdma_addr *addresses = &id->endpoint.rdma.route.addr;
	struct anyv_cm_message message = { .kind = id->qp_type == IBV_QPT_UD ? ANYV_CM_SIDR_REQ
									     : ANYV_CM_REQ,
					   .pkey = id->route.pkey };
	uint8_t header_size = anyv_cm_header_size(id->endpoint.rdma.ps);
	struct anyv_port wanted = { .space = id->port.space };
	anyv_member peer = ANYV_WIRE;
	struct anyv_cm_ip_header ip;
	int error;

	if (id->state != ANYV_ID_ROUTE_RESOLVED)
		return anyv_id_wrong_state(id, "rdma_connect");
	if (id->qp_type == IBV_QPT_XRC_RECV)
		return anyv_fail(EINVAL, "rdma_connect: an XRC receive QP can only accept");
	error = check_private_size("rdma_connect", param->private_data_len,
				   anyv_cm_private_size(message.kind) - header_size);
	if (!error)
		error = anyv_address_read(&addresses->src_addr, &ip.source, &ip.source_port);
	if (!error)
		error = anyv_address_read(&addresses->dst_addr, &wanted.address, &wanted.number);
	if (error)
		return error;
	if (!id->peer_on_wire) {
		peer = anyv_port_listener(id->peer_netns, &wanted);
		if (!peer && patient && may_listen_soon(id, &wanted))
			return NOT_LISTENING_YET;
		anyv_process.cm->last_reached = peer ? wanted.number : 0;
		if (!peer)
			return refuse_locally(id, &wanted);
	}
	if (!anyv_connection_create(id, peer))
		return -ENOMEM;
	message.service = (uint64_t)id->endpoint.rdma.ps << 16 | wanted.number;
	ip.destination = wanted.address;
	if (param->private_data_len)
		memcpy(message.private_data + header_size, param->private_data,
		       param->private_data_len);
	anyv_cm_write_addresses(&ip, &message);
	if (message.kind == ANYV_CM_REQ)
		describe_request(id, param, &message);
	error = anyv_connection_ask(id->connection, &message, ANYV_REQ_SENT);
	if (!error) {
		id->state = ANYV_ID_USED;
		return 0;
	}
	anyv_connection_free(id->connection);
	return error == -EHOSTUNREACH && peer != ANYV_WIRE ? refuse_locally(id, &wanted) : error;
}

int anyv_cm_connect(struct rdma_cm_id *rdma, const struct rdma_conn_param *settled)
{
	for (unsigned looks = 1;; looks++) {
		int result = anyv_id_enter(rdma);

		if (!result)
			result = send_request(anyv_id_of(rdma), settled, looks < LISTEN_LOOKS);
		if (anyv_id_leave(result) != NOT_LISTENING_YET)
			return result;
		usleep(LISTEN_LOOK_INTERVAL_US);
	}
}

static bool can_reject(const struct anyv_id *id)
{
	return id->connection && id->connection->state < ANYV_ESTABLISHED &&
	       (id->passive || !id->connection->datagram);
}

/* On Linux an answer that fails is a rejection, so the program has no second try. */
static int reject_on_error(struct anyv_id *id, int error)
{
	if (error && can_reject(id))
		anyv_connection_reject(id->connection, ANYV_CM_REJ_CONSUMER, NULL, 0);
	return error;
}

static int send_reply(struct anyv_id *id, const struct rdma_conn_param *param)
{
	struct anyv_cm_message message = { .kind = id->qp_type == IBV_QPT_UD ? ANYV_CM_SIDR_REP
									     : ANYV_CM_REP,
					   .ack_delay = ANYV_CM_ACK_DELAY,
					   .ece_vendor = id->endpoint.remote_ece.vendor_id };
	int error = is_in(id, ANYV_REQ_RECEIVED)
			    ? check_private_size("rdma_accept", param->private_data_len,
						 anyv_cm_private_size(message.kind))
			    : anyv_id_wrong_state(id, "rdma_accept");

	if (error)
		return reject_on_error(id, error);
	id->accepted = true;
	message.mtu = id->connection->peer == ANYV_WIRE ? 0 : id->route.mtu;
	describe_qp(id->connection, param, &message);
	if (param->private_data_len)
		memcpy(message.private_data, param->private_data, param->private_data_len);
	if (id->connection->datagram) {
		message.qkey = RDMA_UDP_QKEY;
		anyv_connection_conclude(id->connection, &message);
		return 0;
	}
	if (id->qp_type == IBV_QPT_XRC_RECV) {
		message.eecn = message.qpn;
		message.qpn = 0;
		message.initiator_depth = message.flow_control = 0;
		message.srq = 1;
	}
	(void)anyv_connection_ask(id->connection, &message, ANYV_REP_SENT);
	return 0;
}

int anyv_cm_accept(struct rdma_cm_id *rdma, const struct rdma_conn_param *settled)
{
	int error = anyv_id_enter(rdma);

	return anyv_id_leave(error ? error : send_reply(anyv_id_of(rdma), settled));
}

static int reject(struct anyv_id *id, enum anyv_cm_reason reason, const void *data, uint8_t size)
{
	int error;

	if (!can_reject(id))
		return anyv_id_wrong_state(id, "rdma_reject");
	error = check_private_size(
		"rdma_reject", size,
		anyv_cm_private_size(id->connection->datagram ? ANYV_CM_SIDR_REP : ANYV_CM_REJ));
	if (!error)
		anyv_connection_reject(id->connection, reason, data, size);
	return error;
}

int anyv_cm_reject(struct rdma_cm_id *rdma, bool for_ece, const void *data, uint8_t size)
{
	enum anyv_cm_reason reason = for_ece ? ANYV_CM_REJ_VENDOR_OPTION : ANYV_CM_REJ_CONSUMER;
	int error = anyv_id_enter(rdma);

	return anyv_id_leave(error ? error
				   : reject(anyv_id_of(rdma), reason, data, data ? size : 0));
}

static int establish(struct anyv_id *id)
{
	struct anyv_cm_message message = { .kind = ANYV_CM_RTU };

	if (!is_in(id, ANYV_REP_RECEIVED))
		return reject_on_error(id, anyv_id_wrong_state(id, "rdma_establish"));
	(void)anyv_connection_send(id->connection, &message);
	anyv_connection_enter(id->connection, ANYV_ESTABLISHED);
	return 0;
}

int anyv_cm_establish(struct rdma_cm_id *rdma)
{
	int error = anyv_id_enter(rdma);

	return anyv_id_leave(error ? error : establish(anyv_id_of(rdma)));
}

/* Data that has arrived proves as much as the RTU, which may be lost. */
static int notify(struct anyv_id *id, enum ibv_event_type event)
{
	if (event != IBV_EVENT_COMM_EST)
		return anyv_fail(EINVAL, "rdma_notify: event is %d; it must be IBV_EVENT_COMM_EST",
				 event);
	if (is_in(id, ANYV_ESTABLISHED))
		return anyv_refuse(EISCONN, "rdma_notify: the id is connected already");
	if (!is_in(id, ANYV_REP_SENT))
		return anyv_id_wrong_state(id, "rdma_notify");
	anyv_connection_enter(id->connection, ANYV_ESTABLISHED);
	return anyv_event_channel_report(id, RDMA_CM_EVENT_ESTABLISHED, 0);
}

int anyv_cm_notify(struct rdma_cm_id *rdma, enum ibv_event_type event)
{
	int error = anyv_id_enter(rdma);

	return anyv_id_leave(error ? error : notify(anyv_id_of(rdma), event));
}

/* Programs call this on every path out, so an id with nothing left to end succeeds. */
static int disconnect(struct anyv_id *id)
{
	if (id->state != ANYV_ID_USED && id->state != ANYV_ID_LISTENING)
		return anyv_refuse(EINVAL, "rdma_disconnect: the id has never been connected");
	if (id->connection)
		anyv_connection_disconnect(id->connection);
	/* Each state that runs a timer ends in an event, but the time-wait of a rejection. */
	if (id->connection && id->connection->timer.deadline &&
	    (!is_in(id, ANYV_TIME_WAIT) || id->connection->disconnected))
		return 1;
	return id->queued.first != NULL;
}

int anyv_cm_disconnect(struct rdma_cm_id *rdma)
{
	int error = anyv_id_enter(rdma);

	return anyv_id_leave(error ? error : disconnect(anyv_id_of(rdma)));
}
