/* Ethernet's CRC-32. No state; any thread. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Continues `crc`, which is 0 at the start, over more bytes. */
uint32_t anyv_crc32(uint32_t crc, const void *bytes, size_t size);

/* The same while it copies them with uncached stores: `to` and `size` are multiples of their unit.
 */
uint32_t anyv_crc32_copy(uint32_t crc, uint8_t *to, const uint8_t *bytes, size_t size);
