/* How the two ends of a TCP connection find each other's SDP. */
#include "base/sockaddr.h"
#include "preload/sockets/tcp.h"
#include "ulp/sdp/socket.h"

#include <netinet/tcp.h>

#define TAG_MARK "tcp/1"
#define MOST_DIALS 4
#define OFFER_TIME (5 * ANYV_SECOND) /* from the first byte; also bounds a dial */
#define LOCAL_DIAL_PATIENCE (50 * ANYV_MS)

/* Returns its length, or 0. */
static socklen_t name_of(int fd, bool peer, union anyv_sockaddr *address)
{
	socklen_t length = sizeof(*address);

	*address = (union anyv_sockaddr){ .v6 = { 0 } };
	if (peer ? getpeername(fd, &address->any, &length)
		 : getsockname(fd, &address->any, &length))
		return 0;
	anyv_sockaddr_unmap(address);
	return anyv_sockaddr_size(address->any.sa_family);
}

static struct in6_addr host_of(const union anyv_sockaddr *address)
{
	return anyv_sockaddr_export(address, AF_INET6).v6.sin6_addr;
}

static bool is_wildcard(const union anyv_sockaddr *address)
{
	return address->any.sa_family == AF_INET ? !address->v4.sin_addr.s_addr
						 : IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
}

static bool is_local(const union anyv_sockaddr *own, const union anyv_sockaddr *peer)
{
	struct in6_addr ours = host_of(own), theirs = host_of(peer);

	return IN6_ARE_ADDR_EQUAL(&ours, &theirs) ||
	       (peer->any.sa_family == AF_INET && theirs.s6_addr[12] == IN_LOOPBACKNET);
}

static void take_sdp(struct anyv_tcp *tcp, struct anyv_socket *sdp)
{
	anyv_tcp_drop_sdp(tcp);
	tcp->sdp = sdp;
	sdp->nonblocking = true;
	anyv_list_append(&sdp->observers, &tcp->observer.node);
	anyv_tcp_set_sdp_option(tcp, IPPROTO_TCP, TCP_NODELAY, 1);
}

/* The client's address and port name the SDP listener. The tag adds the server's, so that a dial
 * reaches this very connection or nothing. */
static int open_sdp(struct anyv_tcp *tcp, struct in6_addr host, const union anyv_sockaddr *server)
{
	uint8_t tag[ANYV_SDP_TAG_SIZE] = { 0 };
	struct anyv_socket *sdp;
	int error = anyv_sockets_start();

	if (!error)
		error = anyv_sdp_socket(server->any.sa_family, SOCK_STREAM, 0, &sdp);
	if (error)
		return error;
	memcpy(tag, &host, sizeof(host));
	memcpy(tag + sizeof(host), &server->v4.sin_port, sizeof(in_port_t));
	memcpy(tag + sizeof(host) + sizeof(in_port_t), TAG_MARK, sizeof(TAG_MARK));
	anyv_sdp_set_tag(sdp, tag);
	take_sdp(tcp, sdp);
	return 0;
}

void anyv_tcp_offer(struct anyv_tcp *tcp, const struct sockaddr *peer, socklen_t length)
{
	union anyv_sockaddr own, server = { .v6 = { 0 } };
	socklen_t own_length = name_of(tcp->socket.fd, false, &own);

	memcpy(&server, peer, ANYV_MIN(length, sizeof(server)));
	anyv_sockaddr_unmap(&server);
	if (!own_length || server.any.sa_family != own.any.sa_family) {
		anyv_tcp_give_up(tcp);
		return;
	}
	tcp->server = host_of(is_wildcard(&server) ? &own : &server);
	tcp->phase = ANYV_TCP_OFFERING;
	tcp->peer_is_local = is_local(&own, &server);
	if (open_sdp(tcp, tcp->server, &server) ||
	    tcp->sdp->ops->bind(tcp->sdp, &own.any, own_length) ||
	    tcp->sdp->ops->listen(tcp->sdp, 1))
		anyv_tcp_give_up(tcp);
}

static bool has_heard_from_peer(const struct anyv_tcp *tcp)
{
	return anyv_load(&tcp->counts->consumed) || anyv_tcp_kernel_readable(tcp);
}

/* On this machine a free port shows that nobody listens, for far less than a dial costs. */
static bool port_is_free(const union anyv_sockaddr *client, socklen_t length)
{
	struct anyv_socket *probe;
	bool is_free;

	if (anyv_sockets_start() || anyv_sdp_socket(client->any.sa_family, SOCK_STREAM, 0, &probe))
		return false;
	is_free = !probe->ops->bind(probe, &client->any, length);
	probe->ops->close(probe);
	return is_free;
}

/* A client listens before its connect() returns, so a refusal after its first byte is final. */
static void dial(struct anyv_tcp *tcp)
{
	bool final = has_heard_from_peer(tcp);
	union anyv_sockaddr own, client;
	socklen_t length = name_of(tcp->socket.fd, true, &client);
	int result = length && name_of(tcp->socket.fd, false, &own) ? 0 : -ENOTCONN;

	tcp->dials = final ? MOST_DIALS : tcp->dials + 1;
	tcp->peer_is_local = !result && is_local(&own, &client);
	if (final && tcp->peer_is_local && port_is_free(&client, length))
		result = -ECONNREFUSED;
	if (!result)
		result = open_sdp(tcp, host_of(&own), &own);
	own.v4.sin_port = 0;
	if (!result && !tcp->peer_is_local)
		result = tcp->sdp->ops->bind(tcp->sdp, &own.any, length);
	if (!result)
		result = tcp->sdp->ops->connect(tcp->sdp, &client.any, length);
	if (result && result != -EINPROGRESS) {
		anyv_tcp_give_up(tcp);
		return;
	}
	tcp->phase = ANYV_TCP_DIALLING;
	tcp->next_dial = anyv_now() + (ANYV_MS << 3 * (tcp->dials - 1));
	if (tcp->peer_is_local)
		tcp->patience_ends = anyv_now() + LOCAL_DIAL_PATIENCE;
	anyv_tcp_start_alarm(tcp, OFFER_TIME);
	anyv_sockets_kick();
}

/* One that the server has not written to waits for the client's first byte. */
static bool may_dial(const struct anyv_tcp *tcp)
{
	return tcp->phase == ANYV_TCP_ACCEPTED && anyv_load(&tcp->counts->holders) == 1 &&
	       (has_heard_from_peer(tcp) || (tcp->has_spoken && anyv_now() >= tcp->next_dial));
}

/* Takes a dial only from the host that the kernel's connection goes to. */
static bool take_dial(struct anyv_tcp *tcp)
{
	struct anyv_socket *child;

	while (!tcp->sdp->ops->accept(tcp->sdp, &child)) {
		union {
			struct sockaddr_storage storage;
			union anyv_sockaddr address;
		} own = { 0 }, peer = { 0 };
		struct in6_addr host;

		child->ops->name(child, false, &own.storage);
		child->ops->name(child, true, &peer.storage);
		host = host_of(&peer.address);
		if (IN6_ARE_ADDR_EQUAL(&host, &tcp->server) ||
		    (tcp->peer_is_local && is_local(&own.address, &peer.address))) {
			take_sdp(tcp, child);
			return true;
		}
		child->ops->close(child);
	}
	return false;
}

void anyv_tcp_use(struct anyv_tcp *tcp)
{
	anyv_tcp_watch_kernel(tcp);
	if (tcp->phase == ANYV_TCP_FRESH) {
		anyv_tcp_give_up(tcp);
		return;
	}
	if (tcp->phase == ANYV_TCP_OFFERING && !tcp->alarm.node.linked && !tcp->overdue &&
	    anyv_load(&tcp->counts->written) + anyv_load(&tcp->counts->consumed))
		anyv_tcp_start_alarm(tcp, OFFER_TIME);
	if (tcp->phase != ANYV_TCP_PLAIN)
		anyv_tcp_advance(tcp);
}

void anyv_tcp_dial_if_due(struct anyv_tcp *tcp)
{
	if (may_dial(tcp))
		dial(tcp);
}

bool anyv_tcp_has_met(struct anyv_tcp *tcp)
{
	unsigned events;

	if (tcp->phase == ANYV_TCP_OFFERING && take_dial(tcp)) {
		if (tcp->peer_is_local)
			tcp->patience_ends = anyv_now() + LOCAL_DIAL_PATIENCE;
		return true;
	}
	if (tcp->phase != ANYV_TCP_DIALLING)
		return false;
	events = anyv_socket_events(tcp->sdp);
	if (!(events & (POLLERR | POLLHUP)))
		return events & POLLOUT;
	tcp->overdue = tcp->dials >= MOST_DIALS || tcp->sdp->error != ECONNREFUSED;
	tcp->phase = ANYV_TCP_ACCEPTED;
	anyv_tcp_drop_sdp(tcp);
	anyv_socket_changed(&tcp->socket, 0);
	return false;
}
