/* A connection from its request to its end. */
#include "observe/log.h"
#include "ulp/stream/sock.h"

#include <stdlib.h>

#define SOCK_OF(pointer, member) ANYV_CONTAINER(pointer, struct anyv_sock, member)

void anyv_sock_serve(struct anyv_sock *sock)
{
	if (anyv_sock_is_live(sock))
		sock->protocol->serve(sock);
}

void anyv_sock_serve_soon(struct anyv_sock *sock)
{
	anyv_task_defer(sock->conn.reactor, &sock->service);
}

/* A failed connection's id has taken the bound port with it. */
static void run_service(struct anyv_task *task)
{
	struct anyv_sock *sock = SOCK_OF(task, service);

	if (sock->state == ANYV_SOCK_IDLE && sock->bound.any.sa_family)
		(void)anyv_sock_take_port(sock, &sock->bound);
	anyv_sock_serve(sock);
}

void anyv_sock_restart_keepalive(struct anyv_sock *sock)
{
	int seconds =
		sock->options[ANYV_SOCK_KEEPALIVE] * sock->options[ANYV_SOCK_KEEPALIVE_SECONDS];

	if (anyv_sock_is_live(sock))
		anyv_conn_keep_alive(&sock->conn, (unsigned)seconds * ANYV_SECOND);
}

static void ring_deadline(struct anyv_alarm *alarm)
{
	anyv_conn_close(&SOCK_OF(alarm, deadline)->conn, -ETIMEDOUT);
}

static void start_deadline(struct anyv_sock *sock)
{
	if (!anyv_alarm_is_set(&sock->deadline))
		anyv_alarm_start(sock->conn.reactor, &sock->deadline,
				 (unsigned)sock->options[ANYV_SOCK_CLOSE_SECONDS] * ANYV_SECOND);
}

static void set_lingering(struct anyv_sock *sock, bool lingers)
{
	if (sock->lingers != lingers)
		anyv_sockets_linger(lingers ? 1 : -1);
	sock->lingers = lingers;
}

/* The end that finished first disconnects. The other waits for that, but not for ever. */
static void consider_ending(struct anyv_sock *sock)
{
	if (!sock->finish_delivered)
		return;
	set_lingering(sock, false);
	if (sock->peer_finished && sock->finished_first)
		anyv_conn_close(&sock->conn, 0);
	else if (sock->peer_finished || sock->released)
		start_deadline(sock);
}

void anyv_sock_finish_sent(struct anyv_sock *sock)
{
	sock->finished_first |= !sock->finish_sent && !sock->peer_finished;
	sock->finish_sent = true;
}

void anyv_sock_finish_delivered(struct anyv_sock *sock)
{
	sock->finish_delivered = true;
	consider_ending(sock);
}

void anyv_sock_peer_finished(struct anyv_sock *sock)
{
	sock->peer_finished = sock->read_shut = true;
	anyv_socket_changed(&sock->socket, POLLIN | POLLRDHUP | (sock->write_shut ? POLLHUP : 0));
	consider_ending(sock);
}

void anyv_sock_break(struct anyv_sock *sock, int error)
{
	if (sock->broken)
		return;
	sock->broken = sock->read_shut = sock->write_shut = true;
	sock->socket.error = error;
	anyv_socket_changed(&sock->socket, POLLIN | POLLOUT | POLLRDHUP | POLLHUP | POLLERR);
}

/* Where no reset can be sent, a disconnection that no finish preceded says the same. */
void anyv_sock_abort(struct anyv_sock *sock, int error)
{
	if (anyv_sock_is_live(sock) && sock->protocol->abort && sock->protocol->abort(sock))
		start_deadline(sock);
	else if (!sock->broken && sock->state != ANYV_SOCK_ENDED)
		anyv_conn_close(&sock->conn, -ECONNRESET);
	anyv_sock_break(sock, error);
}

void anyv_sock_violation(struct anyv_sock *sock, const char *rule)
{
	anyv_explain_cause(rule, "%s: reset a connection whose peer broke the protocol: %s",
			   sock->protocol->name, rule);
	anyv_sock_count(sock, ANYV_SOCK_VIOLATIONS, 1);
	sock->peer_finished = false;
	anyv_sock_abort(sock, ECONNRESET);
}

void anyv_sock_hang_up(struct anyv_sock *sock)
{
	const struct linger *linger = &sock->socket.linger;

	sock->read_shut = sock->write_shut = true;
	sock->protocol->release(sock);
	if (sock->state == ANYV_SOCK_OPENING || (linger->l_onoff && !linger->l_linger))
		anyv_sock_abort(sock, 0);
	anyv_sock_serve(sock);
}

void anyv_sock_shut(struct anyv_sock *sock, int how)
{
	sock->read_shut |= how != SHUT_WR;
	sock->write_shut |= how != SHUT_RD;
	if (sock->socket.released && sock->state == ANYV_SOCK_OPEN)
		set_lingering(sock, !sock->finish_delivered);
	anyv_sock_serve(sock);
}

static void destroy(struct anyv_sock *sock)
{
	if (sock->service.node.linked)
		anyv_task_cancel(sock->conn.reactor, &sock->service);
	sock->protocol->discard(sock);
	free(sock);
}

void anyv_sock_release(struct anyv_sock *sock)
{
	if (sock->state != ANYV_SOCK_OPENING && sock->state != ANYV_SOCK_OPEN) {
		destroy(sock);
		return;
	}
	sock->released = true;
	set_lingering(sock, true);
	anyv_sock_hang_up(sock);
	consider_ending(sock);
}

static void on_closed(struct anyv_conn *conn, int error)
{
	struct anyv_sock *sock = SOCK_OF(conn, conn);
	bool was_open = sock->state == ANYV_SOCK_OPEN;

	sock->state = was_open ? ANYV_SOCK_ENDED : ANYV_SOCK_IDLE;
	sock->socket.delivered = sock->socket.posted; /* or they never will be */
	sock->protocol->closed(sock);
	anyv_alarm_stop(conn->reactor, &sock->deadline);
	set_lingering(sock, false);
	if (sock->released) {
		destroy(sock);
	} else if (!was_open) {
		anyv_sock_break(sock, error && error != -ECONNRESET ? -error : ECONNREFUSED);
		sock->protocol->discard(sock);
		if (sock->listener)
			anyv_socket_defer(&sock->socket, &sock->offer);
		else
			anyv_sock_serve_soon(sock);
	} else if (!sock->peer_finished) {
		anyv_sock_break(sock, error == -ETIMEDOUT ? ETIMEDOUT : ECONNRESET);
	} else {
		anyv_socket_changed(&sock->socket, POLLOUT);
	}
}

static int prepare(struct anyv_conn *conn, struct rdma_conn_param *param)
{
	struct anyv_sock *sock = SOCK_OF(conn, conn);

	memcpy(&sock->local, rdma_get_local_addr(conn->id), sizeof(sock->local));
	memcpy(&sock->peer, rdma_get_peer_addr(conn->id), sizeof(sock->peer));
	sock->socket.is_local = anyv_sockaddr_same_host(&sock->local, &sock->peer);
	return sock->protocol->prepare(sock, param);
}

static void establish(struct anyv_sock *sock)
{
	sock->state = ANYV_SOCK_OPEN;
	anyv_sock_count(sock, ANYV_SOCK_CONNECTIONS, 1);
	anyv_sock_restart_keepalive(sock);
	anyv_sock_serve_soon(sock);
	anyv_socket_changed(&sock->socket, POLLOUT);
	if (sock->listener)
		anyv_socket_defer(&sock->socket, &sock->offer);
}

void anyv_sock_heard(struct anyv_sock *sock)
{
	if (anyv_unlikely(sock->state == ANYV_SOCK_OPENING) && sock->conn.passive)
		establish(sock);
}

static void on_established(struct anyv_conn *conn, const struct rdma_conn_param *peer)
{
	struct anyv_sock *sock = SOCK_OF(conn, conn);
	const char *broken = conn->passive ? NULL
					   : sock->protocol->greet(sock, peer->private_data,
								   peer->private_data_len);

	if (broken)
		anyv_sock_violation(sock, broken);
	else if (sock->state == ANYV_SOCK_OPENING)
		establish(sock);
}

static void begin(struct anyv_sock *sock)
{
	static const struct anyv_conn_ops ops = { prepare, on_established, on_closed };

	memset(&sock->state, 0, sizeof(*sock) - offsetof(struct anyv_sock, state));
	sock->service.run = run_service;
	sock->offer.run = anyv_sock_offer;
	sock->deadline.ring = ring_deadline;
	sock->conn.reactor = anyv_socket_reactor(&sock->socket);
	sock->conn.ops = &ops;
	sock->protocol->begin(sock, sock->listener);
}

void anyv_sock_dial(struct anyv_sock *sock)
{
	begin(sock);
	sock->state = ANYV_SOCK_OPENING;
	sock->conn.id = sock->port;
	sock->port = NULL;
	anyv_conn_dial(&sock->conn, sock->protocol->port_space(sock), NULL, &sock->peer.any);
	if (sock->conn.state != ANYV_CONN_CLOSING)
		memcpy(&sock->local, rdma_get_local_addr(sock->conn.id), sizeof(sock->local));
}

bool anyv_sock_answer(struct anyv_sock *sock, const struct rdma_cm_event *request)
{
	const struct rdma_conn_param *param = &request->param.conn;
	const char *broken;

	begin(sock);
	broken = sock->protocol->greet(sock, param->private_data, param->private_data_len);
	if (broken) {
		anyv_explain_cause(broken, "%s: rejected a connection request: %s",
				   sock->protocol->name, broken);
		anyv_sock_count(sock, ANYV_SOCK_VIOLATIONS, 1);
		return false;
	}
	sock->state = ANYV_SOCK_OPENING;
	anyv_conn_accept(&sock->conn, request);
	return true;
}

int anyv_sock_tcp_state(const struct anyv_sock *sock)
{
	if (sock->state == ANYV_SOCK_LISTENING)
		return TCP_LISTEN;
	if (sock->state == ANYV_SOCK_IDLE || sock->broken)
		return TCP_CLOSE;
	if (sock->state == ANYV_SOCK_OPENING)
		return TCP_SYN_SENT;
	if (!sock->write_shut)
		return sock->peer_finished ? TCP_CLOSE_WAIT : TCP_ESTABLISHED;
	if (!sock->peer_finished)
		return sock->finish_delivered ? TCP_FIN_WAIT2 : TCP_FIN_WAIT1;
	if (sock->state == ANYV_SOCK_ENDED)
		return TCP_CLOSE;
	if (sock->finish_delivered)
		return TCP_TIME_WAIT;
	return sock->finished_first ? TCP_CLOSING : TCP_LAST_ACK;
}
