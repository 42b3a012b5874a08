/* Sending and receiving: by the rings while they are open, and otherwise by the kernel. */
#include "preload/tcp/epoll.h"
#include "preload/tcp/kernel.h"
#include "preload/tcp/move.h"
#include "preload/tcp/spin.h"
#include "ulp/socket/layer.h"

#include <errno.h>
#include <limits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/time.h>

#define SEND_FLAGS (MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE | MSG_EOR | MSG_DONTROUTE)
#define RECEIVE_FLAGS (MSG_DONTWAIT | MSG_NOSIGNAL | MSG_PEEK | MSG_WAITALL | MSG_CMSG_CLOEXEC)

/* A writer waits so long for a reader that is not seen to read, and so long in all for one that is
 * catching up with the kernel. Then the kernel takes over, and buffers as it always does. */
#define PATIENCE (200 * ANYV_US)
#define LONGEST_WAIT (4 * ANYV_MS)
#define NOT_OPEN UINT64_MAX

ANYV_THREAD_LOCAL struct anyv_spin anyv_tcp_spin;

/* False for what the kernel must judge. No page is ever mapped at the lowest addresses. */
static bool start_cursor(struct anyv_tcp_cursor *cursor, const struct msghdr *message)
{
	const uintptr_t lowest = 4096, highest = 1ULL << 56;

	if (!message || message->msg_iovlen > IOV_MAX || (uintptr_t)message->msg_iov < lowest)
		return false;
	*cursor = (struct anyv_tcp_cursor){ .piece = message->msg_iov };
	for (size_t i = 0; i < message->msg_iovlen; i++) {
		const struct iovec *piece = &message->msg_iov[i];
		uintptr_t start = (uintptr_t)piece->iov_base;

		if (piece->iov_len > INT_MAX - cursor->left ||
		    (piece->iov_len && (start < lowest || start >= highest)))
			return false;
		cursor->left += piece->iov_len;
	}
	return cursor->left;
}

static size_t room_in(const struct anyv_tcp_move *move, union anyv_tcp_ring_word word)
{
	return word.state == ANYV_RING_OPEN && anyv_tcp_ring_length(word) < move->capacity
		       ? move->capacity - anyv_tcp_ring_length(word)
		       : 0;
}

static bool await_room(struct anyv_tcp_move *move, union anyv_tcp_ring_word *word, size_t wanted)
{
	uint64_t start = anyv_now(), now = start;
	struct anyv_tcp_spinner spinner = anyv_tcp_spinner(start, PATIENCE);
	unsigned reads = anyv_load(&move->output->kernel_reads);

	for (; room_in(move, *word) < wanted; *word = anyv_tcp_ring_look(move->output)) {
		if (word->state == ANYV_RING_ASLEEP || word->state == ANYV_RING_ENDED ||
		    (now == start && anyv_backoff_skips(&move->waiting)))
			return false;
		now = anyv_now() + 1;
		if (reads != anyv_load(&move->output->kernel_reads)) {
			reads = anyv_load(&move->output->kernel_reads);
			spinner.end = ANYV_MIN(now + PATIENCE, start + LONGEST_WAIT);
		}
		if (!anyv_tcp_spin_on(&spinner, now)) {
			anyv_backoff_fail(&move->waiting);
			return false;
		}
	}
	anyv_store(&move->waiting.penalty, 0);
	return true;
}

/* The kernel counts every byte that it is given, so no call can overtake a ring unnoticed. This
 * also finds a connection that has failed, and a descriptor that was closed unseen. */
static bool is_next(struct anyv_tcp_move *move, struct anyv_tcp_file *file)
{
	struct anyv_tcp_totals totals;

	if (atomic_load(&file->senders) || anyv_kernel_totals(anyv_tcp_fd(file), &totals) ||
	    !totals.is_writable || totals.written != anyv_load(&move->output->opened_at))
		return false;
	/* A reply by the ring carries no acknowledgement, which Nagle's rule at the peer awaits. */
	if (totals.received != move->acknowledged)
		anyv_kernel_set_option(anyv_tcp_fd(file), IPPROTO_TCP, TCP_QUICKACK, 1);
	move->acknowledged = totals.received;
	return true;
}

/* Whole or not at all, since the kernel too keeps other writers out of a write that it has room
 * for.
 */
static bool write_ring(struct anyv_tcp_move *move, struct anyv_tcp_file *file,
		       struct anyv_tcp_cursor from)
{
	union anyv_tcp_ring_word word;
	bool is_written;

	if (from.left > move->capacity || atomic_exchange(&move->is_writing, true))
		return false;
	word = anyv_tcp_ring_look(move->output);
	is_written = (room_in(move, word) >= from.left || await_room(move, &word, from.left)) &&
		     is_next(move, file) && anyv_tcp_ring_put(move->output, word, from);
	if (is_written)
		anyv_store(&move->sent, anyv_load(&move->sent) + from.left);
	anyv_release(&move->is_writing, false);
	return is_written;
}

static bool blocks(const struct anyv_tcp_file *file, int flags)
{
	return !(flags & MSG_DONTWAIT) && !anyv_load(&file->nonblocking);
}

/* Also if the call is cancelled. A count that stayed would keep the rings shut. */
static void end_kernel_call(void *pointer)
{
	const struct anyv_tcp_call *call = pointer;

	if (call->sends)
		atomic_fetch_sub(&call->file->senders, 1);
	else
		atomic_fetch_sub(&call->file->sleepers, call->sleeps);
}

/* Counted first, so that a move that completes just now does not open a way round this call. */
static ANYV_HAS_CLEANUP void begin_kernel_send(struct anyv_tcp_call *call)
{
	struct _pthread_cleanup_buffer cleanup;
	struct anyv_tcp_move *move;

	atomic_fetch_add(&call->file->senders, 1);
	_pthread_cleanup_push(&call->cleanup, end_kernel_call, call);
	if (!(move = anyv_move_hold(call->file)))
		return;
	anyv_move_drop_with(&cleanup, move);
	if (!anyv_tcp_ring_close(move->output))
		anyv_move_ask(move, ANYV_FLUSH_OUTPUT);
	_pthread_cleanup_pop(&cleanup, 1);
}

ssize_t anyv_tcp_send(struct anyv_tcp_call *call, int fd, const struct msghdr *message, int flags)
{
	struct anyv_tcp_cursor from = { 0 };
	struct anyv_tcp_file *file;
	struct anyv_tcp_move *move;
	bool is_written = false;

	if (flags & (MSG_OOB | MSG_FASTOPEN))
		anyv_tcp_fall_back(fd);
	*call = (struct anyv_tcp_call){ file = anyv_tcp_find(fd, ANYV_TCP_LOCAL), .sends = true };
	if (!file)
		return 0;
	pthread_testcancel();
	if ((move = anyv_move_use(file, true))) {
		anyv_move_drop_with(&call->cleanup, move);
		is_written = !(flags & ~SEND_FLAGS) && start_cursor(&from, message) &&
			     !message->msg_controllen && write_ring(move, file, from);
		_pthread_cleanup_pop(&call->cleanup, 1);
	}
	if (is_written)
		return (ssize_t)from.left;
	begin_kernel_send(call);
	return 0;
}

/* False if another thread is at it, or this one has been interrupted there. */
static bool read_ring(struct anyv_tcp_move *move, struct anyv_tcp_cursor *to, int flags)
{
	size_t taken;

	if (atomic_exchange(&move->is_reading, true))
		return false;
	taken = anyv_tcp_ring_take(move->input, to, flags & MSG_PEEK);
	if (taken && !(flags & MSG_PEEK)) {
		anyv_store(&move->received, anyv_load(&move->received) + taken);
		anyv_store(&move->opening.penalty, 0);
	}
	anyv_release(&move->is_reading, false);
	return true;
}

/* True if there is input. Otherwise the ring is left for a reader in the kernel. */
static bool await_input(struct anyv_tcp_move *move, struct anyv_tcp_call *call)
{
	uint64_t now = anyv_now();
	struct anyv_tcp_spinner spinner = anyv_tcp_spinner(now, anyv_tcp_spin.nanoseconds);

	call->start = now;
	if (anyv_tcp_ring_look(move->input).state == ANYV_RING_ASLEEP)
		anyv_move_open_input(move);
	for (;; now = anyv_now()) {
		union anyv_tcp_ring_word word = anyv_tcp_ring_look(move->input);
		int in_kernel = 0;

		/* A send that was under way when the ring opened, or one that we did not see. */
		if (now >= spinner.slice_end)
			ANYV_KERNEL(ioctl, anyv_tcp_fd(call->file), FIONREAD, (long)&in_kernel);
		if (word.state != ANYV_RING_OPEN || anyv_tcp_ring_length(word) || in_kernel ||
		    !anyv_tcp_spin_on(&spinner, now))
			break;
	}
	if (anyv_move_sleep(move))
		return false;
	anyv_spin_learn(&anyv_tcp_spin, now - call->start);
	return true;
}

/* Returns how many bytes the ring has given. */
static size_t receive_from_ring(struct anyv_tcp_move *move, struct anyv_tcp_call *call,
				struct anyv_tcp_cursor *to, int flags)
{
	size_t room = to->left;

	do {
		if (!read_ring(move, to, flags)) {
			anyv_move_flush_input(move);
			return 0;
		}
	} while (to->left == room && blocks(call->file, flags) && await_input(move, call));
	/* Bytes that a poll has shown are in neither place just now. */
	if (to->left == room && anyv_tcp_ring_look(move->input).state == ANYV_RING_FLUSHING)
		anyv_move_ask(move, ANYV_FLUSH_INPUT);
	return room - to->left;
}

/* By the program's own calls. As in the kernel, any signal or urgent data ends it, and an error is
 * left for the next call. */
ssize_t anyv_tcp_receive_rest(int fd, struct msghdr *message, size_t done, uint64_t start)
{
	struct pollfd polled = { .fd = fd, .events = POLLIN | POLLPRI | POLLRDHUP };
	struct timeval limit = { 0 };
	int saved_errno = errno, readable;
	struct anyv_io io;
	uint64_t end;

	if (anyv_io_start(&io, message, 0) || !anyv_io_skip(&io, done) || !io.left)
		return (ssize_t)done;
	getsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, &(socklen_t){ sizeof(limit) });
	end = start + (uint64_t)ANYV_MIN(limit.tv_sec, INT32_MAX) * ANYV_SECOND +
	      (uint64_t)limit.tv_usec * ANYV_US;
	while (io.left) {
		uint64_t now = anyv_now();
		struct timespec left = anyv_timespec(end > now ? end - now : 0);
		struct iovec span = anyv_io_span(&io);
		ssize_t got;

		if (ppoll(&polled, 1, timerisset(&limit) ? &left : NULL, NULL) <= 0 ||
		    (polled.revents != POLLIN && (ioctl(fd, FIONREAD, &readable) || !readable)))
			break;
		got = recv(fd, span.iov_base, span.iov_len, MSG_DONTWAIT);
		/* Bytes that the poll saw in a ring may now be on their way through the kernel. */
		if (got < 0 && errno == EAGAIN)
			continue;
		if (got <= 0)
			break;
		done += anyv_io_skip(&io, (size_t)got);
	}
	errno = saved_errno;
	return (ssize_t)done;
}

ssize_t anyv_tcp_receive(struct anyv_tcp_call *call, int fd, struct msghdr *message, int flags)
{
	struct anyv_tcp_file *file = anyv_tcp_find(fd, ANYV_TCP_LOCAL);
	struct anyv_tcp_cursor to = { 0 };
	struct anyv_tcp_move *move;
	bool wants_all;
	size_t taken = 0;

	*call = (struct anyv_tcp_call){ file, .opened_at = NOT_OPEN };
	if (!file)
		return 0;
	pthread_testcancel();
	anyv_tcp_set_note_reader(file);
	wants_all = flags & MSG_WAITALL && blocks(file, flags);
	if ((move = anyv_move_use(file, false))) {
		anyv_move_drop_with(&call->cleanup, move);
		if (!anyv_move_is_current(move))
			anyv_move_ask(move, ANYV_END_MOVE);
		else if (flags & ~RECEIVE_FLAGS || (wants_all && flags & MSG_PEEK) ||
			 !start_cursor(&to, message))
			anyv_move_flush_input(move);
		else
			taken = receive_from_ring(move, call, &to, flags);
		if (!taken && anyv_tcp_ring_look(move->input).state == ANYV_RING_OPEN)
			call->opened_at = anyv_load(&move->input->opened_at);
		_pthread_cleanup_pop(&call->cleanup, 1);
	}
	if (!taken) {
		call->sleeps = blocks(file, flags);
		atomic_fetch_add(&file->sleepers, call->sleeps);
		_pthread_cleanup_push(&call->cleanup, end_kernel_call, call);
		return 0;
	}
	message->msg_namelen = message->msg_name ? 0 : message->msg_namelen;
	message->msg_controllen = 0;
	message->msg_flags = flags & MSG_CMSG_CLOEXEC;
	return wants_all && to.left ? anyv_tcp_receive_rest(fd, message, taken, anyv_now())
				    : (ssize_t)taken;
}

/* The kernel has given bytes while the ring stayed open, so they came by a call that we did not
 * see; and the ring's came first. */
static bool was_overtaken(const struct anyv_tcp_move *move, const struct anyv_tcp_call *call)
{
	union anyv_tcp_ring_word word = anyv_tcp_ring_look(move->input);

	return word.state == ANYV_RING_OPEN && anyv_tcp_ring_length(word) &&
	       anyv_load(&move->input->opened_at) == call->opened_at;
}

static ssize_t finish_receive(struct anyv_tcp_call *call, ssize_t result)
{
	struct anyv_tcp_move *move;

	if (call->start)
		anyv_spin_learn(&anyv_tcp_spin, anyv_now() - call->start);
	if (!(move = anyv_move_hold(call->file)))
		return result;
	anyv_move_drop_with(&call->cleanup, move);
	if (result > 0 && was_overtaken(move, call)) {
		anyv_move_ask(move, ANYV_END_MOVE);
		errno = ECONNRESET;
		result = -1;
	} else if (result > 0) {
		atomic_fetch_add(&move->input->kernel_reads, 1);
		anyv_store(&move->backlog, anyv_load(&move->backlog) - result);
		if (call->sleeps || anyv_load(&move->is_polled))
			anyv_move_open_input(move);
	} else if (anyv_tcp_ring_look(move->input).state == ANYV_RING_ENDED) {
		anyv_move_ask(move, ANYV_END_MOVE); /* which may have a reset to explain */
	}
	_pthread_cleanup_pop(&call->cleanup, 1);
	return result;
}

ssize_t anyv_tcp_finish(struct anyv_tcp_call *call, ssize_t result)
{
	if (!call->file)
		return result;
	_pthread_cleanup_pop(&call->cleanup, 1);
	if (!call->sends)
		result = finish_receive(call, result);
	anyv_move_explain_reset(call->file);
	return result;
}

ANYV_HAS_CLEANUP int anyv_tcp_count_readable(int fd, int *count,
					     int (*next)(int, unsigned long, ...))
{
	struct anyv_tcp_file *file = anyv_tcp_find(fd, ANYV_TCP_LOCAL);
	struct anyv_tcp_move *move = file ? anyv_move_hold(file) : NULL;
	struct _pthread_cleanup_buffer cleanup;
	union anyv_tcp_ring_word before, after;
	int result;

	if (!move)
		return next(fd, FIONREAD, count);
	anyv_move_drop_with(&cleanup, move);
	/* Bytes that are flushed meanwhile would count twice. */
	do {
		before = anyv_tcp_ring_look(move->input);
		if (before.state == ANYV_RING_FLUSHING)
			anyv_move_ask(move, ANYV_FLUSH_INPUT);
		result = next(fd, FIONREAD, count);
		after = anyv_tcp_ring_look(move->input);
	} while (anyv_tcp_ring_length(before) &&
		 (after.state != ANYV_RING_OPEN || after.generation != before.generation));
	if (!result)
		*count += (int)anyv_tcp_ring_length(before);
	_pthread_cleanup_pop(&cleanup, 1);
	return result;
}
