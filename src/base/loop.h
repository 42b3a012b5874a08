/* The library thread, and the loop lock.
 *
 * The loop lock is recursive. It guards every control operation and is held in every callback:
 * watches, timers and incoming packets. Posting takes only per-object locks. Never sleep with it.
 * Order: loop, a share of it, QP, receive queue or lane, CQ. */
#pragma once

#include "base/list.h"
#include "base/lock.h"

#include <stdbool.h>
#include <stdint.h>

void anyv_loop_lock(void);
void anyv_loop_unlock(void);

/* For the polling path. It leaves the thread cancellable, so the holder must call
 * anyv_loop_forbid_cancel() before anything that may be a cancellation point. */
void anyv_loop_lock_cancellable(void);
void anyv_loop_forbid_cancel(void);

/* For those who will come again soon. Fails too while another thread sleeps on the lock. */
bool anyv_loop_try_lock(void);

/* For destructors. exit() may come from a signal handler that has interrupted a verb, so this fails
 * if the thread has the lock already, or after a short wait. */
bool anyv_loop_lock_at_exit(void);

/* Whether the calling thread has the lock. */
bool anyv_loop_held(void);

/* From now on, whoever takes the loop lock takes `share` after it. So the holder of a share alone
 * keeps all those out, and runs beside the holders of other shares. Hold the loop lock. A forked
 * child starts with no shares. */
#define ANYV_LOOP_SHARES 16U
void anyv_loop_add_share(struct anyv_lock *share);

struct anyv_watch {
	int fd;
	void (*ready)(struct anyv_watch *watch, uint32_t epoll_events);
};

/* Level-triggered EPOLLIN. Hold the loop lock. The descriptor stays the caller's, except that a
 * forked child closes it. `ready` may be called with nothing to read. */
int anyv_loop_watch(struct anyv_watch *watch);
void anyv_loop_unwatch(struct anyv_watch *watch);

/* Keeps the watch but stops or resumes waking the thread for it. Any thread. */
void anyv_loop_mute(struct anyv_watch *watch, bool muted);

struct anyv_loop_hooks {
	/* Runs first on the thread, while its starter waits. 0 or -errno. */
	int (*begin)(void);
	/* Runs before each wait, without the lock. Returns the longest wait in nanoseconds, or -1.
	 */
	int64_t (*idle)(void);
};

/* Starts the thread, which then lives as long as any other does. Hold the loop lock. */
int anyv_loop_start(const struct anyv_loop_hooks *hooks);

/* Ends the thread for good. Call it once, without the lock. */
void anyv_loop_stop(void);

/* Not a cancellation point. */
void anyv_loop_wake(void);

/* Rises in each forked child, where the parent's objects and thread do not exist. */
extern uint32_t anyv_fork_generation;

/* fork() holds the loop lock around these, each of which may be NULL. */
struct anyv_fork_hook {
	void (*prepare)(void);
	void (*parent)(void);
	void (*child)(void);
	struct anyv_node node;
};

/* Hold the loop lock. Adding a hook twice adds it once. */
void anyv_loop_on_fork(struct anyv_fork_hook *hook);
