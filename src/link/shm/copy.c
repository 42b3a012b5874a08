#include "link/shm/copy.h"

#include "link/shm/mapping.h"
#include "link/shm/offer.h"

#include <sys/syscall.h>
#include <valgrind/valgrind.h>

struct copy {
	struct anyv_peer *peer;
	bool to_peer;
	const struct anyv_span *local;
	uint32_t local_offset;
	const struct anyv_shared_qp *target;
};

/* The next local bytes: up to `most`, and contiguous. */
static struct iovec take_local(struct copy *copy, uint32_t most)
{
	uint32_t length = ANYV_MIN(copy->local->length - copy->local_offset, most);
	struct iovec piece = { anyv_pointer(copy->local->address + copy->local_offset), length };

	copy->local_offset += length;
	if (copy->local_offset == copy->local->length) {
		copy->local++;
		copy->local_offset = 0;
	}
	return piece;
}

static void copy_mapped(struct copy *copy, char *remote, uint32_t length, bool last)
{
	while (length) {
		struct iovec piece = take_local(copy, length);
		void *to = copy->to_peer ? remote : piece.iov_base;
		const void *from = copy->to_peer ? piece.iov_base : remote;

		length -= (uint32_t)piece.iov_len;
		remote += piece.iov_len;
		if (last && !length)
			anyv_copy_ordered(to, from, piece.iov_len);
		else
			memmove(to, from, piece.iov_len);
	}
}

static bool is_defused(const struct anyv_peer *peer)
{
	return anyv_load(&peer->lane->defused) == peer->mark;
}

bool anyv_peer_may_be_called(const struct anyv_peer *peer)
{
	/* Pairs with the defusing. A dead peer's thread number could come to mean a bystander. */
	anyv_full_fence();
	return !is_defused(peer) && anyv_member_alive(anyv_load(&peer->ready));
}

unsigned anyv_split_last_word(struct iovec *iovecs, unsigned count)
{
	struct iovec piece = iovecs[count - 1];
	size_t body = piece.iov_len - sizeof(uint64_t);

	if (piece.iov_len <= sizeof(uint64_t))
		return count;
	iovecs[count - 1].iov_len = body;
	iovecs[count] = (struct iovec){ (char *)piece.iov_base + body, sizeof(uint64_t) };
	return count + 1;
}

/* Raw calls, which are no cancellation points. */
static long call_kernel(const struct copy *copy, unsigned count, uint64_t address, uint32_t length)
{
	const struct anyv_peer *peer = copy->peer;
	struct iovec remote = { anyv_pointer(address), length };

	if (peer->thread)
		return syscall(copy->to_peer ? SYS_process_vm_writev : SYS_process_vm_readv,
			       (long)peer->thread, peer->lane->iovecs, (unsigned long)count,
			       &remote, 1UL, 0UL);
	return syscall(copy->to_peer ? SYS_pwritev : SYS_preadv, (long)peer->memory_fd,
		       peer->lane->iovecs, (unsigned long)count, address, address >> 32);
}

bool anyv_lane_was_emptied(const struct anyv_lane *lane, unsigned count)
{
	for (unsigned i = 0; i < count; i++)
		if (!__atomic_load_n(&lane->iovecs[i].iov_len, __ATOMIC_RELAXED))
			return true;
	return false;
}

static enum anyv_outcome judge_failure(struct copy *copy, unsigned count, int error)
{
	struct anyv_peer *peer = copy->peer;

	if (is_defused(peer) || anyv_lane_was_emptied(peer->lane, count) ||
	    !anyv_member_alive(anyv_load(&peer->ready)))
		return ANYV_USE_PACKETS;
	if (error != EFAULT && error != EIO) {
		/* The peer is ending, or has changed its credentials. */
		peer->can_copy = error == ENOMEM;
		return ANYV_USE_PACKETS;
	}
	for (const struct iovec *piece = peer->lane->iovecs; piece < peer->lane->iovecs + count;
	     piece++)
		if (!anyv_memory_touch((uintptr_t)piece->iov_base, piece->iov_len, !copy->to_peer))
			return ANYV_LOCAL_FAULT;
	return ANYV_REMOTE_FAULT;
}

static enum anyv_outcome call_once(struct copy *copy, uint64_t address, uint32_t length, bool last)
{
	struct anyv_peer *peer = copy->peer;
	struct iovec *iovecs = peer->lane->iovecs, piece = { 0 };
	unsigned count = 0;
	long copied;

	for (uint32_t left = length; left; left -= (uint32_t)piece.iov_len)
		iovecs[count++] = piece = take_local(copy, left);
	if (last && copy->to_peer)
		count = anyv_split_last_word(iovecs, count);
	if (!anyv_peer_may_be_called(peer))
		return ANYV_USE_PACKETS;
	/* An adapter may send bytes that were never initialised. */
	VALGRIND_DISABLE_ERROR_REPORTING;
	copied = call_kernel(copy, count, address, length);
	VALGRIND_ENABLE_ERROR_REPORTING;
	if (copied == length)
		return ANYV_DONE;
	return judge_failure(copy, count, copied < 0 ? errno : copied ? EFAULT : ESRCH);
}

static ANYV_OUT_OF_LINE enum anyv_outcome copy_by_call(struct copy *copy, uint64_t address,
						       uint32_t length, bool last)
{
	if (!ANYV_PIECES_LAND_IN_ORDER && last && copy->to_peer && length > sizeof(uint64_t)) {
		uint32_t body = length - (uint32_t)sizeof(uint64_t);
		enum anyv_outcome outcome = call_once(copy, address, body, false);

		if (outcome != ANYV_DONE)
			return outcome;
		address += body;
		length -= body;
	}
	return call_once(copy, address, length, last);
}

enum anyv_outcome anyv_copy_stretch(struct anyv_peer *peer, struct anyv_stretch stretch)
{
	struct anyv_span local = { stretch.local, stretch.length, 0 };

	return copy_by_call(&(struct copy){ peer, stretch.to_peer, &local, 0, NULL },
			    stretch.remote, stretch.length, stretch.last);
}

/* Long pieces of local memory are offered to the peer, and those between them share a call. */
static enum anyv_outcome copy_unmapped(struct copy *copy, uint64_t address, uint32_t length,
				       bool last)
{
	enum anyv_outcome outcome = ANYV_DONE;

	while (length && outcome == ANYV_DONE) {
		struct copy ahead = *copy;
		struct iovec piece = { 0 };
		uint32_t step = 0;

		while (step < length && (piece = take_local(&ahead, length - step)).iov_len <
						ANYV_SHORTEST_LONG_ERRAND)
			step += (uint32_t)piece.iov_len;
		if (step) {
			outcome = copy_by_call(copy, address, step, last && step == length);
		} else {
			*copy = ahead;
			step = (uint32_t)piece.iov_len;
			outcome = anyv_offer_long(
				copy->peer, copy->target,
				(struct anyv_stretch){ (uintptr_t)piece.iov_base, address, step,
						       copy->to_peer, last && step == length });
		}
		address += step;
		length -= step;
	}
	return outcome;
}

/* How much of the range, from its start, is all mapped or all unmapped. Sets `local` if mapped. */
static uint32_t measure_step(const struct anyv_mapping *mapping, uint64_t address, uint32_t length,
			     char **local)
{
	uint64_t step = ANYV_MIN(length, ANYV_MAX_STEP);

	*local = NULL;
	if (mapping && address < mapping->start) {
		step = ANYV_MIN(step, mapping->start - address);
	} else if (mapping && address - mapping->start < mapping->length) {
		*local = mapping->local + (address - mapping->start);
		step = ANYV_MIN(step, mapping->length - (address - mapping->start));
	}
	return (uint32_t)step;
}

static enum anyv_outcome copy_span(struct copy *copy, struct anyv_span span, bool last_span)
{
	struct anyv_peer *peer = copy->peer;
	const struct anyv_mapping *mapping =
		peer->is_self ? NULL : anyv_mapping_find(peer, span.region, copy->to_peer);
	enum anyv_outcome outcome = ANYV_DONE;

	while (span.length && outcome == ANYV_DONE) {
		char *local;
		uint32_t step = measure_step(mapping, span.address, span.length, &local);
		bool last = last_span && step == span.length;

		if (peer->is_self)
			local = anyv_pointer(span.address);
		if (!local)
			outcome = copy_unmapped(copy, span.address, step, last);
		else if (is_defused(peer))
			outcome = ANYV_USE_PACKETS;
		else
			copy_mapped(copy, local, step, last);
		span.address += step;
		span.length -= step;
	}
	/* An owner under --check must meet the fault itself, to report it. */
	if (outcome == ANYV_REMOTE_FAULT &&
	    (anyv_load(&peer->arena->keys[span.region % ANYV_MAX_KEYS].access) & ANYV_KEY_GUARDED))
		return ANYV_USE_PACKETS;
	return outcome;
}

ANYV_OUT_OF_LINE enum anyv_outcome anyv_copy_spans(struct anyv_peer *peer,
						   const struct anyv_shared_qp *target,
						   enum anyv_direction direction,
						   const struct anyv_spans *local,
						   const struct anyv_spans *remote)
{
	struct copy copy = { peer, direction == ANYV_TO_PEER, local->at, 0, target };
	enum anyv_outcome outcome = ANYV_DONE;

	for (unsigned i = 0; i < local->count; i++)
		if (!local->at[i].address)
			return ANYV_USE_PACKETS;
	for (unsigned i = 0; i < remote->count && outcome == ANYV_DONE; i++)
		outcome = copy_span(&copy, remote->at[i], i + 1 == remote->count);
	return outcome;
}

void *anyv_peer_reach(struct anyv_peer *peer, const struct anyv_span *remote, bool for_writing)
{
	char *local;

	if (peer->is_self)
		return anyv_pointer(remote->address);
	if (measure_step(anyv_mapping_find(peer, remote->region, for_writing), remote->address,
			 remote->length, &local) != remote->length ||
	    is_defused(peer))
		return NULL;
	return local;
}

static ANYV_OUT_OF_LINE enum anyv_outcome copy_or_offer(struct anyv_peer *peer,
							const struct anyv_shared_qp *target,
							enum anyv_direction direction,
							const struct anyv_spans *local,
							const struct anyv_spans *remote)
{
	const struct anyv_span *span = remote->at;

	if (remote->count == 1 && span->length <= ANYV_LONGEST_SHORT_ERRAND && !peer->is_self &&
	    anyv_may_offer_short(peer, span))
		return anyv_offer_short(peer, target, direction, local, remote);
	return anyv_copy_spans(peer, target, direction, local, remote);
}

enum anyv_outcome anyv_peer_copy(struct anyv_peer *peer, const struct anyv_shared_qp *target,
				 enum anyv_direction direction, const struct anyv_spans *local,
				 const struct anyv_spans *remote)
{
	void *here = anyv_pointer(local->at[0].address), *there;
	uint32_t length = local->at[0].length;

	if (local->count != 1 || remote->count != 1 || !here || length > ANYV_MAX_STEP ||
	    !(there = anyv_peer_reach(peer, remote->at, direction == ANYV_TO_PEER)))
		return copy_or_offer(peer, target, direction, local, remote);
	if (direction == ANYV_TO_PEER)
		anyv_copy_ordered(there, here, length);
	else
		anyv_copy_ordered(here, there, length);
	return ANYV_DONE;
}
