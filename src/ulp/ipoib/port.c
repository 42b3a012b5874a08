#include "ulp/ipoib/ipoib.h"

#include <errno.h>
#include <sys/epoll.h>
#include <unistd.h>

enum { QKEY = 0x0b1b }; /* what subnet managers give IPoIB */
enum { SENDS = 640, READ_BYTES = 256 * 1024 };
enum { READ_BUDGET = 64, MOST_HELD = 64, MODERATION_COUNT = 16, MODERATION_MICROSECONDS = 20 };
/* What the interface may not take from the ring: for ARP, and for frames that were held. */
enum { RESERVE = MOST_HELD + 16 };
/* A read needs that, and room for its segments. */
enum { LOW_WATER = RESERVE + ANYV_MOST_JOINED };
#define LONGEST_PAUSE (2 * ANYV_SECOND)

struct held_frame {
	struct anyv_node node;
	uint32_t length;
	uint8_t bytes[];
};

/* A segment's frame has only its headers. The rest stays in the frame that it was cut from. */
static struct cut {
	struct anyv_buffer *whole;
	struct iovec rest;
	unsigned segments; /* that point into this frame */
} cuts[SENDS];

static struct anyv_queue *datagrams;
static struct anyv_buffers sends, receives;
static struct anyv_source interface;
static struct anyv_joiner joiner;
static struct anyv_list aboard; /* the receives that it points into */

struct ibv_qp *anyv_ipoib_qp(void)
{
	return anyv_queue_qp(datagrams);
}

struct ibv_ah_attr anyv_ipoib_path(const union ibv_gid *gid, uint16_t lid)
{
	return (struct ibv_ah_attr){
		.grh = { .dgid = *gid, .sgid_index = anyv_ipoib.gid_index, .hop_limit = 64 },
		.dlid = lid,
		.is_global = 1,
		.port_num = 1
	};
}

/* A device that cannot moderate still works. */
void anyv_ipoib_moderate(struct anyv_queue *queue)
{
	struct ibv_modify_cq_attr attr = { IBV_CQ_ATTR_MODERATE,
					   { MODERATION_COUNT, MODERATION_MICROSECONDS } };

	ibv_modify_cq(anyv_queue_qp(queue)->recv_cq, &attr);
}

static struct cut *cut_of(const struct anyv_buffer *frame)
{
	return &cuts[frame - sends.all];
}

/* Makes the frame's bytes one piece. */
static void gather(struct anyv_buffer *frame)
{
	struct iovec *rest = &cut_of(frame)->rest;

	if (rest->iov_len)
		memcpy(frame->data + frame->length - rest->iov_len, rest->iov_base, rest->iov_len);
}

static void recycle(struct anyv_buffer *frame)
{
	struct anyv_buffer *whole = cut_of(frame)->whole;

	*cut_of(frame) = (struct cut){ 0 };
	anyv_buffer_give(&sends, frame);
	if (whole && !--cut_of(whole)->segments)
		anyv_buffer_give(&sends, whole);
	if (!interface.events && sends.available > LOW_WATER + READ_BUDGET && !anyv_ipoib.stopping)
		anyv_reactor_watch(anyv_ipoib.reactor, &interface, EPOLLIN);
}

void anyv_ipoib_drop(struct anyv_buffer *frame)
{
	anyv_ipoib_count(ANYV_IPOIB_DROPPED);
	recycle(frame);
}

void anyv_ipoib_refuse(struct anyv_buffer *frame, uint32_t size)
{
	uint8_t reply[ANYV_IPOIB_LONGEST_CONTROL];
	struct iovec pieces[] = { { &(struct virtio_net_hdr){ 0 }, sizeof(struct virtio_net_hdr) },
				  { reply, 0 } };

	gather(frame);
	pieces[1].iov_len =
		anyv_ipoib_too_big(frame->data, frame->length, size - ANYV_IPOIB_HEADER, reply);
	if (writev(interface.fd, pieces, 2) < 0)
		anyv_ipoib_count(ANYV_IPOIB_DROPPED);
	anyv_ipoib_drop(frame);
}

static void sent(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_buffer *frame = anyv_buffer_of(request);
	struct anyv_ipoib_peer *peer = frame->owner;

	if (!wc->status) {
		recycle(frame);
	} else {
		anyv_ipoib_drop(frame);
		if (wc->status != IBV_WC_WR_FLUSH_ERR && wc->qp_num == anyv_ipoib.self.qpn)
			anyv_ipoib_fail("a datagram failed: %s", ibv_wc_status_str(wc->status));
		if (wc->status != IBV_WC_WR_FLUSH_ERR)
			anyv_ipoib_disconnect(peer);
	}
	anyv_ipoib_peer_put(peer);
}

void anyv_ipoib_post(struct anyv_buffer *frame, struct anyv_ipoib_peer *peer,
		     struct anyv_queue *queue)
{
	const struct iovec *rest = &cut_of(frame)->rest;
	const uint32_t size = (uint32_t)rest->iov_len, key = sends.region->lkey;
	struct ibv_sge spans[] = { { (uintptr_t)frame->data, frame->length - size, key },
				   { (uintptr_t)rest->iov_base, size, key } };
	struct ibv_send_wr wr = { .wr_id = (uintptr_t)&frame->request,
				  .sg_list = spans,
				  .num_sge = size ? 2 : 1,
				  .opcode = IBV_WR_SEND,
				  .wr.ud = { peer->ah, peer->address.qpn, QKEY } };
	int error;

	/* Only a ring that is filling up asks to be woken: enough of it, then, to resume reading.
	 */
	if (sends.available < LOW_WATER + 2 * READ_BUDGET)
		wr.send_flags = IBV_SEND_SIGNALED;
	frame->owner = peer;
	peer->references++;
	anyv_ipoib_count(queue ? ANYV_IPOIB_SENT_CONNECTED : ANYV_IPOIB_SENT);
	error = anyv_queue_send(queue ? queue : datagrams, &wr);
	if (error && queue)
		anyv_ipoib_disconnect(peer);
	else if (error && !anyv_ipoib.stopping)
		anyv_ipoib_fail("cannot send a datagram: %s", strerror(-error));
}

void anyv_ipoib_tell(struct anyv_ipoib_peer *peer, struct anyv_ipoib_frame *frame)
{
	struct anyv_buffer *buffer = anyv_buffer_take(&sends);

	if (!buffer)
		return;
	frame->sender = anyv_ipoib.self;
	buffer->length = anyv_ipoib_encode(frame, buffer->data);
	anyv_ipoib_post(buffer, peer, NULL);
}

void anyv_ipoib_tell_group(const struct in6_addr *group, struct anyv_ipoib_frame *frame)
{
	struct anyv_ipoib_peer *peer = anyv_ipoib_group_peer(group);

	if (peer)
		anyv_ipoib_tell(peer, frame);
	anyv_ipoib_peer_put(peer);
}

void anyv_ipoib_hold(struct anyv_ipoib_backlog *backlog, struct anyv_buffer *frame)
{
	struct held_frame *held =
		backlog->count < MOST_HELD ? malloc(sizeof(*held) + frame->length) : NULL;

	if (!held) {
		anyv_ipoib_drop(frame);
		return;
	}
	*held = (struct held_frame){ .length = frame->length };
	gather(frame);
	memcpy(held->bytes, frame->data, frame->length);
	anyv_list_append(&backlog->frames, &held->node);
	backlog->count++;
	recycle(frame);
}

void anyv_ipoib_release(struct anyv_ipoib_backlog *backlog, struct anyv_ipoib_peer *peer)
{
	struct anyv_list frames = backlog->frames;

	*backlog = (struct anyv_ipoib_backlog){ 0 };
	while (frames.first) {
		struct held_frame *held =
			ANYV_CONTAINER(anyv_list_pop(&frames), struct held_frame, node);
		struct anyv_buffer *frame = peer ? anyv_buffer_take(&sends) : NULL;

		if (frame) {
			frame->length = held->length;
			memcpy(frame->data, held->bytes, held->length);
			anyv_ipoib_peer_send(peer, frame);
		} else {
			anyv_ipoib_count(ANYV_IPOIB_DROPPED);
		}
		free(held);
	}
}

static void send_segments(const struct in6_addr *destination, const struct virtio_net_hdr *offload,
			  struct anyv_buffer *whole)
{
	struct anyv_cutter cutter;

	if (!anyv_cutter_start(&cutter, offload, whole->data + ANYV_IPOIB_HEADER,
			       whole->length - ANYV_IPOIB_HEADER) ||
	    cutter.length - cutter.payload > cutter.segment_size * ANYV_MOST_JOINED) {
		anyv_ipoib_drop(whole);
		return;
	}
	/* One is this loop's. */
	cut_of(whole)->segments = 1;
	for (struct anyv_buffer *frame;
	     cutter.next < cutter.length && (frame = anyv_buffer_take(&sends));) {
		struct iovec rest = anyv_cut(&cutter, frame->data + ANYV_IPOIB_HEADER);

		memcpy(frame->data, whole->data, ANYV_IPOIB_HEADER);
		frame->length = ANYV_IPOIB_HEADER + cutter.payload + (uint32_t)rest.iov_len;
		*cut_of(frame) = (struct cut){ whole, rest, 0 };
		cut_of(whole)->segments++;
		anyv_ipoib_route(destination, frame);
	}
	if (!--cut_of(whole)->segments)
		recycle(whole);
}

/* Returns its length, or 0 if there is none. */
static uint32_t read_packet(void)
{
	struct anyv_buffer *frame = anyv_buffer_take(&sends);
	uint8_t *bytes = frame->data + ANYV_IPOIB_HEADER;
	struct virtio_net_hdr offload;
	struct iovec pieces[] = { { &offload, sizeof(offload) },
				  { bytes, sends.size - ANYV_IPOIB_HEADER } };
	ssize_t got = readv(interface.fd, pieces, 2);
	struct anyv_ipoib_packet packet = { 0 };
	uint32_t length;

	if (got < 0) {
		if (errno != EAGAIN)
			anyv_ipoib_fail("the interface is gone: %s", strerror(errno));
		recycle(frame);
		return 0;
	}
	length = (uint32_t)((size_t)got - sizeof(offload));
	frame->length = ANYV_IPOIB_HEADER + length;
	if (length > pieces[1].iov_len || !anyv_ipoib_wrap(frame->data, frame->length, &packet) ||
	    (!offload.gso_type && !anyv_complete_checksum(&offload, bytes, length)))
		anyv_ipoib_drop(frame);
	else if (offload.gso_type)
		send_segments(&packet.destination, &offload, frame);
	else
		anyv_ipoib_route(&packet.destination, frame);
	if (packet.reports_membership)
		anyv_ipoib_interface_scan();
	return length;
}

/* RC waits for ever for a stopped peer, whose frames then hold up all others. Those that are well
 * are connected again by their next frames. */
static void end_pause(struct anyv_alarm *alarm)
{
	(void)alarm;
	if (!interface.events)
		anyv_ipoib_disconnect_all();
}

static void read_packets(struct anyv_source *source, uint32_t events)
{
	static struct anyv_alarm watchdog = { .ring = end_pause };
	uint32_t bytes = 0, length = 1;

	(void)events;
	for (int i = 0;
	     i < READ_BUDGET && bytes < READ_BYTES && length && sends.available > LOW_WATER; i++)
		bytes += length = read_packet();
	anyv_queue_reap(datagrams);
	/* The kernel's queue then fills, and slows its senders. */
	if (sends.available <= LOW_WATER) {
		anyv_ipoib_count(ANYV_IPOIB_PAUSES);
		anyv_reactor_watch(anyv_ipoib.reactor, source, 0);
		anyv_alarm_start(anyv_ipoib.reactor, &watchdog, LONGEST_PAUSE);
	}
}

static void post_again(struct anyv_buffer *buffer)
{
	if (anyv_ipoib.stopping)
		return;
	if (buffer->owner)
		anyv_ipoib_connected_post(buffer);
	else
		anyv_buffer_receive(&receives, buffer, datagrams);
}

static void deliver(struct anyv_task *task)
{
	unsigned packets = joiner.count;

	(void)task;
	if (packets && writev(interface.fd, joiner.pieces, anyv_joiner_finish(&joiner)) < 0)
		anyv_meter_add(&anyv_ipoib.counters[ANYV_IPOIB_DROPPED], packets);
	while (aboard.first)
		post_again(ANYV_CONTAINER(anyv_list_pop(&aboard), struct anyv_buffer, node));
}

/* A segment waits only for the rest of the completions at hand. */
static void board(struct anyv_buffer *buffer)
{
	static struct anyv_task delivery = { .run = deliver };

	while (!anyv_joiner_add(&joiner, buffer->data + buffer->offset + ANYV_IPOIB_HEADER,
				buffer->length - ANYV_IPOIB_HEADER))
		deliver(NULL);
	anyv_list_append(&aboard, &buffer->node);
	if (joiner.open)
		anyv_task_defer(anyv_ipoib.reactor, &delivery);
	else
		deliver(NULL);
}

void anyv_ipoib_receive(struct anyv_buffer *buffer, uint16_t lid)
{
	struct anyv_ipoib_frame frame;

	anyv_ipoib_decode(buffer->data + buffer->offset, buffer->length, &frame);
	anyv_ipoib_count(frame.kind ? ANYV_IPOIB_RECEIVED : ANYV_IPOIB_DROPPED);
	if (frame.kind == ANYV_IPOIB_IP) {
		board(buffer);
		return;
	}
	post_again(buffer);
	if (frame.kind >= ANYV_IPOIB_CONNECT)
		anyv_ipoib_handshake(&frame, lid);
	else if (frame.kind)
		anyv_ipoib_discover(&frame, lid);
}

/* A group's members get their own datagrams too. */
static bool is_echo(const uint8_t *grh, const struct ibv_wc *wc)
{
	enum { IPV4_SOURCE = 32 };
	const union ibv_gid *own = &anyv_ipoib.self.gid;

	if (wc->src_qp != anyv_ipoib.self.qpn || !(wc->wc_flags & IBV_WC_GRH))
		return false;
	if (IN6_IS_ADDR_V4MAPPED((const struct in6_addr *)own->raw))
		return !memcmp(grh + IPV4_SOURCE, own->raw + 12, sizeof(in_addr_t));
	return !memcmp(grh + offsetof(struct ibv_grh, sgid), own, sizeof(*own));
}

static void received(struct anyv_request *request, const struct ibv_wc *wc)
{
	const uint32_t grh = sizeof(struct ibv_grh);
	struct anyv_buffer *buffer = anyv_buffer_of(request);

	if (anyv_ipoib.stopping)
		return;
	if (wc->status)
		anyv_ipoib_fail("the datagram QP failed: %s", ibv_wc_status_str(wc->status));
	buffer->offset = grh;
	buffer->length = wc->byte_len - grh;
	if (wc->byte_len >= grh && !is_echo(buffer->data, wc))
		anyv_ipoib_receive(buffer, wc->slid);
	else
		post_again(buffer);
}

static int start_qp(struct ibv_qp *qp)
{
	static const int masks[] = { [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
				     [IBV_QPS_RTS] = IBV_QP_SQ_PSN };
	struct ibv_qp_attr attr = { .qkey = QKEY, .port_num = 1 };
	int error = 0;

	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS && !error; attr.qp_state++)
		error = ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]);
	return -error;
}

static int open_queue(void)
{
	struct ibv_qp_init_attr attr = { .cap = { ANYV_IPOIB_RING, 4 * ANYV_IPOIB_RING, 2, 1, 0 },
					 .qp_type = IBV_QPT_UD };
	struct ibv_pd *pd = anyv_ipoib.device->pd;
	/* Whatever MTU the interface is given, a read then takes the whole packet. */
	int error =
		anyv_buffers_open(&sends, pd, SENDS, ANYV_IPOIB_HEADER + UINT16_MAX, 0, NULL, sent);

	if (!error)
		error = anyv_buffers_open(&receives, pd, attr.cap.max_recv_wr,
					  (uint32_t)sizeof(struct ibv_grh) + 4096, 0, NULL,
					  received);
	if (!error)
		error = anyv_queue_create(anyv_ipoib.device->engine, pd, NULL, &attr,
					  ANYV_QUEUE_OWN_CQS | anyv_ipoib.queue_flags, &datagrams);
	if (!error)
		error = start_qp(anyv_ipoib_qp());
	return error ? error : anyv_buffers_receive_all(&receives, datagrams);
}

void anyv_ipoib_port_open(struct ibv_context *context)
{
	const char *name = ibv_get_device_name(context->device);
	int error = -ibv_query_port(context, 1, &anyv_ipoib.port);

	if (!error && anyv_ipoib.port.link_layer != IBV_LINK_LAYER_ETHERNET &&
	    !anyv_tool_is_ours(context))
		anyv_ipoib_fail("%s is InfiniBand, whose groups come from a subnet administrator; "
				"use the kernel's IPoIB there",
				name);
	if (ibv_query_gid(context, 1, anyv_ipoib.gid_index, &anyv_ipoib.self.gid) ||
	    !anyv_ipoib.self.gid.global.interface_id)
		anyv_tool_exit(ANYV_TOOL_MISUSED, "--gid is %u, and %s has no such GID",
			       anyv_ipoib.gid_index, name);
	if (!error)
		error = anyv_reactor_device_for(anyv_ipoib.reactor, context, &anyv_ipoib.device);
	if (!error)
		error = open_queue();
	if (error)
		anyv_ipoib_fail("cannot make a UD QP on %s: %s", name, strerror(-error));
	anyv_ipoib_moderate(datagrams);
	anyv_ipoib.self.qpn = anyv_ipoib_qp()->qp_num;
	anyv_ipoib.datagram_size = 128U << anyv_ipoib.port.active_mtu;
}

void anyv_ipoib_port_start(int fd)
{
	interface = (struct anyv_source){ .fd = fd, .ready = read_packets };
	if (anyv_reactor_watch(anyv_ipoib.reactor, &interface, EPOLLIN))
		anyv_ipoib_fail("cannot watch the interface: %s", strerror(errno));
}

void anyv_ipoib_port_close(void)
{
	anyv_queue_close(datagrams, NULL);
	anyv_buffers_close(&sends);
	anyv_buffers_close(&receives);
}
