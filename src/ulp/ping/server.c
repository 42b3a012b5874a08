#include "ulp/ping/ping.h"

#include "ulp/tool/tool.h"

#include <stdlib.h>

enum step { AWAITING_SOURCE, READING, AWAITING_SINK, WRITING, SERVING };

struct peer {
	struct anyv_ping_session session;
	enum step step;
	uint8_t private_data;
	uint32_t read_length;
	uint64_t rounds;
	struct anyv_node node;
};

static struct {
	const struct anyv_ping_options *options;
	struct anyv_listener listener;
	struct anyv_list peers;
	bool failed;
} server;

static struct peer *peer_of(struct anyv_ping_session *session)
{
	return ANYV_CONTAINER(session, struct peer, session);
}

static void transfer_done(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct peer *peer = ANYV_CONTAINER(request, struct peer, session.transfer);
	struct anyv_ping_session *session = &peer->session;

	if (!anyv_ping_succeeded(session, wc))
		return;
	if (session->test != ANYV_PING) {
		peer->step = SERVING;
		return;
	}
	if (peer->step == READING && server.options->verbose)
		anyv_ping_print("server ping data: ", session->sink, peer->read_length);
	peer->step = peer->step == READING ? AWAITING_SINK : AWAITING_SOURCE;
	anyv_ping_offer(session, NULL);
}

static void take_source(struct peer *peer)
{
	struct anyv_ping_session *session = &peer->session;

	peer->read_length = session->peer.length;
	if (peer->read_length > session->memory.size &&
	    !anyv_ping_allocate(session, peer->read_length))
		return;
	peer->step = session->test == ANYV_PING ? READING : SERVING;
	if (session->test == ANYV_PING)
		anyv_ping_transfer(session, IBV_WR_RDMA_READ, session->sink, peer->read_length);
	else
		anyv_ping_offer(session, session->sink);
}

static void received(struct anyv_ping_session *session, const uint8_t *message, uint32_t length)
{
	struct peer *peer = peer_of(session);

	if (!anyv_ping_take_offer(session, message, length))
		return;
	if (peer->step == AWAITING_SOURCE) {
		take_source(peer);
	} else if (peer->step == AWAITING_SINK) {
		peer->step = WRITING;
		anyv_ping_transfer(session, IBV_WR_RDMA_WRITE, session->sink,
				   ANYV_MIN(peer->read_length, session->peer.length));
	} else {
		anyv_ping_fail(session,
			       "the peer broke the protocol: it made an offer out of turn");
	}
}

static int prepare(struct anyv_conn *conn, struct rdma_conn_param *param)
{
	struct peer *peer = ANYV_CONTAINER(conn, struct peer, session.conn);

	param->private_data = &peer->private_data;
	param->private_data_len = sizeof(peer->private_data);
	return anyv_ping_prepare(&peer->session);
}

static void closed(struct anyv_conn *conn, int error)
{
	struct peer *peer = ANYV_CONTAINER(conn, struct peer, session.conn);

	if (error)
		anyv_ping_fail(&peer->session, "cannot accept a client: %s", strerror(-error));
	server.failed |= peer->session.failed && !server.options->persistent;
	anyv_ping_free(&peer->session);
	anyv_list_remove(&server.peers, &peer->node);
	free(peer);
}

static bool take_request(struct anyv_listener *listener, const struct rdma_cm_event *request)
{
	static const struct anyv_conn_ops ops = { .prepare = prepare, .closed = closed };
	const struct rdma_conn_param *param = &request->param.conn;
	uint8_t test = param->private_data_len ? *(const uint8_t *)param->private_data : ANYV_PING;
	struct peer *peer = test < ANYV_PING_TESTS ? calloc(1, sizeof(*peer)) : NULL;

	if (!peer)
		return false;
	anyv_ping_init(&peer->session, listener->reactor, server.options, &ops);
	peer->session.test = peer->private_data = test;
	peer->session.received = received;
	peer->session.transfer.done = transfer_done;
	anyv_list_append(&server.peers, &peer->node);
	anyv_conn_accept(&peer->session.conn, request);
	if (!server.options->persistent)
		anyv_listener_close(listener);
	return true;
}

/* Returns whether any client is in the write-latency test. */
static bool echo_writes(void)
{
	bool watching = false;

	anyv_list_for_each (node, &server.peers) {
		struct peer *peer = ANYV_CONTAINER(node, struct peer, node);
		struct anyv_ping_session *session = &peer->session;

		if (session->test != ANYV_PING_WRITE_LATENCY ||
		    session->conn.state == ANYV_CONN_CLOSING)
			continue;
		watching = true;
		if (peer->step == SERVING && anyv_ping_has_round(session, peer->rounds + 1)) {
			peer->step = WRITING;
			anyv_ping_write_round(session, ++peer->rounds);
		}
	}
	return watching;
}

static void stop(void)
{
	anyv_listener_close(&server.listener);
	anyv_list_for_each (node, &server.peers)
		anyv_ping_finish(&ANYV_CONTAINER(node, struct peer, node)->session);
}

int anyv_ping_server(const struct anyv_ping_options *options)
{
	struct anyv_reactor *reactor = anyv_tool_reactor(stop);
	int error;

	server.options = options;
	server.listener = (struct anyv_listener){ .reactor = reactor, .request = take_request };
	error = anyv_listener_open(&server.listener, RDMA_PS_TCP,
				   (const struct sockaddr *)&options->address);
	if (error)
		anyv_tool_log("cannot listen: %s", strerror(-error));
	while (server.listener.id || server.peers.first) {
		if (echo_writes())
			anyv_ping_spin(reactor);
		else
			anyv_reactor_turn(reactor);
	}
	anyv_reactor_destroy(reactor);
	return error || server.failed ? ANYV_TOOL_FAILED : 0;
}
