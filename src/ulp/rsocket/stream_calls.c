/* The calls on a stream that the descriptor layer does not have. */
#include "base/timer.h"
#include "observe/log.h"
#include "ulp/rsocket/rsocket.h"
#include "ulp/rsocket/stream.h"
#include "ulp/socket/calls.h"

#include <sys/mman.h>

/* Takes the lock, if `fd` is a stream that is or was connected. */
static int enter(int fd, struct anyv_rs_stream **stream)
{
	struct anyv_socket *socket;
	int error = anyv_fd_enter(fd, &socket);

	if (error)
		return error;
	if (socket->ops != &anyv_rs_stream_ops)
		error = -EOPNOTSUPP;
	else if (!anyv_rs_stream_of(socket)->channel.connected)
		error = -ENOTCONN;
	if (error)
		anyv_fd_leave(socket);
	else
		*stream = anyv_rs_stream_of(socket);
	return error;
}

void anyv_rs_settle(int fd, bool closing)
{
	uint64_t deadline = anyv_now() + ANYV_RS_LINGER_NS;
	struct anyv_rs_stream *stream;

	if (enter(fd, &stream))
		return;
	/* Another thread's call keeps the socket open. */
	if (closing && stream->state == ANYV_RS_OPEN && stream->socket.references == 1)
		anyv_rs_hang_up(stream);
	while (stream->channel.farewells && anyv_now() < deadline)
		anyv_socket_block(&stream->socket, NULL, ANYV_RS_LINGER_NS);
	anyv_fd_leave(&stream->socket);
}

int64_t anyv_rs_iomap(int fd, void *address, size_t length, int protection, int64_t offset)
{
	struct anyv_rs_stream *stream;
	int error;

	if (protection & ~PROT_WRITE)
		return anyv_fail(EINVAL, "riomap: prot is %#x; it must be PROT_NONE or PROT_WRITE",
				 (unsigned)protection);
	if (offset < -1)
		return anyv_fail(EINVAL, "riomap: offset is %lld; it must be -1 or more",
				 (long long)offset);
	if (offset == -1)
		offset = (int64_t)(uintptr_t)address;
	error = enter(fd, &stream);
	if (error)
		return error;
	if (stream->state == ANYV_RS_OPEN)
		error = anyv_rs_map(&stream->channel, address, length, protection,
				    (uint64_t)offset);
	else
		error = -ENOTCONN;
	anyv_fd_leave(&stream->socket);
	return error ? error : offset;
}

int anyv_rs_iounmap(int fd, void *address, size_t length)
{
	struct anyv_rs_stream *stream;
	int error = enter(fd, &stream);

	if (error)
		return error;
	error = anyv_rs_unmap(&stream->channel, address, length);
	anyv_fd_leave(&stream->socket);
	return error;
}

struct mapped_write {
	struct anyv_io io;
	uint64_t offset;
};

static ssize_t write_mapped(struct anyv_socket *socket, struct anyv_io *io)
{
	struct mapped_write *write = ANYV_CONTAINER(io, struct mapped_write, io);
	struct anyv_rs_stream *stream = anyv_rs_stream_of(socket);
	ssize_t done = 0, step = 0;

	while (io->left && !(step = anyv_rs_send_error(stream))) {
		struct iovec rest = anyv_io_span(io);

		step = anyv_rs_write_mapped(&stream->channel, rest.iov_base, rest.iov_len,
					    write->offset);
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
	struct anyv_rs_stream *stream;
	ssize_t result = anyv_io_start(&write.io, &message, flags);

	if (!result)
		result = enter(fd, &stream);
	if (result)
		return result;
	result = anyv_socket_send_with(&stream->socket, &write.io, write_mapped);
	anyv_fd_leave(&stream->socket);
	return result;
}
