/* A SOCK_STREAM rsocket: what the stream*.c files share. */
#pragma once

#include "ulp/rsocket/channel.h"
#include "ulp/socket/socket.h"

#include <infiniband/sa.h>

enum anyv_rs_state {
	ANYV_RS_IDLE, /* new, bound, or after a failed connect */
	ANYV_RS_LISTENING,
	ANYV_RS_OPENING,
	ANYV_RS_OPEN,
	ANYV_RS_ENDED,
};

/* What an accepted socket takes from its listener. */
struct anyv_rs_options {
	struct anyv_rs_sizes sizes;
	int reuse_address, v6_only, tos, oob_inline, no_delay;
	int keep_alive, keep_idle, keep_interval, keep_count;
};

struct anyv_rs_stream {
	struct anyv_socket socket;
	struct anyv_rs_channel channel;
	enum anyv_rs_state state;
	struct anyv_rs_options options;
	struct ibv_path_data path[2]; /* RDMA_ROUTE: the program's, or the connection's */
	socklen_t path_size;
	union anyv_sockaddr local, peer;
	bool read_shut, orphan; /* an orphan is freed when its connection ends */

	struct rdma_cm_id *id; /* bound or listening */
	struct anyv_id_handler handler;
	struct anyv_list opening, ready; /* a listener's children */
	unsigned children, backlog;

	struct anyv_rs_stream *listener; /* until it is accepted */
	struct anyv_node node;
};

static inline struct anyv_rs_stream *anyv_rs_stream_of(struct anyv_socket *socket)
{
	return ANYV_CONTAINER(socket, struct anyv_rs_stream, socket);
}

extern const struct anyv_socket_ops anyv_rs_stream_ops;

/* Why nothing can be sent, or 0. */
int anyv_rs_send_error(struct anyv_rs_stream *stream);
/* Ends the connection as a close does. */
void anyv_rs_hang_up(struct anyv_rs_stream *stream);

struct anyv_rs_options anyv_rs_default_options(void);
int anyv_rs_stream_set_option(struct anyv_socket *socket, int level, int name, const void *value,
			      socklen_t length);
int anyv_rs_stream_get_option(struct anyv_socket *socket, int level, int name, void *value,
			      socklen_t *length);

/* Gives the options to a new id, before it is bound. */
int anyv_rs_configure_id(const struct anyv_rs_stream *stream);
/* Notes the route of a connection that has just opened, and starts its keepalive. */
void anyv_rs_configure_connection(struct anyv_rs_stream *stream);
