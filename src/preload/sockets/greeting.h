/* What each side of a moved TCP connection first writes to SDP: READY and, perhaps much later, how
 * many bytes it has written to the kernel, as 8 big-endian bytes. It does no I/O. */
#pragma once

#include <endian.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { ANYV_GREETING_READY = 'S', ANYV_GREETING_SIZE = 1 + sizeof(uint64_t) };

/* As much of the peer's as has come. Zero it. */
struct anyv_greeting {
	uint8_t bytes[ANYV_GREETING_SIZE];
	size_t length;
};

static inline size_t anyv_greeting_lacks(const struct anyv_greeting *greeting)
{
	return ANYV_GREETING_SIZE - greeting->length;
}

/* Takes from one byte to all that it lacks. Returns false if the peer does not speak this protocol.
 */
static inline bool anyv_greeting_take(struct anyv_greeting *greeting, const uint8_t *bytes,
				      size_t length)
{
	memcpy(greeting->bytes + greeting->length, bytes, length);
	greeting->length += length;
	return greeting->bytes[0] == ANYV_GREETING_READY;
}

/* Once it lacks nothing. */
static inline uint64_t anyv_greeting_offset(const struct anyv_greeting *greeting)
{
	uint64_t offset;

	memcpy(&offset, greeting->bytes + 1, sizeof(offset));
	return be64toh(offset);
}
