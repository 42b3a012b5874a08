/* rping's only message: memory that the peer may read or write. An answer's content is ignored. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define ANYV_OFFER_SIZE 16
#define ANYV_PING_MOST_BYTES (1U << 30)

struct anyv_offer {
	uint64_t address;
	uint32_t rkey, length;
};

void anyv_offer_encode(const struct anyv_offer *offer, uint8_t *message);
/* Returns NULL, or the rule that the message breaks. */
const char *anyv_offer_decode(const uint8_t *message, size_t length, struct anyv_offer *offer);
