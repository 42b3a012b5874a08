/* Ethernet's CRC-32. No state; any thread. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Continues `crc`, which is 0 at the start, over more bytes. */
uint32_t anyv_crc32(uint32_t crc, const void *bytes, size_t size);
