/* The shards' locks, and what the process's threads, forks and exit mean for its sockets. */
#include "observe/log.h"
#include "ulp/socket/layer.h"

#include <pthread.h>
#include <unistd.h>

#define EXIT_PATIENCE (10 * ANYV_SECOND)

ANYV_THREAD_LOCAL struct anyv_caller anyv_caller;
struct anyv_socket_shard anyv_socket_shards[ANYV_SOCKET_SHARDS];
void (*anyv_sockets_before_fork)(void);

static struct {
	bool exits, finished, handles_fork, has_key, locked_for_fork;
	atomic_int lingering;
	unsigned callers; /* the main thread and those enrolled, while they live */
	unsigned ever_enrolled;
	pthread_key_t key;
	_Atomic pid_t pid; /* 0 until there is a reactor */
} process;

static void enrol(void);

static ANYV_ALWAYS_INLINE void drop(unsigned shards)
{
	anyv_for_each_shard (shard, shards)
		anyv_unlock(&shard->lock);
}

/* The kernel ends threads before it closes their sockets, and one that met our errors might change
 * the exit status. It waits only for a while, since a later destructor may join it. */
static ANYV_COLD void await_exit(unsigned shards)
{
	anyv_caller.sees_exit = true;
	drop(shards);
	for (struct timespec left = { .tv_sec = 1 }; nanosleep(&left, &left);)
		continue;
	anyv_for_each_shard (shard, shards)
		anyv_lock(&shard->lock);
}

static ANYV_ALWAYS_INLINE void take(unsigned shards)
{
	anyv_for_each_shard (shard, shards)
		anyv_lock(&shard->lock);
	if (shards && anyv_unlikely(process.exits) && !anyv_caller.sees_exit)
		await_exit(shards);
}

void anyv_sockets_hold(unsigned shards)
{
	/* Locks are taken in rising order, so none can be kept while more are wanted. */
	unsigned kept = shards & ~anyv_caller.held ? 0 : shards;

	drop(anyv_caller.held & ~kept);
	take(shards & ~kept);
	anyv_caller.held = shards;
}

void anyv_signals_hold(void)
{
	/* A fault that is blocked would kill the process. */
	static const sigset_t deferrable = { { ~(1UL << (SIGSEGV - 1) | 1UL << (SIGBUS - 1) |
						 1UL << (SIGFPE - 1) | 1UL << (SIGILL - 1) |
						 1UL << (SIGTRAP - 1) | 1UL << (SIGSYS - 1)) } };

	if (!anyv_caller.signal_holds)
		pthread_sigmask(SIG_BLOCK, &deferrable, &anyv_caller.signal_mask);
	anyv_caller.signal_holds++;
}

void anyv_signals_release(void)
{
	if (!--anyv_caller.signal_holds)
		pthread_sigmask(SIG_SETMASK, &anyv_caller.signal_mask, NULL);
}

void anyv_sockets_lock_shards(unsigned shards)
{
	anyv_signals_hold();
	anyv_caller.inside = true;
	atomic_signal_fence(memory_order_seq_cst);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &anyv_caller.cancel_state);
	anyv_caller.saved_errno = errno;
	if (anyv_unlikely(!anyv_caller.bit))
		enrol();
	take(shards);
	anyv_caller.held = shards;
}

void anyv_sockets_lock(void)
{
	anyv_sockets_lock_shards(ANYV_ALL_SHARDS);
}

void anyv_sockets_unlock(void)
{
	int cancel_state = anyv_caller.cancel_state;

	drop(anyv_caller.held);
	anyv_caller.held = 0;
	errno = anyv_caller.saved_errno;
	atomic_signal_fence(memory_order_seq_cst);
	anyv_caller.inside = false;
	atomic_signal_fence(memory_order_seq_cst);
	pthread_setcancelstate(cancel_state, NULL);
	anyv_signals_release();
}

int anyv_sockets_start_shard(unsigned shard)
{
	if (anyv_likely(anyv_socket_shards[shard].running))
		return 0;
	if (process.finished)
		return -ENETDOWN;
	anyv_store(&process.pid, getpid());
	return anyv_service_start(&anyv_socket_shards[shard]);
}

int anyv_sockets_start(void)
{
	return anyv_sockets_start_shard(0);
}

unsigned anyv_sockets_next_shard(unsigned shard)
{
	for (unsigned step = 1; step < ANYV_SOCKET_SHARDS; step++) {
		unsigned next = (shard + step) % ANYV_SOCKET_SHARDS;

		if (anyv_socket_shards[next].threads && !anyv_sockets_start_shard(next))
			return next;
	}
	return shard;
}

void anyv_sockets_linger(int change)
{
	atomic_fetch_add(&process.lingering, change);
}

static void prepare_fork(void)
{
	if (anyv_caller.inside)
		return;
	anyv_sockets_lock();
	process.locked_for_fork = true;
	if (anyv_sockets_before_fork)
		anyv_sockets_before_fork();
}

static void after_fork_in_parent(void)
{
	if (!process.locked_for_fork)
		return;
	process.locked_for_fork = false;
	anyv_caller.saved_errno = errno;
	anyv_sockets_unlock();
}

static void after_fork_in_child(void)
{
	if (!process.locked_for_fork)
		return;
	anyv_wait_forget_caller();
	anyv_for_each_shard (shard, ANYV_ALL_SHARDS)
		anyv_service_after_fork(shard);
	process.lingering = process.pid = 0;
	process.exits = false;
	process.callers = process.has_key && !pthread_setspecific(process.key, &process);
	anyv_socket_meters_after_fork();
	anyv_table_after_fork();
	after_fork_in_parent();
}

static void count_caller(void)
{
	if (process.has_key && !pthread_getspecific(process.key) &&
	    !pthread_setspecific(process.key, &process))
		process.callers++;
}

static ANYV_COLD void enrol(void)
{
	anyv_sockets_hold(ANYV_ALL_SHARDS);
	/* Later than libibverbs' handlers, so that a fork takes our locks before its own. */
	if (!process.handles_fork)
		pthread_atfork(prepare_fork, after_fork_in_parent, after_fork_in_child);
	process.handles_fork = true;
	anyv_caller.bit = 1ULL << process.ever_enrolled++ % 64;
	anyv_caller.wake_fd = -1;
	sem_init(&anyv_caller.semaphore, 0, 0);
	count_caller();
	anyv_caller.shard = 0;
	anyv_for_each_shard (shard, ANYV_ALL_SHARDS) {
		if (shard->threads < anyv_socket_shards[anyv_caller.shard].threads)
			anyv_caller.shard = shard_index;
		if (shard->reactor)
			(void)anyv_sockets_start_shard(shard_index);
	}
	anyv_socket_shards[anyv_caller.shard].threads++;
	anyv_sockets_hold(0);
}

/* A process ends with its last thread, which must not be ours. */
static void caller_ended(void *value)
{
	pthread_setspecific(process.key, value); /* or taking the locks might count it again */
	anyv_caller.sees_exit = true;
	anyv_sockets_lock();
	pthread_setspecific(process.key, NULL);
	anyv_socket_shards[anyv_caller.shard].threads--;
	anyv_wait_forget_caller();
	process.callers--;
	anyv_for_each_shard (shard, process.callers ? 0 : ANYV_ALL_SHARDS) {
		if (shard->running)
			pthread_detach(shard->thread);
		anyv_service_stop(shard);
	}
	anyv_sockets_unlock();
}

static bool is_flushed(void)
{
	anyv_list_for_each (node, &anyv_sockets)
		if (anyv_socket_unsent(anyv_socket_of(node)))
			return false;
	return process.lingering <= 0;
}

void anyv_sockets_flush(void)
{
	uint64_t deadline = anyv_now() + EXIT_PATIENCE;

	for (anyv_sockets_attend(); !is_flushed(); anyv_sockets_run_tasks()) {
		struct pollfd fds[ANYV_SOCKET_SHARDS];
		nfds_t count = 0;
		int served = 0;

		anyv_for_each_shard (shard, ANYV_ALL_SHARDS) {
			if (!shard->reactor)
				continue;
			anyv_reactor_dispatch(shard->reactor, 0);
			served += anyv_reactor_arm(shard->reactor);
			fds[count++] =
				(struct pollfd){ anyv_reactor_fd(shard->reactor), POLLIN, 0 };
		}
		if (served) {
			deadline = anyv_now() + EXIT_PATIENCE;
		} else if (anyv_now() > deadline) {
			anyv_explain(
				"a socket's peer took nothing for %llu s; its connection is reset",
				EXIT_PATIENCE / ANYV_SECOND);
			return;
		} else if (!is_flushed()) {
			anyv_signals_release(); /* a handler may want to end this sooner */
			poll(fds, count, 10);
			anyv_signals_hold();
		}
	}
}

bool anyv_sockets_are_live(void)
{
	return !anyv_caller.inside && anyv_load(&process.pid) == getpid();
}

void anyv_sockets_finish(void (*first)(void))
{
	if (!anyv_sockets_are_live())
		return;
	anyv_caller.sees_exit = true;
	anyv_sockets_lock();
	process.exits = true;
	if (first)
		first();
	anyv_list_for_each (node, &anyv_sockets) {
		struct anyv_socket *socket = anyv_socket_of(node);

		if (!socket->type)
			continue;
		socket->released = true;
		/* Another thread's call keeps it from being closed. */
		if (socket->references && socket->type == SOCK_STREAM && socket->ops->shutdown)
			socket->ops->shutdown(socket, SHUT_WR);
		anyv_socket_release(socket);
	}
	anyv_sockets_flush();
	process.lingering = 0; /* a second destructor must not wait for the same again */
	anyv_sockets_unlock();
}

__attribute__((constructor)) static void note_main_thread(void)
{
	process.has_key = !pthread_key_create(&process.key, caller_ended);
	count_caller();
}

/* The threads must be gone before a dlclose() unmaps their code. Other destructors go first. */
__attribute__((destructor(ANYV_SOCKETS_END))) static void stop_services(void)
{
	unsigned running = 0;

	if (process.has_key)
		pthread_key_delete(process.key);
	process.has_key = false;
	if (!anyv_sockets_are_live())
		return;
	anyv_sockets_finish(NULL);
	anyv_sockets_lock();
	process.finished = true;
	anyv_for_each_shard (shard, ANYV_ALL_SHARDS) {
		running |= (unsigned)shard->running << shard_index;
		anyv_service_stop(shard);
	}
	anyv_sockets_unlock();
	anyv_for_each_shard (shard, running)
		pthread_join(shard->thread, NULL);
}
