/* Memory for the length of one call. A handler that jumped out of malloc() would leave it locked,
 * and one may have interrupted it; see preload/sockets/calls_heap.c. */
#include "ulp/socket/layer.h"

#include <stdlib.h>

void *anyv_scratch_take(struct _pthread_cleanup_buffer *owner, size_t size)
{
	void *memory;

	anyv_signals_hold();
	memory = malloc(size);
	if (memory)
		_pthread_cleanup_push(owner, free, memory);
	anyv_signals_release();
	return memory;
}

void anyv_scratch_free(struct _pthread_cleanup_buffer *owner)
{
	anyv_signals_hold();
	_pthread_cleanup_pop(owner, 1);
	anyv_signals_release();
}
