/* The calls on a stream that the descriptor layer does not have. */
#include "observe/log.h"
#include "ulp/rsocket/channel.h"
#include "ulp/rsocket/rsocket.h"
#include "ulp/socket/calls.h"

#include <sys/mman.h>

#define SETTLE_PATIENCE (30 * ANYV_SECOND)

/* Takes the lock, if `fd` is a stream that is or was connected. */
static int enter(int fd, struct anyv_rs_channel **channel)
{
	struct anyv_socket *socket;
	int error = anyv_fd_enter(fd, &socket);

	if (error)
		return error;
	if (socket->ops != &anyv_sock_ops)
		error = -EOPNOTSUPP;
	else if (anyv_sock_of(socket)->state < ANYV_SOCK_OPEN)
		error = -ENOTCONN;
	if (error)
		anyv_fd_leave(socket);
	else
		*channel = anyv_rs_channel_of(anyv_sock_of(socket));
	return error;
}

void anyv_rs_settle(int fd, bool closing)
{
	uint64_t deadline = anyv_now() + SETTLE_PATIENCE;
	struct anyv_rs_channel *channel;

	if (enter(fd, &channel))
		return;
	/* Another thread's call keeps the socket open. */
	if (closing && channel->sock.state == ANYV_SOCK_OPEN &&
	    channel->sock.socket.references == 1)
		anyv_sock_hang_up(&channel->sock);
	while (channel->farewells && anyv_now() < deadline)
		anyv_socket_block(&channel->sock.socket, NULL, SETTLE_PATIENCE, NULL);
	anyv_fd_leave(&channel->sock.socket);
}

int64_t anyv_rs_iomap(int fd, void *address, size_t length, int protection, int64_t offset)
{
	struct anyv_rs_channel *channel;
	int error;

	if (protection & ~PROT_WRITE)
		return anyv_fail(EINVAL, "riomap: prot is %#x; it must be PROT_NONE or PROT_WRITE",
				 (unsigned)protection);
	if (offset < -1)
		return anyv_fail(EINVAL, "riomap: offset is %lld; it must be -1 or more",
				 (long long)offset);
	if (offset == -1)
		offset = (int64_t)(uintptr_t)address;
	error = enter(fd, &channel);
	if (error)
		return error;
	if (channel->sock.state == ANYV_SOCK_OPEN)
		error = anyv_rs_map(channel, address, length, protection, (uint64_t)offset);
	else
		error = -ENOTCONN;
	anyv_fd_leave(&channel->sock.socket);
	return error ? error : offset;
}

int anyv_rs_iounmap(int fd, void *address, size_t length)
{
	struct anyv_rs_channel *channel;
	int error = enter(fd, &channel);

	if (error)
		return error;
	error = anyv_rs_unmap(channel, address, length);
	anyv_fd_leave(&channel->sock.socket);
	return error;
}

struct mapped_write {
	struct anyv_io io;
	uint64_t offset;
};

static ssize_t write_mapped(struct anyv_socket *socket, struct anyv_io *io)
{
	struct mapped_write *write = ANYV_CONTAINER(io, struct mapped_write, io);
	struct anyv_rs_channel *channel = anyv_rs_channel_of(anyv_sock_of(socket));
	ssize_t done = 0, step = 0;

	while (io->left && !(step = anyv_sock_send_error(&channel->sock))) {
		struct iovec rest = anyv_io_span(io);
		size_t most = anyv_sock_allowance(&channel->sock, io);

		step = most ? anyv_rs_write_mapped(channel, rest.iov_base,
						   ANYV_MIN(rest.iov_len, most), write->offset)
			    : -EAGAIN;
		if (step < 0)
			break;
		write->offset += anyv_io_skip(io, (size_t)step);
		done += step;
	}
	return done ? done : step;
}

ssize_t anyv_rs_iowrite(int fd, const void *data, size_t length, int64_t offset, int flags)
{
	struct iovec whole = { (void *)data, length };
	struct msghdr message = { .msg_iov = &whole, .msg_iovlen = 1 };
	struct mapped_write write = { .offset = (uint64_t)offset };
	struct anyv_rs_channel *channel;
	ssize_t result = anyv_io_start(&write.io, &message, flags);

	if (!result)
		result = enter(fd, &channel);
	if (result)
		return result;
	write.io.fd = fd;
	result = anyv_socket_send_with(&channel->sock.socket, &write.io, write_mapped);
	anyv_fd_leave(&channel->sock.socket);
	return result;
}
