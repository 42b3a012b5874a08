/* An SVCXPRT. One handle and one descriptor, the reactor's, stand for the listener and all its
 * connections; as on UDP, the handle describes the call that is being served. */
#include "base/timer.h"
#include "ulp/rpcrdma/tirpc.h"

#include <rpc/svc_auth.h>
#include <rpc/svc_mt.h>
#include <stdlib.h>

enum {
	CREDITS = 8,
	TURNS = 64, /* before svc_run() gets back to its other transports */
	FAREWELL_SECONDS = 5,
};

struct server {
	SVCXPRT handle;
	SVCXPRT_EXT extension;
	struct anyv_listener listener;
	struct sockaddr_in6 address;
	uint32_t limit;
	struct anyv_list connections;
	struct anyv_list ready; /* connections with a call, and a buffer for its reply */
	struct anyv_alarm alarm;
	unsigned turns;
	bool rung;

	/* The call that is being served. The reactor does not run meanwhile. */
	struct connection *current;
	struct anyv_buffer *call, *reply;
	XDR arguments;
};

struct connection {
	struct anyv_conn conn;
	struct anyv_rpc rpc;
	struct server *server;
	struct anyv_list calls;
	struct anyv_node node, ready_node;
};

static struct server *server_of(SVCXPRT *handle)
{
	return ANYV_CONTAINER(handle, struct server, handle);
}

static void update_readiness(struct anyv_rpc *rpc)
{
	struct connection *connection = ANYV_CONTAINER(rpc, struct connection, rpc);

	if (connection->calls.first && rpc->outgoing.available)
		anyv_list_append(&connection->server->ready, &connection->ready_node);
}

static void on_call(struct anyv_rpc *rpc, struct anyv_buffer *message, int error)
{
	(void)error; /* only clients get one */
	anyv_list_append(&ANYV_CONTAINER(rpc, struct connection, rpc)->calls, &message->node);
	update_readiness(rpc);
}

static void on_failure(struct anyv_rpc *rpc, const char *reason)
{
	(void)rpc;
	anyv_explain("RPC-over-RDMA: closing the connection from a client: %s", reason);
}

static int prepare(struct anyv_conn *conn, struct rdma_conn_param *param)
{
	return anyv_rpc_open(&ANYV_CONTAINER(conn, struct connection, conn)->rpc, param);
}

static void on_closed(struct anyv_conn *conn, int error)
{
	struct connection *connection = ANYV_CONTAINER(conn, struct connection, conn);

	(void)error;
	anyv_list_remove(&connection->server->connections, &connection->node);
	anyv_list_remove(&connection->server->ready, &connection->ready_node);
	anyv_rpc_close(&connection->rpc);
	free(connection);
}

static bool on_request(struct anyv_listener *listener, const struct rdma_cm_event *request)
{
	static const struct anyv_conn_ops conn_ops = { .prepare = prepare, .closed = on_closed };
	static const struct anyv_rpc_ops rpc_ops = { on_call, update_readiness, on_failure };
	struct server *server = ANYV_CONTAINER(listener, struct server, listener);
	struct connection *connection = malloc(sizeof(*connection));

	if (!connection)
		return false;
	*connection = (struct connection){
		.conn = { .reactor = listener->reactor, .ops = &conn_ops, .cap = ANYV_RPC_CAP },
		.rpc = { .role = &anyv_rpc_server,
			 .ops = &rpc_ops,
			 .conn = &connection->conn,
			 .credits = CREDITS,
			 .limit = server->limit },
		.server = server
	};
	anyv_list_append(&server->connections, &connection->node);
	anyv_rpc_start(&connection->rpc, &request->param.conn);
	anyv_conn_accept(&connection->conn, request);
	return true;
}

static void finish_call(struct server *server)
{
	struct anyv_rpc *rpc;

	if (!server->current)
		return;
	rpc = &server->current->rpc;
	if (server->reply) {
		anyv_rpc_abandon(rpc, anyv_rpc_xid(server->call));
		anyv_rpc_release(rpc, server->reply);
	}
	anyv_rpc_release(rpc, server->call);
	update_readiness(rpc);
	server->current = NULL;
	server->reply = NULL;
}

static bool_t receive(SVCXPRT *handle, struct rpc_msg *message)
{
	struct server *server = server_of(handle);
	struct connection *connection;

	finish_call(server);
	if (!server->turns)
		anyv_reactor_dispatch(server->listener.reactor, 0);
	if (!server->ready.first)
		anyv_reactor_poll(server->listener.reactor);
	if (!server->ready.first)
		return FALSE;
	connection = ANYV_CONTAINER(anyv_list_pop(&server->ready), struct connection, ready_node);
	server->reply = anyv_rpc_take(&connection->rpc);
	if (!server->reply)
		return FALSE; /* an error has taken the buffer */
	server->current = connection;
	server->call = ANYV_CONTAINER(anyv_list_pop(&connection->calls), struct anyv_buffer, node);
	handle->xp_rtaddr =
		anyv_tirpc_address(&handle->xp_raddr, rdma_get_peer_addr(connection->conn.id));
	handle->xp_addrlen = (int)handle->xp_rtaddr.len;
	anyv_tirpc_stream(&server->arguments, server->call, server->call->length, XDR_DECODE);
	if (xdr_callmsg(&server->arguments, message))
		return TRUE;
	on_failure(&connection->rpc, "a call's RPC header is malformed");
	anyv_conn_close(&connection->conn, -EPROTO);
	return FALSE;
}

/* The descriptor must be readable, or certain to become so, whenever this says that it is idle. */
static enum xprt_stat status(SVCXPRT *handle)
{
	struct server *server = server_of(handle);
	bool more;

	finish_call(server);
	more = server->ready.first || anyv_reactor_arm(server->listener.reactor);
	if (more && ++server->turns < TURNS)
		return XPRT_MOREREQS;
	if (more)
		anyv_alarm_start(server->listener.reactor, &server->alarm, 0);
	server->turns = 0;
	return XPRT_IDLE;
}

static bool_t get_arguments(SVCXPRT *handle, xdrproc_t decode, void *arguments)
{
	struct server *server = server_of(handle);

	return server->current &&
	       SVCAUTH_UNWRAP(&SVC_XP_AUTH(handle), &server->arguments, decode, arguments);
}

static bool_t reply(SVCXPRT *handle, struct rpc_msg *message)
{
	struct server *server = server_of(handle);
	struct anyv_buffer *buffer = server->reply;
	struct rpc_msg header = *message;
	bool has_results =
		header.rm_reply.rp_stat == MSG_ACCEPTED && header.acpted_rply.ar_stat == SUCCESS;
	XDR xdr;

	if (!buffer)
		return FALSE;
	header.rm_xid = anyv_rpc_xid(server->call);
	if (has_results)
		header.acpted_rply.ar_results.proc = ANYV_TIRPC_NOTHING;
	anyv_tirpc_stream(&xdr, buffer, server->limit, XDR_ENCODE);
	if (!xdr_replymsg(&xdr, &header) ||
	    (has_results &&
	     !SVCAUTH_WRAP(&SVC_XP_AUTH(handle), &xdr, message->acpted_rply.ar_results.proc,
			   message->acpted_rply.ar_results.where)))
		return FALSE;
	buffer->length = XDR_GETPOS(&xdr);
	server->reply = NULL;
	return anyv_rpc_send(&server->current->rpc, buffer);
}

static bool_t free_arguments(SVCXPRT *handle, xdrproc_t decode, void *arguments)
{
	(void)handle;
	return anyv_tirpc_free(decode, arguments);
}

static void on_alarm(struct anyv_alarm *alarm)
{
	ANYV_CONTAINER(alarm, struct server, alarm)->rung = true;
}

/* Replies that were sent get a while to arrive. */
static void close_connections(struct server *server)
{
	struct anyv_reactor *reactor = server->listener.reactor;

	server->rung = false;
	anyv_alarm_start(reactor, &server->alarm, FAREWELL_SECONDS * ANYV_SECOND);
	while (server->connections.first) {
		anyv_list_for_each (node, &server->connections) {
			struct connection *connection =
				ANYV_CONTAINER(node, struct connection, node);

			if (!connection->rpc.sends || server->rung)
				anyv_conn_close(&connection->conn, 0);
		}
		anyv_reactor_turn(reactor);
	}
	anyv_alarm_stop(reactor, &server->alarm);
}

static void destroy(SVCXPRT *handle)
{
	struct server *server = server_of(handle);

	xprt_unregister(handle);
	finish_call(server);
	anyv_listener_close(&server->listener);
	close_connections(server);
	anyv_reactor_destroy(server->listener.reactor);
	free(server);
}

static bool_t control(SVCXPRT *handle, const u_int request, void *value)
{
	(void)handle, (void)request, (void)value;
	return FALSE;
}

static void register_handle(struct server *server)
{
	static const struct xp_ops ops = { receive, status,	    get_arguments,
					   reply,   free_arguments, destroy };
	static const struct xp_ops2 more_ops = { control };
	const struct sockaddr *bound = rdma_get_local_addr(server->listener.id);

	server->handle = (SVCXPRT){ .xp_fd = anyv_reactor_fd(server->listener.reactor),
				    .xp_port = be16toh(rdma_get_src_port(server->listener.id)),
				    .xp_ops = &ops,
				    .xp_ops2 = &more_ops,
				    .xp_netid = anyv_tirpc_netid(bound),
				    .xp_ltaddr = anyv_tirpc_address(&server->address, bound),
				    .xp_p3 = &server->extension };
	xprt_register(&server->handle);
}

SVCXPRT *anyv_svc_create(const struct sockaddr *address, size_t longest)
{
	struct server *server = calloc(1, sizeof(*server));
	int error = server ? anyv_tirpc_check(__func__, address, longest, &server->limit) : -ENOMEM;

	if (!error)
		error = anyv_reactor_create(&server->listener.reactor);
	if (error)
		goto free_server;
	server->alarm.ring = on_alarm;
	server->listener.request = on_request;
	error = anyv_listener_open(&server->listener, RDMA_PS_TCP, address);
	if (error)
		goto destroy_reactor;
	register_handle(server);
	return &server->handle;

destroy_reactor:
	anyv_reactor_destroy(server->listener.reactor);
free_server:
	free(server);
	errno = -error;
	return NULL;
}
