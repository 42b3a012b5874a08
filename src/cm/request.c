/* Incoming requests: finds the listener, checks the request, and makes the new id. */
#include "cm/address.h"
#include "cm/channel.h"
#include "cm/receive.h"
#include "cm/route.h"
#include "link/roce/counters.h"
#include "observe/log.h"

#include <stdlib.h>
#include <string.h>

/* However hasty a requester claims to be, the reply is not repeated faster than this. */
#define MIN_RESPONSE_TIME (16 * ANYV_MS)
/* Linux asks for this one, 4.3 s. A stranger could otherwise ask to be waited on for hours. */
#define LONGEST_TIMEOUT 20

static void refuse(const struct anyv_mad_arrival *arrival, enum anyv_cm_reason reason,
		   const char *why)
{
	struct anyv_cm_message answer = { .kind = ANYV_CM_REJ, .reason = reason };

	anyv_detail("RDMA CM: rejected a request from %s for service %#llx: %s",
		    anyv_gid_text(&arrival->path->sgid).text,
		    (unsigned long long)arrival->message.service, why);
	if (arrival->message.kind == ANYV_CM_SIDR_REQ) {
		answer.kind = ANYV_CM_SIDR_REP;
		answer.reason = reason == ANYV_CM_REJ_CONSUMER ? ANYV_CM_SIDR_REJECTED
							       : ANYV_CM_SIDR_UNSUPPORTED;
	}
	anyv_arrival_answer(arrival, &answer);
}

static void on_duplicate(struct anyv_connection *connection, const struct anyv_mad_arrival *arrival)
{
	struct anyv_cm_message mra = { .kind = ANYV_CM_MRA,
				       .subject = ANYV_CM_ABOUT_REQ,
				       .service_timeout = ANYV_CM_SERVICE_TIMEOUT };

	if (connection->state == ANYV_REQ_RECEIVED && !connection->datagram)
		(void)anyv_connection_send(connection, &mra);
	else if (connection->state == ANYV_REP_SENT || connection->concluded)
		anyv_connection_repeat(connection);
	else if (connection->state == ANYV_TIME_WAIT)
		refuse(arrival, ANYV_CM_REJ_STALE, "that connection is over");
}

/* The type of the QP that can answer, or 0. */
static enum ibv_qp_type answering_type(const struct anyv_cm_message *request)
{
	if (request->kind == ANYV_CM_SIDR_REQ)
		return IBV_QPT_UD;
	if (request->transport == ANYV_CM_RC)
		return IBV_QPT_RC;
	if (request->transport == ANYV_CM_UC)
		return IBV_QPT_UC;
	if (request->transport == ANYV_CM_EXTENDED &&
	    request->extended_transport == ANYV_CM_EXTENDED_XRC)
		return IBV_QPT_XRC_RECV;
	return 0;
}

/* Otherwise a stranger could reach a listener on loopback, or aim our QP at a third party. */
static bool matches_its_packet(const struct anyv_mad_arrival *arrival,
			       const struct anyv_cm_ip_header *ip)
{
	const struct anyv_cm_message *request = &arrival->message;
	const struct anyv_path *path = arrival->path;

	return anyv_gid_equal(&ip->source, &path->sgid) &&
	       anyv_gid_equal(&ip->destination, &path->dgid) &&
	       (request->kind != ANYV_CM_REQ ||
		(anyv_gid_equal(&request->local_gid, &path->sgid) &&
		 anyv_gid_equal(&request->remote_gid, &path->dgid)));
}

/* Rejects a request that the listener or its device cannot serve. */
static bool admit(const struct anyv_mad_arrival *arrival, const struct anyv_id *listener,
		  const struct anyv_identity *identity)
{
	const struct anyv_cm_message *request = &arrival->message;
	bool connected = request->kind == ANYV_CM_REQ;

	if (arrival->from != ANYV_WIRE && !arrival->path->slid != !identity->lid) {
		anyv_explain(
			"RDMA CM: this port is %s, and a client's is not; give both ends one --link-layer",
			identity->lid ? "InfiniBand" : "RoCE");
		refuse(arrival, ANYV_CM_REJ_INVALID_GID, "it has another link layer");
	} else if (answering_type(request) != listener->qp_type) {
		refuse(arrival, ANYV_CM_REJ_CONSUMER, "the listener has another QP type");
	} else if (anyv_pkey_index(identity, (uint16_t)request->pkey) < 0) {
		refuse(arrival, ANYV_CM_REJ_INVALID_SERVICE,
		       "its P_Key is not in the port's table");
	} else if (connected && (request->mtu < IBV_MTU_256 || request->mtu > IBV_MTU_4096)) {
		refuse(arrival, ANYV_CM_REJ_INVALID_MTU, "its path MTU is no MTU");
	} else if (arrival->from == ANYV_WIRE && request->mtu > identity->active_mtu) {
		anyv_explain(
			"RDMA CM: %s asks for path MTU %u, but the --net interface carries only %u; give both interfaces one MTU",
			anyv_gid_text(&arrival->path->sgid).text, 128U << request->mtu,
			128U << identity->active_mtu);
		refuse(arrival, ANYV_CM_REJ_INVALID_MTU, "its path MTU is too large");
	} else if (!connected && !listener->room) {
		refuse(arrival, ANYV_CM_REJ_CONSUMER, "the listener's backlog is full");
	} else if (connected && anyv_arrival_is_stale(arrival, request->qpn)) {
		refuse(arrival, ANYV_CM_REJ_STALE, "its QP is still connected");
	} else {
		return true;
	}
	return false;
}

static void take_route(struct anyv_id *id, const struct anyv_mad_arrival *arrival,
		       const struct anyv_cm_ip_header *ip, const struct anyv_phys_port *port)
{
	const struct anyv_cm_message *request = &arrival->message;
	sa_family_t family = anyv_gid_is_ipv4(&ip->source) ? AF_INET : AF_INET6;
	struct anyv_id_route *route = &id->route;

	id->port.number = (uint16_t)request->service;
	anyv_route_set_source(id, port, &ip->destination, family);
	anyv_address_write(&ip->source, ip->source_port, family, &ip->destination,
			   &id->endpoint.rdma.route.addr.dst_storage);
	anyv_route_aim(id, &arrival->path->sgid, arrival->path->slid);
	route->pkey = (uint16_t)request->pkey;
	if (request->kind != ANYV_CM_REQ)
		return;
	route->mtu = (uint8_t)ANYV_MIN(request->mtu, route->mtu);
	route->rate = (uint8_t)request->rate;
	route->packet_life = (uint8_t)(request->ack_timeout ? request->ack_timeout - 1 : 0);
	route->path.flow_label = (uint32_t)request->flow_label;
	route->path.traffic_class = (uint8_t)request->traffic_class;
	route->path.sl = (uint8_t)request->sl;
	if (request->hop_limit > 1) {
		route->path.hop_limit = (uint8_t)request->hop_limit;
		route->path.global = true;
	}
	anyv_route_publish(id);
}

/* False if memory is short. */
static bool announce(struct anyv_id *id, const struct anyv_mad_arrival *arrival)
{
	const struct anyv_cm_message *request = &arrival->message;
	struct anyv_connection *connection = anyv_connection_create(id, arrival->from);
	struct anyv_cm_event event = { .rdma.event = RDMA_CM_EVENT_CONNECT_REQUEST };
	uint8_t header_size = anyv_cm_header_size(id->endpoint.rdma.ps);
	uint8_t private_size = anyv_cm_private_size(request->kind) - header_size;

	if (!connection)
		return false;
	connection->passive = true;
	connection->remote_id = (uint32_t)request->local_id;
	connection->transaction = connection->request_transaction = request->transaction;
	connection->service = request->service;
	anyv_connection_index(connection, ANYV_BY_REMOTE_ID);
	anyv_connection_enter(connection, ANYV_REQ_RECEIVED);
	if (!connection->datagram) {
		anyv_arrival_learn_peer(arrival, request->qpn, connection, &event);
		id->endpoint.remote_ece = event.ece;
		connection->retry_count = (uint8_t)request->retry_count;
		connection->max_retries = (uint8_t)request->cm_retries;
		connection->response_time = ANYV_MAX(
			anyv_cm_duration(ANYV_MIN(request->local_cm_timeout, LONGEST_TIMEOUT)),
			MIN_RESPONSE_TIME);
	}
	memcpy(event.private_data, request->private_data + header_size, private_size);
	return anyv_event_channel_post(id, &event, private_size) == 0;
}

void anyv_arrival_request(const struct anyv_mad_arrival *arrival)
{
	const struct anyv_cm_message *request = &arrival->message;
	struct anyv_connection *known = anyv_connection_find(ANYV_BY_REMOTE_ID, request->local_id,
							     arrival->from, arrival->path);
	struct anyv_cm_ip_header ip;
	struct anyv_port wanted;
	struct anyv_id *listener;
	struct anyv_id *id;
	const struct anyv_phys_port *port;

	/* The peer has forgotten the connection, and drawn its number again. */
	if (known && known->state == ANYV_TIME_WAIT &&
	    known->request_transaction != request->transaction) {
		anyv_connection_unindex(known, ANYV_BY_REMOTE_ID);
	} else if (known) {
		on_duplicate(known, arrival);
		return;
	}
	if (!anyv_service_port(request->service, &wanted) ||
	    !anyv_cm_read_addresses(request, &ip)) {
		refuse(arrival, ANYV_CM_REJ_INVALID_SERVICE, "it is not an IP service");
		return;
	}
	if (arrival->from == ANYV_WIRE && !matches_its_packet(arrival, &ip)) {
		refuse(arrival, ANYV_CM_REJ_INVALID_GID,
		       "its addresses are not those of its packet");
		return;
	}
	wanted.address = ip.destination;
	wanted.flags = arrival->from == ANYV_WIRE ? ANYV_PORT_WIRE : 0;
	listener = anyv_id_find_listener(&wanted);
	if (!listener &&
	    anyv_arrival_forward(
		    arrival, anyv_port_listener(anyv_member_netns(anyv_member_self()), &wanted)))
		return;
	port = listener ? anyv_address_port(&ip.destination) : NULL;
	if (!port || anyv_phys_port_is_dead(port)) {
		refuse(arrival, ANYV_CM_REJ_INVALID_SERVICE, "nothing listens there");
		return;
	}
	if (!admit(arrival, listener, &port->identity))
		return;
	id = anyv_id_add_request(listener);
	if (!id) {
		if (arrival->from == ANYV_WIRE)
			anyv_wire_drop(ANYV_WIRE_UNSERVED, &arrival->path->sgid,
				       "the listener's backlog is full");
		else
			anyv_detail(
				"RDMA CM: the backlog of port %u is full; the requester will try again",
				wanted.number);
		return;
	}
	take_route(id, arrival, &ip, port);
	if (!announce(id, arrival)) {
		anyv_id_close(id);
		free(id);
	}
}
