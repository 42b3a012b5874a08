/* epoll. A set keeps the kernel's descriptors in the kernel and our sockets here, where adding,
 * changing and reporting them takes no system call. */
#include "ulp/reactor/kept.h"
#include "ulp/socket/layer.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* While our sockets keep a set busy, the kernel is asked this often. */
#define KERNEL_INTERVAL (50 * ANYV_US)
/* Marks the doorbell's events, which the program never sees. */
#define DOORBELL 0xa17be4b5d008be11ULL
#define MODES (EPOLLET | EPOLLONESHOT | EPOLLEXCLUSIVE | EPOLLWAKEUP)

struct set {
	struct anyv_socket file;
	/* Its sockets' one, or all. Those locks guard the rest. A socket that changes has only its
	 * own, and so takes this one too. */
	unsigned shards;
	ANYV_LOCK(ANYV_RANK_LEAF) lock;
	struct anyv_list items, ready; /* the ready ones may be so no longer */
	uint64_t last_asked;
	/* In the kernel's part, for whoever waits there: another set, poll(), or a thread that came
	 * before the first socket. It rings while `ready` has items. */
	int doorbell;
	bool ringing, turn;
	bool gave_edge; /* since the last wait; an outer set with EPOLLET needs one even if it rings
			 */
};

struct item {
	struct anyv_observer observer;
	struct anyv_node in_set, in_ready;
	struct set *set;
	struct anyv_socket *socket;
	int fd;
	struct epoll_event event;
};

/* What this thread finds ready in that set it is about to report, so it need not ring yet. */
static ANYV_THREAD_LOCAL const struct set *awaited;

static void tend_doorbell(struct set *set)
{
	bool rings = set->ready.first;

	set->gave_edge = false;
	if (rings == set->ringing)
		return;
	set->ringing = rings;
	if (rings)
		eventfd_write(set->doorbell, 1);
	else
		eventfd_read(set->doorbell, &(eventfd_t){ 0 });
}

static void item_changed(struct anyv_observer *observer, unsigned events)
{
	struct item *item = ANYV_CONTAINER(observer, struct item, observer);

	events |= (events & POLLIN ? POLLRDNORM : 0) | (events & POLLOUT ? POLLWRNORM : 0);
	if (!(events & item->event.events))
		return;
	anyv_lock(&item->set->lock);
	if (!item->in_ready.linked) {
		anyv_list_append(&item->set->ready, &item->in_ready);
		anyv_wait_end(&item->set->file, item->socket->shard);
	}
	if (item->set != awaited && !item->set->gave_edge) {
		eventfd_write(item->set->doorbell, 1);
		item->set->ringing = item->set->gave_edge = true;
	}
	anyv_unlock(&item->set->lock);
}

static struct item *item_of(struct anyv_node *node)
{
	struct item *item = ANYV_CONTAINER(node, struct item, observer.node);

	return item->observer.changed == item_changed ? item : NULL;
}

static void remove_item(struct item *item)
{
	anyv_list_remove(&item->socket->observers, &item->observer.node);
	anyv_list_remove(&item->set->items, &item->in_set);
	anyv_list_remove(&item->set->ready, &item->in_ready);
	free(item);
}

void anyv_epoll_drop(struct anyv_socket *socket, bool to_kernel)
{
	anyv_list_for_each (node, &socket->observers) {
		struct item *item = item_of(node);

		if (!item)
			continue;
		if (to_kernel && anyv_fd_find(item->fd) == socket)
			epoll_ctl(item->set->file.fd, EPOLL_CTL_ADD, item->fd, &item->event);
		remove_item(item);
	}
}

static void close_set(struct anyv_socket *file)
{
	struct set *set = ANYV_CONTAINER(file, struct set, file);

	anyv_list_for_each (node, &set->items)
		remove_item(ANYV_CONTAINER(node, struct item, in_set));
	anyv_kept_close(&set->doorbell);
	free(set);
}

/* An inherited socket may tell of no change until it has been polled. */
static bool inherit_set(struct anyv_socket *file)
{
	struct set *set = ANYV_CONTAINER(file, struct set, file);

	anyv_list_for_each (node, &set->items)
		anyv_list_append(&set->ready, &ANYV_CONTAINER(node, struct item, in_set)->in_ready);
	set->ringing = false;
	tend_doorbell(set);
	return true;
}

static const struct anyv_socket_ops set_ops = { .close = close_set, .inherit = inherit_set };

static struct set *find_set(int epoll)
{
	struct anyv_socket *file = anyv_fd_find(epoll);

	return file && file->ops == &set_ops ? ANYV_CONTAINER(file, struct set, file) : NULL;
}

static int adopt_set(int epoll, unsigned shard)
{
	struct epoll_event event = { .events = EPOLLIN, .data.u64 = DOORBELL };
	struct set *set = calloc(1, sizeof(*set));
	int error;

	if (!set)
		return -ENOMEM;
	anyv_socket_init(&set->file, &set_ops, 0, 0);
	set->file.shard = shard;
	set->shards = 1U << shard;
	set->doorbell = anyv_kept_open(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	if (set->doorbell < 0 || epoll_ctl(epoll, EPOLL_CTL_ADD, set->doorbell, &event))
		error = -errno;
	else
		error = anyv_fd_install(epoll, &set->file);
	if (error)
		close_set(&set->file);
	return error; // NOLINT(clang-analyzer-unix.Malloc): the table has it
}

static struct item *find_item(const struct set *set, struct anyv_socket *socket, int fd)
{
	anyv_list_for_each (node, &socket->observers) {
		struct item *item = item_of(node);

		if (item && item->set == set && item->fd == fd)
			return item;
	}
	return NULL;
}

static int control(int epoll, int operation, int fd, const struct epoll_event *event)
{
	struct anyv_socket *socket = anyv_fd_find(fd);
	int error = find_set(epoll) ? 0 : adopt_set(epoll, socket->shard);
	struct set *set = find_set(epoll);
	struct item *item;

	if (!set)
		return error;
	item = find_item(set, socket, fd);
	if (operation != EPOLL_CTL_ADD && operation != EPOLL_CTL_MOD && operation != EPOLL_CTL_DEL)
		return -EINVAL;
	if (operation != EPOLL_CTL_DEL && !event)
		return -EFAULT;
	if (operation == EPOLL_CTL_ADD ? item != NULL : !item)
		return item ? -EEXIST : -ENOENT;
	if (operation == EPOLL_CTL_DEL) {
		remove_item(item);
		return 0;
	}
	if (!item) {
		item = malloc(sizeof(*item));
		if (!item)
			return -ENOMEM;
		*item = (struct item){
			.observer.changed = item_changed, .set = set, .socket = socket, .fd = fd
		};
		anyv_list_append(&socket->observers, &item->observer.node);
		anyv_list_append(&set->items, &item->in_set);
	}
	if (!(set->shards & 1U << socket->shard)) {
		set->shards = ANYV_ALL_SHARDS;
		anyv_wait_end(&set->file, set->file.shard);
	}
	item->event = *event;
	item->event.events |= EPOLLERR | EPOLLHUP;
	item_changed(&item->observer, anyv_socket_events(socket));
	return 0;
}

int anyv_fd_epoll_ctl(int epoll, int operation, int fd, struct epoll_event *event)
{
	const struct set *set;
	int result;

	anyv_fd_lock(fd);
	set = find_set(epoll);
	if (!set || set->shards != anyv_caller.held)
		anyv_sockets_hold(ANYV_ALL_SHARDS);
	if (anyv_fd_is_socket(fd))
		result = control(epoll, operation, fd, event);
	else
		result = epoll_ctl(epoll, operation, fd, event) ? -errno : 0;
	anyv_sockets_unlock();
	return result;
}

/* An item that stays ready goes to the back, so that all get their turn. */
static int report(struct set *set, struct epoll_event *events, int most)
{
	struct anyv_node *last = set->ready.last, *node = NULL;
	int count = 0;

	while (count < most && node != last && (node = anyv_list_pop(&set->ready))) {
		struct item *item = ANYV_CONTAINER(node, struct item, in_ready);
		uint32_t ready = anyv_socket_events(item->socket) & item->event.events;

		if (!ready)
			continue;
		events[count++] = (struct epoll_event){ .events = ready, .data = item->event.data };
		if (item->event.events & EPOLLONESHOT)
			item->event.events &= MODES;
		else if (!(item->event.events & EPOLLET))
			anyv_list_append(&set->ready, node);
	}
	return count;
}

static int without_doorbell(struct epoll_event *events, int count)
{
	for (int i = count - 1; i >= 0; i--)
		if (events[i].data.u64 == DOORBELL)
			events[i] = events[--count];
	return count;
}

static int ask_kernel(struct set *set, struct epoll_event *events, int most)
{
	struct epoll_event first = most ? *events : (struct epoll_event){ 0 };
	int count = most ? epoll_wait(set->file.fd, events, most, 0) : 0;
	int others = without_doorbell(events, count);

	/* Whichever process has rung it, it would keep this thread awake. */
	if (others < count) {
		eventfd_read(set->doorbell, &(eventfd_t){ 0 });
		set->ringing = set->gave_edge = false;
		if (most == 1)
			others = without_doorbell(events, epoll_wait(set->file.fd, events, 1, 0));
		if (others <= 0)
			*events = first;
	}
	return ANYV_MAX(others, 0);
}

static void end_wait(struct anyv_socket *file)
{
	awaited = NULL;
	tend_doorbell(ANYV_CONTAINER(file, struct set, file));
}

static int wait_on(struct set *set, struct epoll_event *events, int most, int64_t timeout_ns,
		   const sigset_t *mask)
{
	struct pollfd kernel[1 + ANYV_WAIT_SPARE] = { { .events = POLLIN } };
	struct anyv_wait_state wait = { .kernel = kernel,
					.kernel_count = 1,
					.deadline = anyv_deadline(timeout_ns),
					.mask = mask,
					.cancellable = true,
					.held = &set->file,
					.undo = end_wait };
	uint64_t now = anyv_now();
	bool asks;

	anyv_sockets_hold(set->shards);
	asks = !timeout_ns || now - set->last_asked > KERNEL_INTERVAL;
	anyv_sockets_serve(asks);
	for (;;) {
		int count, result;

		anyv_sockets_hold(set->shards);
		/* With room for one event only, the two parts take turns. */
		count = most == 1 && (set->turn ^= 1) ? report(set, events, most) : 0;
		if (asks) {
			set->last_asked = now;
			count += ask_kernel(set, events + count,
					    most > 1 ? most - !!set->ready.first : most - count);
		}
		count += report(set, events + count, most - count);
		if (count)
			return count;
		anyv_wait_for(&set->file);
		kernel[0].fd = set->file.fd;
		result = anyv_wait(&wait);
		if (result < 0)
			return result == -ETIME ? 0 : result;
		asks = result;
	}
}

/* A set with none of our sockets, which may get one meanwhile. Returns -EAGAIN if it did. */
static int wait_in_kernel(__typeof__(epoll_pwait) *kernel_wait, int epoll,
			  struct epoll_event *events, int most, int64_t timeout_ns,
			  const sigset_t *mask)
{
	uint64_t ms = ((uint64_t)timeout_ns + ANYV_MS - 1) / ANYV_MS;
	int count = kernel_wait(epoll, events, most,
				timeout_ns < 0 ? -1 : (int)ANYV_MIN(ms, INT32_MAX), mask);

	if (count <= 0)
		return count ? -errno : 0;
	count = without_doorbell(events, count);
	return count ? count : -EAGAIN;
}

int anyv_epoll_wait_with(__typeof__(epoll_pwait) *kernel_wait, int epoll,
			 struct epoll_event *events, int most, int64_t timeout_ns,
			 const sigset_t *mask)
{
	struct set *set;
	int result;

	if (!anyv_fd_is_ours(epoll)) {
		result = wait_in_kernel(kernel_wait, epoll, events, most, timeout_ns, mask);
		if (result != -EAGAIN)
			return result;
	}
	if (most <= 0 || anyv_fd_is_socket(epoll))
		return -EINVAL;
	if (!events)
		return -EFAULT;
	pthread_testcancel();
	anyv_fd_lock(epoll);
	set = find_set(epoll);
	result = 0;
	if (set) {
		set->file.references++;
		awaited = set;
		result = wait_on(set, events, most, timeout_ns, mask);
		anyv_sockets_hold(set->shards);
		end_wait(&set->file);
		anyv_socket_put(&set->file);
	}
	anyv_sockets_unlock();
	return result;
}

int anyv_fd_epoll_wait(int epoll, struct epoll_event *events, int most, int64_t timeout_ns,
		       const sigset_t *mask)
{
	return anyv_epoll_wait_with(epoll_pwait, epoll, events, most, timeout_ns, mask);
}
