/* Between the layer's own files, and for the interposers. Unless they say so, all need every
 * lock. */
#pragma once

#include "base/cleanup.h"
#include "base/lock.h"
#include "base/timer.h"
#include "ulp/completion/spin.h"
#include "ulp/socket/calls.h"

#include <semaphore.h>

#define ANYV_NEVER UINT64_MAX
#define ANYV_POLL_ALL (POLLIN | POLLOUT | POLLPRI | POLLRDHUP | POLLERR | POLLHUP)

/* A call holds the lock of one shard, or of all. The table of descriptors changes only with all, so
 * any one keeps it still. */
#define ANYV_ALL_SHARDS ((1U << ANYV_SOCKET_SHARDS) - 1)

struct anyv_caller {
	bool inside;		/* it has a lock, so its libc calls are our own */
	unsigned held, awaited; /* shards, as bits */
	unsigned shard;		/* of the streams that it makes */
	/* Wakers in different shards race for it. */
	_Atomic enum { ANYV_AWAKE, ANYV_IN_POLL, ANYV_ON_SEMAPHORE, ANYV_WOKEN } state;
	bool was_nested;
	bool sees_exit; /* it goes on at once when an exit has closed the sockets */
	int cancel_state, saved_errno;
	uint64_t bit; /* 0 until its first call */
	int wake_fd;
	unsigned signal_holds;
	sigset_t signal_mask; /* the program's, during those */
	uint64_t last_signal_look;
	uint64_t brief_until; /* in its waits for deliveries */
	sem_t semaphore;
	struct anyv_spin spin;
	struct anyv_node nodes[ANYV_SOCKET_SHARDS];
};

extern ANYV_THREAD_LOCAL struct anyv_caller anyv_caller;

struct anyv_socket_shard {
	ANYV_OWN_LINE ANYV_LOCK(ANYV_RANK_SOCKETS) lock;
	struct anyv_reactor *reactor;
	struct anyv_list tasks; /* that need every lock */
	struct anyv_task cm_notice, cm_event;
	unsigned threads; /* of the program, that make their streams here */

	pthread_t thread;
	bool running, watching;
	int kick_fd;
	uint64_t calls;
	_Atomic uint64_t dispatches; /* by the program's threads */

	struct anyv_socket_waits {
		struct anyv_list callers;
		struct anyv_caller *spinner, *leader;
		uint64_t last_look;
	} waits;
};

extern struct anyv_socket_shard anyv_socket_shards[ANYV_SOCKET_SHARDS];

#define anyv_for_each_shard(shard, bits) \
	anyv_for_each_bit (shard##_index, bits) \
		for (struct anyv_socket_shard * (shard) = &anyv_socket_shards[shard##_index]; \
		     (shard); (shard) = NULL)

/* process.c */

/* Between them the thread's signals wait, as they do for a system call to return. They nest, and
 * the outermost release runs the handlers, which may jump. */
void anyv_signals_hold(void);
void anyv_signals_release(void);

/* Between them a thread cannot be cancelled, its signal handlers are put off, and errno is kept.
 * The first takes every lock. */
void anyv_sockets_lock(void);
void anyv_sockets_lock_shards(unsigned shards);
void anyv_sockets_unlock(void);
/* Between them: changes which locks are held. Other threads may get in meanwhile. */
void anyv_sockets_hold(unsigned shards);
/* Makes the shard's reactor and thread if they are missing. Needs only its lock. The second is for
 * the first shard. */
int anyv_sockets_start_shard(unsigned shard);
int anyv_sockets_start(void);
/* Waits for bytes that are unsent and for sockets that linger. */
void anyv_sockets_flush(void);
/* Without a lock. False in a signal handler that has interrupted us, in a child that shares our
 * memory, and if there has been no reactor. */
bool anyv_sockets_are_live(void);
/* Runs `first`, which may be NULL, closes every socket and waits for what lingers. Without a lock.
 */
void anyv_sockets_finish(void (*first)(void));
/* Runs just before a fork. */
extern void (*anyv_sockets_before_fork)(void);

/* service.c. The last three are for the shards that are held. All but the kick may let others in.
 */

int anyv_service_start(struct anyv_socket_shard *shard);
void anyv_service_stop(struct anyv_socket_shard *shard);
void anyv_service_after_fork(struct anyv_socket_shard *shard);
/* Tells the service threads that the program is making calls. */
void anyv_sockets_kick(void);
/* Both, after an operation, which may have made work that they have not seen. */
void anyv_sockets_attend(void);
/* Runs the tasks that need every lock. */
void anyv_sockets_run_tasks(void);

/* meters.c */

void anyv_socket_meters_after_fork(void);

/* scratch.c. Both need no lock. A jump or a cancellation frees it too. */

void *anyv_scratch_take(struct _pthread_cleanup_buffer *owner, size_t size);
void anyv_scratch_free(struct _pthread_cleanup_buffer *owner);

/* wait.c. A wait is in the shards that are held. */

struct anyv_wait_state {
	struct pollfd *kernel; /* with room for ANYV_WAIT_SPARE more; or NULL */
	nfds_t kernel_count;
	uint64_t deadline;
	const sigset_t *mask;
	bool restarts;		  /* SA_RESTART applies */
	bool cancellable;	  /* as far as the caller's own state allows */
	struct anyv_socket *held; /* put if the thread is cancelled or jumps out */
	anyv_socket_undo *undo;	  /* runs before that; or NULL */
};

#define ANYV_WAIT_SPARE (1 + ANYV_SOCKET_SHARDS)

/* The next wait ends when this socket changes. */
void anyv_wait_for(struct anyv_socket *socket);
/* Ends those waits. They must be in that shard, whose lock is held. */
void anyv_wait_end(struct anyv_socket *socket, unsigned shard);
/* Gives up the locks. Returns 0 on a change, 1 if a kernel descriptor is ready, -ETIME or -EINTR.
 */
int anyv_wait(const struct anyv_wait_state *wait);
/* The service thread takes over from a program's thread that sleeps on the reactor. */
void anyv_wait_relieve(struct anyv_socket_shard *shard);
void anyv_wait_forget_caller(void);

static inline uint64_t anyv_deadline(int64_t timeout_ns)
{
	return timeout_ns < 0 ? ANYV_NEVER : timeout_ns ? anyv_now() + (uint64_t)timeout_ns : 0;
}

static inline struct timespec anyv_timespec(uint64_t ns)
{
	return (struct timespec){ (time_t)(ns / ANYV_SECOND), (long)(ns % ANYV_SECOND) };
}

/* table.c */

extern struct anyv_list anyv_sockets; /* all that have descriptors */

static inline struct anyv_socket *anyv_socket_of(struct anyv_node *node)
{
	return ANYV_CONTAINER(node, struct anyv_socket, node);
}

/* An epoll set is in the table too, with no type. Both need any lock. */
struct anyv_socket *anyv_fd_find(int fd);
struct anyv_socket *anyv_fd_find_socket(int fd);
bool anyv_fd_is_socket(int fd); /* needs no lock */
/* Takes the lock of its shard, or of the first if it is not ours, and then finds it. */
struct anyv_socket *anyv_fd_lock(int fd);
/* The lowest of our descriptors from `fd` on, or -1. Needs no lock. */
int anyv_fd_next(int fd);
int anyv_fd_install(int fd, struct anyv_socket *socket);
/* Gives the socket a new descriptor that only stands for it; on failure, closes the socket. */
int anyv_fd_open(struct anyv_socket *socket, int flags);
/* Takes the descriptor, if it is ours, out of the table. The caller closes it. */
void anyv_fd_forget(int fd);
/* After dup2(). `successor` may be NULL. Calls that wait on the old socket give -EINTR: a program
 * that wants to end them sends a signal next, which a thread that spins would miss. */
int anyv_fd_replace(int fd, struct anyv_socket *successor);
/* With its own lock. It takes them all to close the socket. */
void anyv_socket_put(struct anyv_socket *socket);
/* At exit: puts a closed socket in its place, so that calls on it still come for a lock. */
void anyv_fd_retire(int fd);
/* Retires its descriptors and closes it, at once unless a call is in progress. */
void anyv_socket_release(struct anyv_socket *socket);
/* Makes its descriptors copies of the kernel's `fd`. The socket lives on for its references, and
 * the calls that wait on it give -EBADF. */
void anyv_socket_substitute(struct anyv_socket *socket, int fd);
void anyv_table_after_fork(void);

/* options.c */

/* Whether the protocol still holds bytes that it has not delivered. */
bool anyv_socket_unsent(struct anyv_socket *socket);

static inline unsigned anyv_socket_events(struct anyv_socket *socket)
{
	unsigned events = socket->ops->poll(socket);

	return events | (socket->error ? POLLERR : 0) | (events & POLLIN ? POLLRDNORM : 0) |
	       (events & POLLOUT ? POLLWRNORM : 0);
}

/* epoll.c */

/* Takes the socket out of every epoll set; with `to_kernel`, into the kernel's part of each. */
void anyv_epoll_drop(struct anyv_socket *socket, bool to_kernel);
/* anyv_fd_epoll_wait() for an interposer, which brings libc's function. Without the lock. */
int anyv_epoll_wait_with(__typeof__(epoll_pwait) *kernel_wait, int epoll,
			 struct epoll_event *events, int most, int64_t timeout_ns,
			 const sigset_t *mask);

/* Not FD_ISSET: a program's sets may be larger than FD_SETSIZE. */
static inline bool anyv_set_has(const fd_set *set, int fd)
{
	return set && ((const unsigned long *)set)[fd / NFDBITS] >> fd % NFDBITS & 1;
}
