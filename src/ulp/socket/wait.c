/* How a program's thread waits: it spins on the reactor, then sleeps on it, so that no second
 * thread is on the path of a message. In each shard at most one thread does either; the rest wait
 * to be woken. */
#include "ulp/reactor/kept.h"
#include "ulp/socket/layer.h"

#include <sched.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* A spinner asks the kernel this often in one wait, and this often across short ones. */
#define LOOK_INTERVAL (8 * ANYV_US)
#define BUSY_LOOK_INTERVAL (100 * ANYV_US)
#define SIGNAL_INTERVAL ANYV_MS /* of a thread whose waits all end before it sleeps */
#define PENDING 2		/* nothing has ended the wait yet */

static struct anyv_caller *caller_of(struct anyv_node *node, unsigned shard)
{
	return ANYV_CONTAINER(node - shard, struct anyv_caller, nodes);
}

static void wake(struct anyv_caller *caller)
{
	unsigned state = atomic_exchange(&caller->state, ANYV_WOKEN);

	if (state == ANYV_IN_POLL)
		eventfd_write(caller->wake_fd, 1);
	else if (state == ANYV_ON_SEMAPHORE)
		sem_post(&caller->semaphore);
}

static bool is_woken(void)
{
	return anyv_load(&anyv_caller.state) == ANYV_WOKEN || !anyv_caller.awaited;
}

void anyv_wait_end(struct anyv_socket *socket, unsigned shard)
{
	uint64_t waiters = socket->waiters;

	if (!waiters)
		return;
	socket->waiters = 0;
	anyv_list_for_each (node, &anyv_socket_shards[shard].waits.callers)
		if (caller_of(node, shard)->bit & waiters)
			wake(caller_of(node, shard));
}

void anyv_socket_changed(struct anyv_socket *socket, unsigned events)
{
	anyv_list_for_each (node, &socket->observers) {
		struct anyv_observer *observer = ANYV_CONTAINER(node, struct anyv_observer, node);

		observer->changed(observer, events);
	}
	anyv_wait_end(socket, socket->shard);
}

void anyv_wait_for(struct anyv_socket *socket)
{
	socket->waiters |= anyv_caller.bit;
}

void anyv_wait_relieve(struct anyv_socket_shard *shard)
{
	if (shard->waits.leader)
		wake(shard->waits.leader);
	shard->waits.leader = NULL;
}

/* Whether the program's threads serve the reactor, and none is spinning on it. */
static bool needs_serving(const struct anyv_socket_shard *shard)
{
	return shard->reactor && !shard->watching && !shard->waits.spinner;
}

static void stop_spinning(void)
{
	anyv_for_each_shard (shard, anyv_caller.awaited)
		if (shard->waits.spinner == &anyv_caller)
			shard->waits.spinner = NULL;
}

static void stop_waiting(void)
{
	stop_spinning();
	anyv_for_each_shard (shard, anyv_caller.awaited) {
		struct anyv_socket_waits *waits = &shard->waits;

		anyv_list_remove(&waits->callers, &anyv_caller.nodes[shard_index]);
		if (waits->leader != &anyv_caller)
			continue;
		waits->leader = NULL;
		if (waits->callers.last && !waits->spinner)
			wake(caller_of(waits->callers.last, shard_index));
	}
	anyv_caller.awaited = 0;
}

void anyv_wait_forget_caller(void)
{
	stop_waiting();
	anyv_kept_close(&anyv_caller.wake_fd);
	anyv_caller.bit = 0;
}

/* What a signal handler's calls may overwrite while the locks are given up. */
struct absence {
	unsigned held;
	int cancel_state;
};

/* It stays uncancellable unless the wait allows it. */
static struct absence step_out(bool cancellable)
{
	struct absence absence = { anyv_caller.held, anyv_caller.cancel_state };

	if (!cancellable)
		anyv_caller.cancel_state = PTHREAD_CANCEL_DISABLE;
	anyv_sockets_unlock();
	return absence;
}

static void step_in(struct absence absence)
{
	anyv_sockets_lock_shards(absence.held);
	anyv_caller.cancel_state = absence.cancel_state;
}

static int spin(const struct anyv_wait_state *wait, uint64_t start, uint64_t *last_look)
{
	uint64_t end = ANYV_MIN(start + anyv_caller.spin.nanoseconds, wait->deadline);
	uint64_t now = start, look = start + LOOK_INTERVAL;

	for (;; now = anyv_now()) {
		bool yields = now >= look;
		bool thorough = yields || now > *last_look + BUSY_LOOK_INTERVAL;
		struct absence absence;

		anyv_sockets_serve(thorough);
		if (thorough) {
			*last_look = now;
			look = now + LOOK_INTERVAL;
		}
		if (is_woken())
			return 0;
		if (thorough && wait->kernel_count && poll(wait->kernel, wait->kernel_count, 0) > 0)
			return 1;
		if (now >= end)
			break;
		absence = step_out(false);
		/* The process that we wait for may want this core. */
		if (yields)
			sched_yield();
		step_in(absence);
	}
	stop_spinning();
	return PENDING;
}

/* Signals stay blocked on both sides of it, so a handler runs only if that ends the sleep. */
static int sleep_in_poll(const struct anyv_wait_state *wait, struct pollfd *fds, nfds_t count)
{
	uint64_t now = anyv_now();
	struct timespec time = anyv_timespec(wait->deadline > now ? wait->deadline - now : 0);
	sigset_t mask = anyv_caller.signal_mask;
	struct absence absence;
	int result;

	anyv_store(&anyv_caller.state, ANYV_IN_POLL);
	anyv_signals_hold();
	absence = step_out(wait->cancellable);
	anyv_caller.signal_holds--; /* for a handler's calls, and for a jump */
	result = ppoll(fds, count, wait->deadline != ANYV_NEVER ? &time : NULL,
		       wait->mask ? wait->mask : &mask);
	result = result < 0 ? -errno : result ? 0 : -ETIME;
	anyv_caller.signal_holds++;
	anyv_caller.signal_mask = mask;
	step_in(absence);
	anyv_signals_release();
	if (!is_woken())
		anyv_store(&anyv_caller.state, ANYV_AWAKE);
	return result;
}

/* The kernel applies SA_RESTART to this, but only with no time limit. */
static int sleep_on_semaphore(const struct anyv_wait_state *wait)
{
	struct timespec time =
		anyv_timespec(ANYV_MIN(wait->deadline, (uint64_t)INT32_MAX * ANYV_SECOND));
	struct absence absence;
	int result = 0;

	anyv_store(&anyv_caller.state, ANYV_ON_SEMAPHORE);
	absence = step_out(wait->cancellable);
	if (anyv_caller.awaited)
		result = wait->restarts && wait->deadline == ANYV_NEVER
				 ? sem_wait(&anyv_caller.semaphore)
				 : sem_clockwait(&anyv_caller.semaphore, CLOCK_MONOTONIC, &time);
	result = !result ? PENDING : errno == ETIMEDOUT ? -ETIME : -errno;
	step_in(absence);
	if (!is_woken())
		anyv_store(&anyv_caller.state, ANYV_AWAKE);
	return result;
}

/* ppoll() never restarts, and does not say which handler ran: one of `among`, or with NULL any.
 * Where they differ, the signal counts as one that came just before the call: a thread leads only
 * in a call's first moments. */
static bool some_handler_restarts(const sigset_t *among)
{
	for (int number = 1; number < NSIG; number++) {
		struct sigaction action;

		if ((!among || sigismember(among, number)) && !sigaction(number, NULL, &action) &&
		    action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN &&
		    action.sa_flags & SA_RESTART)
			return true;
	}
	return false;
}

/* Signals that have been put off end the wait as if they had come during a sleep. */
static int take_signals(const struct anyv_wait_state *wait)
{
	const struct anyv_wait_state instant = { .mask = wait->mask };
	sigset_t pending = { 0 };
	bool restarts;

	if (sigpending(&pending) || sigisemptyset(&pending))
		return PENDING;
	restarts = wait->restarts && some_handler_restarts(&pending);
	if (sleep_in_poll(&instant, NULL, 0) == -EINTR && !restarts)
		return -EINTR;
	return is_woken() ? 0 : PENDING;
}

static unsigned shards_to_lead(void)
{
	unsigned shards = 0;

	anyv_for_each_shard (shard, anyv_caller.held)
		if (needs_serving(shard) &&
		    (!shard->waits.leader || shard->waits.leader == &anyv_caller))
			shards |= 1U << shard_index;
	return shards;
}

static int sleep_once(const struct anyv_wait_state *wait)
{
	struct pollfd spare[ANYV_WAIT_SPARE], *fds = wait->kernel ? wait->kernel : spare;
	struct pollfd *own = fds + wait->kernel_count, *end = own;
	bool needs_poll = wait->kernel_count || wait->mask, has_work = false;
	int result = wait->restarts ? take_signals(wait) : PENDING;
	unsigned led = shards_to_lead();
	bool polls = led || needs_poll || !wait->restarts;

	if (result != PENDING)
		return result;
	if (polls && anyv_caller.wake_fd < 0)
		anyv_caller.wake_fd = anyv_kept_open(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	if (anyv_caller.wake_fd < 0 && needs_poll)
		return -ENOMEM;
	if (anyv_caller.wake_fd < 0 || !polls)
		return sleep_on_semaphore(wait);
	*end++ = (struct pollfd){ .fd = anyv_caller.wake_fd, .events = POLLIN };
	anyv_for_each_shard (shard, led) {
		shard->waits.leader = &anyv_caller;
		*end++ = (struct pollfd){ .fd = anyv_reactor_fd(shard->reactor), .events = POLLIN };
		if (anyv_reactor_arm(shard->reactor)) {
			anyv_sockets_run_tasks();
			return PENDING;
		}
	}
	result = sleep_in_poll(wait, fds, (nfds_t)(end - fds));
	if (result == -EINTR && wait->restarts && some_handler_restarts(NULL))
		return 0;
	if (result)
		return result;
	if (own[0].revents & POLLNVAL)
		anyv_caller.wake_fd = -1;
	else if (own[0].revents)
		eventfd_read(own[0].fd, &(eventfd_t){ 0 });
	while (--end > own)
		has_work |= end->revents != 0;
	if (has_work)
		anyv_sockets_serve(false);
	if (has_work && !is_woken())
		anyv_sockets_serve(true);
	for (nfds_t i = 0; i < wait->kernel_count; i++)
		if (fds[i].revents)
			return 1;
	return PENDING;
}

/* A signal handler waits inside this thread's wait, or has jumped out of it. */
static int abandon_outer_wait(void)
{
	unsigned held = anyv_caller.held;

	anyv_sockets_hold(ANYV_ALL_SHARDS);
	stop_waiting();
	anyv_sockets_hold(held);
	anyv_caller.was_nested = true;
	return 0;
}

struct stay {
	struct _pthread_cleanup_buffer cleanup;
	const struct anyv_wait_state *wait;
	int cancel_state;
	sigset_t signal_mask;
};

/* A thread that is cancelled at the edge of ppoll() still has our mask, not a handler's. That
 * blocks all but the faults. */
static bool is_our_mask(const sigset_t *found, const sigset_t *programs)
{
	return sigismember(found, SIGRTMAX) &&
	       sigismember(found, SIGSEGV) == sigismember(programs, SIGSEGV);
}

/* The thread is cancelled, or a signal handler jumps out of the call. */
static void abandon(void *pointer)
{
	struct stay *stay = pointer;
	const struct anyv_wait_state *wait = stay->wait;

	if (anyv_caller.inside) /* the handler was not put off */
		return;
	anyv_sockets_lock();
	anyv_caller.cancel_state = stay->cancel_state;
	if (is_our_mask(&anyv_caller.signal_mask, &stay->signal_mask))
		anyv_caller.signal_mask = stay->signal_mask;
	stop_waiting();
	if (wait->undo)
		wait->undo(wait->held);
	if (wait->held)
		anyv_socket_put(wait->held);
	anyv_sockets_attend();
	/* A handler that was put off meanwhile may jump too, and must not come here again. */
	_pthread_cleanup_pop(&stay->cleanup, 0);
	anyv_sockets_unlock();
}

static ANYV_HAS_CLEANUP int wait_from(const struct anyv_wait_state *wait, uint64_t start)
{
	struct stay stay = { .wait = wait,
			     .cancel_state = anyv_caller.cancel_state,
			     .signal_mask = anyv_caller.signal_mask };
	uint64_t *last_look = NULL;
	int result = PENDING;

	_pthread_cleanup_push(&stay.cleanup, abandon, &stay);
	anyv_store(&anyv_caller.state, ANYV_AWAKE);
	anyv_caller.awaited = anyv_caller.held;
	anyv_for_each_shard (shard, anyv_caller.held) {
		anyv_list_append(&shard->waits.callers, &anyv_caller.nodes[shard_index]);
		if (needs_serving(shard)) {
			shard->waits.spinner = &anyv_caller;
			last_look = &shard->waits.last_look;
		}
	}
	if (start - anyv_caller.last_signal_look > SIGNAL_INTERVAL) {
		anyv_caller.last_signal_look = start;
		result = take_signals(wait);
	}
	if (result == PENDING && last_look) {
		anyv_signals_hold(); /* or each turn would cost two system calls */
		result = spin(wait, start, last_look);
		anyv_signals_release();
	} else if (wait->held) {
		anyv_sockets_serve(false); /* what its operation has deferred */
	}
	while (result == PENDING)
		result = is_woken() ? 0 : sleep_once(wait);
	_pthread_cleanup_pop(&stay.cleanup, 0);
	anyv_caller.was_nested &= anyv_caller.awaited != 0;
	stop_waiting();
	anyv_spin_learn(&anyv_caller.spin, anyv_now() - start);
	return result;
}

int anyv_wait(const struct anyv_wait_state *wait)
{
	uint64_t start = anyv_now();
	int result;

	if (start >= wait->deadline)
		return -ETIME;
	result = anyv_unlikely(anyv_caller.awaited) ? abandon_outer_wait() : wait_from(wait, start);
	/* The outer wait may go back to sleep, where nothing else would wake it. */
	if (anyv_unlikely(anyv_caller.was_nested)) {
		sem_post(&anyv_caller.semaphore);
		eventfd_write(anyv_caller.wake_fd, 1);
	}
	return result;
}
