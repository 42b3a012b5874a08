/* One rsocket connection: a byte stream each way, and writes into memory that the peer has mapped.
 * Nothing here blocks. Hold the sockets' lock. */
#pragma once

#include "ulp/reactor/connection.h"
#include "ulp/rsocket/memory.h"
#include "ulp/rsocket/options.h"
#include "ulp/rsocket/window.h"

/* How long our end of the stream may go unacknowledged. */
#define ANYV_RS_LINGER_NS 30000000000ULL

/* Zero it, then set `conn.reactor` and the callbacks, and call anyv_rs_channel_init(). */
struct anyv_rs_channel {
	struct anyv_conn conn;
	/* POLL* `events` may have come about, or the connection has opened. */
	void (*changed)(struct anyv_rs_channel *channel, unsigned events);
	/* Called once, after which what has arrived can still be read. 0 is an orderly end. */
	void (*closed)(struct anyv_rs_channel *channel, int error);

	struct anyv_rs_sizes sizes;
	struct anyv_rs_window window;
	bool connected; /* stays set after the end */
	bool said_shutdown, said_disconnect, failed;
	unsigned farewells; /* shutdown and disconnect messages that are not yet acknowledged */
	uint8_t hello[ANYV_RS_HELLO_SIZE];

	/* What the peer writes: the ring, then our table of its spans, then of its mappings. */
	struct anyv_rs_memory inbound;
	struct ibv_mr *inbound_region;
	struct anyv_rs_span target; /* what is left of the span that is being filled */
	uint32_t next_slot;
	struct anyv_rs_mapping *peer_mappings; /* copied from the table when announced */

	/* What we write passes through this ring, which is reclaimed a quarter at a time. */
	struct ibv_mr *staging;
	uint32_t quarter_size, quarter_used, quarter, quarters_in_flight;

	struct anyv_list regions; /* of anyv_rs_map() */
	struct anyv_request receive, reclaim, farewell;
	struct anyv_alarm keepalive, linger;
	uint64_t keepalive_ns;
};

/* `request` is NULL on the dialling side. Then pass `conn` to anyv_conn_dial() or _accept(). */
void anyv_rs_channel_init(struct anyv_rs_channel *channel, const struct anyv_rs_sizes *sizes,
			  const struct anyv_rs_hello *request);
/* After closed(). */
void anyv_rs_channel_free(struct anyv_rs_channel *channel);

static inline size_t anyv_rs_readable(const struct anyv_rs_channel *channel)
{
	return channel->window.arrived - channel->window.read;
}

/* The unread bytes from `skip` on, as far as they are contiguous. */
struct iovec anyv_rs_unread(const struct anyv_rs_channel *channel, size_t skip);
void anyv_rs_consume(struct anyv_rs_channel *channel, size_t length);

/* Whether anything may still be sent. */
static inline bool anyv_rs_is_open(const struct anyv_rs_channel *channel)
{
	return channel->connected && channel->conn.state != ANYV_CONN_CLOSING &&
	       !channel->window.gone && !channel->said_shutdown;
}

/* Where the next message's bytes go; empty while there is no room. Then post some of them. */
struct iovec anyv_rs_room(struct anyv_rs_channel *channel);
void anyv_rs_post(struct anyv_rs_channel *channel, uint32_t length);

/* Sends our end of the stream. With `both`, the peer must stop too, and closed() follows. */
void anyv_rs_shutdown(struct anyv_rs_channel *channel, bool both);

/* Probes the peer at this interval, or with 0 never. */
void anyv_rs_keep_alive(struct anyv_rs_channel *channel, uint64_t interval_ns);

/* riomap, riounmap and riowrite. The last returns how much it took, or -EAGAIN. */
int anyv_rs_map(struct anyv_rs_channel *channel, void *address, size_t length, bool remote,
		uint64_t offset);
int anyv_rs_unmap(struct anyv_rs_channel *channel, void *address, size_t length);
ssize_t anyv_rs_write_mapped(struct anyv_rs_channel *channel, const uint8_t *bytes, size_t length,
			     uint64_t offset);

/* Between channel.c and mapping.c. */
struct iovec anyv_rs_staging_room(struct anyv_rs_channel *channel);
/* Completes `write` with the next `length` bytes of the staging ring, and posts it. */
void anyv_rs_post_staged(struct anyv_rs_channel *channel, struct ibv_send_wr *write,
			 uint32_t length);
/* Writes an entry at byte `place` of the peer's table, with a message that needs no credit. */
void anyv_rs_post_entry(struct anyv_rs_channel *channel, uint32_t message, uint64_t place,
			const void *entry, uint32_t size);
/* Ends the peer's access. The program may still unmap each. */
void anyv_rs_revoke_mappings(struct anyv_rs_channel *channel);
void anyv_rs_unmap_all(struct anyv_rs_channel *channel);
