#include "preload/tcp/move.h"

#include "base/timer.h"
#include "observe/log.h"
#include "preload/sockets/heap.h"
#include "preload/tcp/handshake.h"
#include "preload/tcp/kernel.h"
#include "preload/tcp/thread.h"

#include <limits.h>
#include <linux/futex.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <time.h>

/* So many in one second make a connection busy. */
enum { BUSY_CALLS = 8 };

/* Less than it takes to close one file and open another. */
#define INSTANT_NS 400

static ANYV_THREAD_LOCAL struct {
	const struct anyv_tcp_move *move;
	uint64_t at;
} vouched;

void anyv_move_vouch(const struct anyv_tcp_move *move, uint64_t now)
{
	vouched.move = move;
	vouched.at = now;
}

bool anyv_move_is_current(const struct anyv_tcp_move *move)
{
	return (vouched.move == move && anyv_now() - vouched.at < INSTANT_NS) ||
	       anyv_kernel_cookie(anyv_tcp_fd(anyv_load(&move->file))) == move->cookie;
}

void anyv_tcp_ring_doorbell(void)
{
	atomic_fetch_add(&anyv_tcp_state->doorbell, 1);
	ANYV_KERNEL(futex, (long)&anyv_tcp_state->doorbell, FUTEX_WAKE_PRIVATE, 1);
}

/* The TCP thread detaches a move from its file before it looks for users. */
static struct anyv_tcp_move *hold_in_any_phase(struct anyv_tcp_file *file)
{
	struct anyv_tcp_move *move = atomic_load(&file->move);

	if (!move)
		return NULL;
	atomic_fetch_add(&move->users, 1);
	if (atomic_load(&file->move) == move)
		return move;
	anyv_move_drop(move);
	return NULL;
}

struct anyv_tcp_move *anyv_move_hold(struct anyv_tcp_file *file)
{
	struct anyv_tcp_move *move = hold_in_any_phase(file);

	if (!move || atomic_load(&move->phase) == ANYV_MOVE_DONE)
		return move;
	anyv_move_drop(move);
	return NULL;
}

void anyv_move_drop(struct anyv_tcp_move *move)
{
	if (atomic_fetch_sub(&move->users, 1) == 1 && atomic_load(&move->phase) == ANYV_MOVE_ENDED)
		anyv_tcp_ring_doorbell();
}

static void drop(void *move)
{
	anyv_move_drop(move);
}

void anyv_move_drop_with(struct _pthread_cleanup_buffer *cleanup, struct anyv_tcp_move *move)
{
	_pthread_cleanup_push(cleanup, drop, move);
}

void anyv_move_ask(struct anyv_tcp_move *move, enum anyv_tcp_request request)
{
	unsigned ticket, served;

	atomic_fetch_or(&move->requests, request);
	ticket = atomic_fetch_add(&move->asked, 1) + 1;
	anyv_tcp_ring_doorbell();
	/* The TCP thread does not stay for a move that has ended. */
	while ((int)((served = atomic_load(&move->served)) - ticket) < 0 &&
	       atomic_load(&move->phase) != ANYV_MOVE_ENDED)
		ANYV_KERNEL(futex, (long)&move->served, FUTEX_WAIT_PRIVATE, served);
}

void anyv_move_explain_reset(struct anyv_tcp_file *file)
{
	if (anyv_unlikely(anyv_load(&file->was_reset)) && atomic_exchange(&file->was_reset, false))
		anyv_explain(
			"reset the TCP connection on descriptor %d, to keep its bytes from arriving out of order: a system call that bypassed libc had overtaken some; run this program without --sockets",
			anyv_tcp_fd(file));
}

ANYV_HAS_CLEANUP void anyv_move_end(struct anyv_tcp_file *file)
{
	struct anyv_tcp_move *move = hold_in_any_phase(file);
	struct _pthread_cleanup_buffer cleanup;

	if (move) {
		anyv_move_drop_with(&cleanup, move);
		anyv_move_ask(move, ANYV_END_MOVE);
		_pthread_cleanup_pop(&cleanup, 1);
	}
	anyv_move_explain_reset(file);
}

/* Returns it held. */
static struct anyv_tcp_move *claim(void)
{
	for (unsigned i = 0; i < ANYV_TCP_MOVES; i++) {
		struct anyv_tcp_move *move = &anyv_tcp_state->moves[i];
		enum anyv_tcp_phase phase = ANYV_MOVE_FREE;

		if (anyv_load(&move->phase) != ANYV_MOVE_FREE)
			continue;
		anyv_tcp_raise(&anyv_tcp_state->move_count, i + 1);
		atomic_fetch_add(&move->users, 1);
		if (atomic_compare_exchange_strong(&move->phase, &phase, ANYV_MOVE_CLAIMED))
			return move;
		anyv_move_drop(move);
	}
	return NULL;
}

/* The TCP thread has a descriptor table of its own, so the socket goes there as a message. */
static bool send_socket(struct anyv_tcp_move *move, int fd)
{
	struct anyv_tcp_offer offer = { anyv_tcp_state->password,
					(uint32_t)(move - anyv_tcp_state->moves),
					atomic_fetch_add(&move->serial, 1) + 1 };
	int sender = (int)ANYV_KERNEL(socket, AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), error;
	struct sockaddr_un inbox;
	unsigned length = anyv_kernel_address(&inbox, anyv_tcp_state->inbox_name, 2);

	error = anyv_kernel_send(sender, &inbox, length, &offer, sizeof(offer), &fd, 1);
	anyv_kernel_close(&sender);
	return !error;
}

/* Starting a thread is not safe in a signal handler. Handlers write, and have a signal blocked.
 * Where the start would use the program's allocator, any handler that could be running counts. */
static bool may_be_in_handler(bool sends)
{
	uint64_t blocked = 0;

	ANYV_KERNEL(rt_sigprocmask, SIG_BLOCK, 0, (long)&blocked, sizeof(blocked));
	for (int number = 1; number < NSIG && !anyv_heap_serves_libc; number++) {
		struct sigaction action;
		bool is_crash = number == SIGSEGV || number == SIGBUS || number == SIGFPE ||
				number == SIGILL || number == SIGABRT;

		if (!sigaction(number, NULL, &action) && action.sa_handler != SIG_DFL &&
		    action.sa_handler != SIG_IGN &&
		    (blocked >> (number - 1) & 1 || (action.sa_flags & SA_NODEFER && !is_crash)))
			return true;
	}
	return sends && blocked;
}

static void offer(struct anyv_tcp_file *file, bool sends)
{
	struct anyv_tcp_move *move, *none = NULL;

	if (anyv_load(&file->is_refused) || anyv_tcp_holders(file) > 1 || !anyv_handshake_prepare())
		return;
	if (anyv_load(&anyv_tcp_state->thread) == ANYV_UNSTARTED && !may_be_in_handler(sends))
		anyv_tcp_start_thread();
	if (atomic_load(&anyv_tcp_state->thread) != ANYV_RUNNING || !(move = claim()))
		return;
	atomic_store(&move->file, file);
	/* Whoever stops all moves, or makes it fall back, says so and then looks for a move. */
	if (atomic_load(&anyv_tcp_state->has_stopped) ||
	    !atomic_compare_exchange_strong(&file->move, &none, move) ||
	    atomic_load(&file->is_refused) || atomic_load(&file->kind) != ANYV_TCP_LOCAL ||
	    !send_socket(move, anyv_tcp_fd(file)))
		atomic_fetch_or(&move->requests, ANYV_END_MOVE);
	anyv_tcp_ring_doorbell();
	anyv_move_drop(move);
}

struct anyv_tcp_move *anyv_move_use(struct anyv_tcp_file *file, bool sends)
{
	unsigned calls = anyv_load(&file->calls) + 1, second;

	anyv_store(&file->calls, calls);
	if (anyv_likely(anyv_load(&file->move)))
		return anyv_move_hold(file);
	second = (unsigned)time(NULL);
	if (second != anyv_load(&file->second)) {
		anyv_store(&file->second, second);
		anyv_store(&file->calls, 1);
	} else if (calls % BUSY_CALLS == 0) {
		offer(file, sends);
	}
	return NULL;
}

static bool has_sleeper(const struct anyv_tcp_file *file)
{
	const struct anyv_tcp_file *set = anyv_load(&file->set);

	return anyv_load(&file->sleepers) > 0 || (set && anyv_load(&set->sleepers) > 0);
}

/* The count comes first: if nothing is readable after it, all that it counts has been read. */
static bool is_drained(struct anyv_tcp_move *move, int fd)
{
	struct anyv_tcp_totals totals;
	int backlog = 0;

	if (anyv_load(&move->backlog) > 0 || anyv_backoff_skips(&move->opening) ||
	    anyv_kernel_totals(fd, &totals) || ANYV_KERNEL(ioctl, fd, FIONREAD, (long)&backlog))
		return false;
	anyv_store(&move->backlog, backlog);
	if (backlog)
		return false;
	/* Or Nagle's rule would hold the next flush until a delayed acknowledgement. */
	anyv_kernel_set_option(fd, IPPROTO_TCP, TCP_QUICKACK, 1);
	anyv_store(&move->input->opened_at, totals.received);
	return true;
}

/* A sleeper that is overlooked here is only late: the TCP thread flushes what stays unread. */
bool anyv_move_open_input(struct anyv_tcp_move *move)
{
	const struct anyv_tcp_file *file = anyv_load(&move->file);
	union anyv_tcp_ring_word seen = anyv_tcp_ring_look(move->input);
	bool is_open = seen.state == ANYV_RING_OPEN;

	if (is_open || has_sleeper(file) || atomic_exchange(&move->is_reading, true))
		return is_open;
	seen = anyv_tcp_ring_look(move->input);
	if (seen.state == ANYV_RING_ASLEEP ||
	    (seen.state == ANYV_RING_CLOSED && is_drained(move, anyv_tcp_fd(file))))
		is_open = anyv_tcp_ring_change(move->input, seen, ANYV_RING_OPEN);
	anyv_release(&move->is_reading, false);
	return is_open;
}

bool anyv_move_sleep(struct anyv_tcp_move *move)
{
	union anyv_tcp_ring_word seen;

	do {
		seen = anyv_tcp_ring_look(move->input);
		if (seen.state != ANYV_RING_OPEN)
			return true;
		if (anyv_tcp_ring_length(seen))
			return false;
	} while (!anyv_tcp_ring_change(move->input, seen, ANYV_RING_ASLEEP));
	return true;
}

void anyv_move_flush_input(struct anyv_tcp_move *move)
{
	if (!anyv_move_sleep(move) || anyv_move_has_input(move))
		anyv_move_ask(move, ANYV_FLUSH_INPUT);
}
