/* One rsocket connection: a byte stream each way, and writes into memory that the peer has mapped.
 * Nothing here blocks. Hold the socket's lock. */
#pragma once

#include "ulp/rsocket/memory.h"
#include "ulp/rsocket/options.h"
#include "ulp/rsocket/window.h"
#include "ulp/stream/sock.h"

#include <infiniband/sa.h>

struct anyv_rs_channel {
	struct anyv_sock sock;
	struct anyv_rs_sizes sizes;
	struct ibv_path_data path[2]; /* RDMA_ROUTE: the program's, or the connection's */
	socklen_t path_size;

	/* The rest is zeroed for each attempt to connect. */
	struct anyv_rs_window window;
	bool said_disconnect;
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
	struct anyv_request receive, write, reclaim, farewell;
};

extern const struct anyv_sock_protocol anyv_rs_protocol;

static inline struct anyv_rs_channel *anyv_rs_channel_of(struct anyv_sock *sock)
{
	return ANYV_CONTAINER(sock, struct anyv_rs_channel, sock);
}

/* stream_options.c: the protocol's, and the route of a connection whose id has one. */
int anyv_rs_set_option(struct anyv_sock *sock, int level, int name, const void *value,
		       socklen_t length);
int anyv_rs_get_option(struct anyv_sock *sock, int level, int name, void *value, socklen_t *length);
void anyv_rs_describe(struct anyv_sock *sock, struct tcp_info *info);
void anyv_rs_note_route(struct anyv_rs_channel *channel);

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
