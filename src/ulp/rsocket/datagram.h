/* A SOCK_DGRAM rsocket. A kernel UDP socket owns the address and carries the first datagrams to
 * each peer, whose headers tell the QP numbers. The rest go between UD QPs.
 * datagram.c has the calls, and datagram_paths.c the QPs and peers. Hold the first shard's lock. */
#pragma once

#include "ulp/reactor/buffers.h"
#include "ulp/rsocket/options.h"
#include "ulp/rsocket/wire.h"
#include "ulp/socket/socket.h"

struct anyv_rs_datagrams {
	struct anyv_socket socket;
	struct anyv_source udp;
	struct anyv_rs_sizes sizes;
	struct anyv_list endpoints;
	/* Of anyv_buffer, each with a UD header at `offset`. One from the UDP socket has no owner.
	 */
	struct anyv_list arrived;
	uint32_t arrived_by_udp;
	union anyv_sockaddr connected; /* AF_UNSPEC if it is not */
	bool serving, closed, read_shut, write_shut;
	bool has_just_answered; /* so an ICMP error is for no datagram of the program's */

	void *peer_tree;
	struct anyv_list peers; /* the one that was used last is last */
	uint32_t peer_count;
};

/* The socket's QP for one local address. */
struct anyv_rs_endpoint {
	struct anyv_rs_datagrams *owner;
	union anyv_sockaddr address;
	struct rdma_cm_id *id;
	struct anyv_id_handler handler;
	struct ibv_pd *pd;
	struct anyv_queue *queue;
	struct anyv_buffers sends, receives;
	uint32_t mtu, inline_size;
	struct anyv_node node;
};

struct anyv_rs_peer {
	union anyv_sockaddr address; /* first: the tree's key */
	struct anyv_rs_endpoint *endpoint;
	uint32_t qpn; /* 0 while it has to be asked for */
	struct ibv_ah *ah;
	uint32_t sending; /* requests that use `ah` */
	uint64_t last_contact, last_told;
	struct rdma_cm_id *resolver;
	struct anyv_id_handler handler;
	bool unroutable;
	struct anyv_node node;
};

/* Makes the peer, and the endpoint that leads to it, if need be. The UDP socket is bound. */
int anyv_rs_find_peer(struct anyv_rs_datagrams *socket, const union anyv_sockaddr *address,
		      struct anyv_rs_peer **peer);
/* Notes its QP, and starts to look for the route. */
void anyv_rs_introduce(struct anyv_rs_peer *peer, uint32_t qpn);

/* Sends all of `io` to a peer whose QP and route are known. 0 or -errno. */
int anyv_rs_send_ud(struct anyv_rs_peer *peer, struct anyv_io *io);
bool anyv_rs_can_send_ud(const struct anyv_rs_datagrams *socket);
/* Takes back a buffer of `arrived` that has an owner. */
void anyv_rs_repost(struct anyv_buffer *buffer);

/* Whether a connected socket takes datagrams from there. */
bool anyv_rs_hears(const struct anyv_rs_datagrams *socket, const union anyv_sockaddr *source);
void anyv_rs_close_paths(struct anyv_rs_datagrams *socket);

/* A kernel socket: socket() would give an rsocket under librspreload. Returns it, or -errno. */
int anyv_rs_udp_socket(int family);
