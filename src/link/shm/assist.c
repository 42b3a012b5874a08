/* A long copy on two cores. The requester has made every check, and stays inside its producer until
 * no chunk is left. It copies from the front, and the target, if it is looking, from the back. For
 * that the target enters its own producer, so each side can cancel the other. */
#include "link/shm/copy.h"

#include "link/progress.h"
#include "link/shm/quiesce.h"
#include "observe/check/check.h"

#include <sched.h>

enum { LARGEST_CHUNK = 256 << 10, TAIL = sizeof(uint64_t) };

/* Sleeping for a chunk would cost more than the chunk, so the wait for one spins this long. */
enum { SPINS_FOR_CHUNK = 64 * ANYV_SPINS };

_Static_assert(ANYV_MAX_STEP / LARGEST_CHUNK < UINT8_MAX, "a byte counts the chunks");

/* Copies `length` bytes from `offset` on, however many calls it takes. */
static enum anyv_step copy_part(const struct anyv_copy *whole, uint32_t offset, uint32_t length)
{
	struct anyv_spans local;
	struct anyv_copy part = {
		whole->producer, whole->to_peer, false, &local, whole->remote, 0
	};
	enum anyv_step step = ANYV_STEP_AGAIN;

	local.count = 1;
	local.at[0] = whole->local->at[0];
	for (uint32_t end = offset + length; step == ANYV_STEP_AGAIN && offset < end;
	     offset += part.copied) {
		local.at[0].address = whole->local->at[0].address + offset;
		part.remote.address = whole->remote.address + offset;
		part.remote.length = local.at[0].length = end - offset;
		step = anyv_copy_by_call(&part);
	}
	return step;
}

static enum anyv_step copy_chunk(const struct anyv_copy *whole, uint32_t chunk_size, unsigned chunk)
{
	uint32_t offset = ANYV_MIN(chunk * chunk_size, whole->remote.length);

	return copy_part(whole, offset, ANYV_MIN(chunk_size, whole->remote.length - offset));
}

static bool take_front(struct anyv_assist_entry *assist)
{
	struct anyv_chunks seen = anyv_load(&assist->chunks);

	while (seen.front < seen.back)
		if (atomic_compare_exchange_weak(
			    &assist->chunks, &seen,
			    ((struct anyv_chunks){ seen.front + 1, seen.back, seen.held })))
			return true;
	return false;
}

/* If a chunk is still held after this, the target will never copy it. */
static struct anyv_chunks await_target(const struct anyv_producer *producer,
				       struct anyv_assist_entry *assist)
{
	struct anyv_consumer *consumer = anyv_consumer_of(producer->member, 0);
	struct anyv_chunks chunks;

	for (unsigned attempt = 0; (chunks = anyv_acquire(&assist->chunks)).held; attempt++) {
		if (attempt < SPINS_FOR_CHUNK)
			anyv_cpu_relax();
		else if (anyv_consumer_cancel(consumer))
			return anyv_acquire(&assist->chunks);
		else
			anyv_back_off(attempt - SPINS_FOR_CHUNK + ANYV_SPINS);
	}
	return chunks;
}

static struct anyv_assist_entry *offer(const struct anyv_copy *copy, unsigned chunks)
{
	struct anyv_producer *producer = copy->producer;
	struct anyv_entry *entry = anyv_producer_begin(producer, ANYV_ENTRY_ASSIST, 0, 0);
	struct anyv_assist_entry *assist = &entry->assist;

	anyv_store(&assist->chunks, ((struct anyv_chunks){ 1, (uint8_t)chunks, false }));
	assist->cancels = producer->cancels;
	assist->requester_address = copy->local->at[0].address;
	assist->target_address = copy->remote.address;
	assist->length = copy->remote.length;
	assist->chunk_size =
		(uint32_t)anyv_align_up((assist->length - 1) / chunks + 1, ANYV_CACHE_LINE);
	assist->cpu = sched_getcpu();
	assist->to_target = copy->to_peer;
	anyv_producer_publish(producer, entry);
	producer->last_assist = producer->produced;
	return assist;
}

static enum anyv_step share(struct anyv_copy *copy, bool *helped)
{
	uint32_t length = copy->remote.length,
		 chunks = 2 * ((length - 1) / (2 * LARGEST_CHUNK) + 1);
	struct anyv_assist_entry *assist = offer(copy, chunks);
	uint32_t chunk_size = assist->chunk_size, done = 0;
	enum anyv_step step = ANYV_STEP_AGAIN;
	struct anyv_chunks left;

	/* After a failure the chunks are still taken, to keep them from the target. */
	do {
		if (step == ANYV_STEP_AGAIN)
			step = copy_chunk(copy, chunk_size, done);
		done += step == ANYV_STEP_AGAIN;
	} while (take_front(assist));
	left = await_target(copy->producer, assist);
	*helped = (uint32_t)(left.back + left.held) < chunks;
	/* The target may have given its last chunk back, or been stopped with it. */
	if (step == ANYV_STEP_AGAIN && (left.held || take_front(assist)))
		step = copy_chunk(copy, chunk_size, done);
	take_front(assist);
	copy->copied = step == ANYV_STEP_AGAIN ? length : ANYV_MIN(done * chunk_size, length);
	return step;
}

enum anyv_step anyv_assist_share(struct anyv_copy *copy)
{
	struct anyv_producer *producer = copy->producer;
	bool helped = false, woken = anyv_demand_add(producer, copy->remote.length);
	enum anyv_step step;

	anyv_demand_listen(producer);
	/* A target that has not even seen the last offer is not looking. */
	if (producer->peer->is_self || anyv_loop_held() ||
	    !(woken || anyv_producer_is_consumed(producer, producer->last_assist)) ||
	    !anyv_producer_finds_room(producer, 0)) {
		step = anyv_copy_by_call(copy);
	} else {
		/* The last word follows in the next step, when the rest is in place. */
		copy->remote.length -= copy->ends ? TAIL : 0;
		step = share(copy, &helped);
	}
	anyv_progress_note_post();
	if (helped)
		anyv_demand_served(producer, copy->copied);
	else
		anyv_demand_unserved(producer);
	return step;
}

static bool take_back(struct anyv_assist_entry *assist, struct anyv_chunks *taken)
{
	struct anyv_chunks seen = anyv_load(&assist->chunks);

	do {
		if (seen.front >= seen.back)
			return false;
		*taken = (struct anyv_chunks){ seen.front, seen.back - 1, true };
	} while (!atomic_compare_exchange_weak(&assist->chunks, &seen, *taken));
	return true;
}

/* A chunk that fails goes back, so that the requester meets the fault itself. */
static bool serve_chunks(struct anyv_producer *producer, struct anyv_assist_entry *assist)
{
	struct anyv_spans local;
	struct anyv_copy whole = { .producer = producer,
				   .to_peer = !assist->to_target,
				   .local = &local,
				   .remote = anyv_span_of(assist->requester_address,
							  assist->length) };
	struct anyv_chunks state;
	bool copied = true, any = false;

	local.count = 1;
	local.at[0] = anyv_span_of(assist->target_address, assist->length);
	while (copied && take_back(assist, &state)) {
		copied = copy_chunk(&whole, assist->chunk_size, state.back) == ANYV_STEP_AGAIN;
		any = true;
		while (!atomic_compare_exchange_weak(
			&assist->chunks, &state,
			((struct anyv_chunks){ state.front, state.back + !copied, false })))
			continue;
	}
	return any;
}

ANYV_OUT_OF_LINE bool anyv_assist_serve(const struct anyv_consumer *consumer,
					struct anyv_assist_entry *assist)
{
	const struct anyv_peer *peer = consumer->peer;
	struct anyv_producer *producer = anyv_producer_of(peer->member, 0);
	struct anyv_chunks chunks = anyv_load(&assist->chunks);
	bool any = false;

	/* The requester's checks have lapsed if it was cancelled, or has died. Whoever cancels
	 * needs the shard's lock, so the answer holds until we leave. */
	if (chunks.front >= chunks.back || anyv_checking || assist->cpu == sched_getcpu() ||
	    anyv_load(&anyv_load(&consumer->ring)->cancels) != assist->cancels ||
	    !anyv_member_alive(peer->member) || !anyv_load(&peer->can_copy) ||
	    !anyv_try_lock(&producer->lock))
		return false;
	if (!producer->member) {
		anyv_unlock(&producer->lock);
		return false;
	}
	anyv_producer_announce(producer, 0);
	if (!anyv_acquire(&producer->arena->barred))
		any = serve_chunks(producer, assist);
	anyv_producer_leave(producer);
	return any;
}
