/* poll() and select() over moved connections. */
#include "preload/tcp/epoll.h"
#include "preload/tcp/wait.h"

#include <pthread.h>
#include <string.h>

#define READABLE (POLLIN | POLLRDNORM)

static void watch(struct anyv_tcp_wait *wait, int fd, unsigned index)
{
	struct anyv_tcp_file *file;

	if ((file = anyv_tcp_find(fd, ANYV_TCP_LOCAL)))
		anyv_tcp_watch(wait, file, index, true);
	else if ((file = anyv_tcp_find(fd, ANYV_TCP_EPOLL)))
		anyv_tcp_set_expose(file);
}

struct poll_wait {
	struct anyv_tcp_wait wait;
	struct pollfd *fds;
};

static int add_to_poll(struct anyv_tcp_wait *wait, int count)
{
	struct pollfd *fds = ANYV_CONTAINER(wait, struct poll_wait, wait)->fds;

	for (unsigned i = 0; i < wait->count; i++) {
		struct pollfd *fd = &fds[wait->watched[i].index];

		if (!wait->watched[i].has_input)
			continue;
		count += !fd->revents;
		fd->revents = (short)(fd->revents | (fd->events & READABLE));
	}
	return count;
}

int anyv_tcp_poll(struct pollfd *fds, nfds_t count, bool waits, anyv_tcp_asker *ask, void *call)
{
	if (!anyv_tcp_state || !anyv_load(&anyv_tcp_state->file_count) || !fds)
		return ask(call, ANYV_ASK_AS_GIVEN);

	struct anyv_tcp_watched watched[ANYV_MIN(count + 1, anyv_tcp_most_watched())];
	struct poll_wait own = { { ask, call, add_to_poll, waits,
				   .room = (unsigned)ANYV_COUNT(watched), .watched = watched },
				 fds };

	pthread_testcancel();
	for (unsigned i = 0; i < count; i++)
		if (fds[i].events & READABLE)
			watch(&own.wait, fds[i].fd, i);
	return anyv_tcp_await(&own.wait);
}

struct select_wait {
	struct anyv_tcp_wait wait;
	anyv_tcp_asker *ask;
	void *call;
	fd_set *const *sets, given[3];
	size_t size;
};

/* The kernel leaves its results in the sets. */
static int ask_select(void *pointer, enum anyv_tcp_ask how)
{
	struct select_wait *own = pointer;

	for (size_t i = 0; i < ANYV_COUNT(own->given); i++)
		if (own->sets[i])
			memcpy(own->sets[i], &own->given[i], own->size);
	return own->ask(own->call, how);
}

static int add_to_select(struct anyv_tcp_wait *wait, int count)
{
	fd_set *readable = ANYV_CONTAINER(wait, struct select_wait, wait)->sets[0];

	for (unsigned i = 0; i < wait->count; i++) {
		int fd = (int)wait->watched[i].index;

		if (wait->watched[i].has_input && !FD_ISSET(fd, readable)) {
			FD_SET(fd, readable);
			count++;
		}
	}
	return count;
}

int anyv_tcp_select(int limit, fd_set *const sets[3], bool waits, anyv_tcp_asker *ask, void *call)
{
	int known = anyv_tcp_state && sets[0] ? (int)anyv_load(&anyv_tcp_state->file_count) : 0;
	struct anyv_tcp_watched watched[known ? anyv_tcp_most_watched() : 1];
	struct select_wait own;

	pthread_testcancel();
	own.wait = (struct anyv_tcp_wait){ ask_select,
					   &own,
					   add_to_select,
					   waits,
					   .room = (unsigned)ANYV_COUNT(watched),
					   .watched = watched };
	for (int fd = 0; fd < ANYV_MIN(limit, known); fd++) {
		if (!(((const unsigned long *)sets[0])[fd / NFDBITS] >> fd % NFDBITS & 1))
			continue;
		/* Such sets may be shorter than the limit says, so they cannot be copied. */
		if (limit > FD_SETSIZE)
			anyv_tcp_fall_back(fd);
		else
			watch(&own.wait, fd, (unsigned)fd);
	}
	if (!own.wait.count)
		return ask(call, ANYV_ASK_AS_GIVEN);
	own.ask = ask;
	own.call = call;
	own.sets = sets;
	own.size = (size_t)(limit + NFDBITS - 1) / NFDBITS * sizeof(long);
	for (size_t i = 0; i < ANYV_COUNT(own.given); i++)
		if (sets[i])
			memcpy(&own.given[i], sets[i], own.size);
	return anyv_tcp_await(&own.wait);
}
