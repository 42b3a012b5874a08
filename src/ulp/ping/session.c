#include "ulp/ping/ping.h"

#include "base/timer.h"
#include "ulp/tool/tool.h"

#include <ctype.h>
#include <errno.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>

enum { RECEIVES = 2, MESSAGES = 8, SPINS_FOR_EACH_DISPATCH = 4096 };
#define LONGEST_DEAFNESS (20 * ANYV_MS)

void anyv_ping_finish(struct anyv_ping_session *session)
{
	session->finished = true;
	anyv_conn_close(&session->conn, 0);
}

void anyv_ping_fail(struct anyv_ping_session *session, const char *format, ...)
{
	char text[256];
	va_list arguments;

	if (session->failed)
		return;
	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	anyv_tool_log("%s", text);
	session->failed = true;
	anyv_conn_close(&session->conn, 0);
}

static void check_posted(struct anyv_ping_session *session, int error)
{
	if (error && session->conn.state != ANYV_CONN_CLOSING)
		anyv_ping_fail(session, "cannot post a request: %s", strerror(-error));
}

bool anyv_ping_succeeded(struct anyv_ping_session *session, const struct ibv_wc *wc)
{
	/* Even while closing: a flushed receive may have come before the send that failed. */
	if (wc->status == IBV_WC_WR_FLUSH_ERR)
		anyv_conn_close(&session->conn, 0);
	else if (wc->status && !session->finished)
		anyv_ping_fail(session, "a request failed: %s", ibv_wc_status_str(wc->status));
	return session->conn.state != ANYV_CONN_CLOSING;
}

static void message_done(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_buffer *buffer = anyv_buffer_of(request);
	struct anyv_ping_session *session = buffer->owner;
	uint8_t message[ANYV_OFFER_SIZE];

	if (!anyv_ping_succeeded(session, wc) || wc->opcode == IBV_WC_SEND) {
		anyv_buffer_give(&session->messages, buffer);
		return;
	}
	/* The receive goes back before any answer, which the peer may follow at once. */
	memcpy(message, buffer->data, wc->byte_len);
	check_posted(session, anyv_buffer_receive(&session->messages, buffer, session->conn.queue));
	session->received(session, message, wc->byte_len);
}

void anyv_ping_init(struct anyv_ping_session *session, struct anyv_reactor *reactor,
		    const struct anyv_ping_options *options, const struct anyv_conn_ops *ops)
{
	session->options = options;
	session->conn.reactor = reactor;
	session->conn.ops = ops;
	session->conn.cap = (struct ibv_qp_cap){ .max_send_wr = options->depth + MESSAGES,
						 .max_recv_wr = RECEIVES,
						 .max_send_sge = 1,
						 .max_recv_sge = 1 };
}

int anyv_ping_prepare(struct anyv_ping_session *session)
{
	struct ibv_context *wanted = session->options->device, *used = session->conn.id->verbs;
	int error;

	if (wanted && wanted != used) {
		anyv_ping_fail(session, "the address leads to %s, and --device is %s",
			       ibv_get_device_name(used->device),
			       ibv_get_device_name(wanted->device));
		return -ENODEV;
	}
	error = anyv_buffers_open(&session->messages, session->conn.pd, MESSAGES, ANYV_OFFER_SIZE,
				  0, session, message_done);
	for (int i = 0; i < RECEIVES && !error; i++)
		error = anyv_buffer_receive(&session->messages,
					    anyv_buffer_take(&session->messages),
					    session->conn.queue);
	return error;
}

bool anyv_ping_allocate(struct anyv_ping_session *session, uint32_t size)
{
	int error;

	anyv_buffers_close(&session->memory);
	error = anyv_buffers_open(&session->memory, session->conn.pd, 2, size,
				  IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE, NULL, NULL);
	if (error) {
		anyv_ping_fail(session, "cannot register twice %u bytes: %s", size,
			       strerror(-error));
		return false;
	}
	session->source = session->memory.all[0].data;
	session->sink = session->memory.all[1].data;
	return true;
}

void anyv_ping_free(struct anyv_ping_session *session)
{
	anyv_buffers_close(&session->messages);
	anyv_buffers_close(&session->memory);
}

bool anyv_ping_take_offer(struct anyv_ping_session *session, const uint8_t *message,
			  uint32_t length)
{
	const char *rule = anyv_offer_decode(message, length, &session->peer);

	if (rule)
		anyv_ping_fail(session, "the peer broke the protocol: %s", rule);
	return !rule;
}

void anyv_ping_offer(struct anyv_ping_session *session, const uint8_t *memory)
{
	struct anyv_buffer *buffer = anyv_buffer_take(&session->messages);
	struct anyv_offer offer = { 0 };

	if (!buffer) {
		anyv_ping_fail(session,
			       "the peer broke the protocol: it does not wait for answers");
		return;
	}
	if (memory)
		offer = (struct anyv_offer){ (uintptr_t)memory, session->memory.region->rkey,
					     session->memory.size };
	anyv_offer_encode(&offer, buffer->data);
	check_posted(session, anyv_buffer_send(&session->messages, buffer, ANYV_OFFER_SIZE,
					       IBV_SEND_SIGNALED, session->conn.queue));
}

void anyv_ping_transfer(struct anyv_ping_session *session, enum ibv_wr_opcode opcode,
			const uint8_t *local, uint32_t length)
{
	struct ibv_sge span = { (uintptr_t)local, length, session->memory.region->lkey };
	struct ibv_send_wr wr = { .wr_id = (uintptr_t)&session->transfer,
				  .sg_list = &span,
				  .num_sge = 1,
				  .opcode = opcode,
				  .send_flags = IBV_SEND_SIGNALED,
				  .wr.rdma = { session->peer.address, session->peer.rkey } };

	check_posted(session, anyv_queue_send(session->conn.queue, &wr));
}

bool anyv_ping_has_round(const struct anyv_ping_session *session, uint64_t round)
{
	return __atomic_load_n(session->sink + session->memory.size - 1, __ATOMIC_ACQUIRE) ==
	       (uint8_t)round;
}

void anyv_ping_write_round(struct anyv_ping_session *session, uint64_t round)
{
	session->source[session->memory.size - 1] = (uint8_t)round;
	anyv_ping_transfer(session, IBV_WR_RDMA_WRITE, session->source, session->memory.size);
}

void anyv_ping_spin(struct anyv_reactor *reactor)
{
	static uint64_t next_dispatch;
	static unsigned spins;
	/* A poll that serves large transfers takes long, and signals must not wait for many. */
	bool overdue = anyv_reactor_poll(reactor) && anyv_now() > next_dispatch;

	if (overdue || ++spins % SPINS_FOR_EACH_DISPATCH == 0) {
		anyv_reactor_dispatch(reactor, 0);
		sched_yield();
		next_dispatch = anyv_now() + LONGEST_DEAFNESS;
	}
}

void anyv_ping_print(const char *prefix, const uint8_t *data, uint32_t size)
{
	fputs(prefix, stdout);
	for (uint32_t i = 0; i < size && data[i]; i++)
		printf(isprint(data[i]) ? "%c" : "\\x%02x", data[i]);
	putchar('\n');
}
