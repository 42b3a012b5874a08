#include "link/roce/wire.h"

#include "base/descriptor.h"
#include "base/settings.h"
#include "link/roce/codec.h"
#include "link/roce/counters.h"
#include "link/roce/endpoint.h"
#include "link/roce/outlet.h"
#include "link/roce/pool.h"
#include "link/roce/receive.h"
#include "link/roce/send.h"
#include "link/roce/steering.h"
#include "observe/log.h"

#include <errno.h>

void anyv_wire_forget(void)
{
	struct anyv_wire_state *wire = anyv_wire();
	struct anyv_recorder recorder = wire->recorder;

	anyv_pool_close();
	anyv_for_each_interface (interface) {
		anyv_steering_close(interface);
		free(interface->outlet);
	}
	anyv_list_free(&wire->groups);
	free(wire->batch);
	free(wire->inbox);
	memset(wire, 0, sizeof(*wire));
	wire->recorder = recorder;
}

static void socket_ready(struct anyv_watch *watch, uint32_t epoll_events)
{
	(void)epoll_events;
	anyv_receive_batch(ANYV_CONTAINER(watch, struct anyv_wire_interface, watch));
}

void anyv_wire_follow(const struct anyv_identity *identity)
{
	struct anyv_wire_interface *interface = &anyv_wire()->interfaces[identity->net];

	interface->ifindex = identity->net_ifindex;
	interface->address_count = 0;
	for (unsigned i = 0; i < identity->gid_count; i++)
		if (identity->gids[i].on_wire)
			interface->addresses[interface->address_count++] = identity->gids[i].gid;
}

static int open_socket(const struct anyv_wire_interface *interface, union ibv_gid *bound)
{
	static const union ibv_gid wildcard;
	int fd = anyv_wire_socket(interface, anyv_gid_is_ipv4(bound) ? AF_INET : AF_INET6);

	if (fd != -EAFNOSUPPORT || !anyv_gid_equal(bound, &wildcard))
		return fd;
	/* The kernel has no IPv6. */
	*bound = anyv_address_of_ipv4(&wildcard);
	return anyv_wire_socket(interface, AF_INET);
}

/* The first member binds alone, which fails if a stranger has the port, and only then opens it to
 * sharing. SO_REUSEPORT by itself would let in another fabric of the same user. */
static int claim_port(const struct anyv_wire_interface *interface, const union ibv_gid *bound)
{
	union anyv_wire_sockaddr name;
	socklen_t size = anyv_sockaddr_of(bound, &name);
	int fd = interface->watch.fd;
	int error =
		anyv_socket_set(fd, SOL_SOCKET, SO_REUSEPORT, anyv_steering_has_members(interface));

	if (!error && bind(fd, &name.any, size))
		error = -errno;
	return error ? error : anyv_socket_set(fd, SOL_SOCKET, SO_REUSEPORT, 1);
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
	anyv_for_each_interface (interface) {
		if (interface->watch.fd <= 0)
			continue;
		anyv_loop_unwatch(&interface->watch);
		anyv_fd_drop(&interface->watch.fd);
		anyv_outlet_close(interface);
	}
	anyv_wire_forget();
}

/* An interface is served by a single wildcard socket that is tied to it, so that an empty poll is
 * one system call. */
static int open_interface(const struct anyv_identity *identity, const char *net)
{
	struct anyv_wire_interface *interface =
		&anyv_wire()->interfaces[anyv_wire()->interface_count++];
	union ibv_gid bound = identity->gids[0].gid;
	int error;

	anyv_wire_follow(identity);
	if (interface->address_count > 1 || strcmp(net, identity->gids[0].ifname) == 0)
		bound = (union ibv_gid){ 0 };
	interface->watch =
		(struct anyv_watch){ .fd = open_socket(interface, &bound), .ready = socket_ready };
	if (interface->watch.fd < 0)
		return interface->watch.fd;
	if ((error = anyv_steering_open(interface, &bound)) ||
	    (error = claim_port(interface, &bound)) || (error = anyv_outlet_open(interface)))
		return error;
	return anyv_loop_watch(&interface->watch);
}

static int open_interfaces(bool will_retry)
{
	const struct anyv_setting_values *settings = anyv_settings();
	struct anyv_identity identity;
	char net[ANYV_NET_SIZE];
	int error;

	anyv_for_each_bit (index, anyv_ports_named(settings, "", 0)) {
		if (anyv_wire()->interface_count == anyv_net_count(settings))
			break;
		if ((error = anyv_identity_read(index, &identity)))
			return anyv_fail(-error, "%s", identity.error);
		if ((error = open_interface(&identity, anyv_net_item(settings, identity.net, net))))
			return will_retry && error == -EADDRINUSE ? -EINPROGRESS
								  : explain_failure(net, error);
	}
	if ((error = anyv_sender_open()) || (error = anyv_inbox_open()))
		return explain_failure(settings->net, error);
	return 0;
}

int anyv_wire_open(const struct anyv_wire_receiver *receiver, bool will_retry)
{
	int error;

	if (!anyv_settings()->net[0] || anyv_wire_is_open())
		return 0;
	error = open_interfaces(will_retry);
	if (error) {
		anyv_wire_close();
		return error;
	}
	anyv_for_each_interface (interface)
		anyv_steering_enrol(interface);
	anyv_wire()->receiver = receiver;
	anyv_wire()->open = true;
	return 0;
}

void anyv_wire_mute(bool muted)
{
	anyv_for_each_interface (interface)
		anyv_loop_mute(&interface->watch, muted);
}
