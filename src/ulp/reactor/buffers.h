/* A pool of equal buffers in one registered region. Pages cost memory only once they are used. */
#pragma once

#include "base/list.h"

#include <anyverbs/engine.h>

struct anyv_buffer {
	struct anyv_request request; /* `done` starts as the pool's */
	void *owner;
	uint8_t *data;		 /* aligned to a cache line */
	uint32_t offset, length; /* the holder's */
	struct anyv_node node;	 /* the holder's, while the buffer is taken */
};

struct anyv_buffers {
	struct anyv_buffer *all;
	uint32_t count, size, available;
	struct ibv_mr *region;
	struct anyv_list free;
};

/* `access` is added to IBV_ACCESS_LOCAL_WRITE. */
int anyv_buffers_open(struct anyv_buffers *pool, struct ibv_pd *pd, uint32_t count, uint32_t size,
		      unsigned access, void *owner,
		      void (*done)(struct anyv_request *request, const struct ibv_wc *wc));
/* Does nothing to a zeroed or closed pool. */
void anyv_buffers_close(struct anyv_buffers *pool);

static inline struct anyv_buffer *anyv_buffer_of(struct anyv_request *request)
{
	return ANYV_CONTAINER(request, struct anyv_buffer, request);
}

/* The one that was given back last, which is the warmest; or NULL. */
struct anyv_buffer *anyv_buffer_take(struct anyv_buffers *pool);
void anyv_buffer_give(struct anyv_buffers *pool, struct anyv_buffer *buffer);

/* Posts the whole buffer as a receive. */
int anyv_buffer_receive(const struct anyv_buffers *pool, struct anyv_buffer *buffer,
			struct anyv_queue *queue);
/* Takes every available buffer and posts it. */
int anyv_buffers_receive_all(struct anyv_buffers *pool, struct anyv_queue *queue);

/* Posts its first `length` bytes as a SEND, with IBV_SEND_* `flags`. */
int anyv_buffer_send(const struct anyv_buffers *pool, struct anyv_buffer *buffer, uint32_t length,
		     unsigned flags, struct anyv_queue *queue);
