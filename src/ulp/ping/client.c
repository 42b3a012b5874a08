#include "ulp/ping/ping.h"

#include "base/timer.h"
#include "ulp/tool/tool.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static struct {
	struct anyv_ping_session session;
	uint8_t private_data;
	uint64_t started, finished; /* rounds */
	uint64_t first_time, last_time, *start_times;
	const char *device;
	bool sink_offered, has_offer, writing, closed;
} client;

static struct anyv_ping_session *const session = &client.session;

static bool wants_more(uint64_t rounds)
{
	return !session->options->count || rounds < session->options->count;
}

static void fill_source(void)
{
	enum { FIRST = 'A', LETTERS = 'z' - 'A' + 1 };
	uint32_t size = session->memory.size;
	char *text = (char *)session->source;
	uint32_t at = (uint32_t)snprintf(text, size, "rdma-ping-%" PRIu64 ": ", client.started);

	for (uint64_t letter = client.started; at < size; at++)
		text[at] = (char)(FIRST + letter++ % LETTERS);
	text[size - 1] = '\0';
}

static void start_round(void)
{
	if (session->test == ANYV_PING)
		fill_source();
	client.start_times[client.started++ % session->options->depth] = anyv_now();
	switch (session->test) {
	case ANYV_PING:
		anyv_ping_offer(session, session->source);
		break;
	case ANYV_PING_READ_LATENCY:
		anyv_ping_transfer(session, IBV_WR_RDMA_READ, session->sink, session->memory.size);
		break;
	case ANYV_PING_WRITE_LATENCY:
		client.writing = true;
		anyv_ping_write_round(session, client.started);
		break;
	default:
		anyv_ping_transfer(session, IBV_WR_RDMA_WRITE, session->source,
				   session->memory.size);
	}
}

static void start_rounds(void)
{
	uint32_t depth = session->test == ANYV_PING_BANDWIDTH ? session->options->depth : 1;

	if (!client.started)
		client.first_time = anyv_now();
	while (client.started - client.finished < depth && wants_more(client.started))
		start_round();
	if (client.started == client.finished)
		anyv_ping_finish(session);
}

static void finish_round(void)
{
	uint64_t start = client.start_times[client.finished++ % session->options->depth];

	client.last_time = anyv_now();
	anyv_ping_record((client.last_time - start) /
			 (session->test == ANYV_PING_WRITE_LATENCY ? 2 : 1));
	start_rounds();
}

static void transfer_done(struct anyv_request *request, const struct ibv_wc *wc)
{
	(void)request;
	client.writing = false;
	if (anyv_ping_succeeded(session, wc) && session->test != ANYV_PING_WRITE_LATENCY)
		finish_round();
}

static void go_ahead(void)
{
	client.sink_offered = !client.sink_offered;
	if (client.sink_offered) {
		anyv_ping_offer(session, session->sink);
		return;
	}
	if (session->options->validate &&
	    memcmp(session->source, session->sink, session->memory.size) != 0) {
		anyv_ping_fail(session, "data mismatch in ping %" PRIu64, client.finished);
		return;
	}
	if (session->options->verbose)
		anyv_ping_print("ping data: ", session->sink, session->memory.size);
	finish_round();
}

static void received(struct anyv_ping_session *from, const uint8_t *message, uint32_t length)
{
	if (from->test == ANYV_PING) {
		if (client.started)
			go_ahead();
	} else if (!client.has_offer && anyv_ping_take_offer(from, message, length)) {
		client.has_offer = true;
		start_rounds();
	}
}

static int prepare(struct anyv_conn *conn, struct rdma_conn_param *param)
{
	client.device = ibv_get_device_name(conn->id->verbs->device);
	client.private_data = (uint8_t)session->test;
	param->private_data = &client.private_data;
	param->private_data_len = sizeof(client.private_data);
	return anyv_ping_prepare(session);
}

static void established(struct anyv_conn *conn, const struct rdma_conn_param *peer)
{
	(void)conn;
	if (session->test != ANYV_PING &&
	    (!peer->private_data_len || *(const uint8_t *)peer->private_data != session->test))
		anyv_ping_fail(session, "the server does not know the %s test; is it rping?",
			       anyv_ping_test_names[session->test]);
	else if (!anyv_ping_allocate(session, session->options->size))
		return;
	else if (session->test == ANYV_PING)
		start_rounds();
	else
		anyv_ping_offer(session, session->sink);
}

static void closed(struct anyv_conn *conn, int error)
{
	(void)conn;
	if (error)
		anyv_ping_fail(session, "cannot connect: %s", strerror(-error));
	else if (!session->finished)
		anyv_ping_fail(session, "the connection ended after %" PRIu64 " rounds",
			       client.finished);
	anyv_ping_free(session);
	client.closed = true;
}

static void stop(void)
{
	anyv_ping_finish(session);
}

int anyv_ping_client(const struct anyv_ping_options *options)
{
	static const struct anyv_conn_ops ops = { prepare, established, closed };
	struct anyv_reactor *reactor = anyv_tool_reactor(stop);

	client.start_times = calloc(options->depth, sizeof(*client.start_times));
	if (!client.start_times)
		anyv_tool_exit(ANYV_TOOL_FAILED, "out of memory");
	anyv_ping_init(session, reactor, options, &ops);
	session->test = options->test;
	session->received = received;
	session->transfer.done = transfer_done;
	anyv_conn_dial(&session->conn, RDMA_PS_TCP,
		       options->source.ss_family ? (const struct sockaddr *)&options->source : NULL,
		       (const struct sockaddr *)&options->address);
	while (!client.closed) {
		if (!client.has_offer || session->conn.state != ANYV_CONN_ESTABLISHED)
			anyv_reactor_turn(reactor);
		else if (session->test == ANYV_PING_WRITE_LATENCY && !client.writing &&
			 anyv_ping_has_round(session, client.started))
			finish_round();
		else
			anyv_ping_spin(reactor);
	}
	if (client.finished)
		anyv_ping_report(options, client.device, client.last_time - client.first_time);
	anyv_reactor_destroy(reactor);
	free(client.start_times);
	return session->failed ? ANYV_TOOL_FAILED : 0;
}
