#include "link/shm/serve.h"

#include "base/timer.h"
#include "link/shm/inbox.h"
#include "observe/check/check.h"

#include <sched.h>
#include <sys/syscall.h>
#include <valgrind/valgrind.h>

/* The library thread leaves when no errand has come for PATIENCE. After each TURN it sees to its
 * other work and yields. If another thread then takes the core it stays away for a while, which
 * doubles each time that this happens soon after its return. */
#define PATIENCE (60 * ANYV_US)
#define TURN (100 * ANYV_US)
#define CORE_WAS_WANTED (300 * ANYV_US)
#define SHORTEST_ABSENCE ANYV_MS
#define LONGEST_ABSENCE (256 * ANYV_MS)
#define SOON (20 * ANYV_MS)

static atomic_uint served;

/* The fence has let the requester's checks lapse if it has died or been defused. */
static bool is_valid(const struct anyv_peer *requester, const struct anyv_errand *errand)
{
	const struct anyv_lane *lane =
		anyv_lane_in(anyv_arena, anyv_member_slot(requester->member));

	return !anyv_checking && anyv_load(&lane->defused) != errand->mark &&
	       anyv_member_alive(requester->member);
}

static bool take_back(struct anyv_errand *errand, struct anyv_errand_state *state)
{
	struct anyv_errand_state seen = anyv_load(&errand->state);

	do {
		if (seen.front >= seen.back || seen.closed)
			return false;
		*state = (struct anyv_errand_state){ seen.front, seen.back - 1, true, false };
	} while (!atomic_compare_exchange_weak(&errand->state, &seen, *state));
	anyv_store(&served, anyv_load(&served) + 1);
	return true;
}

static void serve_short(struct anyv_errand *errand, char *bytes, uint32_t room)
{
	const struct anyv_span alone = { errand->address, errand->length, 0 }, *place = &alone;
	size_t count = 1, list_size = errand->listed * sizeof(*place), left = alone.length;
	bool writes = errand->to_target;
	struct anyv_errand_state state;

	if (list_size + left > room || !take_back(errand, &state))
		return;
	if (list_size) {
		place = (const void *)bytes;
		count = list_size / sizeof(*place);
		bytes += list_size;
	}
	for (; count; count--, place++) {
		size_t length = ANYV_MIN(place->length, left);

		if (writes)
			anyv_copy_ordered(anyv_pointer(place->address), bytes, length);
		else
			anyv_copy_bytes(bytes, anyv_pointer(place->address), length);
		bytes += length;
		left -= length;
	}
	anyv_release(&errand->state, (struct anyv_errand_state){ 0 });
}

static bool copy_chunk(const struct anyv_peer *requester, struct anyv_errand *errand,
		       uint32_t chunk)
{
	uint64_t offset = ANYV_MIN((uint64_t)chunk * errand->chunk_size, errand->length);
	size_t length = ANYV_MIN(errand->length - offset, errand->chunk_size);
	struct iovec theirs = { anyv_pointer(errand->requester_address + offset), length };
	struct anyv_errand_state state;
	long copied;

	errand->iovec.iov_base = anyv_pointer(errand->address + offset);
	__atomic_store_n(&errand->iovec.iov_len, length, __ATOMIC_RELAXED);
	/* Pairs with the closing. A dead peer's thread number could come to mean a bystander. */
	anyv_full_fence();
	state = anyv_load(&errand->state);
	if (state.closed || !anyv_member_alive(requester->member))
		return false;
	VALGRIND_DISABLE_ERROR_REPORTING;
	copied = syscall(errand->to_target ? SYS_process_vm_readv : SYS_process_vm_writev,
			 (long)requester->thread, &errand->iovec, 1UL, &theirs, 1UL, 0UL);
	VALGRIND_ENABLE_ERROR_REPORTING;
	return copied == (long)length;
}

/* A chunk that fails goes back, so that the requester meets the fault and reports it. */
static void serve_long(const struct anyv_peer *requester, struct anyv_errand *errand)
{
	struct anyv_errand_state state, after;
	int saved_errno = errno;
	bool copied = requester->thread && errand->cpu != (uint16_t)sched_getcpu();

	anyv_store(&errand->thread, gettid());
	while (copied && take_back(errand, &state)) {
		copied = copy_chunk(requester, errand, state.back);
		do {
			after = state;
			after.held = false;
			after.back += !copied;
		} while (!atomic_compare_exchange_weak(&errand->state, &state, after));
	}
	errno = saved_errno;
}

ANYV_OUT_OF_LINE void anyv_errand_serve(const struct anyv_peer *requester,
					struct anyv_errand *errand, char *record, uint32_t size)
{
	if (!is_valid(requester, errand))
		return;
	if (errand->is_long)
		serve_long(requester, errand);
	else if (size)
		serve_short(errand, record, size);
	else
		serve_short(errand, errand->bytes, sizeof(errand->bytes));
}

static bool core_is_free(void)
{
	static uint64_t absent_until, absence;
	uint64_t before = anyv_now(), after;

	if (before < absent_until)
		return false;
	sched_yield();
	after = anyv_now();
	if (after - before < CORE_WAS_WANTED)
		return true;
	absence = before - absent_until < SOON + absence ? ANYV_MIN(2 * absence, LONGEST_ABSENCE)
							 : SHORTEST_ABSENCE;
	absent_until = after + absence;
	return false;
}

/* False once errands have stopped coming. */
static bool take_turn(uint64_t *last_errand)
{
	uint64_t start = anyv_now(), now = start;

	while (now - start < TURN && now - *last_errand < PATIENCE) {
		unsigned before = anyv_load(&served);

		if (anyv_inbox_has_work()) {
			anyv_loop_lock_cancellable();
			anyv_inbox_drain(ANYV_LANE_SLOTS);
			anyv_loop_unlock();
		}
		now = anyv_now();
		if (anyv_load(&served) != before)
			*last_errand = now;
	}
	return now - *last_errand < PATIENCE;
}

bool anyv_errands_attend(void)
{
	static uint64_t last_errand;
	unsigned attendance = anyv_load(&anyv_arena->attendance);
	bool stays;

	if (attendance == ANYV_ABSENT)
		return false;
	stays = core_is_free();
	if (stays && attendance == ANYV_SUMMONED) {
		anyv_store(&anyv_arena->attendance, ANYV_PRESENT);
		last_errand = anyv_now();
	}
	if (!stays || !take_turn(&last_errand))
		anyv_store(&anyv_arena->attendance, ANYV_ABSENT);
	return true;
}
