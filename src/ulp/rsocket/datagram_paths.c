#include "base/timer.h"
#include "observe/log.h"
#include "ulp/rsocket/address.h"
#include "ulp/rsocket/counters.h"
#include "ulp/rsocket/datagram.h"

#include <endian.h>
#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MOST_PEERS = 4096, RESOLVE_MS = 2000 };

int anyv_rs_udp_socket(int family)
{
	int fd = (int)syscall(SYS_socket, family, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

	return fd < 0 ? -errno : fd;
}

bool anyv_rs_hears(const struct anyv_rs_datagrams *socket, const union anyv_sockaddr *source)
{
	if (source->any.sa_family == AF_INET6 && socket->socket.family == AF_INET)
		return false;
	return !socket->connected.any.sa_family ||
	       !anyv_rs_address_compare(&socket->connected, source);
}

void anyv_rs_repost(struct anyv_buffer *buffer)
{
	struct anyv_rs_endpoint *endpoint = buffer->owner;

	if (endpoint->queue)
		(void)anyv_buffer_receive(&endpoint->receives, buffer, endpoint->queue);
}

static void take_datagram(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_buffer *buffer = anyv_buffer_of(request);
	struct anyv_rs_endpoint *endpoint = buffer->owner;
	struct anyv_rs_header header;
	const char *broken;

	if (wc->status != IBV_WC_SUCCESS || endpoint->owner->closed)
		return;
	buffer->offset = sizeof(struct ibv_grh);
	buffer->length = ANYV_MAX(wc->byte_len, buffer->offset) - buffer->offset;
	broken = buffer->length > ANYV_RS_PACKET_SIZE
			 ? "it is longer than 2048 bytes"
			 : anyv_rs_ud_parse(buffer->data + buffer->offset, buffer->length, &header);
	if (broken) {
		anyv_explain_cause(broken, "rsocket: dropping a UD datagram: %s", broken);
		anyv_rs_count(ANYV_SOCK_VIOLATIONS, 1);
	}
	if (broken || !anyv_rs_hears(endpoint->owner, &header.source)) {
		anyv_rs_repost(buffer);
		return;
	}
	anyv_list_append(&endpoint->owner->arrived, &buffer->node);
	anyv_socket_changed(&endpoint->owner->socket, POLLIN);
}

static void finish_send(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_buffer *buffer = anyv_buffer_of(request);
	struct anyv_rs_peer *peer = buffer->owner;
	struct anyv_rs_endpoint *endpoint = peer->endpoint;

	(void)wc;
	peer->sending--;
	anyv_buffer_give(&endpoint->sends, buffer);
	if (endpoint->sends.available == 1 && !endpoint->owner->closed)
		anyv_socket_changed(&endpoint->owner->socket, POLLOUT);
}

int anyv_rs_send_ud(struct anyv_rs_peer *peer, struct anyv_io *io)
{
	struct anyv_rs_endpoint *endpoint = peer->endpoint;
	struct anyv_buffer *buffer = anyv_buffer_take(&endpoint->sends);
	struct ibv_sge payload = { .lkey = endpoint->sends.region->lkey };
	struct ibv_send_wr send = { .sg_list = &payload,
				    .num_sge = 1,
				    .opcode = IBV_WR_SEND,
				    .wr.ud = { peer->ah, peer->qpn, RDMA_UDP_QKEY } };

	if (!buffer)
		return -EAGAIN;
	payload.addr = (uintptr_t)buffer->data;
	payload.length = anyv_rs_ud_encode(&endpoint->address, buffer->data);
	payload.length += (uint32_t)anyv_io_take(io, buffer->data + payload.length, io->left);
	send.wr_id = (uintptr_t)&buffer->request;
	send.send_flags = (payload.length <= endpoint->inline_size ? IBV_SEND_INLINE : 0) |
			  (endpoint->sends.available ? 0 : IBV_SEND_SIGNALED);
	buffer->owner = peer;
	peer->sending++;
	anyv_rs_count(ANYV_RS_UD_SENT, 1);
	return anyv_queue_send(endpoint->queue, &send);
}

static struct anyv_rs_endpoint *endpoint_of(struct anyv_node *node)
{
	return ANYV_CONTAINER(node, struct anyv_rs_endpoint, node);
}

bool anyv_rs_can_send_ud(const struct anyv_rs_datagrams *socket)
{
	anyv_list_for_each (node, &socket->endpoints)
		if (!endpoint_of(node)->sends.available)
			return false;
	return true;
}

static void ignore_event(struct anyv_id_handler *handler, const struct rdma_cm_event *event)
{
	(void)handler;
	(void)event;
}

static void close_endpoint(struct anyv_rs_endpoint *endpoint)
{
	struct anyv_queue *queue = endpoint->queue;

	endpoint->queue = NULL;
	if (queue)
		anyv_queue_close(queue, NULL);
	anyv_buffers_close(&endpoint->sends);
	anyv_buffers_close(&endpoint->receives);
	if (endpoint->id)
		rdma_destroy_id(endpoint->id);
	free(endpoint);
}

static int make_queue(struct anyv_rs_endpoint *endpoint)
{
	const struct anyv_rs_sizes *sizes = &endpoint->owner->sizes;
	struct ibv_qp_init_attr attr = {
		.cap = { ANYV_MIN(sizes->send_queue, sizes->send_buffer / ANYV_RS_PACKET_SIZE),
			 ANYV_MIN(sizes->receive_queue,
				  sizes->receive_buffer / ANYV_RS_PACKET_SIZE),
			 1, 1, sizes->inline_size },
		.qp_type = IBV_QPT_UD,
	};
	const struct anyv_reactor_device *device;
	struct ibv_port_attr port;
	int error = anyv_reactor_device_for(anyv_sockets_reactor(), endpoint->id->verbs, &device);

	if (!error)
		error = -ibv_query_port(endpoint->id->verbs, endpoint->id->port_num, &port);
	if (error)
		return error;
	endpoint->pd = device->pd;
	endpoint->mtu = 128U << port.active_mtu;
	endpoint->inline_size = sizes->inline_size;
	error = anyv_buffers_open(&endpoint->sends, device->pd, attr.cap.max_send_wr,
				  ANYV_RS_PACKET_SIZE, 0, endpoint, finish_send);
	/* Room for any packet, since one that does not fit would fail the QP. */
	if (!error)
		error = anyv_buffers_open(&endpoint->receives, device->pd, attr.cap.max_recv_wr,
					  sizeof(struct ibv_grh) + (128U << IBV_MTU_4096), 0,
					  endpoint, take_datagram);
	if (!error)
		error = anyv_queue_create(device->engine, device->pd, endpoint->id, &attr, 0,
					  &endpoint->queue);
	return error ? error : anyv_buffers_receive_all(&endpoint->receives, endpoint->queue);
}

static int find_endpoint(struct anyv_rs_datagrams *socket, union anyv_sockaddr address,
			 struct anyv_rs_endpoint **found)
{
	struct anyv_rs_endpoint *endpoint;
	int error;

	anyv_list_for_each (node, &socket->endpoints) {
		*found = endpoint_of(node);
		if (!anyv_rs_address_compare(&(*found)->address, &address))
			return 0;
	}
	endpoint = calloc(1, sizeof(*endpoint));
	if (!endpoint)
		return -ENOMEM;
	endpoint->owner = socket;
	endpoint->address = address;
	endpoint->handler.event = ignore_event;
	*anyv_rs_port(&address) = 0; /* the id only leads to the device */
	error = anyv_reactor_create_id(anyv_sockets_reactor(), &endpoint->handler, RDMA_PS_UDP,
				       &endpoint->id);
	if (!error && rdma_bind_addr(endpoint->id, &address.any))
		error = -errno;
	if (!error)
		error = endpoint->id->verbs ? make_queue(endpoint) : -ENODEV;
	if (error) {
		close_endpoint(endpoint);
		return error;
	}
	anyv_list_append(&socket->endpoints, &endpoint->node);
	*found = endpoint;
	return 0;
}

static int local_name(int fd, union anyv_sockaddr *address)
{
	union anyv_sockaddr name = { .v6 = { 0 } };
	socklen_t length = sizeof(name);

	if (getsockname(fd, &name.any, &length))
		return -errno;
	return anyv_sockaddr_import(address, name.any.sa_family, &name.any, length);
}

/* The address that the kernel gives our datagrams to `destination`. */
static int find_source(const struct anyv_rs_datagrams *socket,
		       const union anyv_sockaddr *destination, union anyv_sockaddr *source)
{
	int probe, error = local_name(socket->udp.fd, source);
	in_port_t port;

	if (error || !anyv_rs_address_is_any(source))
		return error;
	port = *anyv_rs_port(source);
	probe = anyv_rs_udp_socket(destination->any.sa_family);
	if (probe < 0)
		return probe;
	error = connect(probe, &destination->any, anyv_sockaddr_size(destination->any.sa_family))
			? -errno
			: local_name(probe, source);
	close(probe);
	*anyv_rs_port(source) = port;
	return error;
}

/* The index of the GID, and of its RoCEv2 entry if it has several; or -1. */
static int gid_index(const struct rdma_cm_id *id, const union ibv_gid *gid)
{
	struct ibv_port_attr port;
	struct ibv_gid_entry entry;
	int found = -1;

	if (ibv_query_port(id->verbs, id->port_num, &port))
		return -1;
	for (int i = 0; i < port.gid_tbl_len; i++) {
		if (ibv_query_gid_ex(id->verbs, id->port_num, (uint32_t)i, &entry, 0) ||
		    memcmp(entry.gid.raw, gid->raw, sizeof(gid->raw)) != 0)
			continue;
		found = i;
		if (entry.gid_type != IBV_GID_TYPE_ROCE_V1)
			break;
	}
	return found;
}

static struct ibv_ah *make_ah(struct ibv_pd *pd, const struct rdma_cm_id *id)
{
	const struct ibv_sa_path_rec *path = id->route.path_rec;
	int index = id->route.num_paths ? gid_index(id, &path->sgid) : -1;

	if (index < 0 || id->verbs != pd->context)
		return NULL;
	return ibv_create_ah(
		pd, &(struct ibv_ah_attr){ .grh = { .dgid = path->dgid,
						    .flow_label = be32toh(path->flow_label),
						    .sgid_index = (uint8_t)index,
						    .hop_limit = path->hop_limit,
						    .traffic_class = path->traffic_class },
					   .dlid = be16toh(path->dlid),
					   .sl = path->sl,
					   .static_rate = path->rate,
					   .is_global = !path->dlid || path->hop_limit > 1,
					   .port_num = id->port_num });
}

/* Without an AH, the peer stays on UDP. */
static void stop_resolving(struct anyv_rs_peer *peer)
{
	if (peer->resolver)
		rdma_destroy_id(peer->resolver);
	peer->resolver = NULL;
	peer->unroutable = !peer->ah;
}

static void resolve(struct anyv_id_handler *handler, const struct rdma_cm_event *event)
{
	struct anyv_rs_peer *peer = ANYV_CONTAINER(handler, struct anyv_rs_peer, handler);

	if (event->event == RDMA_CM_EVENT_ADDR_RESOLVED &&
	    !rdma_resolve_route(peer->resolver, RESOLVE_MS))
		return;
	if (event->event == RDMA_CM_EVENT_ROUTE_RESOLVED)
		peer->ah = make_ah(peer->endpoint->pd, peer->resolver);
	stop_resolving(peer);
}

void anyv_rs_introduce(struct anyv_rs_peer *peer, uint32_t qpn)
{
	union anyv_sockaddr source = peer->endpoint->address;

	peer->qpn = qpn;
	peer->last_contact = anyv_now();
	if (peer->ah || peer->resolver || peer->unroutable)
		return;
	*anyv_rs_port(&source) = 0;
	peer->handler.event = resolve;
	if (anyv_reactor_create_id(anyv_sockets_reactor(), &peer->handler, RDMA_PS_UDP,
				   &peer->resolver) ||
	    rdma_resolve_addr(peer->resolver, &source.any, &peer->address.any, RESOLVE_MS))
		stop_resolving(peer);
}

static int compare_peers(const void *a, const void *b)
{
	return anyv_rs_address_compare(a, b);
}

static struct anyv_rs_peer *peer_of(struct anyv_node *node)
{
	return ANYV_CONTAINER(node, struct anyv_rs_peer, node);
}

static void forget(struct anyv_rs_datagrams *socket, struct anyv_rs_peer *peer)
{
	stop_resolving(peer);
	if (peer->ah)
		ibv_destroy_ah(peer->ah);
	tdelete(peer, &socket->peer_tree, compare_peers);
	anyv_list_remove(&socket->peers, &peer->node);
	socket->peer_count--;
	free(peer);
}

static void forget_oldest(struct anyv_rs_datagrams *socket)
{
	anyv_list_for_each (node, &socket->peers) {
		if (!peer_of(node)->sending) {
			forget(socket, peer_of(node));
			return;
		}
	}
}

static int add_peer(struct anyv_rs_datagrams *socket, const union anyv_sockaddr *address,
		    struct anyv_rs_peer **added)
{
	struct anyv_rs_endpoint *endpoint = NULL;
	union anyv_sockaddr source = { .v6 = { 0 } };
	struct anyv_rs_peer *peer;
	int error = find_source(socket, address, &source);

	if (!error)
		error = find_endpoint(socket, source, &endpoint);
	if (error)
		return error;
	if (socket->peer_count >= MOST_PEERS)
		forget_oldest(socket);
	peer = malloc(sizeof(*peer));
	if (!peer)
		return -ENOMEM;
	*peer = (struct anyv_rs_peer){ .address = *address, .endpoint = endpoint };
	if (!tsearch(peer, &socket->peer_tree, compare_peers)) {
		free(peer);
		return -ENOMEM;
	}
	anyv_list_append(&socket->peers, &peer->node);
	socket->peer_count++;
	*added = peer;
	return 0;
}

int anyv_rs_find_peer(struct anyv_rs_datagrams *socket, const union anyv_sockaddr *address,
		      struct anyv_rs_peer **peer)
{
	struct anyv_rs_peer **known = tfind(address, &socket->peer_tree, compare_peers);

	if (!known)
		return add_peer(socket, address, peer);
	*peer = *known;
	anyv_list_remove(&socket->peers, &(*peer)->node);
	anyv_list_append(&socket->peers, &(*peer)->node);
	return 0;
}

void anyv_rs_close_paths(struct anyv_rs_datagrams *socket)
{
	while (socket->endpoints.first)
		close_endpoint(endpoint_of(anyv_list_pop(&socket->endpoints)));
	while (socket->peers.first)
		forget(socket, peer_of(socket->peers.first));
}
