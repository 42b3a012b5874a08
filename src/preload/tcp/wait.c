#include "preload/tcp/wait.h"

#include "preload/tcp/move.h"
#include "preload/tcp/spin.h"

#include <pthread.h>

void anyv_tcp_watch(struct anyv_tcp_wait *wait, struct anyv_tcp_file *file, unsigned index,
		    bool reads)
{
	struct anyv_tcp_move *move = anyv_move_hold(file);

	if (move && wait->count < wait->room) {
		wait->watched[wait->count++] =
			(struct anyv_tcp_watched){ move, file, index, reads, false, 0 };
	} else if (move) {
		anyv_move_flush_input(move);
		anyv_move_drop(move);
	}
}

enum { HAS_INPUT = 1, NEEDS_KERNEL = 2 };

/* It comes before the kernel is asked, or bytes that are flushed between the two would be missed.
 */
static unsigned look(struct anyv_tcp_wait *wait)
{
	unsigned found = 0;

	for (struct anyv_tcp_watched *each = wait->watched; each < wait->watched + wait->count;
	     each++) {
		union anyv_tcp_ring_word word;

		if (!each->reads)
			continue;
		word = anyv_tcp_ring_look(each->move->input);
		each->has_input = anyv_tcp_ring_length(word);
		each->tail = word.tail;
		found |= (each->has_input ? HAS_INPUT : 0U) |
			 (word.state == ANYV_RING_OPEN ? 0U : NEEDS_KERNEL);
	}
	return found;
}

static bool prepare_to_sleep(struct anyv_tcp_wait *wait)
{
	bool is_empty = true;

	/* Input that gives no event, as under EPOLLET, would hide the next from the kernel. */
	for (struct anyv_tcp_watched *each = wait->watched; each < wait->watched + wait->count;
	     each++)
		if (each->has_input)
			anyv_move_flush_input(each->move);
		else if (each->reads)
			is_empty &= anyv_move_sleep(each->move);
	return is_empty;
}

/* Returns 0 when it is time to sleep. */
static int spin(struct anyv_tcp_wait *wait, uint64_t start)
{
	struct anyv_tcp_spinner spinner = anyv_tcp_spinner(start, anyv_tcp_spin.nanoseconds);
	uint64_t next_ask = wait->may_skip_kernel ? start + ANYV_TCP_SLICE : 0;

	for (uint64_t now = start;; now = anyv_now()) {
		unsigned found = look(wait) | (now >= next_ask ? NEEDS_KERNEL : 0U);
		int count = 0;

		if (found & NEEDS_KERNEL) {
			count = wait->ask(wait->call,
					  found & HAS_INPUT ? ANYV_ASK_NO_MASK : ANYV_ASK_NO_WAIT);
			next_ask = now + ANYV_TCP_SLICE;
		}
		if (count >= 0 && (found || now == start))
			count = wait->add(wait, count);
		if (count || !wait->waits ||
		    (!anyv_tcp_spin_on(&spinner, now) && prepare_to_sleep(wait)))
			return count;
	}
}

struct awaiting {
	struct _pthread_cleanup_buffer cleanup;
	struct anyv_tcp_wait *wait;
	int cancel_state;
	bool sleeps;
};

/* A sleeper holds no move, so that one that ends meanwhile can be freed. */
static void let_go(void *pointer)
{
	const struct awaiting *awaiting = pointer;
	const struct anyv_tcp_wait *wait = awaiting->wait;

	for (struct anyv_tcp_watched *each = wait->watched; each < wait->watched + wait->count;
	     each++) {
		if (awaiting->sleeps && each->reads)
			atomic_fetch_add(&each->file->sleepers, 1);
		anyv_move_drop(each->move);
	}
	pthread_setcancelstate(awaiting->cancel_state, NULL);
}

static void end_sleep(void *pointer)
{
	const struct anyv_tcp_wait *wait = pointer;

	for (struct anyv_tcp_watched *each = wait->watched; each < wait->watched + wait->count;
	     each++)
		atomic_fetch_sub(&each->file->sleepers, each->reads);
}

ANYV_HAS_CLEANUP int anyv_tcp_await(struct anyv_tcp_wait *wait)
{
	const struct anyv_tcp_watched *first = wait->watched;
	struct awaiting awaiting = { .wait = wait };
	int count;
	uint64_t start, end;
	bool vouches;

	if (!wait->count)
		return wait->ask(wait->call, ANYV_ASK_AS_GIVEN);
	start = anyv_now();
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &awaiting.cancel_state);
	_pthread_cleanup_push(&awaiting.cleanup, let_go, &awaiting);
	for (const struct anyv_tcp_watched *each = first; each < first + wait->count; each++)
		if (wait->waits && each->reads && !anyv_move_open_input(each->move))
			anyv_store(&each->move->is_polled, true);
	vouches = wait->waits && wait->count == 1 && first->reads &&
		  !anyv_move_has_input(first->move) && anyv_move_is_current(first->move);
	count = spin(wait, start);
	awaiting.sleeps = wait->waits && !count;
	_pthread_cleanup_pop(&awaiting.cleanup, 1);
	if (!wait->waits)
		return count;
	vouches &= count > 0;
	if (!count) {
		_pthread_cleanup_push(&awaiting.cleanup, end_sleep, wait);
		count = wait->ask(wait->call, ANYV_ASK_AS_GIVEN);
		_pthread_cleanup_pop(&awaiting.cleanup, 1);
	}
	end = anyv_now();
	anyv_spin_learn(&anyv_tcp_spin, end - start);
	if (vouches)
		anyv_move_vouch(first->move, end);
	return count;
}
