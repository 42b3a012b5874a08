/* poll() and select() over our sockets and the kernel's descriptors together. */
#include "ulp/socket/layer.h"

#include <limits.h>
#include <pthread.h>

enum { ON_STACK = 64 };

/* Fills in our sockets' results, and gathers the other descriptors. Returns how many are ready,
 * or -1 for a socket whose lock is not held. */
static int look(struct pollfd *fds, nfds_t count, struct anyv_wait_state *wait)
{
	int ready = 0;

	wait->kernel_count = 0;
	for (struct pollfd *fd = fds; fd < fds + count; fd++) {
		struct anyv_socket *socket = anyv_fd_find_socket(fd->fd);

		fd->revents = 0;
		if (socket && anyv_unlikely(!(anyv_caller.held & 1U << socket->shard)))
			return -1;
		if (socket) {
			unsigned wanted = (unsigned short)fd->events | POLLERR | POLLHUP;

			fd->revents = (short)(anyv_socket_events(socket) & wanted);
			ready += fd->revents != 0;
			anyv_wait_for(socket);
		} else if (fd->fd >= 0) {
			wait->kernel[wait->kernel_count++] = *fd;
		}
	}
	return ready;
}

static int ask_kernel(struct pollfd *fds, nfds_t count, const struct anyv_wait_state *wait)
{
	const struct pollfd *answer = wait->kernel;
	int ready = wait->kernel_count ? poll(wait->kernel, wait->kernel_count, 0) : 0;

	if (ready <= 0)
		return ready ? -errno : 0;
	for (struct pollfd *fd = fds; fd < fds + count; fd++)
		if (fd->fd >= 0 && !anyv_fd_is_socket(fd->fd))
			fd->revents = answer++->revents;
	return ready;
}

/* `counts` says whether the results end the wait; without it, any does. */
static ANYV_HAS_CLEANUP int poll_until(struct pollfd *fds, nfds_t count, int64_t timeout_ns,
				       const sigset_t *mask,
				       bool (*counts)(struct pollfd *fds, nfds_t count))
{
	struct pollfd few[ON_STACK + ANYV_WAIT_SPARE];
	struct anyv_wait_state wait = { .kernel = few,
					.deadline = anyv_deadline(timeout_ns),
					.mask = mask,
					.cancellable = true };
	struct _pthread_cleanup_buffer scratch;
	nfds_t first = 0;
	int result;

	pthread_testcancel();
	if (count > INT_MAX)
		return -EINVAL;
	if (count > ON_STACK &&
	    !(wait.kernel = anyv_scratch_take(&scratch, (count + ANYV_WAIT_SPARE) * sizeof(*fds))))
		return -ENOMEM;
	while (first < count && !anyv_fd_is_socket(fds[first].fd))
		first++;
	anyv_fd_lock(first < count ? fds[first].fd : -1);
	anyv_sockets_serve(false);
	for (bool last = false;;) {
		int ours = look(fds, count, &wait);

		if (ours < 0) {
			anyv_sockets_hold(ANYV_ALL_SHARDS);
			anyv_sockets_serve(false);
			continue;
		}
		result = ask_kernel(fds, count, &wait);
		if (result < 0)
			break;
		result += ours;
		if (last || (result && (!counts || counts(fds, count))))
			break;
		if (result)
			continue;
		result = anyv_wait(&wait);
		last = result == -ETIME;
		if (last && !timeout_ns)
			anyv_sockets_serve(true);
		else if (result < 0 && !last)
			break;
	}
	anyv_sockets_unlock();
	if (wait.kernel != few)
		anyv_scratch_free(&scratch);
	return result;
}

int anyv_fd_poll(struct pollfd *fds, nfds_t count, int64_t timeout_ns, const sigset_t *mask)
{
	return poll_until(fds, count, timeout_ns, mask, NULL);
}

enum { SETS = 3 };

static const short asked[SETS] = { POLLIN, POLLOUT, POLLPRI };
static const short satisfied[SETS] = { POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR, POLLPRI };

static bool is_in(const struct pollfd *fd, int set)
{
	return fd->events & asked[set] && fd->revents & satisfied[set];
}

/* A hang-up that no set reports would end every wait, so its descriptor is put aside. */
static bool counts_for_select(struct pollfd *fds, nfds_t count)
{
	for (nfds_t i = 0; i < count; i++)
		if (fds[i].revents & POLLNVAL || is_in(&fds[i], 0) || is_in(&fds[i], 1) ||
		    is_in(&fds[i], 2))
			return true;
	for (nfds_t i = 0; i < count; i++)
		if (fds[i].revents)
			fds[i].fd = ~fds[i].fd;
	return false;
}

static nfds_t gather(int limit, fd_set *const sets[SETS], struct pollfd *fds)
{
	nfds_t count = 0;

	for (int fd = 0; fd < limit; fd++) {
		int events = 0;

		for (int set = 0; set < SETS; set++)
			if (anyv_set_has(sets[set], fd))
				events |= asked[set];
		if (events && fds)
			fds[count] = (struct pollfd){ .fd = fd, .events = (short)events };
		count += events != 0;
	}
	return count;
}

static int scatter(fd_set *const sets[SETS], const struct pollfd *fds, nfds_t count)
{
	int ready = 0;

	for (nfds_t i = 0; i < count; i++)
		if (fds[i].revents & POLLNVAL)
			return -EBADF;
	for (nfds_t i = 0; i < count; i++) {
		int fd = fds[i].fd < 0 ? ~fds[i].fd : fds[i].fd;

		for (int set = 0; set < SETS; set++)
			if (is_in(&fds[i], set))
				ready++;
			else if (sets[set])
				((unsigned long *)sets[set])[fd / NFDBITS] &=
					~(1UL << fd % NFDBITS);
	}
	return ready;
}

ANYV_HAS_CLEANUP int anyv_fd_select(int limit, fd_set *read, fd_set *write, fd_set *except,
				    int64_t timeout_ns, const sigset_t *mask)
{
	fd_set *const sets[SETS] = { read, write, except };
	struct pollfd few[ON_STACK], *fds = few;
	struct _pthread_cleanup_buffer scratch;
	nfds_t count = limit > ON_STACK ? gather(limit, sets, NULL) : 0;
	int result;

	if (limit < 0)
		return -EINVAL;
	if (count > ON_STACK && !(fds = anyv_scratch_take(&scratch, count * sizeof(*fds))))
		return -ENOMEM;
	count = gather(limit, sets, fds);
	result = poll_until(fds, count, timeout_ns, mask, counts_for_select);
	if (result >= 0)
		result = scatter(sets, fds, count);
	if (fds != few)
		anyv_scratch_free(&scratch);
	return result;
}
