/* The Internet checksum (RFC 1071), in the byte order of its data. Over data that includes a right
 * checksum it gives 0. */
#pragma once

#include <stdint.h>
#include <string.h>

/* Only the last piece may have an odd length. */
static inline uint64_t anyv_checksum_add(uint64_t sum, const void *data, size_t length)
{
	for (size_t at = 0; at < length; at += 2) {
		uint16_t word = 0;

		memcpy(&word, (const char *)data + at, length - at < 2 ? 1 : 2);
		sum += word;
	}
	return sum;
}

static inline uint16_t anyv_checksum_finish(uint64_t sum)
{
	while (sum >> 16)
		sum = (sum & 0xffff) + (sum >> 16);
	return (uint16_t)~sum;
}

static inline uint16_t anyv_checksum(const void *data, size_t length)
{
	return anyv_checksum_finish(anyv_checksum_add(0, data, length));
}
