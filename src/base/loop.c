#include "base/loop.h"

#include "base/lock.h"
#include "base/thread.h"
#include "base/timer.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CENSUS_INTERVAL (100 * ANYV_MS)

uint32_t anyv_fork_generation;

static struct {
	_Alignas(ANYV_CACHE_LINE) struct anyv_lock lock;
	bool forbids_cancel;
	int cancel_state; /* the holder's; a thread must not be cancelled with the lock */
	unsigned share_count;
	struct anyv_lock *shares[ANYV_LOOP_SHARES];
} guard;

static ANYV_THREAD_LOCAL unsigned lock_depth;

static struct {
	int epoll_fd;
	bool running;
	atomic_bool stopping;
	pthread_t thread;
	/* By descriptor, so that an event for a watch that has just gone finds nothing. */
	struct anyv_watch **watches;
	size_t watch_capacity;
	struct anyv_watch timers, wake;
	const struct anyv_loop_hooks *hooks;
	struct anyv_list fork_hooks;
	pthread_key_t main_key; /* set in the main thread, for its destructor */
	bool has_main_key;
} loop = { .epoll_fd = -1, .timers.fd = -1, .wake.fd = -1 };

static ANYV_OUT_OF_LINE void lock_shares(void)
{
	for (unsigned i = 0; i < guard.share_count; i++)
		anyv_lock(guard.shares[i]);
}

static ANYV_OUT_OF_LINE void unlock_shares(unsigned count)
{
	while (count)
		anyv_unlock(guard.shares[--count]);
}

static bool try_lock_shares(void)
{
	for (unsigned i = 0; i < guard.share_count; i++) {
		if (!anyv_try_lock(guard.shares[i])) {
			unlock_shares(i);
			return false;
		}
	}
	return true;
}

void anyv_loop_add_share(struct anyv_lock *share)
{
	anyv_lock(share);
	guard.shares[guard.share_count++] = share;
}

void anyv_loop_lock_cancellable(void)
{
	if (lock_depth++)
		return;
	anyv_lock(&guard.lock);
	if (anyv_unlikely(guard.share_count))
		lock_shares();
}

void anyv_loop_forbid_cancel(void)
{
	if (!guard.forbids_cancel)
		pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &guard.cancel_state);
	guard.forbids_cancel = true;
}

void anyv_loop_lock(void)
{
	anyv_loop_lock_cancellable();
	anyv_loop_forbid_cancel();
}

bool anyv_loop_try_lock(void)
{
	if (!lock_depth && !anyv_try_lock(&guard.lock))
		return false;
	/* They are held only briefly, but among many one is nearly always taken. */
	if (!lock_depth++)
		lock_shares();
	anyv_loop_forbid_cancel();
	return true;
}

bool anyv_loop_lock_at_exit(void)
{
	uint64_t deadline = anyv_now() + 200 * ANYV_MS;

	for (unsigned attempt = 0; !lock_depth && anyv_now() < deadline; attempt++) {
		if (anyv_try_lock(&guard.lock)) {
			if (try_lock_shares()) {
				lock_depth++;
				anyv_loop_forbid_cancel();
				return true;
			}
			anyv_unlock(&guard.lock);
		}
		anyv_back_off(attempt);
	}
	return false;
}

void anyv_loop_unlock(void)
{
	bool restores = guard.forbids_cancel;
	int cancel_state = guard.cancel_state;

	if (--lock_depth)
		return;
	guard.forbids_cancel = false;
	if (anyv_unlikely(guard.share_count))
		unlock_shares(guard.share_count);
	anyv_unlock(&guard.lock);
	if (restores)
		pthread_setcancelstate(cancel_state, NULL);
}

bool anyv_loop_held(void)
{
	return lock_depth;
}

static int control(int operation, int fd, uint32_t events)
{
	struct epoll_event event = { .events = events, .data.fd = fd };

	return epoll_ctl(loop.epoll_fd, operation, fd, &event) ? -errno : 0;
}

int anyv_loop_watch(struct anyv_watch *watch)
{
	size_t index = (size_t)watch->fd;
	int error;

	if (loop.epoll_fd < 0 && (loop.epoll_fd = epoll_create1(EPOLL_CLOEXEC)) < 0)
		return -errno;
	if (index >= loop.watch_capacity) {
		size_t capacity = 2 * index + 64;
		struct anyv_watch **grown = reallocarray(loop.watches, capacity, sizeof(void *));

		if (!grown)
			return -ENOMEM;
		while (loop.watch_capacity < capacity)
			grown[loop.watch_capacity++] = NULL;
		loop.watches = grown;
	}
	error = control(EPOLL_CTL_ADD, watch->fd, EPOLLIN);
	if (!error)
		loop.watches[index] = watch;
	return error;
}

static struct anyv_watch *watch_of(int fd)
{
	return (size_t)fd < loop.watch_capacity ? loop.watches[fd] : NULL;
}

void anyv_loop_unwatch(struct anyv_watch *watch)
{
	if (watch_of(watch->fd) != watch)
		return;
	control(EPOLL_CTL_DEL, watch->fd, 0);
	loop.watches[watch->fd] = NULL;
}

void anyv_loop_mute(struct anyv_watch *watch, bool muted)
{
	control(EPOLL_CTL_MOD, watch->fd, muted ? 0 : EPOLLIN);
}

void anyv_loop_wake(void)
{
	syscall(SYS_write, loop.wake.fd, &(eventfd_t){ 1 }, sizeof(eventfd_t));
}

static void woken(struct anyv_watch *watch, uint32_t events)
{
	(void)events;
	eventfd_read(watch->fd, &(eventfd_t){ 0 });
}

static void alarmed(struct anyv_watch *watch, uint32_t events)
{
	(void)watch, (void)events;
	anyv_timers_run();
}

static void serve_once(void)
{
	struct epoll_event events[64];
	int64_t wait = loop.hooks->idle();
	int timeout = wait < 0 ? -1 : (int)(((uint64_t)wait + ANYV_MS - 1) / ANYV_MS);
	int count = epoll_wait(loop.epoll_fd, events, ANYV_COUNT(events), timeout);

	/* The program has closed our descriptors. Spinning would not bring them back. */
	if (count < 0 && errno != EINTR)
		sleep(1);
	for (int i = 0; i < count; i++) {
		struct anyv_watch *watch;

		anyv_loop_lock();
		watch = watch_of(events[i].data.fd);
		if (watch)
			watch->ready(watch, events[i].events);
		anyv_loop_unlock();
	}
}

struct start {
	sem_t done;
	int error;
};

static void *run_thread(void *argument)
{
	struct start *start = argument;
	int error;

	pthread_setname_np(pthread_self(), "anyverbs");
	/* The starter holds the lock on this thread's behalf. */
	lock_depth++;
	error = start->error = loop.hooks->begin();
	lock_depth--;
	sem_post(&start->done);
	while (!error && !anyv_load(&loop.stopping))
		serve_once();
	return NULL;
}

static int open_own_watch(struct anyv_watch *watch, int fd)
{
	int error;

	if (fd < 0)
		return -errno;
	watch->fd = fd;
	error = anyv_loop_watch(watch);
	if (error) {
		close(fd);
		watch->fd = -1;
	}
	return error;
}

int anyv_loop_start(const struct anyv_loop_hooks *hooks)
{
	static struct start start;
	int error = 0;

	if (loop.running)
		return 0;
	loop.hooks = hooks;
	loop.timers.ready = alarmed;
	loop.wake.ready = woken;
	if (loop.timers.fd < 0)
		error = open_own_watch(&loop.timers, anyv_timers_open());
	if (!error && loop.wake.fd < 0)
		error = open_own_watch(&loop.wake, eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	sem_init(&start.done, 0, 0);
	if (!error)
		error = anyv_thread_start(&loop.thread, run_thread, &start);
	if (error)
		return error;
	while (sem_wait(&start.done))
		continue;
	loop.running = !start.error;
	if (start.error)
		pthread_join(loop.thread, NULL);
	return start.error;
}

void anyv_loop_stop(void)
{
	if (!loop.running)
		return;
	anyv_store(&loop.stopping, true);
	anyv_loop_wake();
	pthread_join(loop.thread, NULL);
}

/* After pthread_exit() in the main thread a process ends with its last thread, which must not be
 * ours: it would never end, and takes no signal. Nothing announces the end of the others. */
static void stop_if_alone(struct anyv_timer *timer)
{
	/* "." and "..", what is left of the main thread, and this one. */
	const nlink_t links_when_alone = 4;
	struct stat tasks;

	if (!stat("/proc/self/task", &tasks) && tasks.st_nlink == links_when_alone)
		anyv_store(&loop.stopping, true);
	else
		anyv_timer_start(timer, anyv_now() + CENSUS_INTERVAL);
}

static void main_thread_ended(void *unused)
{
	static struct anyv_timer census = { .fire = stop_if_alone };

	(void)unused;
	anyv_timer_start(&census, anyv_now() + CENSUS_INTERVAL);
}

static void watch_main_thread(void)
{
	if (loop.has_main_key && gettid() == getpid())
		pthread_setspecific(loop.main_key, &loop);
}

void anyv_loop_on_fork(struct anyv_fork_hook *hook)
{
	anyv_list_append(&loop.fork_hooks, &hook->node);
}

#define RUN_FORK_HOOKS(stage) \
	anyv_list_for_each (node, &loop.fork_hooks) { \
		struct anyv_fork_hook *hook = ANYV_CONTAINER(node, struct anyv_fork_hook, node); \
		if (hook->stage) \
			hook->stage(); \
	}

static void before_fork(void)
{
	anyv_loop_lock();
	RUN_FORK_HOOKS(prepare)
	anyv_timers_before_fork();
}

static void after_fork_in_parent(void)
{
	anyv_timers_after_fork(false);
	RUN_FORK_HOOKS(parent)
	anyv_loop_unlock();
}

static void after_fork_in_child(void)
{
	anyv_fork_generation++;
	anyv_lock_forget_waiters(&guard.lock);
	guard.share_count = 0;
	anyv_timers_after_fork(true);
	for (size_t fd = 0; fd < loop.watch_capacity; fd++) {
		if (loop.watches[fd])
			close((int)fd);
		loop.watches[fd] = NULL;
	}
	if (loop.epoll_fd >= 0)
		close(loop.epoll_fd);
	loop.epoll_fd = loop.timers.fd = loop.wake.fd = -1;
	loop.running = false;
	anyv_store(&loop.stopping, false);
	watch_main_thread();
	RUN_FORK_HOOKS(child)
	anyv_loop_unlock();
}

__attribute__((constructor)) static void register_handlers(void)
{
	loop.has_main_key = !pthread_key_create(&loop.main_key, main_thread_ended);
	watch_main_thread();
	pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}
