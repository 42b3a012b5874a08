/* The registration calls of rdma-core 59 and later, in terms of ibv_reg_mr_iova2. */
#include "abi/verbs/calls.h"
#include "abi/verbs/exports.h"
#include "observe/log.h"
#include "observe/watch.h"

#include <stdlib.h>
#include <sys/mman.h>

/* struct ibv_buf, which is opaque to programs. */
struct buffer {
	struct ibv_pd *pd;
	void *start;
	size_t size;
};

/* struct ibv_mr_init_attr. It grows, so a field may be read only if its bit is set. */
struct region_attr {
	size_t length;
	int access;
	uint64_t comp_mask;
	uint64_t iova;
	void *addr;
	int fd;
	uint64_t fd_offset;
	void *dmah;
	struct buffer *buffer;
};

enum { HAS_IOVA = 1 << 0, HAS_ADDR = 1 << 1, HAS_BUFFER = 1 << 5 };

void *anyv_alloc_buf(struct ibv_pd *pd, size_t size, struct buffer **out)
	ANYV_EXPORT_AS(ibv_alloc_buf);
void anyv_free_buf(struct buffer *buffer) ANYV_EXPORT_AS(ibv_free_buf);
int anyv_export_buf(struct buffer *buffer) ANYV_EXPORT_AS(ibv_export_buf_dmabuf_fd);
struct ibv_mr *anyv_reg_mr_ex(struct ibv_pd *pd, struct region_attr *attr)
	ANYV_EXPORT_AS(ibv_reg_mr_ex);
struct ibv_mr *anyv_reg_buf_mr(struct ibv_pd *pd, struct buffer *buffer, void *addr, size_t length,
			       int access) ANYV_EXPORT_AS(ibv_reg_buf_mr);

void *anyv_alloc_buf(struct ibv_pd *pd, size_t size, struct buffer **out)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_alloc_buf, anyv_alloc_buf, pd, size, out);
	struct buffer *buffer = malloc(sizeof(*buffer));

	if (!buffer)
		return NULL;
	void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (start == MAP_FAILED) {
		free(buffer);
		return NULL;
	}
	*buffer = (struct buffer){ pd, start, size };
	*out = buffer;
	return start;
}

void anyv_free_buf(struct buffer *buffer)
{
	munmap(buffer->start, buffer->size);
	free(buffer);
}

int anyv_export_buf(struct buffer *buffer)
{
	return anyv_as_minus_one(anyv_refuse(
		ENODATA, "export_buf_dmabuf_fd: the buffer at %p is not a dma-buf", buffer->start));
}

static int check_region(const struct ibv_pd *pd, const struct region_attr *attr)
{
	if (attr->comp_mask & ~(uint64_t)(HAS_IOVA | HAS_ADDR | HAS_BUFFER))
		return anyv_refuse(
			EOPNOTSUPP,
			"reg_mr_ex: comp_mask is %#llx; only IOVA, ADDR and BUF are supported",
			(unsigned long long)attr->comp_mask);
	if (!(attr->comp_mask & HAS_ADDR))
		return anyv_fail(EINVAL, "reg_mr_ex: comp_mask lacks IBV_REG_MR_MASK_ADDR");
	if (!(attr->comp_mask & HAS_BUFFER))
		return 0;
	const struct buffer *buffer = attr->buffer;

	if (!buffer || buffer->pd != pd)
		return anyv_fail(EINVAL, "reg_mr_ex: buf was not allocated with this pd");
	size_t offset = (uintptr_t)attr->addr - (uintptr_t)buffer->start;

	if (offset > buffer->size || attr->length > buffer->size - offset)
		return anyv_fail(EINVAL, "reg_mr_ex: %zu bytes at %p leave buf, %zu bytes at %p",
				 attr->length, attr->addr, buffer->size, buffer->start);
	return 0;
}

struct ibv_mr *anyv_reg_mr_ex(struct ibv_pd *pd, struct region_attr *attr)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_reg_mr_ex, anyv_reg_mr_ex, pd, attr);
	if (anyv_as_errno(check_region(pd, attr)))
		return NULL;
	return ibv_reg_mr_iova2(pd, attr->addr, attr->length,
				attr->comp_mask & HAS_IOVA ? attr->iova : (uintptr_t)attr->addr,
				(unsigned)attr->access);
}

struct ibv_mr *anyv_reg_buf_mr(struct ibv_pd *pd, struct buffer *buffer, void *addr, size_t length,
			       int access)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_reg_buf_mr, anyv_reg_buf_mr, pd, buffer, addr, length, access);
	struct region_attr attr = { .length = length,
				    .access = access,
				    .comp_mask = HAS_ADDR | HAS_BUFFER,
				    .addr = addr,
				    .buffer = buffer };

	return anyv_reg_mr_ex(pd, &attr);
}
