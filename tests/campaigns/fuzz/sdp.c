/* Links: anyv_sdp */
/* SDP's parsers, and two live streams joined by a fake transport. The input chooses the program's
 * calls, the order of completions and alarms, and messages to forge. Until it forges one, neither
 * end may find fault with the other, lose a byte, stall, or keep talking with nothing to say. */
#include "base/heap.h"
#include "observe/log.h"
#include "ulp/sdp/stream.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (fputs(#condition "\n", stderr), abort()))

enum { DEPTH = 64, LONGEST_CALL = 1 << 17, PERIOD = 251, MOST_STEPS = 100000 };

struct work {
	struct anyv_request *request;
	enum ibv_wr_opcode opcode;
	struct ibv_sge local;
	uint64_t remote;
};

struct fifo {
	struct work items[DEPTH];
	unsigned first, count;
};

struct anyv_queue {
	struct anyv_sdp *stream; /* NULL once the program has closed it */
	struct anyv_conn *conn;	 /* NULL once it is torn down */
	struct rdma_cm_id id;
	struct fifo receives, sends;
	unsigned delivered; /* of the sends; they are yet to be called back */
	size_t written, read;
};

static struct anyv_queue ends[2];
static struct anyv_list tasks;
static struct anyv_timer *alarms;
static struct ibv_mr *exposed[2];
static const uint8_t *input, *input_end;
static uint8_t pattern[LONGEST_CALL + PERIOD];
static bool honest, exact;
static int lingering;
static uint64_t clock_ns;

static unsigned next(void)
{
	return input < input_end ? *input++ : 0;
}

static struct work *at(struct fifo *fifo, unsigned index)
{
	return &fifo->items[(fifo->first + index) % DEPTH];
}

static void complete(struct fifo *fifo, enum ibv_wc_status status, uint32_t length)
{
	struct anyv_request *request = at(fifo, 0)->request;

	fifo->first++;
	fifo->count--;
	request->done(request, &(struct ibv_wc){ .status = status, .byte_len = length });
}

static struct anyv_queue *other(const struct anyv_queue *end)
{
	return &ends[end == ends];
}

static void arrive(struct anyv_queue *end, const void *bytes, uint32_t length)
{
	struct ibv_sge place = at(&end->receives, 0)->local;

	if (!end->conn)
		return;
	REQUIRE(!honest || (end->receives.count && length <= place.length));
	if (!end->receives.count)
		return;
	memcpy(anyv_pointer(place.addr), bytes, ANYV_MIN(length, place.length));
	complete(&end->receives, length <= place.length ? IBV_WC_SUCCESS : IBV_WC_LOC_LEN_ERR,
		 length);
}

static bool deliver(struct anyv_queue *end)
{
	const struct work *work = at(&end->sends, end->delivered);
	const struct ibv_mr *source = exposed[other(end) - ends];

	if (end->delivered == end->sends.count)
		return false;
	end->delivered++;
	if (work->opcode == IBV_WR_SEND)
		arrive(other(end), anyv_pointer(work->local.addr), work->local.length);
	if (work->opcode != IBV_WR_RDMA_READ)
		return true;
	if (source && work->remote - (uintptr_t)source->addr <= source->length &&
	    work->local.length <= (uintptr_t)source->addr + source->length - work->remote)
		memcpy(anyv_pointer(work->local.addr), anyv_pointer(work->remote),
		       work->local.length);
	else
		exact = false; /* a forged advertisement, or a lender that has gone */
	return true;
}

static int call_back_sends(struct anyv_queue *end)
{
	int count = (int)end->delivered;

	for (; end->delivered; end->delivered--)
		complete(&end->sends, IBV_WC_SUCCESS, 0);
	return count;
}

static bool run_tasks(void)
{
	bool any = tasks.first;

	while (tasks.first) {
		struct anyv_task *task =
			ANYV_CONTAINER(anyv_list_pop(&tasks), struct anyv_task, node);

		task->run(task);
	}
	return any;
}

static void ring_alarm(void)
{
	if (alarms) {
		struct anyv_alarm *alarm = ANYV_CONTAINER(alarms, struct anyv_alarm, timer);

		anyv_alarm_stop(NULL, alarm);
		alarm->ring(alarm);
	}
}

static bool progress(void)
{
	int moved = run_tasks();

	for (int i = 0; i < 2; i++)
		moved += deliver(&ends[i]) + call_back_sends(&ends[i]);
	return moved;
}

/* The fake world. */

uint64_t anyv_now(void)
{
	return clock_ns;
}

struct ibv_mr *(ibv_reg_mr)(struct ibv_pd *pd, void *address, size_t length, int access)
{
	struct ibv_mr *region = malloc(sizeof(*region));

	*region = (struct ibv_mr){ .pd = pd, .addr = address, .length = length };
	if (access & IBV_ACCESS_REMOTE_READ)
		exposed[(void *)pd == &ends[1]] = region;
	return region;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
				unsigned access)
{
	(void)iova;
	return (ibv_reg_mr)(pd, address, length, (int)access);
}

int ibv_dereg_mr(struct ibv_mr *region)
{
	for (int i = 0; i < 2; i++)
		if (exposed[i] == region)
			exposed[i] = NULL;
	free(region);
	return 0;
}

int anyv_queue_receive(struct anyv_queue *queue, struct anyv_request *request,
		       const struct ibv_sge *list, int count)
{
	REQUIRE(count == 1 && queue->receives.count < queue->conn->cap.max_recv_wr);
	*at(&queue->receives, queue->receives.count++) =
		(struct work){ .request = request, .local = *list };
	return 0;
}

int anyv_queue_send(struct anyv_queue *queue, const struct ibv_send_wr *chain)
{
	REQUIRE(queue->conn && queue->sends.count < DEPTH);
	*at(&queue->sends, queue->sends.count++) =
		(struct work){ anyv_pointer(chain->wr_id), chain->opcode,
			       chain->num_sge ? *chain->sg_list : (struct ibv_sge){ 0 },
			       chain->wr.rdma.remote_addr };
	return 0;
}

int anyv_queue_reap(struct anyv_queue *queue)
{
	const struct work *work = at(&queue->sends, queue->delivered);

	if (work->opcode != IBV_WR_SEND && next() % 2)
		deliver(queue);
	return call_back_sends(queue);
}

static void tear_down(struct anyv_task *task)
{
	struct anyv_conn *conn = ANYV_CONTAINER(task, struct anyv_conn, teardown);
	struct anyv_queue *end = conn->queue;

	call_back_sends(end);
	while (end->sends.count)
		complete(&end->sends, IBV_WC_WR_FLUSH_ERR, 0);
	while (end->receives.count)
		complete(&end->receives, IBV_WC_WR_FLUSH_ERR, 0);
	end->conn = NULL;
	conn->queue = NULL;
	conn->ops->closed(conn, conn->error);
	if (other(end)->conn)
		anyv_conn_close(other(end)->conn, 0);
}

void anyv_conn_close(struct anyv_conn *conn, int error)
{
	if (conn->state == ANYV_CONN_CLOSING)
		return;
	conn->state = ANYV_CONN_CLOSING;
	conn->error = error;
	conn->teardown.run = tear_down;
	anyv_list_append(&tasks, &conn->teardown.node);
}

static void attach(struct anyv_conn *conn, struct anyv_queue *end)
{
	struct rdma_conn_param param = { 0 };

	end->conn = conn;
	conn->queue = end;
	conn->id = &end->id;
	conn->pd = (void *)end;
	REQUIRE(!conn->ops->prepare(conn, &param));
}

void anyv_conn_dial(struct anyv_conn *conn, enum rdma_port_space space,
		    const struct sockaddr *source, const struct sockaddr *destination)
{
	(void)space, (void)source, (void)destination;
	attach(conn, &ends[0]);
}

void anyv_conn_accept(struct anyv_conn *conn, const struct rdma_cm_event *request)
{
	(void)request;
	conn->passive = true;
	attach(conn, &ends[1]);
}

void anyv_task_defer(struct anyv_reactor *reactor, struct anyv_task *task)
{
	(void)reactor;
	anyv_list_append(&tasks, &task->node);
}

void anyv_task_cancel(struct anyv_reactor *reactor, struct anyv_task *task)
{
	(void)reactor;
	anyv_list_remove(&tasks, &task->node);
}

void anyv_alarm_start(struct anyv_reactor *reactor, struct anyv_alarm *alarm, uint64_t delay_ns)
{
	(void)reactor;
	anyv_heap_put(&alarms, &alarm->timer, clock_ns + delay_ns);
}

void anyv_alarm_stop(struct anyv_reactor *reactor, struct anyv_alarm *alarm)
{
	(void)reactor;
	anyv_heap_remove(&alarms, &alarm->timer);
}

struct anyv_reactor *anyv_socket_reactor(const struct anyv_socket *socket)
{
	(void)socket;
	return NULL;
}

void anyv_socket_defer(const struct anyv_socket *socket, struct anyv_task *task)
{
	anyv_task_defer(anyv_socket_reactor(socket), task);
}

void anyv_socket_cancel(const struct anyv_socket *socket, struct anyv_task *task)
{
	anyv_task_cancel(anyv_socket_reactor(socket), task);
}

int anyv_reactor_create_id(struct anyv_reactor *reactor, struct anyv_id_handler *handler,
			   enum rdma_port_space space, struct rdma_cm_id **id)
{
	(void)reactor, (void)handler, (void)space;
	*id = &ends[0].id;
	return 0;
}

/* What makes no difference to the two streams. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
// clang-format off
// NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter)
int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr) { return 0; }
int rdma_listen(struct rdma_cm_id *id, int backlog) { return 0; }
int rdma_reject(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len) { return 0; }
int rdma_destroy_id(struct rdma_cm_id *id) { return 0; }
int rdma_set_option(struct rdma_cm_id *id, int level, int optname, void *optval, size_t optlen) { return 0; }
unsigned anyv_sockets_next_shard(unsigned shard) { return shard; }
void anyv_socket_meters_publish(struct anyv_socket_meters *meters) {}
void anyv_conn_keep_alive(struct anyv_conn *conn, uint64_t interval_ns) {}
void anyv_sockets_serve(bool thorough) {}
void anyv_explain(const char *format, ...) {}
// NOLINTEND(misc-unused-parameters,readability-non-const-parameter)
// clang-format on
#pragma GCC diagnostic pop

void anyv_sockets_linger(int change)
{
	lingering += change;
}

void anyv_explain_cause(const void *cause, const char *format, ...)
{
	(void)cause, (void)format;
}

void anyv_socket_changed(struct anyv_socket *socket, unsigned events)
{
	(void)socket, (void)events;
}

/* The two programs. */

static size_t next_size(void)
{
	unsigned byte = next();

	return ((size_t)(1 + byte % 16) << byte / 16) % LONGEST_CALL + 1;
}

static void send_some(struct anyv_queue *end, size_t size, int flags)
{
	struct iovec piece = { pattern + end->written % PERIOD, size };
	struct anyv_io io = { .flags = flags, .piece = &piece, .left = size };
	ssize_t result;

	io.may_queue = size % 2;
	result = anyv_sock_ops.send(&end->stream->sock.socket, &io);
	REQUIRE(result < 0 ? io.left == size : io.left == size - (size_t)result);
	end->written += size - io.left;
}

static bool receive_some(struct anyv_queue *end, size_t size, int flags)
{
	static uint8_t got[LONGEST_CALL];
	struct iovec piece = { got, size };
	struct msghdr message = { 0 };
	struct anyv_io io = { .message = &message, .flags = flags, .piece = &piece, .left = size };
	ssize_t result = anyv_sock_ops.receive(&end->stream->sock.socket, &io);

	if (result <= 0 || flags & MSG_OOB)
		return false;
	REQUIRE(!exact || flags & MSG_TRUNC ||
		!memcmp(got, pattern + end->read % PERIOD, (size_t)result));
	end->read += flags & MSG_PEEK ? 0 : (size_t)result;
	return true;
}

/* Mostly with the numbers that are due, so that it gets past the first checks. */
static void forge(struct anyv_queue *end)
{
	uint8_t bytes[ANYV_SDP_LONGEST_HEADERS + UINT8_MAX] = { 0 };
	struct anyv_sdp_message message = { .sequence = end->stream->in.sequence + 1,
					    .acknowledged = end->stream->out.sequence };
	uint32_t length;

	message.type = (uint8_t)next();
	message.buffers = (uint16_t)next();
	message.size = (uint32_t)next_size() - 2;
	message.payload = next();
	length = anyv_sdp_write(&message, bytes) + message.payload;
	for (unsigned place; (place = next()) % 4 == 1;)
		bytes[place / 4] = (uint8_t)next();
	honest = exact = false;
	arrive(end, bytes, length);
}

static void release(struct anyv_queue *end)
{
	struct anyv_sdp *stream = end->stream;

	end->stream = NULL;
	if (stream)
		anyv_sock_ops.close(&stream->sock.socket);
}

static void call(struct anyv_queue *end, unsigned choice, bool may_block)
{
	static const int read_flags[] = { 0, MSG_PEEK, MSG_TRUNC, MSG_OOB };

	if (choice < 3) {
		send_some(end, next_size(), choice == 2 && may_block ? 0 : MSG_DONTWAIT);
	} else if (choice == 3) {
		exact &= end->stream->sock.options[ANYV_SOCK_URGENT_INLINE] != 0;
		send_some(end, next_size(), MSG_OOB | MSG_DONTWAIT);
	} else if (choice < 8) {
		receive_some(end, next_size(),
			     read_flags[choice - 4] | (may_block ? 0 : MSG_DONTWAIT));
	} else if (choice == 8) {
		anyv_sock_ops.ioctl(&end->stream->sock.socket, FIONREAD, &(int){ 0 });
		anyv_sock_ops.poll(&end->stream->sock.socket);
	} else if (choice == 9) {
		send_some(end, 1 + next() % 4, MSG_DONTWAIT);
	} else if (choice == 10) {
		anyv_sock_ops.shutdown(&end->stream->sock.socket, SHUT_WR);
	} else if (choice == 11) {
		forge(end);
	} else if (choice == 12 && may_block) {
		release(end);
	}
}

static void step(bool may_block)
{
	unsigned byte = next(), choice = byte / 2 % 20;
	struct anyv_queue *end = &ends[byte % 2];

	if (choice < 13 && end->stream)
		call(end, choice, may_block);
	else if (choice < 16)
		for (unsigned count = byte / 40 * 6 + 1; count-- && deliver(end);)
			;
	else if (choice == 16)
		call_back_sends(end);
	else if (choice == 17)
		ring_alarm();
	else
		run_tasks();
}

/* A lender or a reader waits. Among honest peers, only the alarms are needed to end that. */
int anyv_socket_block(struct anyv_socket *socket, struct anyv_io *io, uint64_t limit_ns,
		      anyv_socket_undo *undo)
{
	(void)io, (void)undo;
	clock_ns += limit_ns / 8 + 1;
	if (input < input_end) {
		step(false);
	} else if (!progress() && !limit_ns) {
		REQUIRE(alarms || !honest);
		if (!alarms)
			anyv_conn_close(&anyv_sock_of(socket)->conn, 0);
		ring_alarm();
	}
	return 0;
}

static struct anyv_socket *make_socket(unsigned settings)
{
	struct anyv_socket *socket;
	struct anyv_sock *sock;

	REQUIRE(!anyv_sdp_socket(AF_INET, SOCK_STREAM, 0, &socket));
	sock = anyv_sock_of(socket);
	sock->options[ANYV_SOCK_URGENT_INLINE] = (settings & 4) != 0;
	sock->options[ANYV_SOCK_RECEIVE_BUFFER] = settings & 8 ? 1 : settings & 1 ? 8192 : 1 << 20;
	anyv_sdp_of(sock)->lend_threshold = 8192;
	return socket;
}

static void open_streams(unsigned settings)
{
	struct rdma_cm_event request = { .event = RDMA_CM_EVENT_CONNECT_REQUEST,
					 .param.conn.private_data_len = ANYV_SDP_HELLO_ROOM };
	struct anyv_socket *listener = make_socket(settings), *client = make_socket(settings),
			   *server;
	struct anyv_id_handler *handler = &anyv_sock_of(listener)->port_handler;

	memset(ends, 0, sizeof(ends));
	ends[0].stream = anyv_sdp_of(anyv_sock_of(client));
	REQUIRE(!anyv_sock_ops.listen(listener, 1));
	REQUIRE(anyv_sock_ops.connect(client, &(struct sockaddr){ .sa_family = AF_INET },
				      sizeof(struct sockaddr)) == -EINPROGRESS);
	request.param.conn.private_data = ends[0].stream->hello;
	handler->event(handler, &request);
	ends[1].stream = ANYV_CONTAINER(ends[1].conn, struct anyv_sdp, sock.conn);
	request.param.conn.private_data = ends[1].stream->hello;
	for (int i = 0; i < 2; i++)
		ends[i].conn->ops->established(ends[i].conn, &request.param.conn);
	run_tasks();
	REQUIRE(!anyv_sock_ops.accept(listener, &server));
	anyv_sock_ops.close(listener);
}

static void settle(void)
{
	for (unsigned steps = 0; progress(); steps++)
		REQUIRE(steps < MOST_STEPS);
}

static void finish(void)
{
	bool whole = honest && ends[0].stream && ends[1].stream;

	do
		settle();
	while (whole && receive_some(&ends[0], LONGEST_CALL, 0) +
				receive_some(&ends[1], LONGEST_CALL, 0) + progress());
	for (int i = 0; whole && i < 2; i++) {
		REQUIRE(!ends[i].stream->sock.broken);
		REQUIRE(!ends[i].conn ||
			anyv_sock_ops.poll(&ends[i].stream->sock.socket) & POLLOUT);
		REQUIRE(!exact || ends[i].read == ends[!i].written);
		REQUIRE(ends[i].stream->sock.peer_finished == ends[!i].stream->sock.write_shut);
	}
	release(&ends[0]);
	release(&ends[1]);
	settle();
	REQUIRE(!whole || !ends[0].conn);
	if (ends[0].conn)
		anyv_conn_close(ends[0].conn, 0);
	settle();
	REQUIRE(!ends[1].conn && !alarms && !lingering);
}

/* Windows fill only in long runs, which mutation is slow to find. These neither forge nor close. */
static void invent_long_run(unsigned seed)
{
	static uint8_t script[1024];

	for (size_t i = 0; i < sizeof(script); i++)
		do
			script[i] = (uint8_t)rand_r(&seed);
		while (script[i] / 2U % 20 - 10 < 3);
	input = script;
	input_end = script + sizeof(script);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	uint64_t violations = anyv_sdp_meters.shards[0].values[ANYV_SOCK_VIOLATIONS];
	struct anyv_sdp_message message;
	struct anyv_sdp_hello hello;

	if (!anyv_sdp_parse(data, (uint32_t)size, &message))
		REQUIRE(message.payload <= size - ANYV_SDP_HEADER_SIZE);
	for (int form = ANYV_SDP_FULL_HELLO; form <= ANYV_SDP_ANSWER; form++)
		anyv_sdp_parse_hello((enum anyv_sdp_greeting)form, data, size, &hello);

	for (size_t i = pattern[1] ? sizeof(pattern) : 0; i < sizeof(pattern); i++)
		pattern[i] = (uint8_t)(i % PERIOD);
	input = data;
	input_end = data + size;
	honest = exact = true;
	open_streams(next());
	if (size > 3 && data[0] >= 0xe0)
		invent_long_run((unsigned)(data[1] | data[2] << 8 | data[3] << 16));
	while (input < input_end)
		step(true);
	finish();
	REQUIRE(!honest || anyv_sdp_meters.shards[0].values[ANYV_SOCK_VIOLATIONS] == violations);
	return 0;
}
