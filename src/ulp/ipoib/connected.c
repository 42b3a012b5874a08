/* Connected mode (RFC 4755). As in Linux, each end sends only on connections that it opened, and
 * all receives come from one SRQ. No public call reaches the plain IB CM, so the handshake goes on
 * UD. */
#include "ulp/ipoib/ipoib.h"

#include "base/random.h"
#include "base/timer.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

enum { FRAME_SIZE = ANYV_IPOIB_HEADER + ANYV_IPOIB_CONNECTED_MTU };
/* The receives are used in turn, so more of them would only be colder. */
enum { RECEIVES = 64, RECEIVE_STRIDE = 1 << 16 };
enum { SEND_DEPTH = 64, MOST_ATTEMPTS = 5, MOST_INBOUND = 4096 };
#define ATTEMPT_INTERVAL (500 * ANYV_MS)
#define IDLE_TIME (60 * ANYV_SECOND)

struct anyv_ipoib_connection {
	struct anyv_ipoib_peer *peer; /* a reference */
	struct anyv_queue *queue;
	struct anyv_ipoib_frame handshake; /* the last that we sent */
	struct anyv_node node;
	/* The rest is for those that we opened. */
	struct anyv_ipoib_backlog backlog;
	struct anyv_alarm alarm;
	uint32_t frame_size; /* 0 until it is accepted */
	unsigned attempts;
	bool used;
};

static struct ibv_srq *srq;
static struct anyv_buffer receives[RECEIVES];
static struct ibv_mr *receive_region;
static struct anyv_list inbound, outbound;
static unsigned inbound_count;

static struct anyv_ipoib_connection *connection_of(struct anyv_node *node)
{
	return ANYV_CONTAINER(node, struct anyv_ipoib_connection, node);
}

static struct anyv_ipoib_connection *make_connection(struct anyv_ipoib_peer *peer, bool sends)
{
	struct ibv_qp_init_attr attr = { .srq = sends ? NULL : srq,
					 .cap = { sends ? SEND_DEPTH : 1, sends ? 1 : RECEIVES, 2,
						  1, 0 },
					 .qp_type = IBV_QPT_RC };
	struct anyv_ipoib_connection *connection = calloc(1, sizeof(*connection));

	if (!connection || anyv_queue_create(anyv_ipoib.device->engine, anyv_ipoib.device->pd, NULL,
					     &attr, anyv_ipoib.queue_flags, &connection->queue)) {
		free(connection);
		return NULL;
	}
	connection->peer = peer;
	peer->references++;
	connection->handshake.receive_size = FRAME_SIZE;
	connection->handshake.mtu = anyv_ipoib.port.active_mtu;
	anyv_list_append(sends ? &outbound : &inbound, &connection->node);
	return connection;
}

static void free_connection(struct anyv_ipoib_connection *connection, struct anyv_list *list)
{
	anyv_list_remove(list, &connection->node);
	anyv_queue_close(connection->queue, NULL);
	anyv_ipoib_peer_put(connection->peer);
	free(connection);
}

static bool start_qp(struct anyv_ipoib_connection *connection, const struct anyv_ipoib_frame *frame)
{
	static const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
	};
	const struct anyv_ipoib_peer *peer = connection->peer;
	struct ibv_qp_attr attr = {
		.path_mtu = ANYV_MIN(frame->mtu, anyv_ipoib.port.active_mtu),
		.rq_psn = frame->psn,
		.sq_psn = frame->psn,
		.dest_qp_num =
			frame->kind == ANYV_IPOIB_CONNECT ? frame->active_qpn : frame->passive_qpn,
		.ah_attr = anyv_ipoib_path(&peer->address.gid, peer->lid),
		.min_rnr_timer = 10, /* 0.32 ms */
		.port_num = 1,
		.timeout = 15, /* 134 ms */
		.retry_cnt = 7,
		.rnr_retry = 7,
	};

	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		if (ibv_modify_qp(anyv_queue_qp(connection->queue), &attr,
				  IBV_QP_STATE | masks[attr.qp_state]))
			return false;
	return true;
}

void anyv_ipoib_disconnect(struct anyv_ipoib_peer *peer)
{
	struct anyv_ipoib_connection *connection = peer->connection;

	if (!connection)
		return;
	peer->connection = NULL;
	anyv_alarm_stop(anyv_ipoib.reactor, &connection->alarm);
	connection->handshake.kind = ANYV_IPOIB_DISCONNECT;
	anyv_ipoib_tell(peer, &connection->handshake);
	/* A peer that has not answered gets datagrams for a while. */
	if (!connection->frame_size)
		peer->next_attempt = anyv_now() + IDLE_TIME;
	anyv_ipoib_release(&connection->backlog, peer);
	free_connection(connection, &outbound);
}

static void review(struct anyv_alarm *alarm)
{
	struct anyv_ipoib_connection *connection =
		ANYV_CONTAINER(alarm, struct anyv_ipoib_connection, alarm);

	if (connection->frame_size && connection->used) {
		connection->used = false;
		anyv_alarm_start(anyv_ipoib.reactor, alarm, IDLE_TIME);
	} else if (!connection->frame_size && connection->attempts++ < MOST_ATTEMPTS) {
		anyv_ipoib_tell(connection->peer, &connection->handshake);
		anyv_alarm_start(anyv_ipoib.reactor, alarm, ATTEMPT_INTERVAL);
	} else {
		anyv_ipoib_disconnect(connection->peer);
	}
}

bool anyv_ipoib_connected_send(struct anyv_ipoib_peer *peer, struct anyv_buffer *frame)
{
	struct anyv_ipoib_connection *connection = peer->connection;

	if (!connection) {
		if (anyv_now() < peer->next_attempt)
			return false;
		connection = peer->connection = make_connection(peer, true);
		if (!connection)
			return false;
		connection->handshake.kind = ANYV_IPOIB_CONNECT;
		connection->handshake.active_qpn = anyv_queue_qp(connection->queue)->qp_num;
		connection->handshake.psn = anyv_random() >> 8;
		connection->alarm.ring = review;
		anyv_alarm_start(anyv_ipoib.reactor, &connection->alarm, 0);
	}
	connection->used = true;
	if (!connection->frame_size)
		anyv_ipoib_hold(&connection->backlog, frame);
	else if (frame->length > connection->frame_size)
		anyv_ipoib_refuse(frame, connection->frame_size);
	else
		anyv_ipoib_post(frame, peer, connection->queue);
	return true;
}

static bool is_about(const struct anyv_ipoib_connection *connection,
		     const struct anyv_ipoib_frame *frame)
{
	return connection && connection->handshake.active_qpn == frame->active_qpn &&
	       connection->handshake.psn == frame->psn;
}

static void take_acceptance(struct anyv_ipoib_peer *peer, const struct anyv_ipoib_frame *frame)
{
	struct anyv_ipoib_connection *connection = peer->connection;

	if (!is_about(connection, frame) || connection->frame_size)
		return;
	if (!start_qp(connection, frame)) {
		anyv_ipoib_disconnect(peer);
		return;
	}
	connection->frame_size = frame->receive_size;
	anyv_alarm_start(anyv_ipoib.reactor, &connection->alarm, IDLE_TIME);
	anyv_ipoib_release(&connection->backlog, peer);
}

static void close_inbound(struct anyv_ipoib_connection *connection)
{
	inbound_count--;
	free_connection(connection, &inbound);
}

static struct anyv_ipoib_connection *open_inbound(struct anyv_ipoib_peer *peer,
						  const struct anyv_ipoib_frame *frame)
{
	struct anyv_ipoib_connection *connection;

	/* Those of peers that were killed end here. A living one would connect again. */
	if (inbound_count == MOST_INBOUND)
		close_inbound(connection_of(inbound.first));
	connection = make_connection(peer, false);
	if (!connection)
		return NULL;
	inbound_count++;
	if (!start_qp(connection, frame)) {
		close_inbound(connection);
		return NULL;
	}
	anyv_ipoib_moderate(connection->queue);
	connection->handshake.kind = ANYV_IPOIB_ACCEPT;
	connection->handshake.active_qpn = frame->active_qpn;
	connection->handshake.passive_qpn = anyv_queue_qp(connection->queue)->qp_num;
	connection->handshake.psn = frame->psn;
	return connection;
}

static void take_request(struct anyv_ipoib_peer *peer, const struct anyv_ipoib_frame *frame)
{
	struct anyv_ipoib_connection *connection = NULL;

	anyv_list_for_each (node, &inbound)
		if (connection_of(node)->peer == peer)
			connection = connection_of(node);
	if (frame->kind == ANYV_IPOIB_DISCONNECT) {
		if (is_about(connection, frame))
			close_inbound(connection);
		return;
	}
	if (!is_about(connection, frame)) {
		if (connection)
			close_inbound(connection);
		connection = open_inbound(peer, frame);
	}
	if (connection)
		anyv_ipoib_tell(peer, &connection->handshake);
}

void anyv_ipoib_handshake(const struct anyv_ipoib_frame *frame, uint16_t lid)
{
	struct anyv_ipoib_peer *peer = srq ? anyv_ipoib_peer_for(&frame->sender, lid) : NULL;

	if (!peer)
		return;
	if (frame->kind == ANYV_IPOIB_ACCEPT)
		take_acceptance(peer, frame);
	else
		take_request(peer, frame);
	anyv_ipoib_peer_put(peer);
}

int anyv_ipoib_connected_post(struct anyv_buffer *receive)
{
	struct ibv_sge whole = { (uintptr_t)receive->data, FRAME_SIZE, receive_region->lkey };

	return anyv_srq_receive(srq, &receive->request, &whole, 1);
}

static void received(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_buffer *buffer = anyv_buffer_of(request);

	if (anyv_ipoib.stopping)
		return;
	buffer->length = wc->byte_len;
	if (wc->status)
		anyv_ipoib_connected_post(buffer);
	else
		anyv_ipoib_receive(buffer, wc->slid);
}

/* In a sealed memfd that stays open, so that a sender on this machine fills them with no system
 * call. */
static struct ibv_mr *register_receives(void)
{
	const size_t size = (size_t)RECEIVES * RECEIVE_STRIDE;
	int file = memfd_create("ipoib", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	void *memory =
		file < 0 || ftruncate(file, (off_t)size) || fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK)
			? MAP_FAILED
			: mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);

	return memory == MAP_FAILED
		       ? NULL
		       : ibv_reg_mr(anyv_ipoib.device->pd, memory, size, IBV_ACCESS_LOCAL_WRITE);
}

void anyv_ipoib_connected_open(void)
{
	struct ibv_srq_init_attr attr = { .attr = { .max_wr = RECEIVES, .max_sge = 1 } };
	int error;

	srq = ibv_create_srq(anyv_ipoib.device->pd, &attr);
	error = srq && (receive_region = register_receives()) ? 0 : -errno;
	for (size_t i = 0; i < RECEIVES && receive_region && !error; i++) {
		receives[i] = (struct anyv_buffer){
			.request.done = received,
			.owner = srq,
			.data = (uint8_t *)receive_region->addr + i * RECEIVE_STRIDE,
		};
		error = anyv_ipoib_connected_post(&receives[i]);
	}
	if (error)
		anyv_ipoib_fail("cannot make the SRQ of connected mode: %s", strerror(-error));
}

void anyv_ipoib_disconnect_all(void)
{
	while (outbound.first)
		anyv_ipoib_disconnect(connection_of(outbound.first)->peer);
}

void anyv_ipoib_connected_close(void)
{
	anyv_ipoib_disconnect_all();
	while (inbound.first)
		close_inbound(connection_of(inbound.first));
	if (srq) {
		ibv_destroy_srq(srq);
		ibv_dereg_mr(receive_region);
	}
}
