/* A stream's flow control, in both directions. It takes the peer's messages and does no I/O.
 *
 * The receive ring has equal segments, which are granted to the peer in turn. Each data message
 * also needs a credit. That comes back on arrival, so only bytes limit how far a reader may lag. */
#pragma once

#include "ulp/rsocket/wire.h"

enum { ANYV_RS_SEGMENTS = 4 };

struct anyv_rs_window {
	uint32_t segment_size, mappings;
	uint64_t read, arrived; /* bytes */
	uint64_t granted;	/* segments */
	uint16_t credits, received, announced;
	bool ended; /* the peer sends no more */
	bool gone;  /* nor does it read */

	struct anyv_rs_hello peer; /* zero until it is known */
	uint16_t sent, limit;
};

/* Our hello grants the first segment and every credit. */
void anyv_rs_window_open(struct anyv_rs_window *window, uint32_t segment_size, uint16_t credits,
			 uint32_t mappings);
void anyv_rs_window_greet(struct anyv_rs_window *window, const struct anyv_rs_hello *peer);

/* Returns NULL, or the rule that the message breaks; then nothing has changed. */
const char *anyv_rs_window_hear(struct anyv_rs_window *window, uint32_t message);

struct anyv_rs_update {
	uint32_t message;
	bool grants;		/* a segment too, which goes in the peer's table */
	uint32_t segment, slot; /* indexes in our ring and in that table */
};

/* The next update that the peer is owed, if any, which then counts as sent. */
bool anyv_rs_window_update(struct anyv_rs_window *window, struct anyv_rs_update *update);
