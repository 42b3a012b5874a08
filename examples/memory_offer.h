/* What memory_server tells its client, as the private data of the connection. Big-endian. */
#pragma once

#include <stdint.h>

#define MEMORY_PORT "7480"

struct memory_offer {
	uint64_t address;
	uint32_t rkey, length;
};
