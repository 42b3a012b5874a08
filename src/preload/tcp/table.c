/* Which descriptors are connections that may move, and what fork, exec and exit do to them. */
#include "base/sockaddr.h"
#include "preload/tcp/epoll.h"
#include "preload/tcp/handshake.h"
#include "preload/tcp/kernel.h"
#include "preload/tcp/move.h"
#include "preload/tcp/thread.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

struct anyv_tcp_state *anyv_tcp_state;
static pthread_key_t main_thread;
static atomic_bool is_confined;

/* The connections that a child of this thread's fork may yet move. */
static _Thread_local struct inheritance {
	unsigned count;
	struct {
		int fd;
		bool nonblocking;
		atomic_uint *holders;
	} unused[8];
} inheritance;

static bool may_move(void)
{
	return anyv_tcp_state && !anyv_load(&anyv_tcp_state->has_stopped) &&
	       !anyv_load(&is_confined);
}

static bool is_socket(enum anyv_tcp_kind kind)
{
	return kind == ANYV_TCP_UNCONNECTED || kind == ANYV_TCP_LOCAL;
}

/* Gives the count a page of zeros, shared or private. It is never unmapped: another thread may be
 * reading it, or forking. */
static bool map_holders(struct anyv_tcp_file *file, int sharing)
{
	atomic_uint *old = anyv_load(&file->holders);
	long page = ANYV_KERNEL(mmap, (long)old, sizeof(*old), PROT_READ | PROT_WRITE,
				sharing | MAP_ANONYMOUS | (old ? MAP_FIXED : 0), -1, 0);

	if (page >= 0)
		atomic_store(&file->holders, anyv_pointer((uint64_t)page));
	return page >= 0;
}

/* A holder that has not closed it stays counted, so that no other moves it. */
static void forget(struct anyv_tcp_file *file, bool closes)
{
	if (!is_socket(anyv_load(&file->kind))) {
		(closes ? anyv_tcp_set_forget : anyv_tcp_set_expose)(file);
		return;
	}
	/* Once the kind changes, other threads go straight to the kernel. So the flush is first. */
	atomic_store(&file->is_refused, true);
	anyv_move_end(file);
	if (!is_socket(atomic_exchange(&file->kind, ANYV_TCP_OTHER)))
		return;
	anyv_move_end(file); /* the number may have gone to a new connection meanwhile */
	anyv_tcp_set_leave(file);
	if (anyv_tcp_holders(file)) {
		atomic_fetch_sub(anyv_load(&file->holders), closes);
		map_holders(file, MAP_PRIVATE);
	}
}

static void adopt(int fd, enum anyv_tcp_kind kind, bool nonblocking)
{
	struct anyv_tcp_file *file = anyv_tcp_slot(fd);

	/* stdio makes calls that we do not see. */
	if (!file || fd <= STDERR_FILENO || !may_move())
		return;
	forget(file, true);	  /* in case it was closed unseen */
	anyv_tcp_set_leave(file); /* or joined a set just as it was forgotten */
	anyv_tcp_raise(&anyv_tcp_state->file_count, (unsigned)fd + 1);
	anyv_store(&file->nonblocking, nonblocking);
	anyv_store(&file->is_refused, false);
	anyv_store(&file->sleepers, 0); /* a poll that was cancelled is still counted */
	anyv_store(&file->calls, 0);
	atomic_store(&file->kind, kind);
}

/* The key is read now, since a server may give up root before it accepts. */
void anyv_tcp_created(int fd, int flags)
{
	int saved_errno = errno;

	if (may_move()) {
		anyv_handshake_prepare();
		adopt(fd, ANYV_TCP_UNCONNECTED, flags & SOCK_NONBLOCK);
	}
	errno = saved_errno;
}

static bool is_local(int fd, const struct sockaddr *given, socklen_t length)
{
	union anyv_sockaddr own = { .v6 = { 0 } }, peer = own;
	struct in6_addr ours, theirs;

	if (given)
		memcpy(&peer, given, ANYV_MIN(length, sizeof(peer)));
	else
		ANYV_KERNEL(getpeername, fd, (long)&peer, (long)&(socklen_t){ sizeof(peer) });
	ANYV_KERNEL(getsockname, fd, (long)&own, (long)&(socklen_t){ sizeof(own) });
	ours = anyv_sockaddr_export(&own, AF_INET6).v6.sin6_addr;
	theirs = anyv_sockaddr_export(&peer, AF_INET6).v6.sin6_addr;
	return IN6_ARE_ADDR_EQUAL(&ours, &theirs) || IN6_IS_ADDR_LOOPBACK(&ours) ||
	       (IN6_IS_ADDR_V4MAPPED(&ours) && ours.s6_addr[12] == IN_LOOPBACKNET);
}

void anyv_tcp_connected(int fd, const struct sockaddr *peer, socklen_t length, int flags)
{
	enum anyv_tcp_kind unconnected = ANYV_TCP_UNCONNECTED;
	struct anyv_tcp_file *file;

	if (!peer && may_move() && anyv_kernel_option(fd, SOL_SOCKET, SO_PROTOCOL) == IPPROTO_TCP)
		anyv_tcp_created(fd, flags);
	if (!(file = anyv_tcp_find(fd, ANYV_TCP_UNCONNECTED)))
		return;
	if (!is_local(fd, peer, length))
		forget(file, false);
	else
		atomic_compare_exchange_strong(&file->kind, &unconnected, ANYV_TCP_LOCAL);
}

void anyv_tcp_set_nonblocking(int fd, bool nonblocking)
{
	struct anyv_tcp_file *file = anyv_tcp_slot(fd);

	if (file && is_socket(anyv_load(&file->kind)))
		anyv_store(&file->nonblocking, nonblocking);
}

void anyv_tcp_fall_back(int fd)
{
	if (anyv_tcp_slot(fd))
		forget(anyv_tcp_slot(fd), false);
}

void anyv_tcp_pause(int fd)
{
	if (anyv_tcp_find(fd, ANYV_TCP_LOCAL))
		anyv_move_end(anyv_tcp_slot(fd));
}

static unsigned file_count(void)
{
	return anyv_tcp_state ? atomic_load(&anyv_tcp_state->file_count) : 0;
}

void anyv_tcp_will_close(unsigned first, unsigned last)
{
	for (unsigned fd = first; fd <= last && fd < file_count(); fd++)
		forget(&anyv_tcp_state->files[fd], true);
}

void anyv_tcp_will_replace(int fd)
{
	if (anyv_tcp_find(fd, ANYV_TCP_EPOLL))
		anyv_tcp_set_forget(anyv_tcp_slot(fd));
	anyv_tcp_fall_back(fd);
}

void anyv_tcp_fall_back_inherited(void)
{
	for (int fd = 0; fd < (int)file_count(); fd++)
		if (anyv_load(&anyv_tcp_slot(fd)->kind) && !ANYV_KERNEL(fcntl, fd, F_GETFD))
			anyv_tcp_fall_back(fd);
}

void anyv_tcp_fall_back_all(void)
{
	for (int fd = 0; fd < (int)file_count(); fd++)
		if (anyv_load(&anyv_tcp_slot(fd)->kind))
			anyv_tcp_fall_back(fd);
}

void anyv_tcp_stop(void)
{
	if (!anyv_tcp_state)
		return;
	atomic_store(&anyv_tcp_state->has_stopped, true);
	anyv_tcp_fall_back_all();
	anyv_tcp_await_thread_exit();
}

void anyv_tcp_stop_for_good(void)
{
	atomic_store(&is_confined, true);
	anyv_tcp_stop();
}

/* A server that forks for each connection closes its own copy, and the child's can then move. */
static bool bequeath(struct anyv_tcp_file *file)
{
	bool is_first = !anyv_tcp_holders(file);
	atomic_uint *holders;

	if (anyv_load(&file->kind) != ANYV_TCP_LOCAL || anyv_load(&file->calls) ||
	    anyv_load(&file->set) || inheritance.count == ANYV_COUNT(inheritance.unused) ||
	    (is_first && !map_holders(file, MAP_SHARED)))
		return false;
	holders = anyv_load(&file->holders);
	atomic_fetch_add(holders, is_first ? 2 : 1);
	inheritance.unused[inheritance.count++] =
		(__typeof__(*inheritance.unused)){ anyv_tcp_fd(file), anyv_load(&file->nonblocking),
						   holders };
	return true;
}

/* A signal handler may fork, and its child then returns into a call that holds a move. The child
 * finds the state zero and the rings gone, so it gets a move that has ended, with empty rings. */
static struct {
	atomic_bool is_held;
	struct anyv_tcp_shared *_Atomic shared;
} at_fork[ANYV_TCP_MOVES];

static void note_held_moves(void)
{
	for (unsigned i = 0; i < ANYV_TCP_MOVES; i++) {
		struct anyv_tcp_move *move = &anyv_tcp_state->moves[i];
		bool is_held =
			i < atomic_load(&anyv_tcp_state->move_count) && atomic_load(&move->users);

		anyv_store(&at_fork[i].is_held, is_held);
		anyv_store(&at_fork[i].shared, is_held ? move->kept.shared : NULL);
	}
}

static void end_held_moves(void)
{
	for (unsigned i = 0; i < ANYV_TCP_MOVES; i++) {
		struct anyv_tcp_move *move = &anyv_tcp_state->moves[i];
		struct anyv_tcp_shared *shared = anyv_load(&at_fork[i].shared);

		if (!anyv_load(&at_fork[i].is_held))
			continue;
		move->file = anyv_tcp_state->files;
		move->phase = ANYV_MOVE_ENDED;
		move->users = 1;
		if (!shared ||
		    ANYV_KERNEL(mmap, (long)shared, sizeof(*shared), PROT_READ | PROT_WRITE,
				MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) < 0)
			continue;
		move->input = move->output = shared->rings;
		for (size_t side = 0; side < 2; side++)
			shared->rings[side].word =
				(union anyv_tcp_ring_word){ .state = ANYV_RING_ENDED }.bits;
	}
}

static void before_fork(void)
{
	inheritance.count = 0;
	for (unsigned fd = 0; fd < file_count(); fd++) {
		struct anyv_tcp_file *file = &anyv_tcp_state->files[fd];

		if (is_socket(anyv_load(&file->kind)) && !bequeath(file))
			forget(file, false);
	}
	note_held_moves();
}

static void after_fork_in_child(void)
{
	end_held_moves();
	pthread_setspecific(main_thread, &main_thread);
	for (unsigned i = 0; i < inheritance.count; i++) {
		struct anyv_tcp_file *file = &anyv_tcp_state->files[inheritance.unused[i].fd];

		anyv_store(&file->holders, inheritance.unused[i].holders);
		if (anyv_tcp_holders(file)) /* or another thread closed it just before the fork */
			adopt(anyv_tcp_fd(file), ANYV_TCP_LOCAL, inheritance.unused[i].nonblocking);
	}
}

/* A process ends with its last thread, which must not be ours. */
static void main_thread_ends(void *unused)
{
	(void)unused;
	anyv_tcp_stop();
}

__attribute__((constructor)) static void map_state(void)
{
	long state;

	if (!anyv_kernel_prepare() || pthread_key_create(&main_thread, main_thread_ends))
		return;
	state = ANYV_KERNEL(mmap, 0, sizeof(*anyv_tcp_state), PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (state < 0 || ANYV_KERNEL(madvise, state, sizeof(*anyv_tcp_state), MADV_WIPEONFORK))
		return;
	anyv_tcp_state = anyv_pointer((uint64_t)state);
	pthread_setspecific(main_thread, &main_thread);
	pthread_atfork(before_fork, NULL, after_fork_in_child);
}
