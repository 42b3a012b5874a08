/* anyverbs ping. The `ping` test is rping's protocol. In the others, which are krping's, each end
 * offers its memory once. The client names the test in its private data, of which rping has none.
 */
#pragma once

#include "ulp/ping/offer.h"
#include "ulp/reactor/buffers.h"
#include "ulp/reactor/connection.h"

enum anyv_ping_test {
	ANYV_PING,
	ANYV_PING_READ_LATENCY,
	ANYV_PING_WRITE_LATENCY,
	ANYV_PING_BANDWIDTH,
	ANYV_PING_TESTS,
};

extern const char *const anyv_ping_test_names[ANYV_PING_TESTS];

struct anyv_ping_options {
	enum anyv_ping_test test;
	struct sockaddr_storage address, source;
	struct ibv_context *device; /* NULL if any will do */
	uint64_t count;		    /* 0: until interrupted */
	uint32_t size, depth;
	bool validate, verbose, persistent, json;
};

/* session.c: what both ends of a connection do. */
struct anyv_ping_session {
	struct anyv_conn conn;
	const struct anyv_ping_options *options;
	enum anyv_ping_test test;
	struct anyv_buffers messages, memory;
	uint8_t *source, *sink;
	struct anyv_offer peer;
	struct anyv_request transfer;
	void (*received)(struct anyv_ping_session *session, const uint8_t *message,
			 uint32_t length);
	bool finished, failed;
};

void anyv_ping_init(struct anyv_ping_session *session, struct anyv_reactor *reactor,
		    const struct anyv_ping_options *options, const struct anyv_conn_ops *ops);
int anyv_ping_prepare(struct anyv_ping_session *session);
/* Replaces the source and the sink. Closes the session if it fails. */
bool anyv_ping_allocate(struct anyv_ping_session *session, uint32_t size);
/* Closes it on purpose, so that what is in flight may fail unremarked. */
void anyv_ping_finish(struct anyv_ping_session *session);
void anyv_ping_free(struct anyv_ping_session *session);
__attribute__((format(printf, 2, 3))) void anyv_ping_fail(struct anyv_ping_session *session,
							  const char *format, ...);
/* Both close the session unless they return true. */
bool anyv_ping_succeeded(struct anyv_ping_session *session, const struct ibv_wc *wc);
bool anyv_ping_take_offer(struct anyv_ping_session *session, const uint8_t *message,
			  uint32_t length);
/* NULL offers nothing: it tells the peer to go ahead. */
void anyv_ping_offer(struct anyv_ping_session *session, const uint8_t *memory);
/* Between `local` and the peer's latest offer. It ends in session->transfer. */
void anyv_ping_transfer(struct anyv_ping_session *session, enum ibv_wr_opcode opcode,
			const uint8_t *local, uint32_t length);
/* The write-latency test passes a counter in the last byte, since a WRITE has no completion at its
 * target. This says whether the sink has that of `round`; the other sends it. */
bool anyv_ping_has_round(const struct anyv_ping_session *session, uint64_t round);
void anyv_ping_write_round(struct anyv_ping_session *session, uint64_t round);
/* One turn of the loop for an end that must watch its memory. */
void anyv_ping_spin(struct anyv_reactor *reactor);
void anyv_ping_print(const char *prefix, const uint8_t *data, uint32_t size);

/* report.c */
void anyv_ping_record(uint64_t nanoseconds);
void anyv_ping_report(const struct anyv_ping_options *options, const char *device,
		      uint64_t nanoseconds);

/* Both return the exit status. */
int anyv_ping_client(const struct anyv_ping_options *options);
int anyv_ping_server(const struct anyv_ping_options *options);
