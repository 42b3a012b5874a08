/* The Sockets Direct Protocol (InfiniBand annex A4): a non-blocking byte stream on a reactor, with
 * the results and errors of a Linux TCP socket. Failures are -errno.
 * Threads: the reactor's. Send and receive are not for the reactor's callbacks. */
#pragma once

#include "ulp/reactor/connection.h"

#include <sys/uio.h>

#define ANYV_SDP_TAG_SIZE 16

struct anyv_sdp;

/* Zero is the default of each. */
struct anyv_sdp_options {
	bool no_delay;	    /* turns Nagle's rule off */
	bool urgent_inline; /* SO_OOBINLINE */
	/* Silence after which the peer is probed. 0: never. */
	uint32_t keepalive_ms;
	/* How long a closed stream waits for its peer to close too. 60 s. */
	uint32_t close_timeout_ms;
	/* Bytes that may wait for credits. 4 MiB. */
	uint32_t send_buffer;
	/* Unread bytes up to which the peer always gets credits. 128 KiB. */
	uint32_t receive_buffer;
	/* The shortest write that anyv_sdp_lend() takes. 256 KiB. */
	uint32_t zero_copy_threshold;
};

struct anyv_sdp_owner {
	/* Something happened that may wake a waiter. `events` are the poll bits that it concerns,
	 * also if they were set already, as an edge-triggered epoll needs. It may run inside any
	 * call on any stream, so it may only look: anyv_sdp_events() and anyv_sdp_status(). */
	void (*changed)(struct anyv_sdp_owner *owner, unsigned events);
};

/* `source` and `tag` may be NULL. The tag travels in the Hello's reserved bytes. A failure to
 * connect comes later, as POLLERR. What is sent meanwhile waits. */
int anyv_sdp_dial(struct anyv_reactor *reactor, const struct sockaddr *source,
		  const struct sockaddr *destination, const uint8_t tag[ANYV_SDP_TAG_SIZE],
		  struct anyv_sdp_owner *owner, struct anyv_sdp **stream);

/* A valid Hello. It lasts for the listener's callback. */
struct anyv_sdp_request {
	const struct sockaddr *local, *peer;
	uint8_t tag[ANYV_SDP_TAG_SIZE]; /* zeros if there is none */
};

/* Zero it and set `request`, which rejects unless it calls anyv_sdp_accept(). While it is open,
 * rdma_get_local_addr(listener->cm.id) is its address. anyv_listener_close(&listener->cm) ends it.
 */
struct anyv_sdp_listener {
	void (*request)(struct anyv_sdp_listener *listener, struct anyv_sdp_request *request);
	struct anyv_listener cm;
};

int anyv_sdp_listen(struct anyv_sdp_listener *listener, struct anyv_reactor *reactor,
		    const struct sockaddr *address);
/* The stream can be used at once. */
int anyv_sdp_accept(struct anyv_sdp_request *request, struct anyv_sdp_owner *owner,
		    struct anyv_sdp **stream);

void anyv_sdp_set_owner(struct anyv_sdp *stream, struct anyv_sdp_owner *owner);
void anyv_sdp_configure(struct anyv_sdp *stream, const struct anyv_sdp_options *options);

/* Flags: MSG_OOB. Returns how many bytes it took, or -EAGAIN, -EPIPE or the pending error. */
ssize_t anyv_sdp_send(struct anyv_sdp *stream, const struct iovec *parts, size_t count, int flags);

/* Flags: MSG_PEEK, MSG_OOB, MSG_TRUNC (discards). Returns 0 at the end of the stream. */
ssize_t anyv_sdp_receive(struct anyv_sdp *stream, const struct iovec *parts, size_t count,
			 int flags);

/* Zero copy, for a blocking write. If it returns true, the peer reads `data` in place: leave it
 * alone, and call anyv_sdp_repaid() at each POLLOUT until that gives the number of bytes sent and
 * not -EAGAIN. Send the rest as usual. Until then POLLOUT is off and other sends get -EAGAIN.
 * A peer whose program is not reading ends the loan within milliseconds. */
bool anyv_sdp_lend(struct anyv_sdp *stream, const void *data, size_t length);
ssize_t anyv_sdp_repaid(struct anyv_sdp *stream);
/* Asks for an early end, after a signal or a time-out. The wait for it goes on. */
void anyv_sdp_recall(struct anyv_sdp *stream);

/* POLLIN, POLLPRI, POLLOUT, POLLRDHUP, POLLHUP and POLLERR. */
unsigned anyv_sdp_events(const struct anyv_sdp *stream);

struct anyv_sdp_status {
	int state;		 /* TCP_SYN_SENT and so on; TCP_CLOSE once the QP has gone */
	size_t readable;	 /* FIONREAD */
	size_t unsent;		 /* waiting for credits */
	uint64_t sent, received; /* bytes taken from the program, and that have arrived */
	bool at_mark;		 /* SIOCATMARK */
	bool peer_finished;	 /* its DisConn has arrived, so nothing that it sent was lost */
	/* Our DisConn, and so all before it, has reached the peer or never will. */
	bool flushed;
};

struct anyv_sdp_status anyv_sdp_status(const struct anyv_sdp *stream);

/* SO_ERROR: a positive errno or 0, which is cleared. */
int anyv_sdp_take_error(struct anyv_sdp *stream);

/* AF_UNSPEC until it is known. */
const struct sockaddr *anyv_sdp_local(const struct anyv_sdp *stream);
const struct sockaddr *anyv_sdp_peer(const struct anyv_sdp *stream);

/* SHUT_RD, SHUT_WR or SHUT_RDWR. */
int anyv_sdp_shutdown(struct anyv_sdp *stream, int how);

/* Resets the connection, and drops what is unsent. */
void anyv_sdp_abort(struct anyv_sdp *stream);

/* What close(2) does: a reset if data is unread or comes later, or else an orderly end. The stream
 * stays yours, so that you can wait for `flushed`. */
void anyv_sdp_close(struct anyv_sdp *stream);

/* Closes it if need be. The owner hears no more, and the stream frees itself when it has ended. */
void anyv_sdp_release(struct anyv_sdp *stream);
