#include "link/roce/counters.h"

#include "link/roce/endpoint.h"
#include "observe/log.h"

#include <inttypes.h>
#include <stdatomic.h>

#define ALWAYS_EXPLAINED 16

static _Atomic uint64_t counters[ANYV_WIRE_COUNTERS];

uint64_t anyv_wire_counter(enum anyv_wire_counter counter)
{
	return atomic_load_explicit(&counters[counter], memory_order_relaxed);
}

void anyv_wire_count(enum anyv_wire_counter counter, unsigned packets)
{
	atomic_fetch_add_explicit(&counters[counter], packets, memory_order_relaxed);
}

void anyv_wire_forget_counts(void)
{
	for (unsigned i = 0; i < ANYV_WIRE_COUNTERS; i++)
		atomic_store_explicit(&counters[i], 0, memory_order_relaxed);
}

void anyv_wire_drop(enum anyv_wire_counter counter, const union ibv_gid *peer, const char *why)
{
	static const char *const kinds[ANYV_WIRE_COUNTERS] = {
		[ANYV_WIRE_UNSENT] = "outgoing",
		[ANYV_WIRE_MALFORMED] = "malformed",
		[ANYV_WIRE_BAD_ICRC] = "corrupt",
		[ANYV_WIRE_MISADDRESSED] = "misaddressed",
		[ANYV_WIRE_UNAUTHORISED] = "unauthorised",
		[ANYV_WIRE_UNSERVED] = "unserved",
	};
	uint64_t count = atomic_fetch_add_explicit(&counters[counter], 1, memory_order_relaxed) + 1;

	if (count <= ALWAYS_EXPLAINED || !(count & (count - 1)))
		anyv_detail("dropped %s packet %" PRIu64 ", %s %s: %s", kinds[counter], count,
			    counter == ANYV_WIRE_UNSENT ? "to" : "from", anyv_gid_text(peer).text,
			    why);
}
