#include "device/spans.h"

#include "observe/check/check.h"

#include <sys/mman.h>
#include <unistd.h>

bool anyv_memory_touch(uint64_t address, uint64_t length, bool for_writing)
{
	uint64_t start = address & ~((uint64_t)getpagesize() - 1);
	int advice = for_writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;

	length += address - start;
	if (!madvise(anyv_pointer(start), length, advice))
		return true;
	/* Linux before 5.14 refuses the advice itself, and can only say whether pages are mapped.
	 */
	return errno == EINVAL && madvise(NULL, 0, advice) &&
	       !msync(anyv_pointer(start), length, MS_ASYNC);
}

ANYV_COLD enum anyv_cause anyv_span_prepare(struct anyv_span *span, struct anyv_access access,
					    struct ibv_sge range)
{
	const uint32_t writes =
		IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
	uint32_t flags = anyv_load(&anyv_key_entry(access.arena, range.lkey)->access);

	if (flags & ANYV_KEY_NULL) {
		span->address = 0;
	} else if (!anyv_memory_touch(span->address, span->length, access.needs & writes)) {
		if (flags & ANYV_KEY_GUARDED)
			anyv_check_memory_gone(access.arena->keys[span->region].key, span->address,
					       span->length, access.needs & ANYV_REMOTE_ACCESS);
		return anyv_key_blame(ANYV_CAUSE_UNMAPPED, access, range);
	}
	return ANYV_FINE;
}

typedef uint64_t __attribute__((aligned(1), may_alias)) any_u64;
typedef uint32_t __attribute__((aligned(1), may_alias)) any_u32;
typedef uint16_t __attribute__((aligned(1), may_alias)) any_u16;

void anyv_copy_ordered(void *to, const void *from, size_t length)
{
	size_t body = length > sizeof(uint64_t) ? length - sizeof(uint64_t) : 0;
	const char *source = (const char *)from + body;
	char *target = (char *)to + body;

	if (body)
		memmove(to, from, body);
	atomic_thread_fence(memory_order_release);
	if (length >= sizeof(uint64_t)) {
		*(volatile any_u64 *)target = *(const any_u64 *)source;
		return;
	}
	if (length & 4)
		*(volatile any_u32 *)target = *(const any_u32 *)source;
	atomic_thread_fence(memory_order_release);
	if (length & 2)
		*(volatile any_u16 *)(target + (length & 4)) =
			*(const any_u16 *)(source + (length & 4));
	atomic_thread_fence(memory_order_release);
	if (length & 1)
		*(volatile char *)(target + length - 1) = source[length - 1];
}

void anyv_spans_scatter(const struct anyv_spans *spans, const void *from, bool ends_message)
{
	const char *next = from;

	for (unsigned i = 0; i < spans->count; next += spans->at[i++].length) {
		const struct anyv_span *span = &spans->at[i];

		if (!span->address)
			continue;
		if (ends_message && i + 1 == spans->count)
			anyv_copy_ordered(anyv_pointer(span->address), next, span->length);
		else
			anyv_copy_bytes(anyv_pointer(span->address), next, span->length);
	}
}

void anyv_spans_gather(const struct anyv_spans *spans, void *to)
{
	char *next = to;

	if (anyv_likely(spans->count == 1 && spans->at[0].address)) {
		anyv_copy_bytes(to, anyv_pointer(spans->at[0].address), spans->at[0].length);
		return;
	}
	for (unsigned i = 0; i < spans->count; next += spans->at[i++].length) {
		if (spans->at[i].address)
			memcpy(next, anyv_pointer(spans->at[i].address), spans->at[i].length);
		else
			memset(next, 0, spans->at[i].length);
	}
}

void anyv_spans_to_iovecs(const struct anyv_spans *spans, struct iovec iovecs[ANYV_MAX_SGE])
{
	static char zeros[4096];

	for (unsigned i = 0; i < spans->count; i++) {
		const struct anyv_span *span = &spans->at[i];

		iovecs[i] = (struct iovec){ span->address ? anyv_pointer(span->address) : zeros,
					    span->length };
	}
}
