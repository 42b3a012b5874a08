/* A SOCK_STREAM socket on one RC connection, with the results and errors of Linux's TCP: its port,
 * life cycle, timers and options. SDP and rsocket add only what their messages mean.
 * As in Linux, `socket` is the program's side and `sock` the protocol's. */
#pragma once

#include "base/sockaddr.h"
#include "ulp/reactor/connection.h"
#include "ulp/socket/socket.h"

#include <netinet/tcp.h>

enum anyv_sock_option {
	ANYV_SOCK_KEEPALIVE,
	ANYV_SOCK_KEEPALIVE_SECONDS,
	ANYV_SOCK_CLOSE_SECONDS,
	ANYV_SOCK_URGENT_INLINE,
	ANYV_SOCK_RECEIVE_BUFFER,
	ANYV_SOCK_REUSE_ADDRESS,
	ANYV_SOCK_ONLY_IPV6,
	ANYV_SOCK_TOS,
	ANYV_SOCK_FIRST_HINT, /* the rest are only remembered */
	ANYV_SOCK_OPTIONS = ANYV_SOCK_FIRST_HINT + 7,
};

/* A protocol's meters start with these. */
enum anyv_sock_meter { ANYV_SOCK_CONNECTIONS, ANYV_SOCK_VIOLATIONS, ANYV_SOCK_METERS };

enum anyv_sock_state {
	ANYV_SOCK_IDLE, /* new, bound, or after a failed connect */
	ANYV_SOCK_LISTENING,
	ANYV_SOCK_OPENING,
	ANYV_SOCK_OPEN,
	ANYV_SOCK_ENDED, /* what has arrived can still be read */
};

/* It is the first member of the protocol's socket. */
struct anyv_sock {
	struct anyv_socket socket;
	const struct anyv_sock_protocol *protocol;
	int options[ANYV_SOCK_OPTIONS];
	union anyv_sockaddr bound, local, peer; /* never mapped */

	struct rdma_cm_id *port; /* of a socket that is bound or listens */
	struct anyv_id_handler port_handler;
	/* A listener's connections may be in other shards, so these change only with every lock. */
	struct anyv_list opening, ready;
	unsigned children, backlog, last_child_shard;
	bool has_had_child;
	struct anyv_sock *listener; /* until it is accepted */
	struct anyv_node node;

	/* The rest is zeroed for each attempt to connect. */
	enum anyv_sock_state state;
	bool read_shut, write_shut;
	/* To finish is to end one direction in order, as TCP's FIN does. */
	bool finish_sent, finish_delivered, finished_first, peer_finished;
	bool peer_closed; /* it has said that it reads no more */
	bool broken;	  /* reset by either end */
	bool is_offered;  /* to accept() */
	bool released, lingers;
	struct anyv_conn conn;
	struct anyv_task service, offer;
	struct anyv_alarm deadline;

	/* delivery.c's */
	enum { ANYV_SOCK_UNKNOWN, ANYV_SOCK_NEAR, ANYV_SOCK_FAR } distance;
	unsigned burst; /* packets posted since all were delivered */
	uint64_t answered_at;
	bool is_probed, awaits_room, room_is_counted, is_reaping;
	struct anyv_request sounding, room;
};

/* All are called with the socket's lock. Only those that say so may be NULL. */
struct anyv_sock_protocol {
	const char *name;
	size_t size; /* of its socket */
	struct anyv_socket_meters *meters;
	enum rdma_port_space (*port_space)(struct anyv_sock *sock);

	/* Before each connection: resets its own state and sets conn.cap. With a `listener`, it
	 * first takes that one's options. */
	void (*begin)(struct anyv_sock *sock, struct anyv_sock *listener);
	/* Takes the peer's private data. Returns NULL, or the rule that it breaks. */
	const char *(*greet)(struct anyv_sock *sock, const uint8_t *bytes, size_t length);
	int (*prepare)(struct anyv_sock *sock, struct rdma_conn_param *param);
	/* Posts what is due while the socket is live, such as the finish after `write_shut`. */
	void (*serve)(struct anyv_sock *sock);
	/* Whether it has posted a reset, and will close the connection afterwards. May be NULL. */
	bool (*abort)(struct anyv_sock *sock);
	/* The program has let go of an open socket. */
	void (*release)(struct anyv_sock *sock);
	/* The QP is gone. The second follows when nothing more will be read. */
	void (*closed)(struct anyv_sock *sock);
	void (*discard)(struct anyv_sock *sock);

	/* As the socket's operations, but for ends and errors: they give -EAGAIN, or no events. A
	 * send comes only while the socket is live. */
	ssize_t (*send)(struct anyv_sock *sock, struct anyv_io *io);
	ssize_t (*receive)(struct anyv_sock *sock, struct anyv_io *io);
	unsigned (*poll)(struct anyv_sock *sock);
	/* May be NULL. */
	int (*ioctl)(struct anyv_sock *sock, unsigned long request, int *value);
	/* Both are asked first, and give -ENOPROTOOPT for an option that is not their own. */
	int (*set_option)(struct anyv_sock *sock, int level, int name, const void *value,
			  socklen_t length);
	int (*get_option)(struct anyv_sock *sock, int level, int name, void *value,
			  socklen_t *length);
	/* Fills in the segment size at least. */
	void (*describe)(struct anyv_sock *sock, struct tcp_info *info);
};

static inline struct anyv_sock *anyv_sock_of(struct anyv_socket *socket)
{
	return ANYV_CONTAINER(socket, struct anyv_sock, socket);
}

/* Whether work may be posted. */
static inline bool anyv_sock_is_live(const struct anyv_sock *sock)
{
	return sock->state == ANYV_SOCK_OPEN && !sock->broken &&
	       sock->conn.state != ANYV_CONN_CLOSING;
}

static inline anyv_meter *anyv_sock_meter(const struct anyv_sock *sock, unsigned meter)
{
	return &sock->protocol->meters->shards[sock->socket.shard].values[meter];
}

static inline void anyv_sock_count(const struct anyv_sock *sock, unsigned meter, uint64_t amount)
{
	anyv_meter_add(anyv_sock_meter(sock, meter), amount);
}

/* calls.c */

extern const struct anyv_socket_ops anyv_sock_ops;

/* For a protocol's maker. `number` is the third argument of socket(). */
int anyv_sock_make(const struct anyv_sock_protocol *protocol, int family, int number,
		   struct anyv_socket **socket);
/* 0 if it takes bytes now. Otherwise why not, which may be -EAGAIN. */
int anyv_sock_send_error(struct anyv_sock *sock);

/* delivery.c. A protocol asks before each message how many of the program's bytes it may hold.
 * It posts that signalled, and tells of the posting and of the completion. */

size_t anyv_sock_allowance(struct anyv_sock *sock, const struct anyv_io *io);
void anyv_sock_posted(struct anyv_sock *sock, size_t length);
void anyv_sock_delivered(struct anyv_sock *sock);
/* False while it is known that there is no allowance. */
bool anyv_sock_has_room(const struct anyv_sock *sock);

/* life.c, for the protocols */

/* Calls the protocol's serve if it may. A completion uses the second. */
void anyv_sock_serve(struct anyv_sock *sock);
void anyv_sock_serve_soon(struct anyv_sock *sock);
/* For each message, since on the accepting side one can overtake the CM's event. */
void anyv_sock_heard(struct anyv_sock *sock);
void anyv_sock_restart_keepalive(struct anyv_sock *sock);
void anyv_sock_finish_sent(struct anyv_sock *sock);
void anyv_sock_finish_delivered(struct anyv_sock *sock);
void anyv_sock_peer_finished(struct anyv_sock *sock);
/* Resets the connection and tells the peer. `error` is a positive errno for the program, or 0. */
void anyv_sock_abort(struct anyv_sock *sock, int error);
/* Only marks the socket as reset. */
void anyv_sock_break(struct anyv_sock *sock, int error);
void anyv_sock_violation(struct anyv_sock *sock, const char *rule);

/* Between this folder's files. */

/* life.c. Dialling takes over the port. The second returns false if the request is to be rejected.
 */
void anyv_sock_dial(struct anyv_sock *sock);
bool anyv_sock_answer(struct anyv_sock *sock, const struct rdma_cm_event *request);
/* For a connection. At exit, where it stands in for a close, it lingers like one. */
void anyv_sock_shut(struct anyv_sock *sock, int how);
/* Closes it as close() does. The second frees it too, now or later. */
void anyv_sock_hang_up(struct anyv_sock *sock);
void anyv_sock_release(struct anyv_sock *sock);
int anyv_sock_tcp_state(const struct anyv_sock *sock);

/* port.c. Without `address` the id is made and left unbound. */
int anyv_sock_take_port(struct anyv_sock *sock, const union anyv_sockaddr *address);
/* Resets the connections that wait to be accepted. */
void anyv_sock_give_up_port(struct anyv_sock *sock);
/* A listener's connection has opened, or has failed to. */
void anyv_sock_offer(struct anyv_task *offer);
struct anyv_sock *anyv_sock_accept(struct anyv_sock *listener);

/* options.c */
void anyv_sock_default_options(struct anyv_sock *sock);
/* Gives the port those that the CM has. */
int anyv_sock_configure_port(const struct anyv_sock *sock);
int anyv_sock_set_option(struct anyv_socket *socket, int level, int name, const void *value,
			 socklen_t length);
int anyv_sock_get_option(struct anyv_socket *socket, int level, int name, void *value,
			 socklen_t *length);
