#include "base/loop.h"

#include "base/descriptor.h"
#include "base/interposed.h"
#include "base/proc.h"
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
#define INTRUDER_PATIENCE (200 * ANYV_MS)

static ANYV_THREAD_LOCAL unsigned lock_depth;
static ANYV_THREAD_LOCAL int cancel_state; /* a thread must not be cancelled with the lock */

static struct anyv_loop_locks *locks(void)
{
	return &anyv_process.base->locks;
}

static struct anyv_loop *loop(void)
{
	return &anyv_process.base->loop;
}

/* Shard 0 always counts: it opens on the library thread, while the starter holds the lock. */
static unsigned shards_in_use(void)
{
	return locks()->shards_in_use | 1;
}

/* The thread has just taken the loop lock. */
static void enter(void)
{
	anyv_for_each_bit (shard, shards_in_use())
		anyv_lock(anyv_shard_lock(shard));
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
}

void anyv_loop_add_shard(unsigned shard)
{
	if (!(shards_in_use() & 1U << shard))
		anyv_try_lock(anyv_shard_lock(shard));
	locks()->shards_in_use |= 1U << shard;
}

void anyv_loop_lock(void)
{
	if (lock_depth++)
		return;
	anyv_lock(&locks()->lock);
	enter();
}

bool anyv_loop_try_lock(void)
{
	if (lock_depth++)
		return true;
	if (!anyv_try_lock(&locks()->lock)) {
		lock_depth = 0;
		return false;
	}
	/* Shards are held only briefly, but among many one is nearly always taken. */
	enter();
	return true;
}

static bool try_lock_shards(void)
{
	anyv_for_each_bit (shard, shards_in_use()) {
		if (anyv_try_lock(anyv_shard_lock(shard)))
			continue;
		anyv_for_each_bit (taken, shards_in_use() & ((1U << shard) - 1))
			anyv_unlock(anyv_shard_lock(taken));
		return false;
	}
	return true;
}

bool anyv_loop_lock_anywhere(void)
{
	uint64_t deadline = anyv_now() + INTRUDER_PATIENCE;

	for (unsigned attempt = 0; !lock_depth && anyv_now() < deadline; attempt++) {
		if (anyv_try_lock(&locks()->lock)) {
			if (try_lock_shards()) {
				lock_depth++;
				pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
				return true;
			}
			anyv_unlock(&locks()->lock);
		}
		anyv_back_off(attempt);
	}
	return false;
}

/* The depth rises before the lock is taken and falls after it is dropped, so that a signal handler
 * never waits for its own thread. */
void anyv_loop_unlock(void)
{
	if (lock_depth > 1) {
		lock_depth--;
		return;
	}
	anyv_for_each_bit (shard, shards_in_use())
		anyv_unlock(anyv_shard_lock(shard));
	anyv_unlock(&locks()->lock);
	lock_depth = 0;
	pthread_setcancelstate(cancel_state, NULL);
}

void anyv_loop_back_off(unsigned attempt)
{
	unsigned depth = lock_depth;

	lock_depth = 1;
	anyv_loop_unlock();
	anyv_back_off(attempt);
	anyv_loop_lock();
	lock_depth = depth;
}

bool anyv_loop_held(void)
{
	return lock_depth;
}

static int control(int operation, int fd, uint32_t events)
{
	struct epoll_event event = { .events = events, .data.fd = fd };

	return epoll_ctl(loop()->epoll_fd, operation, fd, &event) ? -errno : 0;
}

int anyv_loop_watch(struct anyv_watch *watch)
{
	size_t index = (size_t)watch->fd;
	int error;

	if (loop()->epoll_fd <= 0 &&
	    (loop()->epoll_fd = anyv_fd_keep(epoll_create1(EPOLL_CLOEXEC))) < 0)
		return -errno;
	if (index >= loop()->watch_capacity) {
		size_t capacity = 2 * index + 64;
		struct anyv_watch **grown = reallocarray(loop()->watches, capacity, sizeof(void *));

		if (!grown)
			return -ENOMEM;
		while (loop()->watch_capacity < capacity)
			grown[loop()->watch_capacity++] = NULL;
		loop()->watches = grown;
	}
	error = control(EPOLL_CTL_ADD, watch->fd, EPOLLIN);
	if (!error)
		loop()->watches[index] = watch;
	return error;
}

static struct anyv_watch *watch_of(int fd)
{
	return (size_t)fd < loop()->watch_capacity ? loop()->watches[fd] : NULL;
}

void anyv_loop_unwatch(struct anyv_watch *watch)
{
	if (watch_of(watch->fd) != watch)
		return;
	control(EPOLL_CTL_DEL, watch->fd, 0);
	loop()->watches[watch->fd] = NULL;
}

void anyv_loop_mute(struct anyv_watch *watch, bool muted)
{
	control(EPOLL_CTL_MOD, watch->fd, muted ? 0 : EPOLLIN);
}

void anyv_loop_wake(void)
{
	syscall(SYS_write, loop()->wake.fd, &(eventfd_t){ 1 }, sizeof(eventfd_t));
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
	int64_t wait = loop()->hooks->idle();
	int timeout = wait < 0 ? -1 : (int)(((uint64_t)wait + ANYV_MS - 1) / ANYV_MS);
	int count = epoll_wait(loop()->epoll_fd, events, ANYV_COUNT(events), timeout);

	/* The program has closed our descriptors behind libc's back. Spinning would not bring them
	 * back. */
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

#pragma weak anyverbs_socket_heap

static void *run_thread(void *unused)
{
	int error;

	if (&anyverbs_socket_heap)
		anyverbs_socket_heap.note_library_thread();
	pthread_setname_np(pthread_self(), "anyverbs");
	/* The starter holds the lock on this thread's behalf. */
	lock_depth++;
	error = loop()->error = loop()->hooks->begin();
	lock_depth--;
	sem_post(&loop()->begun);
	while (!error && !anyv_load(&loop()->stopping))
		serve_once();
	return unused;
}

static int open_own_watch(struct anyv_watch *watch, int fd)
{
	int error;

	if (fd < 0)
		return -errno;
	watch->fd = fd;
	error = anyv_loop_watch(watch);
	if (error)
		anyv_fd_drop(&watch->fd);
	return error;
}

int anyv_loop_start(const struct anyv_loop_hooks *hooks)
{
	int error = 0;

	if (loop()->running)
		return 0;
	loop()->hooks = hooks;
	loop()->timers.ready = alarmed;
	loop()->wake.ready = woken;
	if (loop()->timers.fd <= 0)
		error = open_own_watch(&loop()->timers, anyv_timers_open());
	if (!error && loop()->wake.fd <= 0)
		error = open_own_watch(&loop()->wake,
				       anyv_fd_keep(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)));
	sem_init(&loop()->begun, 0, 0);
	if (!error)
		error = anyv_thread_start(&loop()->thread, run_thread, NULL);
	if (error)
		return error;
	while (sem_wait(&loop()->begun))
		continue;
	loop()->running = !loop()->error;
	if (loop()->error)
		pthread_join(loop()->thread, NULL);
	return loop()->error;
}

void anyv_loop_stop(void)
{
	if (!loop()->running)
		return;
	anyv_store(&loop()->stopping, true);
	anyv_loop_wake();
	pthread_join(loop()->thread, NULL);
}

/* After pthread_exit() in the main thread a process ends with its last thread, which must not be
 * ours: it would never end, and takes no signal. Nothing announces the end of the others. */
static void stop_if_alone(struct anyv_timer *timer)
{
	/* "." and "..", what is left of the main thread, and this one. */
	const nlink_t links_when_alone = 4;
	struct stat tasks;

	if (!fstatat(anyv_proc_fd(), "self/task", &tasks, 0) && tasks.st_nlink == links_when_alone)
		anyv_store(&loop()->stopping, true);
	else
		anyv_timer_start(timer, anyv_now() + CENSUS_INTERVAL);
}

static void main_thread_ended(void *unused)
{
	(void)unused;
	anyv_timer_call(&loop()->census, stop_if_alone, anyv_now() + CENSUS_INTERVAL);
}

static void watch_main_thread(void)
{
	if (anyv_process.base->has_main_key && gettid() == getpid())
		pthread_setspecific(anyv_process.base->main_key, loop());
}

bool anyv_loop_runs(void)
{
	return loop()->running;
}

void anyv_loop_forget(void)
{
	anyv_lock_forget_waiters(&locks()->lock);
	anyv_for_each_bit (shard, shards_in_use())
		anyv_lock_forget_waiters(anyv_shard_lock(shard));
	free(loop()->watches);
	*loop() = (struct anyv_loop){ 0 };
	watch_main_thread();
}

__attribute__((constructor)) static void note_main_thread(void)
{
	struct anyv_base_state *base = anyv_process.base;

	base->pid = getpid();
	base->has_main_key = !pthread_key_create(&base->main_key, main_thread_ended);
	watch_main_thread();
}
