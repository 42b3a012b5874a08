#include "ulp/bridge/session.h"

#include "base/timer.h"
#include "ulp/tool/tool.h"

#include <errno.h>
#include <netdb.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { PATIENCE_SECONDS = 10, PROBE_SECONDS = 10 };

#define session_of(pointer, member) ANYV_CONTAINER(pointer, struct anyv_session, member)

static void meter(struct anyv_bridge *bridge, enum anyv_bridge_meter which, int64_t change)
{
	anyv_meter_add(&bridge->meters[which], (uint64_t)change);
}

void anyv_bridge_address_text(const struct sockaddr *address, char text[ANYV_ADDRESS_TEXT])
{
	char host[INET6_ADDRSTRLEN] = "?", port[8] = "?";

	getnameinfo(address, sizeof(struct sockaddr_in6), host, sizeof(host), port, sizeof(port),
		    NI_NUMERICHOST | NI_NUMERICSERV);
	snprintf(text, ANYV_ADDRESS_TEXT, strchr(host, ':') ? "[%s]:%s" : "%s:%s", host, port);
}

__attribute__((format(printf, 2, 0))) static void explain(struct anyv_session *session,
							  const char *format, va_list arguments)
{
	char reason[400];

	if (session->explained)
		return;
	session->explained = true;
	meter(session->bridge, ANYV_BRIDGE_FAILED, 1);
	vsnprintf(reason, sizeof(reason), format, arguments);
	anyv_tool_log("closing the connection from %s: %s", session->client, reason);
}

static void shut(struct anyv_session *session)
{
	if (session->state == ANYV_SESSION_CLOSED)
		return;
	session->state = ANYV_SESSION_CLOSED;
	anyv_stream_stop(&session->stream);
	anyv_conn_close(&session->conn, 0);
}

void anyv_session_fail(struct anyv_session *session, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	explain(session, format, arguments);
	va_end(arguments);
	shut(session);
}

static void settle(struct anyv_task *task)
{
	struct anyv_session *session = session_of(task, settle);

	if (session->state == ANYV_SESSION_CLOSED || session->posts ||
	    session->stream.outputs.first ||
	    (session->state == ANYV_SESSION_DRAINING && session->in_flight))
		return;
	session->explained = true;
	shut(session);
}

static void consider_settling(struct anyv_session *session)
{
	if (session->state == ANYV_SESSION_DRAINING || session->state == ANYV_SESSION_ENDING)
		anyv_task_defer(session->conn.reactor, &session->settle);
}

static void lose_patience(struct anyv_alarm *alarm)
{
	struct anyv_session *session = session_of(alarm, patience);

	session->stream.delivers_rest = false;
	anyv_session_fail(session, "%u requests are still unanswered after %d s",
			  session->in_flight, PATIENCE_SECONDS);
}

static void wind_down(struct anyv_session *session, enum anyv_session_state state)
{
	if (session->state >= state)
		return;
	if (session->state == ANYV_SESSION_OPEN)
		anyv_alarm_start(session->conn.reactor, &session->patience,
				 PATIENCE_SECONDS * ANYV_SECOND);
	session->state = state;
	consider_settling(session);
}

void anyv_session_drain(struct anyv_session *session)
{
	wind_down(session, ANYV_SESSION_DRAINING);
}

/* As anyv_session_fail(), but what was written and posted goes first. */
__attribute__((format(printf, 2, 3))) static void end(struct anyv_session *session,
						      const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	explain(session, format, arguments);
	va_end(arguments);
	wind_down(session, ANYV_SESSION_ENDING);
}

bool anyv_session_begin(struct anyv_session *session)
{
	if (session->state != ANYV_SESSION_OPEN)
		return false;
	session->in_flight++;
	meter(session->bridge, ANYV_BRIDGE_REQUESTS, 1);
	meter(session->bridge, ANYV_BRIDGE_IN_FLIGHT, 1);
	return true;
}

void anyv_session_finish(struct anyv_session *session)
{
	session->in_flight--;
	meter(session->bridge, ANYV_BRIDGE_IN_FLIGHT, -1);
	consider_settling(session);
}

void anyv_session_read(struct anyv_session *session, void *to, size_t length,
		       void (*filled)(struct anyv_session *session))
{
	session->filled = filled;
	anyv_stream_read(&session->stream, to, length);
}

void anyv_session_write(struct anyv_session *session, struct anyv_output *output)
{
	anyv_stream_write(&session->stream, output);
}

static const char *rdma_peer(const struct anyv_session *session)
{
	return session->bridge->serves_rdma ? "client" : "server";
}

static bool succeeded(struct anyv_session *session, const struct ibv_wc *wc, const char *what)
{
	/* Its last call has the cause. Messages that arrived before may yet be called back. */
	if (wc->status == IBV_WC_WR_FLUSH_ERR || (wc->status && session->farewell))
		anyv_conn_close(&session->conn, 0);
	else if (wc->status != IBV_WC_SUCCESS)
		anyv_session_fail(session, "%s the %s failed: %s", what, rdma_peer(session),
				  ibv_wc_status_str(wc->status));
	return !wc->status && session->state != ANYV_SESSION_CLOSED;
}

void anyv_session_receive(struct anyv_session *session, const struct anyv_buffers *pool,
			  struct anyv_buffer *buffer)
{
	int error;

	if (session->conn.state == ANYV_CONN_CLOSING)
		return;
	error = anyv_buffer_receive(pool, buffer, session->conn.queue);
	if (error)
		anyv_session_fail(session, "cannot post a receive: %s", strerror(-error));
}

bool anyv_session_received(struct anyv_session *session, const struct ibv_wc *wc)
{
	return succeeded(session, wc, "a message from");
}

void anyv_session_hold(struct anyv_session *session)
{
	session->posts++;
}

void anyv_session_let_go(struct anyv_session *session)
{
	session->posts--;
	consider_settling(session);
}

static void on_posted(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_post *post = ANYV_CONTAINER(request, struct anyv_post, request);
	struct anyv_session *session = post->session;

	if (succeeded(session, wc, "a transfer with") && post->done)
		post->done(post);
	anyv_session_let_go(session);
}

void anyv_session_post(struct anyv_session *session, struct anyv_post *post,
		       struct ibv_send_wr *chain)
{
	struct ibv_send_wr *last = chain;
	int error;

	if (session->conn.state == ANYV_CONN_CLOSING)
		return;
	while (last->next)
		last = last->next;
	post->session = session;
	post->request.done = on_posted;
	last->wr_id = (uintptr_t)&post->request;
	last->send_flags |= IBV_SEND_SIGNALED;
	anyv_session_hold(session);
	error = anyv_queue_send(session->conn.queue, chain);
	if (error)
		anyv_session_fail(session, "cannot post to the %s: %s", rdma_peer(session),
				  strerror(-error));
}

static void on_filled(struct anyv_stream *stream)
{
	struct anyv_session *session = session_of(stream, stream);

	session->filled(session);
}

static void on_moved(struct anyv_stream *stream, size_t read, size_t written)
{
	struct anyv_session *session = session_of(stream, stream);
	struct anyv_bridge *bridge = session->bridge;

	meter(bridge, ANYV_BRIDGE_TO_SERVER, (int64_t)(bridge->serves_rdma ? written : read));
	meter(bridge, ANYV_BRIDGE_TO_CLIENT, (int64_t)(bridge->serves_rdma ? read : written));
	consider_settling(session);
}

static void on_stream_ended(struct anyv_stream *stream, int error)
{
	struct anyv_session *session = session_of(stream, stream);

	if (!session->bridge->serves_rdma) {
		if (!error)
			anyv_session_drain(session); /* it may still be reading */
		else if (session->in_flight)
			anyv_session_fail(session, "the client left with %u requests in flight: %s",
					  session->in_flight, strerror(-error));
		else
			wind_down(session, ANYV_SESSION_ENDING);
	} else if (session->farewell) {
		wind_down(session, ANYV_SESSION_ENDING);
	} else if (!error) {
		end(session, "the server closed its connection");
	} else {
		end(session, "%s the server: %s", stream->connected ? "lost" : "cannot reach",
		    strerror(-error));
	}
}

static void on_stream_closed(struct anyv_stream *stream)
{
	struct anyv_session *session = session_of(stream, stream);

	anyv_list_remove(&session->bridge->sessions, &session->node);
	session->bridge->session_count--;
	meter(session->bridge, ANYV_BRIDGE_CONNECTIONS, -1);
	free(session);
}

static int prepare(struct anyv_conn *conn, struct rdma_conn_param *param)
{
	struct anyv_session *session = session_of(conn, conn);
	struct anyv_bridge *bridge = session->bridge;
	int error;

	if (conn->id->verbs != bridge->device) {
		anyv_session_fail(session, "the %s is reached through %s, and --device is %s",
				  rdma_peer(session), ibv_get_device_name(conn->id->verbs->device),
				  ibv_get_device_name(bridge->device->device));
		return -ENODEV;
	}
	error = bridge->role->prepare(session, session->request, param);
	if (error) {
		anyv_session_fail(session, "cannot set it up: %s", strerror(-error));
		return error;
	}
	/* Where the client allows no retry, one lost probe would end a sound connection. */
	session->is_probed = !session->request || session->request->retry_count;
	if (!bridge->serves_rdma)
		return 0;
	error = anyv_stream_dial(&session->stream, &bridge->server);
	if (error)
		anyv_session_fail(session, "cannot reach the server: %s", strerror(-error));
	else
		bridge->role->start(session, session->request);
	return error;
}

static void established(struct anyv_conn *conn, const struct rdma_conn_param *peer)
{
	struct anyv_session *session = session_of(conn, conn);

	if (session->state == ANYV_SESSION_CLOSED)
		return;
	anyv_conn_hasten_retries(conn);
	if (session->is_probed)
		anyv_conn_keep_alive(conn, PROBE_SECONDS * ANYV_SECOND);
	if (!session->bridge->serves_rdma)
		session->bridge->role->start(session, peer);
}

static void explain_disconnection(struct anyv_session *session, int error)
{
	if (error)
		anyv_session_fail(session, "cannot reach the %s: %s", rdma_peer(session),
				  strerror(-error));
	else if (session->farewell)
		return;
	else if (session->in_flight)
		anyv_session_fail(session, "the %s disconnected with %u requests in flight",
				  rdma_peer(session), session->in_flight);
	else if (!session->bridge->serves_rdma)
		anyv_session_fail(session, "the server disconnected");
}

static void on_conn_closed(struct anyv_conn *conn, int error)
{
	struct anyv_session *session = session_of(conn, conn);

	session->state = ANYV_SESSION_CLOSED;
	explain_disconnection(session, error);
	anyv_stream_stop(&session->stream);
	session->bridge->role->release(session);
	meter(session->bridge, ANYV_BRIDGE_IN_FLIGHT, -(int64_t)session->in_flight);
	anyv_task_cancel(conn->reactor, &session->settle);
	anyv_alarm_stop(conn->reactor, &session->patience);
	anyv_stream_close(&session->stream);
}

static struct anyv_session *create(struct anyv_bridge *bridge, const struct sockaddr *client)
{
	static const struct anyv_conn_ops conn_ops = { prepare, established, on_conn_closed };
	static const struct anyv_stream_ops stream_ops = { on_filled, on_moved, on_stream_ended,
							   on_stream_closed };
	bool full = bridge->session_count >= bridge->most_sessions;
	struct anyv_session *session = full ? NULL : calloc(1, bridge->role->size);
	char text[ANYV_ADDRESS_TEXT];

	if (!session) {
		anyv_bridge_address_text(client, text);
		anyv_tool_log("refusing a connection from %s: %u are open, and %s", text,
			      bridge->session_count,
			      full ? "--connections allows no more" : "memory has run out");
		meter(bridge, ANYV_BRIDGE_FAILED, 1);
		return NULL;
	}
	anyv_bridge_address_text(client, session->client);
	session->bridge = bridge;
	session->conn.reactor = session->stream.reactor = bridge->reactor;
	session->conn.ops = &conn_ops;
	session->conn.cap = bridge->role->cap;
	session->stream.ops = &stream_ops;
	/* Only replies: a late request could undo what its client has done since. */
	session->stream.delivers_rest = !bridge->serves_rdma;
	session->settle.run = settle;
	session->patience.ring = lose_patience;
	anyv_list_append(&bridge->sessions, &session->node);
	bridge->session_count++;
	meter(bridge, ANYV_BRIDGE_CONNECTIONS, 1);
	meter(bridge, ANYV_BRIDGE_ACCEPTED, 1);
	return session;
}

bool anyv_session_from_rdma(struct anyv_bridge *bridge, const struct rdma_cm_event *request)
{
	struct anyv_session *session = create(bridge, rdma_get_peer_addr(request->id));

	if (!session)
		return false;
	anyv_bridge_address_text(rdma_get_local_addr(request->id), session->local);
	session->request = &request->param.conn;
	anyv_conn_accept(&session->conn, request);
	session->request = NULL;
	return true;
}

bool anyv_session_from_tcp(struct anyv_bridge *bridge, int fd, const struct sockaddr *client)
{
	struct anyv_session *session = create(bridge, client);
	struct sockaddr_storage local = { 0 };

	if (!session)
		return false;
	getsockname(fd, (struct sockaddr *)&local, &(socklen_t){ sizeof(local) });
	anyv_bridge_address_text((struct sockaddr *)&local, session->local);
	anyv_stream_adopt(&session->stream, fd);
	anyv_conn_dial(&session->conn, RDMA_PS_TCP, NULL, (const struct sockaddr *)&bridge->server);
	return true;
}
