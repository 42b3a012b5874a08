#include "link/shm/offer.h"

#include "base/settings.h"
#include "base/timer.h"
#include "link/shm/credit.h"
#include "link/shm/fence.h"
#include "link/shm/outbox.h"

#include <pthread.h>
#include <sched.h>

/* A target that holds a short errand for longer has lost its core. */
#define SHORT_HOLD (20 * ANYV_US)
/* After this, an overdue write's QP is taken to have gone. */
#define OVERDUE_LIFE ANYV_SECOND
/* Sleeping for a chunk would cost more than the chunk. */
#define LONG_SPIN (200 * ANYV_US)

enum {
	LARGEST_CHUNK = 256 << 10,
	SMALLEST_PAGE = 4096,
	SPINS_PER_LOOK_AT_CLOCK = 8,
	CALLS_PER_LOOK = 4
};

_Static_assert(ANYV_MAX_STEP / LARGEST_CHUNK < UINT8_MAX, "a byte counts the chunks");

/* The request may have found room for a slot of its own, which must still be there afterwards. */
static bool leaves_room(const struct anyv_peer *peer, uint32_t size)
{
	return peer->produced.slots - peer->seen_consumed.slots < ANYV_LANE_SLOTS / 2 &&
	       peer->produced.bytes - peer->seen_consumed.bytes + 2 * size < ANYV_LANE_BYTES / 2;
}

/* NULL if the lane is filling up. */
static struct anyv_errand *begin(struct anyv_peer *peer, uint32_t size, uint64_t address,
				 uint32_t length, bool to_target)
{
	struct anyv_errand *errand = &anyv_outbox_slot(peer)->errand;

	if (!leaves_room(peer, size)) {
		anyv_outbox_refresh(peer);
		if (!leaves_room(peer, size))
			return NULL;
	}
	errand->mark = peer->mark;
	errand->address = address;
	errand->length = length;
	errand->to_target = to_target;
	return errand;
}

static bool take_front(struct anyv_errand *errand, struct anyv_errand_state *state)
{
	struct anyv_errand_state taken;

	do {
		if (state->front >= state->back)
			return false;
		taken = *state;
		taken.front++;
	} while (!atomic_compare_exchange_weak(&errand->state, state, taken));
	return true;
}

static bool is_served(struct anyv_errand_state state)
{
	return !state.back && !state.held;
}

/* Gives the state that the errand was left in: served, still held, or taken back. */
static struct anyv_errand_state await_short(struct anyv_errand *errand, uint64_t start,
					    uint64_t patience)
{
	for (unsigned spins = 1;; spins++) {
		struct anyv_errand_state state = anyv_acquire(&errand->state);
		uint64_t waited;

		if (is_served(state))
			return state;
		anyv_back_off(0);
		if (spins % SPINS_PER_LOOK_AT_CLOCK)
			continue;
		waited = anyv_now() - start;
		if (state.held ? waited > SHORT_HOLD
			       : waited > patience && take_front(errand, &state))
			return state;
	}
}

static bool is_held(struct anyv_errand *errand)
{
	struct anyv_errand_state state = anyv_acquire(&errand->state);

	return state.held;
}

/* Waits until the target lets go of what it holds, or dies, or that thread of it is stopped. */
static ANYV_COLD void outwait_target(const struct anyv_peer *peer, struct anyv_errand *errand,
				     pid_t thread, uint64_t start)
{
	int cancel_state, saved_errno = errno;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	while (is_held(errand) && !anyv_peer_is_gone(peer) &&
	       !anyv_thread_is_stopped(peer->pid, thread) &&
	       anyv_now() - start < ANYV_ASSUME_STOPPED_AFTER)
		anyv_back_off(UINT32_MAX);
	pthread_setcancelstate(cancel_state, NULL);
	errno = saved_errno;
}

static uint32_t total_length(const struct anyv_spans *spans)
{
	uint32_t length = 0;

	for (unsigned i = 0; i < spans->count; i++)
		length += spans->at[i].length;
	return length;
}

/* ANYV_USE_PACKETS here means only that the target did not serve it. */
static enum anyv_outcome run_short(struct anyv_peer *peer, const struct anyv_shared_qp *target,
				   bool writes, const struct anyv_spans *local,
				   const struct anyv_spans *remote, uint64_t start)
{
	struct anyv_offers *offers = &peer->offers;
	uint32_t length = total_length(remote), listed = remote->count > 1 ? remote->count : 0;
	uint32_t list_size = listed * (uint32_t)sizeof(struct anyv_span);
	uint32_t size = listed || length > ANYV_ERRAND_BYTES
				? anyv_record_size(false, list_size + length)
				: 0;
	uint64_t call = anyv_credit_call_cost(peer, length, remote->count), end;
	struct anyv_errand_state state;
	struct anyv_errand *errand;
	char *bytes;

	if ((offers->overdue_qpn && start - offers->overdue_since < OVERDUE_LIFE) ||
	    !(errand = begin(peer, size, remote->at[0].address, length, writes)))
		return ANYV_USE_PACKETS;
	bytes = size ? anyv_outbox_record(peer, size) : errand->bytes;
	if (listed)
		bytes = mempcpy(bytes, remote->at, list_size);
	errand->listed = (uint16_t)listed;
	if (writes)
		anyv_spans_gather(local, bytes);
	errand->is_long = false;
	anyv_store(&errand->state, ((struct anyv_errand_state){ .back = 1 }));
	anyv_outbox_publish(peer, ANYV_SLOT_ERRAND, size);
	state = await_short(errand, start, call);
	if (is_served(state) && !writes)
		anyv_spans_scatter(local, bytes, true);
	end = anyv_now();
	anyv_credit_settle(peer, is_served(state),
			   (is_served(state) ? (int64_t)call : 0) -
				   (int64_t)ANYV_MIN(end - start, SHORT_HOLD));
	if (is_served(state))
		return ANYV_DONE;
	/* A late read only fills a record, which is not reused until the target has passed it. */
	if (!state.held || !writes)
		return ANYV_USE_PACKETS;
	/* A send could claim another receive next time. Its last bytes may land late, as those of
	 * any send in the lane do. */
	if (!target) {
		anyv_outbox_note_undelivered(peer, remote->at, peer->produced.slots);
		return ANYV_DONE;
	}
	/* A program that sees the write may withdraw its key or QP at once. Only the mark makes
	 * that wait for the request to succeed, so it stays up unless the target is stopped. */
	outwait_target(peer, errand, peer->pid, start);
	if (!is_held(errand))
		return ANYV_DONE;
	offers->overdue_qpn = target->qpn;
	offers->overdue_owner = 0;
	offers->overdue_count = remote->count;
	offers->overdue_expected = anyv_load(&target->expected);
	offers->overdue_until = peer->produced.slots;
	offers->overdue_since = anyv_now();
	return ANYV_PARKED;
}

enum anyv_outcome anyv_offer_short(struct anyv_peer *peer, const struct anyv_shared_qp *target,
				   enum anyv_direction direction, const struct anyv_spans *local,
				   const struct anyv_spans *remote)
{
	/* While the target is not serving, one request stands for several, to spare the clock. */
	unsigned share = peer->offers.missed ? CALLS_PER_LOOK : 1;
	enum anyv_outcome outcome;
	uint64_t start;

	if (peer->offers.missed && peer->offers.calls++ % CALLS_PER_LOOK)
		return anyv_copy_spans(peer, target, direction, local, remote);
	start = anyv_now();
	if (anyv_credit_allows(peer, share * anyv_credit_call_cost(peer, remote->at[0].length, 1),
			       &start)) {
		outcome = run_short(peer, target, direction == ANYV_TO_PEER, local, remote, start);
		if (outcome != ANYV_USE_PACKETS)
			return outcome;
		start = anyv_now();
	}
	outcome = anyv_copy_spans(peer, target, direction, local, remote);
	anyv_credit_note_call(peer, remote->at[0].length, anyv_now() - start);
	return outcome;
}

enum anyv_outcome anyv_offer_chain(struct anyv_peer *peer, const struct anyv_shared_qp *target,
				   bool writes, const struct anyv_spans *local,
				   const struct anyv_spans *remote)
{
	uint64_t start = anyv_now();

	if (!anyv_credit_allows(
		    peer, anyv_credit_call_cost(peer, total_length(remote), remote->count), &start))
		return ANYV_USE_PACKETS;
	return run_short(peer, target, writes, local, remote, start);
}

bool anyv_offer_is_overdue(struct anyv_peer *peer, const struct anyv_shared_qp *target,
			   uint32_t own_epoch, enum anyv_outcome *outcome)
{
	struct anyv_offers *offers = &peer->offers;
	uint64_t expected;
	uint32_t index;

	if (!target || offers->overdue_qpn != target->qpn)
		return false;
	expected = anyv_load(&target->expected);
	index = (uint32_t)(expected - offers->overdue_expected) & ANYV_PSN_MASK;
	if ((expected ^ offers->overdue_expected) >> 32 || index >= offers->overdue_count) {
		offers->overdue_qpn = 0;
		return false;
	}
	*outcome = anyv_outbox_is_consumed(peer, offers->overdue_until) ? ANYV_DONE : ANYV_PARKED;
	if (*outcome == ANYV_DONE && offers->overdue_owner && offers->overdue_owner != own_epoch) {
		offers->overdue_qpn = 0; /* the poster was reset, so this is another write */
		return false;
	}
	if (*outcome == ANYV_DONE && index + 1 == offers->overdue_count)
		offers->overdue_qpn = 0;
	return true;
}

/* Pairs with the fence before the target's system call: it sees `closed`, or finds no iovec. */
static void close_errand(struct anyv_errand *errand)
{
	struct anyv_errand_state state = anyv_load(&errand->state), closed;

	do {
		closed = state;
		closed.closed = true;
	} while (!atomic_compare_exchange_weak(&errand->state, &state, closed));
	__atomic_store_n(&errand->iovec.iov_len, 0, __ATOMIC_SEQ_CST);
}

/* The fence, the other way round. If the chunk is still held after this, it will never be copied.
 */
static struct anyv_errand_state await_long(const struct anyv_peer *peer, struct anyv_errand *errand)
{
	uint64_t start = anyv_now();

	while (is_held(errand)) {
		if (anyv_now() - start > LONG_SPIN) {
			close_errand(errand);
			outwait_target(peer, errand, anyv_load(&errand->thread), start);
			break;
		}
		anyv_back_off(0);
	}
	return anyv_acquire(&errand->state);
}

static enum anyv_outcome copy_part(struct anyv_peer *peer, struct anyv_stretch whole, uint32_t from,
				   uint32_t to)
{
	return anyv_copy_stretch(
		peer, (struct anyv_stretch){ whole.local + from, whole.remote + from, to - from,
					     whole.to_peer, whole.last && to == whole.length });
}

static bool on_one_page(uint64_t first, uint64_t last)
{
	return first / SMALLEST_PAGE == last / SMALLEST_PAGE;
}

/* A target that has just helped is still looking. On a page that was just copied, it cannot fault.
 */
static enum anyv_outcome copy_tail(struct anyv_peer *peer, const struct anyv_shared_qp *target,
				   struct anyv_stretch whole, uint32_t body, bool helped)
{
	enum anyv_outcome outcome = ANYV_USE_PACKETS;
	struct anyv_spans local, remote;

	local.count = remote.count = 1;
	local.at[0] = (struct anyv_span){ whole.local + body, whole.length - body, 0 };
	remote.at[0] = (struct anyv_span){ whole.remote + body, whole.length - body, 0 };
	if (helped && on_one_page(whole.remote + body - 1, whole.remote + whole.length - 1) &&
	    on_one_page(whole.local + body - 1, whole.local + whole.length - 1))
		outcome = run_short(peer, target, whole.to_peer, &local, &remote, anyv_now());
	return outcome == ANYV_USE_PACKETS ? copy_part(peer, whole, body, whole.length) : outcome;
}

/* While this process moves its pages, nothing would hold off a target that writes to them. */
static bool can_share(const struct anyv_peer *peer, bool to_peer)
{
	return peer->thread && (to_peer || anyv_settings()->memory != ANYV_MEMORY_MAPPED);
}

enum anyv_outcome anyv_offer_long(struct anyv_peer *peer, const struct anyv_shared_qp *target,
				  struct anyv_stretch stretch)
{
	/* A message's tail follows when the rest is in place, so that the last word is last. */
	uint32_t body = stretch.length - (stretch.last ? ANYV_ERRAND_BYTES : 0), done = 0;
	uint32_t chunks = 2 * ((body - 1) / (2 * LARGEST_CHUNK) + 1);
	uint32_t chunk_size = (uint32_t)anyv_align_up((body - 1) / chunks + 1, ANYV_CACHE_LINE);
	struct anyv_errand_state state = { .back = (uint8_t)chunks };
	enum anyv_outcome outcome = ANYV_DONE;
	uint64_t start = anyv_now(), own_time, alone;
	struct anyv_errand *errand;
	bool helped;

	if (!can_share(peer, stretch.to_peer) ||
	    !anyv_credit_allows(peer, anyv_credit_call_cost(peer, stretch.length, 1), &start) ||
	    !(errand = begin(peer, 0, stretch.remote, body, stretch.to_peer)))
		return anyv_copy_stretch(peer, stretch);
	errand->is_long = true;
	errand->cpu = (uint16_t)sched_getcpu();
	errand->requester_address = stretch.local;
	errand->chunk_size = chunk_size;
	anyv_store(&errand->state, ((struct anyv_errand_state){ 1, state.back, false, false }));
	anyv_outbox_publish(peer, ANYV_SLOT_ERRAND, 0);
	/* After a failure the chunks are still taken, to keep them from the target. */
	do {
		uint32_t end = ANYV_MIN(done + chunk_size, body);

		if (outcome == ANYV_DONE)
			outcome = copy_part(peer, stretch, done, end);
		done = end;
		state = anyv_load(&errand->state);
	} while (take_front(errand, &state));
	own_time = anyv_now() - start;
	state = await_long(peer, errand);
	/* The target may have given its last chunk back, or been stopped with it. */
	if (outcome == ANYV_DONE && (state.held || state.front < state.back))
		outcome = copy_part(peer, stretch, done, ANYV_MIN(done + chunk_size, body));
	helped = (uint32_t)(state.back + state.held) < chunks;
	if (outcome == ANYV_DONE && stretch.last)
		outcome = copy_tail(peer, target, stretch, body, helped);
	own_time -= ANYV_MIN(own_time, state.front * anyv_credit_call_cost(peer, 0, 1));
	alone = own_time * body / done + anyv_credit_call_cost(peer, 0, 1);
	anyv_credit_settle(peer, helped, (int64_t)alone - (int64_t)(anyv_now() - start));
	return outcome;
}
