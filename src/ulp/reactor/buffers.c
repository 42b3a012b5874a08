#include "ulp/reactor/buffers.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

static size_t stride(const struct anyv_buffers *pool)
{
	return anyv_align_up(pool->size, ANYV_CACHE_LINE);
}

int anyv_buffers_open(struct anyv_buffers *pool, struct ibv_pd *pd, uint32_t count, uint32_t size,
		      unsigned access, void *owner,
		      void (*done)(struct anyv_request *request, const struct ibv_wc *wc))
{
	struct anyv_buffers made = { .count = count, .size = size };
	size_t length = count * stride(&made);
	uint8_t *data = mmap(NULL, length, PROT_READ | PROT_WRITE,
			     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	int error;

	if (data == MAP_FAILED)
		return -errno;
	made.all = calloc(count, sizeof(*made.all));
	if (made.all)
		made.region = ibv_reg_mr(pd, data, length, access | IBV_ACCESS_LOCAL_WRITE);
	if (!made.region) {
		error = -errno;
		free(made.all);
		munmap(data, length);
		return error;
	}
	*pool = made;
	for (uint32_t i = count; i--;) {
		pool->all[i] = (struct anyv_buffer){ .request.done = done,
						     .owner = owner,
						     .data = data + i * stride(pool) };
		anyv_buffer_give(pool, &pool->all[i]);
	}
	return 0;
}

void anyv_buffers_close(struct anyv_buffers *pool)
{
	if (!pool->all)
		return;
	ibv_dereg_mr(pool->region);
	munmap(pool->all[0].data, pool->count * stride(pool));
	free(pool->all);
	*pool = (struct anyv_buffers){ 0 };
}

struct anyv_buffer *anyv_buffer_take(struct anyv_buffers *pool)
{
	struct anyv_node *node = pool->free.last;

	if (!node)
		return NULL;
	anyv_list_remove(&pool->free, node);
	pool->available--;
	return ANYV_CONTAINER(node, struct anyv_buffer, node);
}

void anyv_buffer_give(struct anyv_buffers *pool, struct anyv_buffer *buffer)
{
	anyv_list_append(&pool->free, &buffer->node);
	pool->available++;
}

int anyv_buffer_receive(const struct anyv_buffers *pool, struct anyv_buffer *buffer,
			struct anyv_queue *queue)
{
	struct ibv_sge whole = { (uintptr_t)buffer->data, pool->size, pool->region->lkey };

	return anyv_queue_receive(queue, &buffer->request, &whole, 1);
}

int anyv_buffers_receive_all(struct anyv_buffers *pool, struct anyv_queue *queue)
{
	int error = 0;

	while (!error && pool->available)
		error = anyv_buffer_receive(pool, anyv_buffer_take(pool), queue);
	return error;
}

int anyv_buffer_send(const struct anyv_buffers *pool, struct anyv_buffer *buffer, uint32_t length,
		     unsigned flags, struct anyv_queue *queue)
{
	struct ibv_sge payload = { (uintptr_t)buffer->data, length, pool->region->lkey };
	struct ibv_send_wr send = { .wr_id = (uintptr_t)&buffer->request,
				    .sg_list = &payload,
				    .num_sge = length != 0,
				    .opcode = IBV_WR_SEND,
				    .send_flags = flags };

	return anyv_queue_send(queue, &send);
}
