/* Named counters of a protocol, which `anyverbs ps` and `top` show beside the process's queues:
 *
 *	anyverbs ps --json | jq '.processes[].meters.sdp.zcopy_bytes'
 *
 * Any library or program may link this. On the system's libibverbs it does nothing. */
#pragma once

#include "base/list.h"

#include <stdatomic.h>

#define ANYV_METER_NAME_SIZE 32 /* a longer name is cut */

typedef _Atomic uint64_t anyv_meter;

/* Groups of one name are added up, so each writer may have its own. */
struct anyv_meters {
	const char *name;	   /* "sdp" */
	const char *const *labels; /* "zcopy_bytes"; one for each value */
	anyv_meter *values;
	unsigned count;
	struct anyv_node node; /* zero it */
};

/* The group and all that it points to are borrowed for good, and a forked child keeps it. Any
 * thread that may call a verb; repeating the call does nothing. */
void anyv_meters_publish(struct anyv_meters *meters);

/* A plain addition, for one writer at a time. Several use atomic_fetch_add(). */
static inline void anyv_meter_add(anyv_meter *meter, uint64_t amount)
{
	atomic_store_explicit(meter, atomic_load_explicit(meter, memory_order_relaxed) + amount,
			      memory_order_relaxed);
}

/* For libibverbs, which alone has the list. The loop lock guards it. */
void anyv_meters_enlist(struct anyv_meters *meters);
const struct anyv_list *anyv_meters_list(void);
