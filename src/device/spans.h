/* Scatter/gather lists turned into checked ranges of their owner's memory. */
#pragma once

#include "base/shielded.h"
#include "device/key.h"

#include <sys/uio.h>

struct anyv_span {
	uint64_t address; /* 0 in a null region, which reads as zeros and ignores writes */
	uint32_t length;
	uint32_t region; /* its slot; ANYV_MAX_KEYS for memory that is in none */
	bool guarded;	 /* as ANYV_KEY_GUARDED */
};

static inline struct anyv_span anyv_span_of(uint64_t address, uint32_t length)
{
	return (struct anyv_span){ address, length, ANYV_MAX_KEYS, false };
}

/* For a span that the kernel has found gone. The arena may be a peer's. */
static inline void anyv_span_guard(struct anyv_arena *arena, const struct anyv_span *span)
{
	if (span->region < ANYV_MAX_KEYS)
		atomic_fetch_or(&arena->keys[span->region].access, ANYV_KEY_GUARDED);
}

struct anyv_spans {
	unsigned count;
	struct anyv_span at[ANYV_MAX_SGE];
};

/* A list of one piece of the library's own memory. */
#define ANYV_SPANS_OF(bytes, length) \
	(&(struct anyv_spans){ 1, { anyv_span_of((uintptr_t)(bytes), length) } })

/* Faults in the pages of this process that a guarded key covers. */
enum anyv_cause anyv_span_prepare(struct anyv_span *span, struct anyv_access access,
				  struct ibv_sge range);

/* With ANYV_KEY_DIRECT in `needs` the arena may be a peer's, and a failure is not explained. */
static ANYV_ALWAYS_INLINE enum anyv_cause anyv_span_resolve(struct anyv_span *span,
							    const struct anyv_access *access,
							    const struct ibv_sge *range)
{
	const struct anyv_shared_key *entry = anyv_key_entry(access->arena, range->lkey);
	unsigned flags = anyv_acquire(&entry->access);
	enum anyv_cause cause = anyv_key_judge(access, entry, flags, range);
	bool direct = access->needs & ANYV_KEY_DIRECT;

	if (anyv_unlikely(cause)) {
		if (!direct)
			anyv_key_blame(cause, *access, *range);
		return cause;
	}
	/* A window has the state of its region. */
	if (!(access->needs & (ANYV_KEY_DIRECT | ANYV_KEY_REGION)))
		flags = anyv_load(&access->arena->keys[entry->region].access);
	*span = (struct anyv_span){ entry->address + (range->addr - entry->iova), range->length,
				    entry->region, flags & ANYV_KEY_GUARDED };
	if (!direct && anyv_unlikely(flags & (ANYV_KEY_NULL | ANYV_KEY_GUARDED)))
		return anyv_span_prepare(span, *access, *range);
	return ANYV_FINE;
}

/* Resolves `length` bytes of the list, from `skip` on. Entries outside them are not checked. */
static ANYV_ALWAYS_INLINE enum anyv_cause
anyv_spans_resolve(struct anyv_spans *spans, const struct anyv_access *access,
		   const struct ibv_sge *sges, unsigned num_sge, uint32_t skip, uint32_t length)
{
	if (anyv_likely(num_sge && !skip && length && length <= sges[0].length)) {
		spans->count = 1;
		return anyv_span_resolve(spans->at, access,
					 &(struct ibv_sge){ sges[0].addr, length, sges[0].lkey });
	}
	spans->count = 0;
	for (unsigned i = 0; length && i < ANYV_MIN(num_sge, ANYV_MAX_SGE); i++) {
		struct ibv_sge range = sges[i];
		enum anyv_cause cause;

		if (skip >= range.length) {
			skip -= range.length;
			continue;
		}
		range.addr += skip;
		range.length = ANYV_MIN(range.length - skip, length);
		skip = 0;
		cause = anyv_span_resolve(&spans->at[spans->count], access, &range);
		if (cause)
			return cause;
		spans->count++;
		length -= range.length;
	}
	return length ? ANYV_CAUSE_RECEIVE_TOO_SHORT : ANYV_FINE;
}

/* memcpy may store a byte twice, which would resurrect a flag that the target has seen and cleared.
 * This stores the last word once, and after the rest. */
void anyv_copy_ordered(void *to, const void *from, size_t length);

/* For spans of this process. They fail only if guarded pages have gone since they were resolved.
 * With `ends_message`, the last word lands last. */
enum anyv_cause anyv_spans_scatter(const struct anyv_spans *spans, const void *from,
				   bool ends_message);
enum anyv_cause anyv_spans_gather(const struct anyv_spans *spans, void *to);

/* The same for an atomic's word. Hold the loop lock. */
enum anyv_cause anyv_span_operate(const struct anyv_span *word, anyv_word_operation *operate,
				  void *context);

/* For a packet's payload. If it cannot simply be read where it is, it becomes a copy, which lasts
 * until the link's next flush. Hold the loop lock. */
enum anyv_cause anyv_spans_make_plain(struct anyv_spans *payload, uint32_t length);

/* Makes the pages present, as a fault would. False if they are unmapped or forbid the access. */
bool anyv_memory_touch(uint64_t address, uint64_t length, bool for_writing);
