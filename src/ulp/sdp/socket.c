/* SDP as a protocol of the stream core. */
#include "ulp/sdp/stream.h"

#include <limits.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>

#define SDP_PORT_SPACE ((enum rdma_port_space)0x0001)

enum { LEND_THRESHOLD = 256 << 10 };

struct anyv_socket_meters anyv_sdp_meters = {
	.name = "sdp",
	.labels =
		(const char *const[]){
			[ANYV_SOCK_CONNECTIONS] = "connections",
			[ANYV_SOCK_VIOLATIONS] = "protocol_errors",
			[ANYV_SDP_BYTES_SENT] = "bytes_sent",
			[ANYV_SDP_BYTES_RECEIVED] = "bytes_received",
			[ANYV_SDP_BYTES_LENT] = "zcopy_bytes_sent",
			[ANYV_SDP_BYTES_PULLED] = "zcopy_bytes_received",
			[ANYV_SDP_CREDIT_UPDATES] = "credit_updates",
		},
	.count = ANYV_SDP_METERS,
};

/* Linux has no SDP port space, so on an adapter the Hello travels in TCP's. */
static enum rdma_port_space port_space(struct anyv_sock *sock)
{
	static _Atomic enum rdma_port_space known;
	struct anyv_id_handler unused = { 0 };
	struct rdma_cm_id *id;
	int error;

	if (known)
		return known;
	error = anyv_reactor_create_id(anyv_socket_reactor(&sock->socket), &unused, SDP_PORT_SPACE,
				       &id);
	if (!error)
		rdma_destroy_id(id);
	if (!error || error == -EINVAL)
		known = error ? RDMA_PS_TCP : SDP_PORT_SPACE;
	return known ? known : SDP_PORT_SPACE;
}

static enum anyv_sdp_greeting hello_form(struct anyv_sock *sock)
{
	return port_space(sock) == RDMA_PS_TCP ? ANYV_SDP_SHORT_HELLO : ANYV_SDP_FULL_HELLO;
}

static void begin(struct anyv_sock *sock, struct anyv_sock *listener)
{
	struct anyv_sdp *stream = anyv_sdp_of(sock);

	if (listener)
		stream->lend_threshold = anyv_sdp_of(listener)->lend_threshold;
	memset(&stream->out, 0, sizeof(*stream) - offsetof(struct anyv_sdp, out));
	sock->conn.cap = (struct ibv_qp_cap){ .max_send_wr = 2 * ANYV_SDP_SENDS,
					      .max_recv_wr = ANYV_SDP_RECEIVES,
					      .max_send_sge = 1,
					      .max_recv_sge = 1,
					      .max_inline_data = ANYV_SDP_INLINE_SIZE };
}

static const char *greet(struct anyv_sock *sock, const uint8_t *bytes, size_t length)
{
	struct anyv_sdp_hello hello = { 0 };
	const char *broken = anyv_sdp_parse_hello(
		sock->listener ? hello_form(sock) : ANYV_SDP_ANSWER, bytes, length, &hello);

	anyv_sdp_of(sock)->out.credits = hello.buffers;
	anyv_sdp_of(sock)->out.peer_size = hello.buffer_size;
	return broken;
}

static int prepare(struct anyv_sock *sock, struct rdma_conn_param *param)
{
	struct anyv_sdp *stream = anyv_sdp_of(sock);
	struct anyv_sdp_hello hello = { .buffers = ANYV_SDP_RECEIVES,
					.buffer_size = ANYV_SDP_SMALL_BUFFER,
					.ipv6 = sock->peer.any.sa_family == AF_INET6 };
	int error = anyv_sdp_open_output(stream);

	param->private_data = stream->hello;
	param->private_data_len = anyv_sdp_write_hello(
		sock->listener ? ANYV_SDP_ANSWER : hello_form(sock), &hello, stream->hello);
	return error ? error : anyv_sdp_open_input(stream);
}

static void serve(struct anyv_sock *sock)
{
	if (anyv_sdp_replenish(anyv_sdp_of(sock)))
		anyv_conn_close(&sock->conn, -ECONNRESET);
	else
		anyv_sdp_transmit(anyv_sdp_of(sock));
}

static bool send_abort(struct anyv_sock *sock)
{
	return anyv_sdp_emit(anyv_sdp_of(sock), ANYV_SDP_CONTROL_CREDITS,
			     &(struct anyv_sdp_message){ .type = ANYV_SDP_ABORT }, NULL);
}

static void release(struct anyv_sock *sock)
{
	const struct anyv_sdp *stream = anyv_sdp_of(sock);

	if (stream->in.arrived != stream->in.consumed || stream->advert.left)
		anyv_sock_abort(sock, 0);
}

static void closed(struct anyv_sock *sock)
{
	struct anyv_sdp *stream = anyv_sdp_of(sock);
	struct anyv_sdp_input *in = &stream->in;

	if (in->peer_may_vanish && !sock->broken) {
		sock->peer_finished = sock->read_shut = true;
		anyv_socket_changed(&sock->socket, POLLIN | POLLRDHUP);
	}
	while (in->held.first && !sock->released && !anyv_sdp_spill(stream))
		;
	if (in->held.first) {
		in->held = (struct anyv_list){ 0 };
		in->arrived = in->consumed + in->spilled.length;
		in->urgency = ANYV_SDP_CALM;
		sock->peer_finished = false; /* what is lost must not pass for the end */
	}
	if (stream->source.region && sock->peer_finished)
		anyv_sock_break(sock, EPIPE);
	anyv_sdp_end_loan(stream);
	anyv_alarm_stop(sock->conn.reactor, &in->stall);
	anyv_alarm_stop(sock->conn.reactor, &stream->advert.patience);
	anyv_buffers_close(&in->pool.small);
	anyv_buffers_close(&in->pool.large);
	anyv_buffers_close(&stream->out.pool.small);
	anyv_buffers_close(&stream->out.pool.large);
}

static void discard(struct anyv_sock *sock)
{
	struct anyv_sdp_input *in = &anyv_sdp_of(sock)->in;

	anyv_sdp_bytes_free(&in->spilled);
	in->consumed = in->arrived;
}

static unsigned poll_stream(struct anyv_sock *sock)
{
	const struct anyv_sdp *stream = anyv_sdp_of(sock);

	return anyv_sdp_read_events(stream) | (anyv_sdp_is_writable(stream) ? POLLOUT : 0);
}

static int control(struct anyv_sock *sock, unsigned long request, int *value)
{
	size_t found = 0;

	if (request == SIOCATMARK)
		found = anyv_sdp_at_mark(anyv_sdp_of(sock));
	else if (request == FIONREAD)
		found = anyv_sdp_readable(anyv_sdp_of(sock));
	else if (request == SIOCOUTQ)
		found = anyv_sdp_of(sock)->out.in_flight;
	else if (request != SIOCOUTQNSD)
		return -ENOTTY;
	if (sock->state == ANYV_SOCK_LISTENING && request != SIOCATMARK)
		return -EINVAL;
	*value = (int)ANYV_MIN(found, INT_MAX);
	return 0;
}

static int set_option(struct anyv_sock *sock, int level, int name, const void *value,
		      socklen_t length)
{
	int number;

	if (level != IPPROTO_TCP || name != ANYV_SDP_ZCOPY_THRESH)
		return -ENOPROTOOPT;
	if (anyv_option_read(value, length, &number) || number < 0)
		return -EINVAL;
	anyv_sdp_of(sock)->lend_threshold = number;
	return 0;
}

static int get_option(struct anyv_sock *sock, int level, int name, void *value, socklen_t *length)
{
	if (level != IPPROTO_TCP || name != ANYV_SDP_ZCOPY_THRESH)
		return -ENOPROTOOPT;
	return anyv_option_write(value, length, anyv_sdp_of(sock)->lend_threshold);
}

static void describe(struct anyv_sock *sock, struct tcp_info *info)
{
	uint32_t size = sock->state >= ANYV_SOCK_OPEN ? anyv_sdp_of(sock)->out.peer_size
						      : ANYV_SDP_SMALL_BUFFER;

	info->tcpi_snd_mss = ANYV_MIN(size, ANYV_SDP_BULK_BUFFER) - ANYV_SDP_HEADER_SIZE;
}

int anyv_sdp_socket(int family, int type, int protocol, struct anyv_socket **socket)
{
	static const struct anyv_sock_protocol sdp = {
		.name = "SDP",
		.size = sizeof(struct anyv_sdp),
		.meters = &anyv_sdp_meters,
		.port_space = port_space,
		.begin = begin,
		.greet = greet,
		.prepare = prepare,
		.serve = serve,
		.abort = send_abort,
		.release = release,
		.closed = closed,
		.discard = discard,
		.send = anyv_sdp_send,
		.receive = anyv_sdp_receive,
		.poll = poll_stream,
		.ioctl = control,
		.set_option = set_option,
		.get_option = get_option,
		.describe = describe,
	};
	int error = type == SOCK_STREAM ? anyv_sock_make(&sdp, family, protocol, socket)
					: -ESOCKTNOSUPPORT;

	if (!error)
		anyv_sdp_of(anyv_sock_of(*socket))->lend_threshold = LEND_THRESHOLD;
	return error;
}
