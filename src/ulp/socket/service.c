/* A shard's reactor, and the thread that serves it while the program is elsewhere.
 *
 * While the program makes calls, they serve the reactor, no CQ is armed, and the thread only looks
 * in once a tick. After a tick without calls it arms the CQs and sleeps until there is work. */
#include "base/thread.h"
#include "ulp/reactor/kept.h"
#include "ulp/socket/layer.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define TICK ANYV_MS

struct anyv_reactor *anyv_socket_reactor(const struct anyv_socket *socket)
{
	return anyv_socket_shards[socket->shard].reactor;
}

struct anyv_reactor *anyv_sockets_reactor(void)
{
	return anyv_socket_shards[0].reactor;
}

void anyv_socket_defer(const struct anyv_socket *socket, struct anyv_task *task)
{
	anyv_list_append(&anyv_socket_shards[socket->shard].tasks, &task->node);
}

void anyv_socket_cancel(const struct anyv_socket *socket, struct anyv_task *task)
{
	anyv_list_remove(&anyv_socket_shards[socket->shard].tasks, &task->node);
}

static struct anyv_list *first_tasks(void)
{
	anyv_for_each_shard (shard, anyv_caller.held)
		if (shard->tasks.first)
			return &shard->tasks;
	return NULL;
}

void anyv_sockets_run_tasks(void)
{
	unsigned held = anyv_caller.held;

	if (anyv_likely(!first_tasks()))
		return;
	anyv_sockets_hold(ANYV_ALL_SHARDS);
	for (struct anyv_list *tasks; (tasks = first_tasks());) {
		struct anyv_task *task =
			ANYV_CONTAINER(anyv_list_pop(tasks), struct anyv_task, node);

		task->run(task);
		/* It may have deferred work on a reactor whose thread sleeps. */
		anyv_for_each_shard (shard, ANYV_ALL_SHARDS)
			if (shard->reactor)
				anyv_reactor_poll(shard->reactor);
	}
	anyv_sockets_hold(held);
}

static void kick(struct anyv_socket_shard *shard)
{
	shard->calls++;
	if (anyv_unlikely(shard->watching)) {
		shard->watching = false;
		eventfd_write(shard->kick_fd, 1);
	}
}

void anyv_sockets_kick(void)
{
	anyv_for_each_shard (shard, anyv_caller.held)
		kick(shard);
}

void anyv_sockets_serve(bool thorough)
{
	anyv_for_each_shard (shard, anyv_caller.held) {
		int served = 0;

		if (!shard->reactor)
			continue;
		if (thorough) {
			served = anyv_reactor_dispatch(shard->reactor, 0);
			anyv_store(&shard->dispatches, anyv_load(&shard->dispatches) + 1);
		}
		if (served + anyv_reactor_poll(shard->reactor))
			kick(shard);
	}
	anyv_sockets_run_tasks();
}

void anyv_sockets_attend(void)
{
	bool has_tasks = false;

	anyv_for_each_shard (shard, anyv_caller.held) {
		if (anyv_likely(shard->reactor))
			anyv_reactor_poll(shard->reactor);
		kick(shard);
		has_tasks |= shard->tasks.first != NULL;
	}
	if (anyv_unlikely(has_tasks))
		anyv_sockets_run_tasks();
}

/* Sleeps for a tick, and for more while the program does all that this thread would. */
static void doze(const struct anyv_socket_shard *shard)
{
	uint64_t seen;

	do {
		struct timespec tick = anyv_timespec(TICK);

		seen = anyv_load(&shard->dispatches);
		nanosleep(&tick, NULL);
	} while (seen != anyv_load(&shard->dispatches));
}

static void *run_service(void *argument)
{
	struct anyv_socket_shard *shard = argument;
	unsigned own = 1U << (shard - anyv_socket_shards);
	struct pollfd fds[2] = { { .events = POLLIN }, { .events = POLLIN } };
	uint64_t seen = 0;

	pthread_setname_np(pthread_self(), "anyverbs-socket");
	anyv_caller.bit = 1; /* it is none of the program's, so it must not enrol */
	anyv_caller.sees_exit = true;
	anyv_sockets_lock_shards(own);
	fds[0].fd = anyv_reactor_fd(shard->reactor);
	fds[1].fd = shard->kick_fd;
	while (shard->running && pthread_equal(shard->thread, pthread_self())) {
		bool attended = seen != shard->calls, watching;

		seen = shard->calls;
		anyv_reactor_dispatch(shard->reactor, 0);
		if (attended)
			anyv_reactor_poll(shard->reactor);
		watching = shard->watching =
			!attended && !anyv_reactor_arm(shard->reactor) && !shard->tasks.first;
		if (watching)
			anyv_wait_relieve(shard);
		anyv_sockets_run_tasks();
		anyv_sockets_unlock();
		if (attended)
			doze(shard);
		else if (watching && poll(fds, 2, -1) > 0 && fds[1].revents & POLLIN)
			eventfd_read(fds[1].fd, &(eventfd_t){ 0 });
		/* A raw system call has closed our descriptors. Spinning would not bring them back.
		 */
		if ((fds[0].revents | fds[1].revents) & POLLNVAL)
			sleep(1);
		anyv_sockets_lock_shards(own);
	}
	anyv_sockets_unlock();
	return NULL;
}

static void take_cm_event(struct anyv_task *task)
{
	anyv_reactor_take_cm_event(
		ANYV_CONTAINER(task, struct anyv_socket_shard, cm_event)->reactor);
}

static void notice_cm_event(struct anyv_task *task)
{
	struct anyv_socket_shard *shard = ANYV_CONTAINER(task, struct anyv_socket_shard, cm_notice);

	/* Whoever has every lock may be waiting on this reactor alone. */
	if (anyv_caller.held == ANYV_ALL_SHARDS)
		take_cm_event(&shard->cm_event);
	anyv_list_append(&shard->tasks, &shard->cm_event.node);
}

int anyv_service_start(struct anyv_socket_shard *shard)
{
	int error;

	if (!shard->reactor) {
		shard->kick_fd = anyv_kept_open(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
		error = shard->kick_fd < 0 ? -errno : anyv_reactor_create(&shard->reactor);
		if (error) {
			anyv_kept_close(&shard->kick_fd);
			return error;
		}
		shard->cm_notice.run = notice_cm_event;
		shard->cm_event.run = take_cm_event;
		anyv_reactor_divert_cm_events(shard->reactor, &shard->cm_notice);
	}
	error = anyv_thread_start(&shard->thread, run_service, shard);
	shard->running = !error;
	return error;
}

void anyv_service_stop(struct anyv_socket_shard *shard)
{
	shard->running = false;
	kick(shard);
}

void anyv_service_after_fork(struct anyv_socket_shard *shard)
{
	if (shard->reactor) {
		anyv_kept_close(&shard->kick_fd);
		anyv_reactor_disown(shard->reactor);
	}
	anyv_lock_forget_waiters(&shard->lock);
	memset(&shard->reactor, 0, sizeof(*shard) - offsetof(struct anyv_socket_shard, reactor));
}
