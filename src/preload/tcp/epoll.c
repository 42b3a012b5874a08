#include "preload/tcp/epoll.h"

#include "base/timer.h"
#include "observe/log.h"
#include "preload/tcp/kernel.h"
#include "preload/tcp/move.h"
#include "preload/tcp/wait.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <string.h>

/* While rings keep a set busy, the kernel is asked this often. */
#define KERNEL_INTERVAL (50 * ANYV_US)
#define READABLE (EPOLLIN | EPOLLRDNORM)
#define WRITABLE (EPOLLOUT | EPOLLWRNORM)
#define PLAIN_EVENTS (READABLE | WRITABLE | EPOLLPRI | EPOLLRDHUP | EPOLLERR | EPOLLHUP)
#define NOT_REPORTED UINT32_MAX

static ANYV_THREAD_LOCAL volatile bool holds_lock;

/* Only its waiter may put changes off: drop_unwanted() needs the set and its members to stay as the
 * kernel has just seen them. */
static bool has_other_waiter(const struct anyv_tcp_file *set)
{
	const volatile void *waiter = anyv_load(&set->waiter);

	return waiter && waiter != &holds_lock && anyv_load(&set->kind) == ANYV_TCP_EPOLL;
}

static void unlock(void *set)
{
	anyv_release(&((struct anyv_tcp_file *)set)->locked, false);
	holds_lock = false;
}

/* False in a signal handler that has interrupted a holder. _pthread_cleanup_pop() unlocks it, and
 * so does a handler that jumps out. */
static bool lock(struct anyv_tcp_file *set, struct _pthread_cleanup_buffer *cleanup)
{
	if (holds_lock)
		return false;
	holds_lock = true;
	while (atomic_exchange_explicit(&set->locked, true, memory_order_acquire))
		sched_yield();
	_pthread_cleanup_push(cleanup, unlock, set);
	if (has_other_waiter(set))
		anyv_store(&set->is_exposed, true);
	return true;
}

static int control(int epoll, int operation, int fd, const struct epoll_event *event)
{
	return (int)ANYV_KERNEL(epoll_ctl, epoll, operation, fd, (long)event);
}

static void apply_change(struct anyv_tcp_file *set, struct anyv_tcp_file *file)
{
	const struct anyv_tcp_interest *wanted = &file->wanted, *had = &file->in_kernel;
	int operation = !wanted->is_present ? EPOLL_CTL_DEL
			: had->is_present   ? EPOLL_CTL_MOD
					    : EPOLL_CTL_ADD;
	int error;

	if (wanted->is_present == had->is_present &&
	    (!had->is_present || !memcmp(&wanted->event, &had->event, sizeof(had->event))))
		return;
	error = control(anyv_tcp_fd(set), operation, anyv_tcp_fd(file), &wanted->event);
	if (error == -ENOMEM || error == -ENOSPC)
		anyv_explain("epoll_ctl failed for descriptor %d after it had returned: %s",
			     anyv_tcp_fd(file), strerror(-error));
	file->in_kernel = *wanted;
}

static bool has_room(const struct anyv_tcp_move *move)
{
	unsigned output = anyv_tcp_ring_look(move->output).state;

	/* Either state shows that the kernel's connection is empty. */
	return output == ANYV_RING_OPEN || output == ANYV_RING_ASLEEP;
}

/* The kernel has it for input alone, of which it has none, and the rings tell the rest. */
static bool may_stay_deferred(struct anyv_tcp_file *file)
{
	const struct epoll_event *had = &file->in_kernel.event;
	struct anyv_tcp_move *move;
	bool may;

	if (!file->in_kernel.is_present || had->events & ~(uint32_t)READABLE ||
	    !(move = anyv_move_hold(file)))
		return false;
	may = had->events && anyv_tcp_ring_look(move->input).state == ANYV_RING_OPEN &&
	      has_room(move);
	anyv_move_drop(move);
	return may;
}

static void apply_changes(struct anyv_tcp_file *set, bool all)
{
	for (struct anyv_tcp_file **link = &set->first_deferred, *file; (file = *link);) {
		if (!all && anyv_load(&file->set) == set && may_stay_deferred(file)) {
			link = &file->next_deferred;
			continue;
		}
		*link = file->next_deferred;
		file->is_deferred = false;
		if (anyv_load(&file->set) == set)
			apply_change(set, file);
	}
}

static ANYV_HAS_CLEANUP void apply_all_changes(struct anyv_tcp_file *set)
{
	struct _pthread_cleanup_buffer cleanup;

	if (!lock(set, &cleanup))
		return;
	apply_changes(set, true);
	_pthread_cleanup_pop(&cleanup, 1);
}

static bool is_readable(const struct anyv_tcp_file *file)
{
	struct pollfd polled = { .fd = anyv_tcp_fd(file), .events = POLLIN };

	return ANYV_KERNEL(ppoll, (long)&polled, 1, (long)&(struct timespec){ 0 }) > 0;
}

/* The kernel may yet have had something for a connection whose change stays deferred. Another
 * member may have the same data. */
static int drop_unwanted(const struct anyv_tcp_file *set, struct epoll_event *events, int count)
{
	for (const struct anyv_tcp_file *file = set->first_deferred; file;
	     file = file->next_deferred) {
		int i = 0;

		while (i < count && events[i].data.u64 != file->in_kernel.event.data.u64)
			i++;
		if (i == count || !file->in_kernel.is_present || !is_readable(file))
			continue;
		events[i].events &= file->wanted.event.events | EPOLLERR | EPOLLHUP;
		if (!file->wanted.is_present || !events[i].events)
			events[i] = events[--count];
	}
	return count;
}

void anyv_tcp_set_expose(struct anyv_tcp_file *set)
{
	if (!anyv_load(&set->is_exposed)) {
		anyv_tcp_raise(&anyv_tcp_state->file_count, (unsigned)anyv_tcp_fd(set) + 1);
		atomic_store(&set->is_exposed, true);
	}
	if (anyv_load(&set->kind) == ANYV_TCP_EPOLL)
		apply_all_changes(set);
}

void anyv_tcp_set_note_reader(const struct anyv_tcp_file *file)
{
	struct anyv_tcp_file *set = anyv_load(&file->set);

	if (set && !anyv_load(&set->is_exposed) && has_other_waiter(set))
		anyv_tcp_set_expose(set);
}

void anyv_tcp_set_forget(struct anyv_tcp_file *set)
{
	bool is_set = anyv_load(&set->kind) == ANYV_TCP_EPOLL;

	if (is_set)
		anyv_tcp_set_expose(set);
	if (anyv_load(&set->is_exposed))
		anyv_store(&set->is_exposed, false);
	if (!is_set)
		return;
	atomic_store(&set->kind, ANYV_TCP_OTHER);
	for (unsigned fd = 0; fd < atomic_load(&anyv_tcp_state->file_count); fd++)
		if (anyv_load(&anyv_tcp_state->files[fd].set) == set)
			atomic_store(&anyv_tcp_state->files[fd].set, NULL);
}

ANYV_HAS_CLEANUP void anyv_tcp_set_leave(struct anyv_tcp_file *file)
{
	struct _pthread_cleanup_buffer cleanup;
	struct anyv_tcp_file *set = atomic_load(&file->set);
	bool is_locked = set && lock(set, &cleanup);

	if (is_locked)
		apply_changes(set, true);
	atomic_store(&file->set, NULL);
	if (is_locked)
		_pthread_cleanup_pop(&cleanup, 1);
}

/* Events are told apart by their data, so nothing stays deferred when any gets new data. */
static bool may_defer(const struct anyv_tcp_file *set, const struct anyv_tcp_file *file,
		      int operation, const struct epoll_event *event)
{
	return anyv_load(&file->set) == set && anyv_load(&file->move) && anyv_load(&set->waiter) &&
	       !anyv_load(&set->is_exposed) && !anyv_load(&set->sleepers) &&
	       file->wanted.is_present == (operation != EPOLL_CTL_ADD) &&
	       (operation == EPOLL_CTL_DEL || (!(event->events & ~(uint32_t)PLAIN_EVENTS) &&
					       event->data.u64 == file->in_kernel.event.data.u64));
}

static void note(struct anyv_tcp_file *file, int operation, const struct epoll_event *event)
{
	file->wanted.is_present = operation != EPOLL_CTL_DEL;
	if (file->wanted.is_present)
		file->wanted.event = *event;
	file->reported_tail = NOT_REPORTED;
}

static int change(struct anyv_tcp_file *set, struct anyv_tcp_file *file, int operation,
		  const struct epoll_event *event)
{
	int error;

	if (may_defer(set, file, operation, event)) {
		note(file, operation, event);
		if (!file->is_deferred) {
			file->is_deferred = true;
			file->next_deferred = set->first_deferred;
			set->first_deferred = file;
		}
		return 0;
	}
	apply_changes(set, true);
	error = control(anyv_tcp_fd(set), operation, anyv_tcp_fd(file), event);
	if (error)
		return error;
	if (anyv_load(&set->kind) != ANYV_TCP_EPOLL) {
		anyv_store(&set->waiter, NULL);
		anyv_tcp_raise(&anyv_tcp_state->file_count, (unsigned)anyv_tcp_fd(set) + 1);
		atomic_store(&set->kind, ANYV_TCP_EPOLL);
	}
	note(file, operation, event);
	file->in_kernel = file->wanted;
	atomic_store(&file->set, set);
	return 0;
}

/* Rings serve one set, and events that need no disarming. */
static bool can_follow(struct anyv_tcp_file *set, struct anyv_tcp_file *file, int operation,
		       const struct epoll_event *event)
{
	const struct anyv_tcp_file *present = anyv_load(&file->set);

	if (!set || (operation != EPOLL_CTL_DEL &&
		     ((operation != EPOLL_CTL_ADD && operation != EPOLL_CTL_MOD) || !event ||
		      event->events & (EPOLLONESHOT | EPOLLEXCLUSIVE))))
		return false;
	if (present && present != set && !file->wanted.is_present)
		anyv_tcp_set_leave(file);
	return !anyv_load(&file->set) || present == set;
}

ANYV_HAS_CLEANUP int anyv_tcp_epoll_ctl(int epoll, int operation, int fd, struct epoll_event *event)
{
	struct anyv_tcp_file *set = anyv_tcp_slot(epoll), *file = anyv_tcp_find(fd, ANYV_TCP_LOCAL);
	struct _pthread_cleanup_buffer cleanup;
	struct anyv_tcp_move *move;
	int error;

	file = file ? file : anyv_tcp_find(fd, ANYV_TCP_UNCONNECTED);
	if (!file || !can_follow(set, file, operation, event) || !lock(set, &cleanup)) {
		anyv_tcp_fall_back(fd);
		if (anyv_tcp_find(epoll, ANYV_TCP_EPOLL))
			apply_all_changes(set);
		return 1;
	}
	error = change(set, file, operation, event);
	_pthread_cleanup_pop(&cleanup, 1);
	if (anyv_load(&set->sleepers) && (move = anyv_move_hold(file))) {
		anyv_move_drop_with(&cleanup, move);
		anyv_move_flush_input(move);
		_pthread_cleanup_pop(&cleanup, 1);
	}
	return error;
}

struct epoll_wait {
	struct anyv_tcp_wait wait;
	struct anyv_tcp_file *set;
	struct epoll_event *events;
	int most;
	anyv_tcp_asker *ask;
	void *call;
};

static void end_sleep(void *sleepers)
{
	atomic_fetch_sub((atomic_int *)sleepers, 1);
}

static ANYV_HAS_CLEANUP int ask_set(void *pointer, enum anyv_tcp_ask how)
{
	struct _pthread_cleanup_buffer cleanup;
	const struct epoll_wait *own = pointer;
	struct anyv_tcp_file *set = own->set;
	bool waits = how == ANYV_ASK_AS_GIVEN && own->wait.waits;
	int count;

	/* A sleeper is counted under the lock, so that no change is put off behind it. */
	if (lock(set, &cleanup)) {
		apply_changes(set, waits || !own->wait.count || anyv_load(&set->is_exposed));
		if (own->wait.waits && !anyv_load(&set->waiter))
			anyv_store(&set->waiter, &holds_lock);
		atomic_fetch_add(&set->sleepers, waits);
		_pthread_cleanup_pop(&cleanup, 1);
	} else {
		atomic_fetch_add(&set->sleepers, waits);
	}
	if (waits)
		_pthread_cleanup_push(&cleanup, end_sleep, &set->sleepers);
	count = own->ask(own->call, how);
	if (waits)
		_pthread_cleanup_pop(&cleanup, 1);
	if (!own->wait.count)
		return count;
	anyv_store(&set->last_asked, anyv_now());
	if (count > 0 && !waits && lock(set, &cleanup)) {
		count = drop_unwanted(set, own->events, count);
		_pthread_cleanup_pop(&cleanup, 1);
	}
	return count;
}

static uint32_t events_of(const struct anyv_tcp_watched *watched)
{
	const struct anyv_tcp_file *file = watched->file;
	uint32_t wanted = file->wanted.is_present ? file->wanted.event.events : 0;

	if (wanted & EPOLLET && (!watched->has_input || watched->tail == file->reported_tail))
		return 0;
	return wanted & ((watched->has_input ? READABLE : 0) |
			 (wanted & WRITABLE && has_room(watched->move) ? WRITABLE : 0));
}

static ANYV_HAS_CLEANUP int add_events(struct anyv_tcp_wait *wait, int count)
{
	struct _pthread_cleanup_buffer cleanup;
	struct epoll_wait *own = ANYV_CONTAINER(wait, struct epoll_wait, wait);
	int from_kernel = count;

	if (!lock(own->set, &cleanup))
		return count;
	for (struct anyv_tcp_watched *each = wait->watched; each < wait->watched + wait->count;
	     each++) {
		uint32_t events = events_of(each);
		int place = 0;

		if (!events || anyv_load(&each->file->set) != own->set)
			continue;
		while (place < from_kernel &&
		       own->events[place].data.u64 != each->file->wanted.event.data.u64)
			place++;
		each->file->reported_tail = each->tail;
		if (place < from_kernel) {
			own->events[place].events |= events;
		} else if (count < own->most) {
			own->events[count++] =
				(struct epoll_event){ events, each->file->wanted.event.data };
		} else {
			/* The kernel takes turns among those that do not fit. */
			anyv_move_flush_input(each->move);
			anyv_store(&own->set->last_asked, 0);
		}
	}
	_pthread_cleanup_pop(&cleanup, 1);
	return count;
}

static ANYV_HAS_CLEANUP void watch_members(struct epoll_wait *own)
{
	struct _pthread_cleanup_buffer cleanup;
	bool may_skip_kernel = own->wait.waits;

	if (anyv_load(&own->set->kind) != ANYV_TCP_EPOLL || !lock(own->set, &cleanup))
		return;
	for (unsigned i = 0; i < anyv_load(&anyv_tcp_state->move_count); i++) {
		struct anyv_tcp_move *move = &anyv_tcp_state->moves[i];
		struct anyv_tcp_file *file = anyv_load(&move->file);
		unsigned count = own->wait.count;

		if (!file || anyv_load(&file->set) != own->set || anyv_load(&file->move) != move ||
		    !file->wanted.is_present)
			continue;
		anyv_tcp_watch(&own->wait, file, 0, file->wanted.event.events & READABLE);
		if (own->wait.count == count)
			may_skip_kernel = false;
		else if (file->wanted.event.events & WRITABLE)
			may_skip_kernel &= has_room(own->wait.watched[count].move);
	}
	own->wait.may_skip_kernel = may_skip_kernel && own->wait.count &&
				    anyv_now() - anyv_load(&own->set->last_asked) < KERNEL_INTERVAL;
	_pthread_cleanup_pop(&cleanup, 1);
}

int anyv_tcp_epoll_wait(int epoll, struct epoll_event *events, int most, bool waits,
			anyv_tcp_asker *ask, void *call)
{
	if (!anyv_tcp_slot(epoll) || !events || most <= 0)
		return ask(call, ANYV_ASK_AS_GIVEN);

	struct anyv_tcp_watched watched[anyv_tcp_most_watched()];
	struct epoll_wait own = { { ask_set, &own, add_events, waits,
				    .room = (unsigned)ANYV_COUNT(watched), .watched = watched },
				  anyv_tcp_slot(epoll),
				  events,
				  most,
				  ask,
				  call };

	pthread_testcancel();
	watch_members(&own);
	return anyv_tcp_await(&own.wait);
}
