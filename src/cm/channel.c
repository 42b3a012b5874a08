/* A channel's descriptor is one end of a socket pair that holds a byte while events are queued.
 * Waiting is a peek at that byte, so O_NONBLOCK, SA_RESTART and cancellation work as the program
 * set them, and the byte can be taken away without blocking whatever the descriptor's mode. */
#include "cm/channel.h"

#include "base/cleanup.h"
#include "base/descriptor.h"
#include "base/loop.h"
#include "base/proc.h"
#include "base/timer.h"
#include "cm/acknowledge.h"
#include "cm/state.h"
#include "observe/log.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EVENTS_OF_A_CONNECTION 3      /* its outcome, DISCONNECTED and TIMEWAIT_EXIT */
#define READER_CPU_TIME (5 * ANYV_MS) /* between poll() and its call for the event */

struct anyv_event_channel {
	struct rdma_event_channel rdma;
	int signal_fd;
	uint32_t generation;
	unsigned waiters;
	pid_t last_reader; /* 0 before the first call for an event */
	clockid_t last_reader_clock;
	struct anyv_list events, ids;
	struct anyv_node node; /* unlinked once destroyed */
};

static struct anyv_channel_bucket *bucket_of(const struct rdma_event_channel *rdma)
{
	return &anyv_process.cm->buckets[(uintptr_t)rdma % ANYV_CHANNEL_BUCKETS];
}

static struct anyv_event_channel *look_up(const struct rdma_event_channel *rdma)
{
	anyv_list_for_each (node, &bucket_of(rdma)->channels) {
		struct anyv_event_channel *channel =
			ANYV_CONTAINER(node, struct anyv_event_channel, node);

		if (&channel->rdma == rdma)
			return channel;
	}
	return NULL;
}

struct anyv_event_channel *anyv_event_channel_find(const struct rdma_event_channel *rdma)
{
	struct anyv_event_channel *channel = look_up(rdma);

	if (!channel)
		anyv_explain(ANYV_CM_CHANNEL_IS_GONE);
	return channel;
}

static int create_channel(struct rdma_event_channel **rdma)
{
	struct anyv_event_channel *channel;
	int error = anyv_id_start();
	int ends[2];

	if (error)
		return error;
	channel = calloc(1, sizeof(*channel));
	if (!channel)
		return -ENOMEM;
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) {
		error = errno;
		free(channel);
		return anyv_fail(error, "rdma_create_event_channel: socketpair: %s",
				 strerror(error));
	}
	channel->rdma.fd = ends[0];
	channel->signal_fd = anyv_fd_keep_across_fork(ends[1]);
	if (channel->signal_fd < 0) {
		close(ends[0]);
		free(channel);
		return -EMFILE;
	}
	anyv_fd_lend(&channel->rdma.fd);
	channel->generation = anyv_fork_generation();
	anyv_list_append(&bucket_of(&channel->rdma)->channels, &channel->node);
	*rdma = &channel->rdma;
	return 0;
}

int anyv_cm_create_channel(struct rdma_event_channel **channel)
{
	anyv_cm_lock();
	return anyv_id_leave(create_channel(channel));
}

static void free_channel(struct anyv_event_channel *channel)
{
	anyv_fd_drop(&channel->signal_fd);
	free(channel);
}

void anyv_cm_destroy_channel(struct rdma_event_channel *channel)
{
	struct anyv_event_channel *own = ANYV_CONTAINER(channel, struct anyv_event_channel, rdma);
	bool inherited = own->generation != anyv_fork_generation();

	anyv_cm_lock();
	if (!inherited) {
		/* A listener precedes its requests here, and frees them. */
		while (own->ids.first)
			anyv_id_close(ANYV_CONTAINER(own->ids.first, struct anyv_id, in_channel));
		anyv_list_remove(&bucket_of(channel)->channels, &own->node);
	}
	anyv_fd_drop(&channel->fd);
	/* As on Linux, a thread that is waiting goes on waiting. */
	if (inherited || !own->waiters)
		free_channel(own);
	anyv_cm_unlock();
}

static struct anyv_cm_event *event_of(struct anyv_node *node)
{
	return ANYV_CONTAINER(node, struct anyv_cm_event, node);
}

static void take_byte(struct anyv_event_channel *channel)
{
	char byte;

	(void)recv(channel->rdma.fd, &byte, 1, MSG_DONTWAIT);
}

static void enqueue(struct anyv_event_channel *channel, struct anyv_cm_event *event)
{
	/* Every event sends a byte, for the sake of edge-triggered pollers, but only one stays. */
	(void)send(channel->signal_fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
	if (channel->events.first)
		take_byte(channel);
	anyv_list_append(&channel->events, &event->node);
	anyv_list_append(&anyv_id_of(event->rdma.id)->queued, &event->in_id);
}

static void dequeue(struct anyv_event_channel *channel, struct anyv_cm_event *event)
{
	anyv_list_remove(&anyv_id_of(event->rdma.id)->queued, &event->in_id);
	anyv_list_remove(&channel->events, &event->node);
	if (!channel->events.first)
		take_byte(channel);
}

static void free_spares(struct anyv_id *id)
{
	for (struct anyv_node *node; (node = anyv_list_pop(&id->spares));)
		free(event_of(node));
}

bool anyv_event_channel_reserve(struct anyv_id *id)
{
	free_spares(id);
	for (unsigned i = 0; i < EVENTS_OF_A_CONNECTION; i++) {
		struct anyv_cm_event *spare = calloc(1, sizeof(*spare));

		if (!spare)
			return false;
		anyv_list_append(&id->spares, &spare->node);
	}
	return true;
}

int anyv_event_channel_post(struct anyv_id *id, const struct anyv_cm_event *event,
			    uint8_t private_size)
{
	struct anyv_cm_event *copy = malloc(sizeof(*copy));

	if (!copy && id->spares.first)
		copy = event_of(anyv_list_pop(&id->spares));
	if (!copy)
		return anyv_fail(ENOMEM, "out of memory: RDMA CM event %d is lost",
				 event->rdma.event);
	*copy = *event;
	copy->rdma.id = &id->endpoint.rdma;
	if (private_size) {
		/* The datagram parameters start with the same two members. */
		copy->rdma.param.conn.private_data = copy->private_data;
		copy->rdma.param.conn.private_data_len = private_size;
	}
	enqueue(id->channel, copy);
	return 0;
}

int anyv_event_channel_report(struct anyv_id *id, enum rdma_cm_event_type type, int status)
{
	struct anyv_cm_event event = { .rdma = { .event = type, .status = status } };

	return anyv_event_channel_post(id, &event, 0);
}

int anyv_cm_write_event(struct rdma_cm_id *rdma, enum rdma_cm_event_type type, int status,
			uint64_t argument)
{
	struct anyv_cm_event event = { .rdma = { .event = type, .status = status } };
	int error = anyv_id_enter(rdma);

	memcpy(&event.rdma.param, &argument, sizeof(argument));
	return anyv_id_leave(error ? error : anyv_event_channel_post(anyv_id_of(rdma), &event, 0));
}

/* A NULL group stands for all of the id's events. */
bool anyv_event_channel_discard_group(struct anyv_id *id, const void *group)
{
	bool any = false;

	anyv_list_for_each (node, &id->queued) {
		struct anyv_cm_event *event = ANYV_CONTAINER(node, struct anyv_cm_event, in_id);

		if (!group || event->group == group) {
			dequeue(id->channel, event);
			free(event);
			any = true;
		}
	}
	return any;
}

void anyv_event_channel_add(struct anyv_event_channel *channel, struct anyv_id *id)
{
	if (id->channel)
		anyv_list_remove(&id->channel->ids, &id->in_channel);
	anyv_list_append(&channel->ids, &id->in_channel);
	id->channel = channel;
	id->endpoint.rdma.channel = &channel->rdma;
}

void anyv_event_channel_remove(struct anyv_id *id)
{
	anyv_event_channel_discard_group(id, NULL);
	free_spares(id);
	anyv_list_remove(&id->channel->ids, &id->in_channel);
	id->channel = NULL;
}

static struct anyv_cm_event *hand_out(struct anyv_event_channel *channel)
{
	struct anyv_cm_event *event = event_of(channel->events.first);
	struct anyv_id *id = anyv_id_of(event->rdma.id);

	dequeue(channel, event);
	if (id->listener) {
		event->rdma.listen_id = &id->listener->endpoint.rdma;
		id->endpoint.rdma.context = event->rdma.listen_id->context;
		anyv_id_leave_backlog(id);
	}
	anyv_event_lend(event);
	return event;
}

static void stop_waiting(void *argument)
{
	struct anyv_event_channel *channel = argument;

	anyv_cm_lock();
	if (--channel->waiters == 0 && !channel->node.linked)
		free_channel(channel);
	anyv_cm_unlock();
}

static int peek(int fd)
{
	char byte;
	ssize_t count = recv(fd, &byte, 1, MSG_PEEK);

	if (count < 0)
		return -errno;
	return count ? 0 : -EBADF;
}

static ANYV_HAS_CLEANUP int await_byte(struct anyv_event_channel *channel)
{
	struct _pthread_cleanup_buffer cleanup;
	int error;

	_pthread_cleanup_push(&cleanup, stop_waiting, channel);
	error = peek(channel->rdma.fd);
	_pthread_cleanup_pop(&cleanup, 1);
	return error;
}

static void lock_as_reader(struct anyv_channel_bucket *bucket)
{
	atomic_fetch_add(&bucket->readers_come, 1);
	anyv_cm_lock();
	bucket->readers_admitted++;
}

static void note_reader(struct anyv_event_channel *channel)
{
	channel->last_reader = anyv_proc_thread();
	pthread_getcpuclockid(pthread_self(), &channel->last_reader_clock);
}

/* Whether it would leave another thread, which poll() has woken, to block in an empty channel. */
static bool withdrawal_strands_reader(struct anyv_id *id)
{
	struct anyv_event_channel *channel = id->channel;

	anyv_list_for_each (node, &channel->events) {
		struct anyv_id *owner = anyv_id_of(event_of(node)->rdma.id);

		if (owner != id && owner->listener != id)
			return false;
	}
	return channel->last_reader > 0 && channel->last_reader != anyv_proc_thread() &&
	       !(fcntl(channel->rdma.fd, F_GETFL) & O_NONBLOCK);
}

/* 0 once the thread has ended. */
static uint64_t cpu_time(clockid_t clock)
{
	struct timespec time = { 0 };

	clock_gettime(clock, &time);
	return (uint64_t)time.tv_sec * ANYV_SECOND + (uint64_t)time.tv_nsec;
}

/* rping and its copies call poll() in one thread and then block for the event, while another thread
 * destroys the id. An adapter's slow teardown hides that race. So events stay for calls that have
 * begun, and for the channel's last reader until it sleeps or has run for too long. Its own CPU
 * time measures that, since on a busy machine it may wait any time for a core. */
void anyv_event_channel_admit_readers(struct anyv_id *id)
{
	struct anyv_channel_bucket *bucket = bucket_of(id->endpoint.rdma.channel);
	unsigned come = atomic_load(&bucket->readers_come);
	uint64_t first_time = 0, last_time = 0;

	for (unsigned attempt = 0; id->queued.first || id->requests.first; attempt++) {
		bool on_its_way = false;

		if (last_time - first_time < READER_CPU_TIME && withdrawal_strands_reader(id)) {
			uint64_t time;

			/* In this order: it may just have gone to sleep for the loop lock. */
			on_its_way = anyv_proc_thread_is_runnable(id->channel->last_reader);
			time = cpu_time(id->channel->last_reader_clock);
			if (time != last_time)
				come = atomic_load(&bucket->readers_come);
			first_time = first_time ? first_time : time;
			last_time = time;
		}
		if (!on_its_way && (int)(come - bucket->readers_admitted) <= 0)
			return;
		anyv_loop_back_off(attempt);
	}
}

int anyv_cm_get_event(struct rdma_event_channel *channel, struct anyv_cm_event **event)
{
	for (;;) {
		struct anyv_event_channel *own;
		int error;

		lock_as_reader(bucket_of(channel));
		own = look_up(channel);
		if (!own)
			return anyv_id_leave(-EBADF);
		note_reader(own);
		if (own->events.first) {
			*event = hand_out(own);
			return anyv_id_leave(0);
		}
		own->waiters++;
		anyv_cm_unlock();
		error = await_byte(own);
		if (error)
			return error;
	}
}

static int migrate(struct anyv_id *id, const struct rdma_event_channel *channel)
{
	struct anyv_event_channel *from, *to;

	anyv_event_channel_admit_readers(id);
	/* Either may have been destroyed meanwhile. */
	from = id->channel;
	to = anyv_event_channel_find(channel);
	if (!from || !to)
		return -EBADF;
	if (to == from)
		return 0;
	anyv_event_channel_add(to, id);
	anyv_list_for_each (node, &id->requests)
		anyv_event_channel_add(to, ANYV_CONTAINER(node, struct anyv_id, in_list));
	if (!id->queued.first && !id->requests.first)
		return 0;
	anyv_list_for_each (node, &from->events) {
		struct anyv_cm_event *event = event_of(node);

		if (anyv_id_of(event->rdma.id)->channel == to) {
			dequeue(from, event);
			enqueue(to, event);
		}
	}
	return 0;
}

int anyv_cm_migrate(struct rdma_cm_id *rdma, struct rdma_event_channel *channel)
{
	int error = anyv_id_enter(rdma);

	error = anyv_id_leave(error ? error : migrate(anyv_id_of(rdma), channel));
	if (!error)
		anyv_event_await_acks(anyv_id_of(rdma), NULL, "rdma_migrate_id");
	return error;
}

void anyv_event_channels_visit(void (*visit)(struct anyv_id *id, uint32_t ports), uint32_t ports)
{
	for (size_t bucket = 0; bucket < ANYV_CHANNEL_BUCKETS; bucket++)
		anyv_list_for_each (node, &anyv_process.cm->buckets[bucket].channels)
			anyv_list_for_each (
				own, &ANYV_CONTAINER(node, struct anyv_event_channel, node)->ids)
				visit(ANYV_CONTAINER(own, struct anyv_id, in_channel), ports);
}
