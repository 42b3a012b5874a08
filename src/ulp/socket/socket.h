/* What the socket protocols share: descriptors, blocking, poll, and progress in the background.
 * This is a protocol's side of it; calls.h is the program's.
 *
 * Threads: a socket belongs for life to a shard, which is a lock, a reactor and a service thread.
 * Operations and reactor callbacks run with that lock. Streams are spread over the shards, and all
 * other sockets share the first. Makers, CM events, bind, listen, accept, shutdown, close and
 * inherit have every lock. The reactor is polled after each operation, so a task that an operation
 * defers runs before the call returns. Fork: a child has new reactors. Reset a protocol's globals
 * with pthread_atfork(). */
#pragma once

#include "observe/meters.h"
#include "ulp/reactor/reactor.h"

#include <poll.h>
#include <sys/socket.h>

enum { ANYV_SOCKET_SHARDS = 4 };

struct anyv_socket;

/* One send or receive, with a cursor into the program's buffers. */
struct anyv_io {
	/* Name and control data. On a receive, the protocol sets msg_namelen, msg_controllen and
	 * msg_flags, which start at 0, within the two rooms. */
	struct msghdr *message;
	socklen_t name_room;
	size_t control_room;
	int flags;   /* MSG_*; has MSG_DONTWAIT if the socket is non-blocking */
	size_t left; /* bytes after the cursor */

	const struct iovec *piece;
	size_t offset;
	uint64_t timeout, deadline;
	int fd; /* or -1, if the call outlasts the socket's descriptors */
	bool waited;
	bool may_queue; /* the caller can wait for more than a congestion window */
	bool copies;	/* the protocol has chosen not to lend these buffers */
};

/* For a protocol that calls another's operations. Returns 0, -EMSGSIZE or -EINVAL. */
int anyv_io_start(struct anyv_io *io, struct msghdr *message, int flags);
/* Each moves the cursor by up to `length`, and returns by how much. */
size_t anyv_io_take(struct anyv_io *io, void *to, size_t length);
size_t anyv_io_put(struct anyv_io *io, const void *from, size_t length);
size_t anyv_io_skip(struct anyv_io *io, size_t length);
/* The contiguous bytes at the cursor; empty only if none are left. */
struct iovec anyv_io_span(struct anyv_io *io);
/* Stores a received message's source. */
void anyv_io_name(struct anyv_io *io, const void *address, socklen_t length);
/* Appends a control message, or sets MSG_CTRUNC and returns false. */
bool anyv_io_control(struct anyv_io *io, int level, int type, const void *data, size_t length);

/* None blocks. Each returns -errno on failure; on -EAGAIN the layer waits for a change and calls
 * again. A NULL one gives EOPNOTSUPP, ENOPROTOOPT or ENOTTY. poll and close are required. */
struct anyv_socket_ops {
	int (*bind)(struct anyv_socket *socket, const struct sockaddr *address, socklen_t length);
	int (*listen)(struct anyv_socket *socket, int backlog);
	/* The child has had anyv_socket_init(). The layer gives it a descriptor and time-outs. */
	int (*accept)(struct anyv_socket *socket, struct anyv_socket **child);
	/* After -EINPROGRESS, poll gives POLLOUT, POLLERR or POLLHUP once socket->error is final.
	 */
	int (*connect)(struct anyv_socket *socket, const struct sockaddr *address,
		       socklen_t length);
	/* Both return the bytes that they moved the cursor by; a datagram's MSG_TRUNC may say more.
	 * On a SOCK_STREAM the layer calls again for the rest of a blocking send or of MSG_WAITALL,
	 * and raises SIGPIPE for -EPIPE. MSG_PEEK always starts from the first byte. */
	ssize_t (*send)(struct anyv_socket *socket, struct anyv_io *io);
	ssize_t (*receive)(struct anyv_socket *socket, struct anyv_io *io);
	int (*shutdown)(struct anyv_socket *socket, int how);
	/* Returns the address's length. */
	int (*name)(struct anyv_socket *socket, bool peer, struct sockaddr_storage *address);
	/* The layer has SO_RCVTIMEO, SO_SNDTIMEO, SO_LINGER, SO_ERROR, SO_TYPE and SO_DOMAIN. */
	int (*set_option)(struct anyv_socket *socket, int level, int name, const void *value,
			  socklen_t length);
	int (*get_option)(struct anyv_socket *socket, int level, int name, void *value,
			  socklen_t *length);
	/* The layer has FIONBIO. A close with SO_LINGER waits until SIOCOUTQ gives 0. */
	int (*ioctl)(struct anyv_socket *socket, unsigned long request, void *argument);
	/* POLL* bits, cheaply. The layer adds POLLERR for socket->error, and the *NORM bits. */
	unsigned (*poll)(struct anyv_socket *socket);
	/* The last descriptor and the last call are gone, or the process exits. The layer never
	 * touches the socket again: free it now or after lingering. */
	void (*close)(struct anyv_socket *socket);
	/* In a forked child: true if the socket holds nothing of the parent's and stays usable.
	 * Otherwise, or if NULL, the child can only close it and the protocol hears no more. */
	bool (*inherit)(struct anyv_socket *socket);
	/* Ends a stream that has lost bytes. Both ends get ECONNRESET. */
	void (*reset)(struct anyv_socket *socket);
};

/* Hears of a socket's changes. It must not call the socket's operations: defer a task. */
struct anyv_observer {
	void (*changed)(struct anyv_observer *observer, unsigned events);
	struct anyv_node node;
};

/* Embed it in the protocol's socket. */
struct anyv_socket {
	const struct anyv_socket_ops *ops;
	int family, type;
	int error; /* positive, for SO_ERROR. The protocol sets it; send and receive take it */
	/* The protocol may count its messages. A send waits until its own are delivered. */
	uint32_t posted, delivered;
	bool is_local;	/* the peer has this end's address */
	bool is_silent; /* the protocol takes no bytes until the peer has answered a probe */

	/* The layer's; a protocol may read them. */
	int fd; /* one of its descriptors, or -1 */
	unsigned shard;
	bool nonblocking, substituted;
	bool replaced; /* dup2() has taken one of its descriptors */
	bool released; /* it is closed when its calls have returned */
	struct linger linger;
	uint64_t receive_timeout, send_timeout; /* in nanoseconds; 0 for none */
	unsigned descriptors, references;
	uint64_t waiters; /* a bit for each thread, shared if there are many */
	struct anyv_list observers;
	struct anyv_node node; /* among those that have descriptors */
};

static inline void anyv_socket_init(struct anyv_socket *socket, const struct anyv_socket_ops *ops,
				    int family, int type)
{
	*socket = (struct anyv_socket){ .ops = ops, .family = family, .type = type, .fd = -1 };
}

/* Returns the pending error, negated, and clears it. */
static inline int anyv_socket_take_error(struct anyv_socket *socket)
{
	int error = socket->error;

	socket->error = 0;
	return -error;
}

/* Makes a socket of a protocol. `type` has no flags. */
typedef int anyv_socket_maker(int family, int type, int protocol, struct anyv_socket **socket);

/* Says that POLL* `events` may have come about. It is cheap. Edge-triggered epoll needs POLLIN for
 * every arrival, and POLLOUT when room returns. POLLERR and POLLHUP reach every waiter. */
void anyv_socket_changed(struct anyv_socket *socket, unsigned events);

/* Ends what a call has begun, when a signal handler jumps out of it. It has every lock. */
typedef void anyv_socket_undo(struct anyv_socket *socket);

/* For a send or receive that has lent the program's buffer to the peer. Gives up the lock until
 * the socket may have changed (0), or returns -EAGAIN (MSG_DONTWAIT or the time-out) or -EINTR. An
 * RDS socket's time-out gives -ETIMEDOUT, as on Linux.
 * With no `io`, only a change ends it. It also returns 0 after `limit_ns`, unless that is 0.
 * `undo` may be NULL. */
int anyv_socket_block(struct anyv_socket *socket, struct anyv_io *io, uint64_t limit_ns,
		      anyv_socket_undo *undo);

/* Serves the completions of the shards that are held; with `thorough`, descriptors and alarms too.
 * For the layer and for an undo. It may let others in, unless it has every lock. */
void anyv_sockets_serve(bool thorough);

/* Never NULL in a maker, an operation or a callback. The second is the first shard's. */
struct anyv_reactor *anyv_socket_reactor(const struct anyv_socket *socket);
struct anyv_reactor *anyv_sockets_reactor(void);

/* With every lock: the shard that follows, in turn, among those of the program's threads. */
unsigned anyv_sockets_next_shard(unsigned shard);

/* For a task that reaches beyond the socket's shard, and so runs with every lock. */
void anyv_socket_defer(const struct anyv_socket *socket, struct anyv_task *task);
void anyv_socket_cancel(const struct anyv_socket *socket, struct anyv_task *task);

/* A protocol's totals. Each shard counts by itself, and a forked child starts from 0. */
struct anyv_socket_meters {
	const char *name;
	const char *const *labels;
	unsigned count;
	struct anyv_node node;
	struct {
		ANYV_OWN_LINE anyv_meter values[10];
		struct anyv_meters group;
	} shards[ANYV_SOCKET_SHARDS];
};

/* In a maker. Repeating it does nothing. */
void anyv_socket_meters_publish(struct anyv_socket_meters *meters);

/* Counts work that the process should finish before it exits, such as a closed socket's unsent
 * bytes: +1, later -1. Exit closes every socket, then waits for 0 while anything completes. */
void anyv_sockets_linger(int change);

/* The priority of the destructor that does so. Those with lower ones run after it. */
#define ANYV_SOCKETS_END 1000

/* Helpers for options that are an int. Both return 0 or -EINVAL. */
int anyv_option_read(const void *value, socklen_t length, int *number);
int anyv_option_write(void *value, socklen_t *length, int number);
/* Gives as much of any other option as fits. Returns 0. */
int anyv_option_give(void *value, socklen_t *length, const void *option, socklen_t size);
