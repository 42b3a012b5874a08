/* Wrappers for the ways out that run no destructor. An adapter would still acknowledge what the
 * program has seen arrive. */
#include "base/interposed.h"
#include "preload/next.h"

#pragma weak anyverbs_finish_sockets

#define WRAP(name) \
	DECLARE_NEXT(name) \
	void name(int status) \
	{ \
		const struct anyv_interposed *device = \
			atomic_load_explicit(&anyverbs_interposed, memory_order_acquire); \
\
		if (anyverbs_finish_sockets) \
			anyverbs_finish_sockets(); \
		if (device) \
			device->will_exit(); \
		NEXT(name)(status); \
	}

WRAP(_exit)
WRAP(_Exit)
