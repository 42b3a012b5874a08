/* A posted send that has not completed dies with its process, and cannot be taken back. So a write
 * posts only what can leave at once, and then waits for the completions.
 *
 * A near peer is one for which the device completes requests inside ibv_post_send(), as anyv0 does
 * on one machine. Its connections share a ring, and an empty, fenced write does not complete while
 * that lacks room. For any other peer, what can leave at once is a first congestion window. A
 * write to one that has gone waits out the QP's retries, so one that has been quiet is probed
 * first. */
#include "ulp/stream/sock.h"

/* In packets of the usual MTU, and half of that window. */
enum { PACKET = 1024, LONGEST_BURST = 16 };
#define QUIET (20 * ANYV_MS)

static void post_empty_write(struct anyv_sock *sock, struct anyv_request *request, unsigned flags)
{
	struct ibv_send_wr write = { .wr_id = (uintptr_t)request,
				     .opcode = IBV_WR_RDMA_WRITE,
				     .send_flags = IBV_SEND_SIGNALED | flags };

	if (anyv_queue_send(sock->conn.queue, &write))
		anyv_conn_close(&sock->conn, -ECONNRESET);
}

/* What completes at once is no news to anyone, but another thread may wait for an earlier one. */
static void reap(struct anyv_sock *sock)
{
	sock->is_reaping = sock->socket.posted - sock->socket.delivered + sock->awaits_room == 1;
	anyv_queue_reap(sock->conn.queue);
	sock->is_reaping = false;
}

static void announce(struct anyv_sock *sock)
{
	if (!sock->is_reaping)
		anyv_socket_changed(&sock->socket, anyv_sock_has_room(sock) ? POLLOUT : 0);
}

bool anyv_sock_has_room(const struct anyv_sock *sock)
{
	return !sock->awaits_room && !sock->socket.is_silent && sock->burst < LONGEST_BURST;
}

void anyv_sock_posted(struct anyv_sock *sock, size_t length)
{
	sock->socket.posted++;
	sock->is_probed = !length;
	sock->burst += (unsigned)(length / PACKET) + 1;
	reap(sock);
	if (!sock->burst)
		sock->distance = ANYV_SOCK_NEAR;
}

void anyv_sock_delivered(struct anyv_sock *sock)
{
	sock->socket.is_silent = false;
	if (sock->distance == ANYV_SOCK_FAR)
		sock->answered_at = anyv_now();
	if (++sock->socket.delivered == sock->socket.posted)
		sock->burst = 0;
	announce(sock);
}

static void on_sounded(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_sock *sock = ANYV_CONTAINER(request, struct anyv_sock, sounding);

	if (wc->status != IBV_WC_SUCCESS)
		anyv_conn_close(&sock->conn, -ECONNRESET);
	anyv_sock_delivered(sock);
}

static void on_room(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_sock *sock = ANYV_CONTAINER(request, struct anyv_sock, room);

	if (wc->status != IBV_WC_SUCCESS)
		anyv_conn_close(&sock->conn, -ECONNRESET);
	sock->awaits_room = false;
	if (sock->room_is_counted)
		anyv_sock_delivered(sock);
	sock->room_is_counted = false;
	announce(sock);
}

/* A probe is good for the next write, however late the program comes back for that. */
static bool is_quiet(const struct anyv_sock *sock)
{
	return !sock->is_probed && anyv_now() - sock->answered_at > QUIET;
}

size_t anyv_sock_allowance(struct anyv_sock *sock, const struct anyv_io *io)
{
	if (sock->awaits_room || sock->socket.is_silent)
		return 0;
	if (sock->distance == ANYV_SOCK_UNKNOWN ||
	    (sock->distance == ANYV_SOCK_FAR && is_quiet(sock))) {
		sock->distance = ANYV_SOCK_FAR;
		sock->socket.is_silent = true;
		sock->sounding.done = on_sounded;
		post_empty_write(sock, &sock->sounding, 0);
		anyv_sock_posted(sock, 0);
		if (sock->socket.is_silent)
			return 0;
	}
	if (sock->distance == ANYV_SOCK_FAR)
		return io->may_queue
			       ? SIZE_MAX
			       : (size_t)(LONGEST_BURST - ANYV_MIN(sock->burst, LONGEST_BURST)) *
					 PACKET;
	/* Room that comes later is only a hint, since other connections may have it first. */
	sock->awaits_room = true;
	sock->room.done = on_room;
	post_empty_write(sock, &sock->room, IBV_SEND_FENCE);
	reap(sock);
	if (!sock->awaits_room)
		return SIZE_MAX;
	sock->distance = ANYV_SOCK_UNKNOWN; /* its requests may have turned into packets */
	/* Or it was a remote peer that answered quickly, and this is as good as a probe. */
	if (!sock->socket.is_local) {
		sock->socket.posted++;
		sock->room_is_counted = sock->socket.is_silent = true;
	}
	return 0;
}
