/* A TCP connection whose bytes move to SDP when the peer is ours too.
 *
 * The kernel's connection stays, and nothing is ever added to it. It gives names, options, errors
 * and the end of the stream. Each direction is up to three stretches:
 *
 *	the kernel's first N bytes | all of the SDP stream | the rest of the kernel's bytes
 *
 * The side that connected listens for SDP on its own address and port, and the other dials that.
 * Each then sends READY; and once it has the peer's READY, its N and all further data. A recall
 * ends both SDP streams, and what is unread waits in a file that other processes can share. */
#pragma once

#include "preload/sockets/greeting.h"
#include "preload/sockets/unread.h"
#include "ulp/socket/layer.h"

#include <netinet/in.h>

enum anyv_tcp_phase {
	ANYV_TCP_FRESH,	   /* not connected */
	ANYV_TCP_OFFERING, /* `sdp` listens */
	ANYV_TCP_ACCEPTED, /* it dials when it is used */
	ANYV_TCP_DIALLING,
	ANYV_TCP_JOINED, /* it has sent READY */
	ANYV_TCP_PLAIN,	 /* for good */
};

/* In shared memory if a fork came before the first dial. */
struct anyv_tcp_counts {
	_Atomic uint64_t written, consumed; /* through the kernel */
	atomic_uint holders;		    /* processes */
};

struct anyv_tcp {
	struct anyv_socket socket;
	enum anyv_tcp_phase phase;
	struct anyv_socket *sdp;
	struct anyv_tcp_counts *counts, own_counts;
	struct anyv_unread unread;

	struct anyv_greeting greeting; /* the peer's, with its N */
	size_t drained;		       /* from SDP, since a recall */
	bool writes_moved, sdp_write_ended, sdp_read_ended;
	bool read_shut, write_shut, wants_room, has_spoken;
	bool recalling; /* it waits for the peer to answer its recall */
	bool broken;	/* SDP has failed; the kernel is yet to say whether the peer lives */
	bool closed, lingers, shared, peer_is_local, hung_up, probing, overdue;
	int kernel_error;	/* one that came before the bytes that precede it */
	struct in6_addr server; /* the host that may dial */
	unsigned dials;
	uint64_t next_dial, patience_ends;

	struct anyv_observer observer;
	struct anyv_source source;
	struct anyv_task task;
	struct anyv_alarm alarm;
};

static inline struct anyv_tcp *anyv_tcp_of(struct anyv_socket *socket)
{
	return ANYV_CONTAINER(socket, struct anyv_tcp, socket);
}

extern const struct anyv_socket_ops anyv_tcp_ops;

/* NULL unless it is one. */
static inline struct anyv_tcp *anyv_as_tcp(struct anyv_socket *socket)
{
	return socket && socket->ops == &anyv_tcp_ops ? anyv_tcp_of(socket) : NULL;
}

static inline bool anyv_tcp_knows_offset(const struct anyv_tcp *tcp)
{
	return !anyv_greeting_lacks(&tcp->greeting);
}

/* Whether bytes may still come over SDP. */
static inline bool anyv_tcp_expects_sdp(const struct anyv_tcp *tcp)
{
	return tcp->phase == ANYV_TCP_JOINED && !tcp->sdp_read_ended;
}

/* How many of the kernel's bytes come before the next byte of SDP. */
static inline uint64_t anyv_tcp_prefix(const struct anyv_tcp *tcp)
{
	uint64_t consumed = anyv_load(&tcp->counts->consumed), offset;

	if (!anyv_tcp_expects_sdp(tcp) || !anyv_tcp_knows_offset(tcp))
		return UINT64_MAX;
	offset = anyv_greeting_offset(&tcp->greeting);
	return offset > consumed ? offset - consumed : 0;
}

/* tcp.c: the program's calls. These take the lock themselves. */

/* Each leaves the descriptor to the kernel if anything fails. `unread` is a file or -1. */
void anyv_tcp_adopt(int fd, enum anyv_tcp_phase phase, int unread);
void anyv_tcp_connected(int fd, const struct sockaddr *address, socklen_t length);
bool anyv_tcp_is(int fd);

/* tcp_dial.c: finding the peer. With the lock. */

void anyv_tcp_offer(struct anyv_tcp *tcp, const struct sockaddr *peer, socklen_t length);
/* Before each use of a connection that is not on SDP both ways. */
void anyv_tcp_use(struct anyv_tcp *tcp);
void anyv_tcp_dial_if_due(struct anyv_tcp *tcp);
/* True when `sdp` has just become a connected stream. */
bool anyv_tcp_has_met(struct anyv_tcp *tcp);

/* tcp_move.c: to SDP and back. With the lock. */

void anyv_tcp_prepare(struct anyv_tcp *tcp);
void anyv_tcp_watch_kernel(struct anyv_tcp *tcp);
void anyv_tcp_drop_sdp(struct anyv_tcp *tcp);
void anyv_tcp_set_sdp_option(struct anyv_tcp *tcp, int level, int name, int value);
/* When it rings, the connection is `overdue`. */
void anyv_tcp_start_alarm(struct anyv_tcp *tcp, uint64_t delay);
/* Unless a call holds it, this may free it. */
void anyv_tcp_advance(struct anyv_tcp *tcp);
/* Leaves it to the kernel, if it is plain and nothing of ours is left to report. */
void anyv_tcp_settle(struct anyv_tcp *tcp);
void anyv_tcp_give_up(struct anyv_tcp *tcp);
void anyv_tcp_close(struct anyv_socket *socket);
/* Starts a return to the kernel; anyv_tcp_await_recalls() completes all that have started. */
void anyv_tcp_recall(struct anyv_tcp *tcp);
void anyv_tcp_await_recalls(void);

int anyv_tcp_kernel_readable(const struct anyv_tcp *tcp);
/* Never blocks. Takes up to `most` of the kernel's bytes. */
ssize_t anyv_tcp_kernel_receive(struct anyv_tcp *tcp, struct anyv_io *io, uint64_t most);
/* Runs one of `sdp`'s operations without blocking. */
ssize_t anyv_tcp_sdp_transfer(struct anyv_tcp *tcp, struct anyv_io *io, bool sends);
