#include "preload/tcp/thread.h"

#include "base/directory.h"
#include "base/settings.h"
#include "base/thread.h"
#include "base/timer.h"
#include "preload/tcp/flush.h"
#include "preload/tcp/handshake.h"
#include "preload/tcp/kernel.h"
#include "preload/tcp/move.h"
#include "ulp/socket/layer.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/close_range.h>
#include <linux/futex.h>
#include <stdio.h>
#include <sys/random.h>
#include <unistd.h>

/* Bytes that lie in a ring for a whole tick are flushed, for a reader whose calls we do not see. */
#define TICK (2 * ANYV_MS)
#define IDLE_TIME ANYV_SECOND

/* Their rings make system calls for the program that we would not see. */
static bool uses_asynchronous_io(uint64_t now)
{
	static uint64_t next_look;
	static bool uses;
	char text[4096];
	long length;
	int fd;

	if (uses || now < next_look)
		return uses;
	next_look = now + IDLE_TIME;
	fd = (int)ANYV_KERNEL(openat, AT_FDCWD, (long)"/proc/self/maps", O_RDONLY);
	/* Each read gives whole lines. */
	while (!uses && (length = ANYV_KERNEL(read, fd, (long)text, sizeof(text) - 1)) > 0) {
		text[length] = '\0';
		uses = strstr(text, ":[io_uring]") || strstr(text, "/[aio]");
	}
	anyv_kernel_close(&fd);
	return uses;
}

static void meter(struct anyv_tcp_move *move)
{
	uint64_t sent = anyv_load(&move->sent), received = anyv_load(&move->received);

	anyv_tcp_state->meters.bytes_sent += sent - move->kept.metered_sent;
	anyv_tcp_state->meters.bytes_received += received - move->kept.metered_received;
	move->kept.metered_sent = sent;
	move->kept.metered_received = received;
}

static void clear(struct anyv_tcp_move *move)
{
	if (move->kept.shared)
		ANYV_KERNEL(munmap, (long)move->kept.shared, sizeof(*move->kept.shared));
	move->kept = (struct anyv_tcp_kept){ .socket = -1, .link = -1, .escrow = { -1, -1 } };
	memset(&move->is_reading, 0,
	       offsetof(struct anyv_tcp_move, kept) - offsetof(struct anyv_tcp_move, is_reading));
	atomic_fetch_add(&move->serial, 1);
	atomic_store(&move->file, NULL);
}

/* False while the peer is flushing. */
static bool end(struct anyv_tcp_move *move)
{
	struct anyv_tcp_file *file = atomic_load(&move->file);
	struct anyv_tcp_kept *kept = &move->kept;
	struct anyv_tcp_move *attached = move;
	bool is_flushed = true;

	for (unsigned side = 0; kept->shared && side < 2; side++) {
		int error = anyv_tcp_flush(kept, side, ANYV_RING_ENDED);

		if (error == -EAGAIN)
			return false;
		if (error == -EPROTO)
			anyv_tcp_reset(kept, side);
		is_flushed &= error != -EMFILE;
	}
	if (kept->shared && atomic_load(&kept->shared->was_reset))
		atomic_store(&file->was_reset, true);
	/* Otherwise the peer flushes, when it sees the link close. */
	if (is_flushed)
		anyv_escrow_empty(kept);
	anyv_kernel_close(&kept->escrow[0]);
	anyv_kernel_close(&kept->escrow[1]);
	anyv_kernel_close(&kept->socket);
	anyv_kernel_close(&kept->link);
	atomic_compare_exchange_strong(&file->move, &attached, NULL);
	atomic_store(&move->phase, ANYV_MOVE_ENDED);
	return true;
}

/* Returns the requests that remain. */
static unsigned carry_out(struct anyv_tcp_move *move, unsigned requests)
{
	const struct anyv_tcp_kept *kept = &move->kept;
	int error;

	if (requests & ANYV_FLUSH_INPUT) {
		error = anyv_tcp_flush(kept, !kept->side, ANYV_RING_CLOSED);
		if (error == -EAGAIN)
			return requests;
		requests |= error ? ANYV_END_MOVE : 0;
	}
	/* If the kernel has later bytes already, more may follow: the reader takes the ring's
	 * first. */
	if (requests & ANYV_FLUSH_OUTPUT &&
	    anyv_tcp_flush(kept, kept->side, ANYV_RING_CLOSED) == -EAGAIN)
		return requests;
	return requests & ANYV_END_MOVE && !end(move) ? ANYV_END_MOVE : 0;
}

static void serve_requests(struct anyv_tcp_move *move)
{
	unsigned asked = atomic_load(&move->asked), left = 0;

	/* Until a claimed move has its file, its claimant is yet to ask for anything. */
	if (anyv_load(&move->requests) && atomic_load(&move->file)) {
		unsigned requests = atomic_exchange(&move->requests, 0);

		if (anyv_load(&move->phase) != ANYV_MOVE_ENDED)
			left = carry_out(move, requests);
	}
	if (left)
		atomic_fetch_or(&move->requests, left);
	else if (atomic_exchange(&move->served, asked) != asked)
		ANYV_KERNEL(futex, (long)&move->served, FUTEX_WAKE_PRIVATE, INT_MAX);
}

static void take_offers(int inbox, uint64_t now)
{
	struct anyv_tcp_offer offer;
	int socket, error;

	while (!(error = anyv_kernel_receive(inbox, memset(&offer, 0, sizeof(offer)), sizeof(offer),
					     &socket, 1, 0)) ||
	       error == -EPROTO) {
		struct anyv_tcp_move *move = &anyv_tcp_state->moves[offer.move % ANYV_TCP_MOVES];

		if (error)
			socket = -1; /* there was no descriptor for it, and the handshake will fail
				      */
		if (offer.password != anyv_tcp_state->password ||
		    atomic_load(&move->phase) != ANYV_MOVE_CLAIMED ||
		    atomic_load(&move->serial) != offer.serial) {
			anyv_kernel_close(&socket);
			continue;
		}
		move->kept.socket = socket;
		move->kept.last_busy = now;
		if (uses_asynchronous_io(now))
			anyv_store(&anyv_load(&move->file)->is_refused, true);
		if (!anyv_handshake_begin(move))
			atomic_fetch_or(&move->requests, ANYV_END_MOVE);
	}
}

static void flush_if_unread(struct anyv_tcp_move *move)
{
	union anyv_tcp_ring_word seen = anyv_tcp_ring_look(move->input);
	union anyv_tcp_ring_word last = { move->kept.last_word };

	move->kept.last_word = seen.bits;
	if (anyv_tcp_ring_length(last) && anyv_tcp_ring_length(seen) && seen.head == last.head &&
	    anyv_load(&move->received) == move->kept.metered_received &&
	    !anyv_tcp_flush(&move->kept, !move->kept.side, ANYV_RING_CLOSED))
		anyv_backoff_fail(&move->opening);
}

/* False if the move must end. The link carries nothing after the handshake, so it then speaks only
 * when the peer has ended the move or died. */
static bool tick(struct anyv_tcp_move *move, bool link_is_readable, uint64_t now)
{
	unsigned calls = anyv_load(&anyv_load(&move->file)->calls);
	struct anyv_tcp_kept *kept = &move->kept;

	if (calls != kept->last_calls)
		kept->last_busy = now;
	kept->last_calls = calls;
	if (now - kept->last_busy > IDLE_TIME)
		return false;
	if (anyv_load(&move->phase) == ANYV_MOVE_DONE) {
		flush_if_unread(move);
		meter(move);
		return !link_is_readable && !atomic_load(&kept->shared->was_reset);
	}
	if (link_is_readable && !anyv_handshake_continue(move))
		return false;
	anyv_tcp_state->meters.connections += anyv_load(&move->phase) == ANYV_MOVE_DONE;
	return true;
}

static void tick_all(unsigned count, uint64_t now)
{
	struct pollfd links[ANYV_TCP_MOVES];

	for (unsigned i = 0; i < count; i++)
		links[i] = (struct pollfd){ anyv_tcp_state->moves[i].kept.link, POLLIN, 0 };
	/* One call takes no more than RLIMIT_NOFILE. */
	if (ANYV_KERNEL(ppoll, (long)links, count, (long)&(struct timespec){ 0 }) == -EINVAL)
		for (unsigned i = 0; i < count; i++)
			ANYV_KERNEL(ppoll, (long)&links[i], 1, (long)&(struct timespec){ 0 });
	for (unsigned i = 0; i < count; i++)
		if (links[i].fd >= 0 && !tick(&anyv_tcp_state->moves[i], links[i].revents, now))
			atomic_fetch_or(&anyv_tcp_state->moves[i].requests, ANYV_END_MOVE);
}

/* Returns whether any move is under way. */
static bool serve_all(void)
{
	bool is_under_way = false;

	for (unsigned i = 0; i < atomic_load(&anyv_tcp_state->move_count); i++) {
		struct anyv_tcp_move *move = &anyv_tcp_state->moves[i];
		enum anyv_tcp_phase phase;

		serve_requests(move);
		phase = atomic_load(&move->phase);
		if (phase == ANYV_MOVE_ENDED && !atomic_load(&move->users)) {
			meter(move);
			clear(move);
			atomic_store(&move->requests, 0);
			atomic_store(&move->phase, phase = ANYV_MOVE_FREE);
		}
		is_under_way |= phase != ANYV_MOVE_FREE && phase != ANYV_MOVE_ENDED;
	}
	return is_under_way;
}

static int open_inbox(void)
{
	struct sockaddr_un address;
	long length = anyv_kernel_address(&address, anyv_tcp_state->inbox_name, 2);
	int inbox;

	if (ANYV_KERNEL(close_range, 0, UINT_MAX, CLOSE_RANGE_UNSHARE))
		return -1;
	/* Nothing that reports on stderr must find a socket there. They are also the spares of
	 * anyv_escrow_borrow(). */
	for (int fd = 0; fd <= STDERR_FILENO; fd++)
		ANYV_KERNEL(eventfd2, 0, O_NONBLOCK);
	inbox = (int)ANYV_KERNEL(socket, AF_UNIX, SOCK_DGRAM, 0);
	return ANYV_KERNEL(bind, inbox, (long)&address, length) ? -1 : inbox;
}

/* Where `anyverbs ps` finds the counters. */
struct record {
	int fd;
	off_t offset;
	struct anyv_tcp_meters shown;
};

/* A process that has given up root may no longer reach the fabric, and is then not shown. */
static void claim_record(struct record *record)
{
	struct anyv_tcp_meters *meters = &anyv_tcp_state->meters;
	int directory = (int)ANYV_KERNEL(openat, AT_FDCWD, (long)anyv_settings()->fabric, O_PATH);

	meters->pid = getpid();
	(void)snprintf(meters->name, sizeof(meters->name), "%s", program_invocation_short_name);
	record->fd = (int)ANYV_KERNEL(
		openat, directory, (long)ANYV_TCP_METERS_FILE, O_RDWR | O_CREAT | O_NOFOLLOW,
		anyv_settings()->has_group ? ANYV_FABRIC_FILE_MODE : S_IRUSR | S_IWUSR);
	anyv_kernel_close(&directory);
	for (;; record->offset += (off_t)sizeof(*meters)) {
		struct flock lock = anyv_tcp_meters_lock(record->offset);

		if (ANYV_KERNEL(fcntl, record->fd, F_SETLK, (long)&lock) != -EAGAIN)
			return;
	}
}

static void update_record(struct record *record)
{
	if (!memcmp(&record->shown, &anyv_tcp_state->meters, sizeof(record->shown)))
		return;
	record->shown = anyv_tcp_state->meters;
	ANYV_KERNEL(pwrite64, record->fd, (long)&record->shown, sizeof(record->shown),
		    record->offset);
}

static void *run(void *started)
{
	int inbox = open_inbox();
	struct record record = { 0 };
	uint64_t next_tick = 0;

	pthread_setname_np(pthread_self(), "anyverbs-tcp");
	for (size_t i = 0; i < ANYV_TCP_MOVES; i++)
		clear(&anyv_tcp_state->moves[i]);
	atomic_store(&anyv_tcp_state->thread_id, gettid());
	if (inbox >= 0)
		atomic_store(&anyv_tcp_state->thread, ANYV_RUNNING);
	sem_post(started);
	if (inbox < 0)
		return NULL;
	claim_record(&record);
	for (;;) {
		unsigned rung = atomic_load(&anyv_tcp_state->doorbell);
		bool has_stopped = atomic_load(&anyv_tcp_state->has_stopped), is_under_way;
		uint64_t now = anyv_now();

		take_offers(inbox, now);
		if (now >= next_tick) {
			tick_all(atomic_load(&anyv_tcp_state->move_count), now);
			next_tick = now + TICK;
		}
		is_under_way = serve_all();
		/* A fork or a jump out of a call may have left a move held for good. Whoever has
		 * rung meanwhile may be waiting for an answer. */
		if (has_stopped && !is_under_way && rung == atomic_load(&anyv_tcp_state->doorbell))
			return NULL;
		update_record(&record);
		ANYV_KERNEL(futex, (long)&anyv_tcp_state->doorbell, FUTEX_WAIT_PRIVATE, rung,
			    is_under_way ? (long)&(struct timespec){ 0, (long)(next_tick - now) }
					 : 0);
	}
}

/* A peer that is stopped in a flush keeps the thread, so the wait is bounded. */
void anyv_tcp_await_thread_exit(void)
{
	int thread = atomic_load(&anyv_tcp_state->thread_id);

	if (!thread)
		return;
	anyv_tcp_ring_doorbell();
	for (uint64_t end = anyv_now() + IDLE_TIME;
	     !ANYV_KERNEL(tgkill, getpid(), thread, 0) && anyv_now() < end;)
		sched_yield();
	atomic_store(&anyv_tcp_state->thread_id, 0);
}

void anyv_tcp_start_thread(void)
{
	enum anyv_tcp_thread_state unstarted = ANYV_UNSTARTED;
	int saved_errno = errno, cancel_state;
	pthread_t thread;
	sem_t started;

	if (anyv_load(&anyv_tcp_state->thread) != ANYV_UNSTARTED ||
	    !atomic_compare_exchange_strong(&anyv_tcp_state->thread, &unstarted, ANYV_STARTING))
		return;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	anyv_signals_hold(); /* so that libc allocates apart; see sockets/calls_heap.c */
	sem_init(&started, 0, 0);
	if (getrandom(anyv_tcp_state->inbox_name, sizeof(anyv_tcp_state->inbox_name), 0) > 0 &&
	    getrandom(&anyv_tcp_state->password, sizeof(anyv_tcp_state->password), 0) > 0 &&
	    !anyv_thread_start(&thread, run, &started)) {
		pthread_detach(thread);
		while (sem_wait(&started))
			continue;
	}
	pthread_setcancelstate(cancel_state, NULL);
	errno = saved_errno;
	anyv_signals_release();
}
