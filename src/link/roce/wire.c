#include "link/roce/wire.h"

#include "base/settings.h"
#include "base/timer.h"
#include "link/roce/codec.h"
#include "link/roce/counters.h"
#include "link/roce/depot.h"
#include "link/roce/endpoint.h"
#include "link/roce/outlet.h"
#include "link/roce/send.h"
#include "link/roce/steering.h"
#include "observe/log.h"

#include <errno.h>
#include <time.h>
#include <unistd.h>

/* The port may be held by a member that has yet to enrol, or by one that is still exiting. */
#define CLAIM_PATIENCE ANYV_SECOND
#define CLAIM_PAUSE (2 * ANYV_MS)

/* It is closed already: in a forked child, by the loop. */
static void forget_socket(void)
{
	anyv_endpoint.watch = (struct anyv_watch){ 0 };
	atomic_store(&anyv_endpoint.open, false);
	anyv_depot_forget();
	anyv_outlet_close();
	anyv_steering_close();
	anyv_wire_forget_counts();
}

static void socket_ready(struct anyv_watch *watch, uint32_t epoll_events)
{
	(void)watch;
	(void)epoll_events;
	anyv_wire_poll();
}

/* Fills in the endpoint's addresses, and gives the one to bind. An interface is served by a single
 * wildcard socket that is tied to it, so that an empty poll is one system call. */
static int choose_addresses(const char *net, union ibv_gid *bound)
{
	struct anyv_identity identity;
	int error = anyv_identity_read(0, &identity);

	if (error)
		return anyv_fail(-error, "%s", identity.error);

	const struct anyv_gid *first = &identity.gids[0];

	anyv_endpoint.ifindex = first->ifindex;
	anyv_endpoint.address_count = 0;
	for (unsigned i = 0; i < identity.net_gid_count; i++)
		if (identity.gids[i].ifindex == first->ifindex)
			anyv_endpoint.addresses[anyv_endpoint.address_count++] =
				identity.gids[i].gid;
	if (anyv_endpoint.address_count > 1 || strcmp(net, first->ifname) == 0)
		*bound = (union ibv_gid){ 0 };
	else
		*bound = first->gid;
	return 0;
}

static int open_socket(union ibv_gid *bound)
{
	static const union ibv_gid wildcard;
	int fd = anyv_endpoint_socket(anyv_gid_is_ipv4(bound) ? AF_INET : AF_INET6);

	if (fd != -EAFNOSUPPORT || !anyv_gid_equal(bound, &wildcard))
		return fd;
	/* The kernel has no IPv6. */
	*bound = anyv_address_of_ipv4(&wildcard);
	return anyv_endpoint_socket(AF_INET);
}

/* The first member binds alone, which fails if a stranger has the port, and only then opens it to
 * sharing. SO_REUSEPORT by itself would let in another fabric of the same user. */
static int claim_port(int fd, const union ibv_gid *bound)
{
	static const struct timespec pause = { .tv_nsec = CLAIM_PAUSE };
	uint64_t deadline = anyv_now() + CLAIM_PATIENCE;
	union anyv_sockaddr name;
	socklen_t size = anyv_sockaddr_of(bound, &name);

	for (;;) {
		int error =
			anyv_socket_set(fd, SOL_SOCKET, SO_REUSEPORT, anyv_steering_has_members());

		if (error)
			return error;
		if (bind(fd, &name.any, size) == 0)
			return anyv_socket_set(fd, SOL_SOCKET, SO_REUSEPORT, 1);
		if (errno != EADDRINUSE || anyv_now() > deadline)
			return -errno;
		nanosleep(&pause, NULL);
	}
}

static int explain_failure(const char *net, int error)
{
	if (error == -EADDRINUSE)
		return anyv_fail(EADDRINUSE,
				 "--net is \"%s\": UDP port %d is in use there by another fabric, "
				 "by this one under a different --net, or by a kernel RoCE driver; "
				 "join that fabric with the same --fabric and --net, "
				 "or use another address",
				 net, ANYV_ROCE_PORT);
	return anyv_fail(-error, "--net is \"%s\": cannot open UDP port %d: %s", net,
			 ANYV_ROCE_PORT, strerror(-error));
}

void anyv_wire_close(void)
{
	if (!anyv_endpoint_is_open())
		return;
	anyv_loop_unwatch(&anyv_endpoint.watch);
	close(anyv_endpoint.watch.fd);
	forget_socket();
}

int anyv_wire_open(void)
{
	static struct anyv_fork_hook fork_hook = { .child = forget_socket };
	const char *net = anyv_settings()->net;
	union ibv_gid bound;

	/* Even without --net, since the packets that a fault corrupts are counted. */
	anyv_loop_on_fork(&fork_hook);
	if (!net[0] || anyv_endpoint_is_open())
		return 0;

	int error = choose_addresses(net, &bound);

	if (error)
		return error;

	int fd = open_socket(&bound);

	if (fd < 0)
		return explain_failure(net, fd);
	anyv_endpoint.watch = (struct anyv_watch){ .fd = fd, .ready = socket_ready };
	error = anyv_steering_open(&bound);
	if (!error)
		error = claim_port(fd, &bound);
	if (!error)
		error = anyv_outlet_open();
	if (!error)
		error = anyv_loop_watch(&anyv_endpoint.watch);
	if (error) {
		anyv_outlet_close();
		anyv_steering_close();
		close(fd);
		return explain_failure(net, error);
	}
	anyv_steering_enrol();
	anyv_sender_open();
	atomic_store_explicit(&anyv_endpoint.open, true, memory_order_release);
	return 0;
}

void anyv_wire_mute(bool muted)
{
	if (anyv_endpoint_is_open())
		anyv_loop_mute(&anyv_endpoint.watch, muted);
}
