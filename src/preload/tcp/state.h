/* What a process knows of its TCP connections. A child finds all of it zero, however it was made.
 */
#pragma once

#include "observe/meters_tcp.h"
#include "preload/tcp/ring.h"
#include "preload/tcp/tcp.h"

/* Connections past either limit stay on the kernel. Each move takes three of the TCP thread's
 * descriptors, and must fit the usual limit of 1,024. */
enum { ANYV_TCP_FILES = 65536, ANYV_TCP_MOVES = 256 };

enum anyv_tcp_kind { ANYV_TCP_OTHER, ANYV_TCP_UNCONNECTED, ANYV_TCP_LOCAL, ANYV_TCP_EPOLL };

struct anyv_tcp_interest {
	bool is_present;
	struct epoll_event event;
};

/* One for each descriptor number. */
struct anyv_tcp_file {
	ANYV_OWN_LINE _Atomic(enum anyv_tcp_kind) kind;
	atomic_bool nonblocking, is_refused, was_reset;
	struct anyv_tcp_move *_Atomic move;
	/* Threads in the kernel's calls. The count of senders outlasts the descriptor, as they may.
	 */
	atomic_int sleepers;
	atomic_uint senders;
	atomic_uint calls, second;    /* while it has no move, those of that second */
	atomic_uint *_Atomic holders; /* processes, in shared memory, once a fork has come */

	/* A socket's place in its one epoll set, whose lock guards the rest. */
	struct anyv_tcp_file *_Atomic set;
	struct anyv_tcp_interest wanted, in_kernel;
	struct anyv_tcp_file *next_deferred;
	bool is_deferred;
	uint32_t reported_tail; /* for EPOLLET */

	/* An epoll set's. */
	atomic_bool locked;
	const volatile void *_Atomic waiter; /* the first thread to wait on it */
	atomic_bool is_exposed; /* noted of any descriptor, which may turn out to be a set */
	struct anyv_tcp_file *first_deferred;
	_Atomic uint64_t last_asked;
};

enum anyv_tcp_phase {
	ANYV_MOVE_FREE,
	ANYV_MOVE_CLAIMED, /* its socket is on the way to the TCP thread */
	ANYV_MOVE_LISTENING,
	ANYV_MOVE_ACCEPTED,
	ANYV_MOVE_DIALLED,
	ANYV_MOVE_DONE,
	ANYV_MOVE_ENDED, /* free once it has no users */
};

enum anyv_tcp_request { ANYV_FLUSH_INPUT = 1, ANYV_FLUSH_OUTPUT = 2, ANYV_END_MOVE = 4 };

struct anyv_tcp_shared {
	struct anyv_tcp_ring rings[2]; /* by the side that writes */
	atomic_bool was_reset;
};

/* After each failure, more tries are left out. */
struct anyv_backoff {
	atomic_uint penalty, skips;
};

struct anyv_tcp_move {
	ANYV_OWN_LINE _Atomic(enum anyv_tcp_phase) phase;
	atomic_uint users, serial; /* the second rises with each claim, and when that ends */
	struct anyv_tcp_file *_Atomic file;
	/* The change to DONE releases these. */
	struct anyv_tcp_ring *input, *output;
	uint64_t cookie; /* the kernel's, of its socket */
	size_t capacity; /* what the kernel is sure to take of the output */
	/* To the TCP thread, and its answer: `served` catches up with `asked`. */
	atomic_uint requests, asked, served;

	/* Each flag admits one thread to a ring, and guards the fields after it. */
	ANYV_OWN_LINE atomic_bool is_reading;
	atomic_bool is_polled; /* by waits that we see, which is what lets it open */
	struct anyv_backoff opening;
	_Atomic int64_t backlog; /* the kernel's bytes that are known to be unread */
	_Atomic uint64_t received;
	ANYV_OWN_LINE atomic_bool is_writing;
	struct anyv_backoff waiting;
	uint64_t acknowledged;
	_Atomic uint64_t sent;

	/* The TCP thread's own, with descriptors of its own table. */
	ANYV_OWN_LINE struct anyv_tcp_kept {
		struct anyv_tcp_shared *shared;
		unsigned side;
		int socket, link;
		/* Each side's socket lies in the queue of one end of a Unix socket pair. */
		int escrow[2];
		uint64_t name, last_busy, last_word, metered_sent, metered_received;
		unsigned last_calls;
	} kept;
};

struct anyv_tcp_state {
	struct anyv_tcp_file files[ANYV_TCP_FILES];
	struct anyv_tcp_move moves[ANYV_TCP_MOVES];
	atomic_uint file_count, move_count; /* above all that were ever used */

	enum anyv_tcp_thread_state { ANYV_UNSTARTED, ANYV_STARTING, ANYV_RUNNING } _Atomic thread;
	atomic_int thread_id;
	atomic_bool has_stopped;
	atomic_uint doorbell;
	uint64_t inbox_name[2], password;
	struct anyv_tcp_meters meters; /* the TCP thread's own */
};

/* NULL if it could not be mapped. */
extern struct anyv_tcp_state *anyv_tcp_state;

static inline struct anyv_tcp_file *anyv_tcp_slot(int fd)
{
	return anyv_tcp_state && (unsigned)fd < ANYV_TCP_FILES ? &anyv_tcp_state->files[fd] : NULL;
}

static inline struct anyv_tcp_file *anyv_tcp_find(int fd, enum anyv_tcp_kind kind)
{
	struct anyv_tcp_file *file = anyv_tcp_slot(fd);

	return file && anyv_acquire(&file->kind) == kind ? file : NULL;
}

static inline int anyv_tcp_fd(const struct anyv_tcp_file *file)
{
	return (int)(file - anyv_tcp_state->files);
}

/* 0 unless a fork has shared it. */
static inline unsigned anyv_tcp_holders(const struct anyv_tcp_file *file)
{
	const atomic_uint *holders = anyv_load(&file->holders);

	return holders ? atomic_load(holders) : 0;
}

static inline void anyv_tcp_raise(atomic_uint *count, unsigned least)
{
	for (unsigned seen = anyv_load(count);
	     seen < least && !atomic_compare_exchange_weak(count, &seen, least);)
		continue;
}

static inline bool anyv_backoff_skips(struct anyv_backoff *backoff)
{
	unsigned skips = anyv_load(&backoff->skips);

	if (skips)
		anyv_store(&backoff->skips, skips - 1);
	return skips;
}

static inline void anyv_backoff_fail(struct anyv_backoff *backoff)
{
	unsigned penalty = anyv_load(&backoff->penalty);

	anyv_store(&backoff->skips, penalty);
	anyv_store(&backoff->penalty, ANYV_MIN(2 * penalty + 1, 1023U));
}
