#include "device/spans.h"

#include "base/settings.h"
#include "device/frame.h"
#include "device/stale.h"
#include "device/upcalls.h"
#include "observe/check/check.h"

#include <inttypes.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <valgrind/memcheck.h>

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

/* The copy of a packet's payload finds out by itself whether a file has shrunk, and a trial would
 * double its cost. An atomic must know beforehand that its result has somewhere to go. */
static bool needs_trial(uint32_t flags, uint32_t length)
{
	return (~flags & (ANYV_KEY_MAY_SHRINK | ANYV_KEY_DIRECT)) || length <= sizeof(uint64_t) ||
	       length > ANYV_MAX_FRAME || anyv_checking ||
	       anyv_load(&anyv_devices()->own.pinning.memory_fd) <= 0;
}

ANYV_COLD enum anyv_cause anyv_span_prepare(struct anyv_span *span, struct anyv_access access,
					    struct ibv_sge range)
{
	const uint32_t writes =
		IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
	const struct anyv_region *region = anyv_key_owner(span->region);
	uint32_t flags = anyv_load(&region->entry->access);
	bool remote = access.needs & ANYV_REMOTE_ACCESS, stale, gone;
	int saved_errno = errno;

	if (flags & ANYV_KEY_NULL) {
		span->address = 0;
		return ANYV_FINE;
	}
	stale = span->length && anyv_region_is_stale(region, span->address, span->length);
	gone = stale || (needs_trial(flags, span->length) &&
			 !anyv_memory_touch(span->address, span->length, access.needs & writes));
	if (anyv_checking && !(flags & IBV_ACCESS_ON_DEMAND))
		anyv_check_memory_used(region->entry->key, span->address, span->length, remote,
				       gone);
	errno = saved_errno;
	if (!gone)
		return ANYV_FINE;
	if (!stale)
		return anyv_key_blame(ANYV_CAUSE_UNMAPPED, access, range);
	return anyv_because(ANYV_CAUSE_UNMAPPED,
			    "%s %#x is stale: of the %u bytes at %#" PRIx64
			    ", some were unmapped or replaced after ibv_reg_mr",
			    remote ? "rkey" : "lkey", range.lkey, range.length, span->address);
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

/* The pages were there a moment ago; false if some have gone since. `ring` is for sandboxes that
 * kill a process for the first call. The program's memory is the calls' remote side, where Valgrind
 * neither objects to the checker's poison nor lifts it. */
static ANYV_COLD bool copy_by_kernel(void *to, const void *from, size_t length, bool fills)
{
	struct iovec target = { to, length }, source = { (void *)from, length };
	const struct iovec *here = fills ? &source : &target, *there = fills ? &target : &source;
	long memory_fd = anyv_acquire(&anyv_devices()->own.pinning.memory_fd), copied = -1;
	long call = fills ? SYS_process_vm_writev : SYS_process_vm_readv;
	int saved_errno = errno;

	errno = EPERM;
	VALGRIND_DISABLE_ERROR_REPORTING;
	if (anyv_settings()->memory != ANYV_MEMORY_RING)
		copied = syscall(call, (long)anyv_load(&anyv_devices()->own.pinning.pid), here, 1UL,
				 there, 1UL, 0UL);
	if (errno == ESRCH) /* it is 0, or the main thread has exited */
		copied = syscall(call, (long)gettid(), here, 1UL, there, 1UL, 0UL);
	if (copied < 0 && errno != EFAULT && memory_fd > 0)
		copied = syscall(fills ? SYS_pwrite64 : SYS_pread64, memory_fd, here->iov_base,
				 length, there->iov_base);
	if (copied < 0 && errno != EFAULT && errno != EIO) {
		anyv_copy_ordered(to, from, length);
		copied = (long)length;
	}
	VALGRIND_ENABLE_ERROR_REPORTING;
	if (fills)
		VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(to, length);
	errno = saved_errno;
	return copied == (long)length;
}

static ANYV_COLD enum anyv_cause blame_loss(const struct anyv_span *span)
{
	return anyv_because(ANYV_CAUSE_UNMAPPED,
			    "of the %u bytes at %#" PRIx64 ", some went while they were copied",
			    span->length, span->address);
}

static ANYV_COLD bool fill_guarded(const struct anyv_span *span, const char *from, bool ends)
{
	uint32_t body = ends && span->length > sizeof(uint64_t)
				? span->length - (uint32_t)sizeof(uint64_t)
				: 0;

	return (!body || copy_by_kernel(anyv_pointer(span->address), from, body, true)) &&
	       copy_by_kernel(anyv_pointer(span->address + body), from + body, span->length - body,
			      true);
}

/* Word after word, each aligned. The kernel too takes its pieces in order. */
static ANYV_COLD bool fill_in_order(const struct anyv_span *span, const char *from)
{
	bool at_once = span->guarded && anyv_settings()->memory != ANYV_MEMORY_RING, filled = true;
	int saved_errno = errno;

	for (uint64_t address = span->address, end = address + span->length;
	     filled && address < end;) {
		struct iovec words[128], source = { (void *)(from + (address - span->address)), 0 };
		const char *next = source.iov_base;
		unsigned long count = 0;

		for (size_t length; count < ANYV_COUNT(words) && address < end; address += length) {
			length = ANYV_MIN(end - address,
					  sizeof(uint64_t) - address % sizeof(uint64_t));
			words[count++] = (struct iovec){ anyv_pointer(address), length };
			source.iov_len += length;
		}
		if (at_once && syscall(SYS_process_vm_writev, (long)gettid(), &source, 1UL, words,
				       count, 0UL) == (long)source.iov_len)
			continue;
		for (size_t i = 0; filled && i < count; next += words[i++].iov_len) {
			if (span->guarded)
				filled = copy_by_kernel(words[i].iov_base, next, words[i].iov_len,
							true);
			else
				anyv_copy_ordered(words[i].iov_base, next, words[i].iov_len);
		}
	}
	VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(span->address, span->length);
	errno = saved_errno;
	return filled;
}

enum anyv_cause anyv_spans_scatter(const struct anyv_spans *spans, const void *from,
				   bool ends_message)
{
	const char *next = from;

	for (unsigned i = 0; i < spans->count; next += spans->at[i++].length) {
		const struct anyv_span *span = &spans->at[i];
		bool filled = true;

		if (!span->address)
			continue;
		if (anyv_unlikely(anyv_load(&anyv_devices()->own.places_in_order)))
			filled = fill_in_order(span, next);
		else if (anyv_unlikely(span->guarded))
			filled = fill_guarded(span, next, ends_message && i + 1 == spans->count);
		else if (ends_message && i + 1 == spans->count)
			anyv_copy_ordered(anyv_pointer(span->address), next, span->length);
		else
			anyv_copy_bytes(anyv_pointer(span->address), next, span->length);
		if (anyv_unlikely(!filled))
			return blame_loss(span);
	}
	return ANYV_FINE;
}

static bool is_plain(const struct anyv_span *span)
{
	return anyv_likely(span->address && !span->guarded);
}

static ANYV_OUT_OF_LINE enum anyv_cause gather_each(const struct anyv_spans *spans, char *to)
{
	for (const struct anyv_span *span = spans->at; span < spans->at + spans->count;
	     to += span++->length) {
		if (is_plain(span))
			memcpy(to, anyv_pointer(span->address), span->length);
		else if (!span->address)
			memset(to, 0, span->length);
		else if (!copy_by_kernel(to, anyv_pointer(span->address), span->length, false))
			return blame_loss(span);
	}
	return ANYV_FINE;
}

enum anyv_cause anyv_spans_gather(const struct anyv_spans *spans, void *to)
{
	if (anyv_unlikely(spans->count != 1) || !is_plain(spans->at))
		return gather_each(spans, to);
	anyv_copy_bytes(to, anyv_pointer(spans->at[0].address), spans->at[0].length);
	return ANYV_FINE;
}

/* What is guarded only for the checker, or because it was freed, still has its pages. */
static bool may_lose_pages(const struct anyv_span *span)
{
	return span->guarded && (anyv_load(&anyv_own_arena()->keys[span->region].access) &
				 (ANYV_KEY_MAY_SHRINK | ANYV_KEY_DIRECT)) != ANYV_KEY_DIRECT;
}

enum anyv_cause anyv_span_operate(const struct anyv_span *word, anyv_word_operation *operate,
				  void *context)
{
	if (anyv_likely(!may_lose_pages(word)))
		operate(anyv_pointer(word->address), context);
	else if (!anyv_shielded_run(operate, anyv_pointer(word->address), context))
		return blame_loss(word);
	return ANYV_FINE;
}

static ANYV_COLD enum anyv_cause replace_by_copy(struct anyv_spans *payload, uint32_t length)
{
	/* Under the loop lock. There is room for a batch, which the link borrows until the flush.
	 */
	static char copies[8 * ANYV_MAX_FRAME];
	static size_t used;
	enum anyv_cause cause;
	char *bytes;

	if (used + length > sizeof(copies)) {
		anyv_up.flush();
		used = 0;
	}
	bytes = copies + used;
	used += length;
	cause = gather_each(payload, bytes);
	payload->count = 1;
	payload->at[0] = anyv_span_of((uintptr_t)bytes, length);
	return cause;
}

enum anyv_cause anyv_spans_make_plain(struct anyv_spans *payload, uint32_t length)
{
	for (unsigned i = 0; i < payload->count; i++)
		if (!is_plain(&payload->at[i]))
			return replace_by_copy(payload, length);
	return ANYV_FINE;
}
