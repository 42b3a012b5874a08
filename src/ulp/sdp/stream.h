/* One SDP socket, for the files of this folder. A completion only records what happened; whatever
 * is to be sent in answer is owed until anyv_sdp_transmit() has the credits for it.
 *
 * DisConn follows the data. The end that sent the first disconnects the QP once both are exchanged,
 * and the other waits for that, or for TCP_LINGER2. Where TCP would reset, AbortConn is sent. */
#pragma once

#include "ulp/reactor/buffers.h"
#include "ulp/sdp/bytes.h"
#include "ulp/sdp/socket.h"
#include "ulp/sdp/wire.h"
#include "ulp/stream/sock.h"

enum {
	ANYV_SDP_RECEIVES = 32,
	ANYV_SDP_AMPLE_CREDITS = ANYV_SDP_RECEIVES * 3 / 4, /* with more, a peer needs no update */
	ANYV_SDP_SENDS = 16,
	/* Buffers start small, which keeps a quiet connection cheap, and grow for bulk data. */
	ANYV_SDP_SMALL_BUFFER = 4 << 10,
	ANYV_SDP_BULK_BUFFER = 8 << 10,
	ANYV_SDP_LARGEST_BUFFER = 64 << 10,
	ANYV_SDP_INLINE_SIZE = 64,
};

enum anyv_sdp_meter {
	ANYV_SDP_BYTES_SENT = ANYV_SOCK_METERS,
	ANYV_SDP_BYTES_RECEIVED,
	ANYV_SDP_BYTES_LENT,
	ANYV_SDP_BYTES_PULLED,
	ANYV_SDP_CREDIT_UPDATES,
	ANYV_SDP_METERS,
};

extern struct anyv_socket_meters anyv_sdp_meters;

/* Control messages that wait for credits, in the order in which they are sent. */
enum anyv_sdp_debt {
	ANYV_SDP_OWE_READ_REPORT = 1 << 0,
	ANYV_SDP_OWE_SEND_SM = 1 << 1,
	ANYV_SDP_OWE_CANCEL = 1 << 2,
	ANYV_SDP_OWE_SINK_CANCEL_ACK = 1 << 3,
	ANYV_SDP_OWE_RESIZE_ACK = 1 << 4,
	ANYV_SDP_OWE_RESIZE = 1 << 5,
};

/* Once `large` is open, buffers are taken only from it. */
struct anyv_sdp_pool {
	struct anyv_buffers small, large;
};

struct anyv_sdp_output {
	struct anyv_sdp_pool pool;
	size_t in_flight;   /* payload whose send has not completed */
	uint32_t peer_size; /* of its receive buffers */
	uint32_t credits;
	uint32_t sequence, acknowledged;
	bool was_full, asked_resize, may_vanish;
	unsigned debts;
};

enum anyv_sdp_urgency { ANYV_SDP_CALM, ANYV_SDP_URGENT_HERE, ANYV_SDP_URGENT_TAKEN };

struct anyv_sdp_input {
	struct anyv_sdp_pool pool;
	/* Unread bytes: first those that were moved out to free their buffers, then the rest. */
	struct anyv_sdp_bytes spilled;
	struct anyv_list held;
	uint32_t held_count, posted, small_posted;
	uint32_t peer_credits; /* as it will count them once all that we have sent arrives */
	uint32_t sequence;
	uint32_t granted_size; /* not 0 while a ChRcvBuf is unanswered */
	uint64_t arrived, consumed, mark;
	enum anyv_sdp_urgency urgency;
	uint8_t urgent_byte;
	bool urgent_announced;
	bool last_was_update, peer_may_vanish;
	bool sink_advertised;	   /* its SinkAvail is outstanding */
	bool has_read, is_stalled; /* the program has, or has not, read since `stall` was started */
	struct anyv_alarm stall;
};

/* The program's buffer, while the peer may read it. */
struct anyv_sdp_source {
	struct ibv_mr *region; /* NULL once it is over */
	uint32_t length, taken, sequence;
	bool busy; /* until the writer has seen the result */
	bool is_cancelled;
	uint8_t penalty, writes_to_skip;
};

/* What is left of the peer's SrcAvail. */
struct anyv_sdp_advert {
	uint64_t address;
	uint32_t key, left, unreported;
	struct ibv_mr *region; /* the program's buffer, while a READ fills it */
	uint32_t pulled;       /* by that READ */
	bool busy;	       /* until the reader has seen the result */
	bool is_cancelled;     /* during the READ */
	struct anyv_request read;
	struct anyv_alarm patience;
};

struct anyv_sdp {
	struct anyv_sock sock;
	int lend_threshold;

	/* The rest is zeroed for each attempt to connect. */
	struct anyv_sdp_output out;
	struct anyv_sdp_input in;
	struct anyv_sdp_source source;
	struct anyv_sdp_advert advert;
	uint8_t hello[ANYV_SDP_HELLO_ROOM];
};

static inline struct anyv_sdp *anyv_sdp_of(struct anyv_sock *sock)
{
	return ANYV_CONTAINER(sock, struct anyv_sdp, sock);
}

/* How much a reader may fetch from the peer's buffer. */
static inline uint32_t anyv_sdp_advertised(const struct anyv_sdp *stream)
{
	return stream->advert.busy || !anyv_sock_is_live(&stream->sock) ? 0 : stream->advert.left;
}

static inline struct anyv_buffers *anyv_sdp_pool_current(struct anyv_sdp_pool *pool)
{
	return pool->large.all ? &pool->large : &pool->small;
}

static inline struct anyv_buffers *anyv_sdp_pool_of(struct anyv_sdp_pool *pool,
						    const struct anyv_buffer *buffer)
{
	uintptr_t offset = (uintptr_t)buffer - (uintptr_t)pool->small.all;

	return offset < pool->small.count * sizeof(*buffer) ? &pool->small : &pool->large;
}

/* output.c */
int anyv_sdp_open_output(struct anyv_sdp *stream);
void anyv_sdp_transmit(struct anyv_sdp *stream);
/* Fills in the base header and sends, if there are a buffer and that many credits. */
bool anyv_sdp_emit(struct anyv_sdp *stream, uint32_t credits, struct anyv_sdp_message *message,
		   struct anyv_io *payload);
ssize_t anyv_sdp_send(struct anyv_sock *sock, struct anyv_io *io);
bool anyv_sdp_is_writable(const struct anyv_sdp *stream);

/* input.c */
int anyv_sdp_open_input(struct anyv_sdp *stream);
int anyv_sdp_replenish(struct anyv_sdp *stream);

/* reader.c */
void anyv_sdp_keep(struct anyv_sdp *stream, struct anyv_buffer *buffer, bool urgent);
/* Frees the oldest held buffer by copying its bytes out. */
int anyv_sdp_spill(struct anyv_sdp *stream);
ssize_t anyv_sdp_receive(struct anyv_sock *sock, struct anyv_io *io);
unsigned anyv_sdp_read_events(const struct anyv_sdp *stream);
size_t anyv_sdp_readable(const struct anyv_sdp *stream);
bool anyv_sdp_at_mark(const struct anyv_sdp *stream);

/* zero_copy.c. Lending and pulling may block. Both return the bytes moved, which may be 0. */
size_t anyv_sdp_lend(struct anyv_sdp *stream, struct anyv_io *io);
void anyv_sdp_end_loan(struct anyv_sdp *stream);
const char *anyv_sdp_take_repayment(struct anyv_sdp *stream,
				    const struct anyv_sdp_message *message);
const char *anyv_sdp_take_advert(struct anyv_sdp *stream, const struct anyv_sdp_message *message);
void anyv_sdp_decline_advert(struct anyv_sdp *stream);
size_t anyv_sdp_pull(struct anyv_sdp *stream, struct anyv_io *io);
