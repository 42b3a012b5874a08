/* Interposers that move bytes. */
#include "observe/log.h"
#include "preload/sockets/interpose.h"
#include "preload/sockets/tcp.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/sendfile.h>
#include <sys/uio.h>
#include <unistd.h>

enum { FILE_CHUNK = 128 * 1024 };

static ssize_t read_socket(int fd, void *data, size_t size)
{
	return size ? anyv_fd_recvfrom(fd, data, size, 0, NULL, NULL) : 0;
}

INTERPOSE(ssize_t, read, (int fd, void *data, size_t size))
{
	SERVE(fd, ssize_t, read_socket(fd, data, size));
	return NEXT(read)(fd, data, size);
}

INTERPOSE(ssize_t, write, (int fd, const void *data, size_t size))
{
	SERVE(fd, ssize_t, anyv_fd_sendto(fd, data, size, 0, NULL, 0));
	return NEXT(write)(fd, data, size);
}

static ssize_t transfer_vector(int fd, const struct iovec *pieces, int count, bool sends)
{
	struct msghdr message = { .msg_iov = (struct iovec *)pieces, .msg_iovlen = (size_t)count };

	if (count < 0 || count > IOV_MAX)
		return -EINVAL;
	return sends ? anyv_fd_sendmsg(fd, &message, 0) : anyv_fd_recvmsg(fd, &message, 0);
}

INTERPOSE(ssize_t, readv, (int fd, const struct iovec *pieces, int count))
{
	SERVE(fd, ssize_t, transfer_vector(fd, pieces, count, false));
	return NEXT(readv)(fd, pieces, count);
}

INTERPOSE(ssize_t, writev, (int fd, const struct iovec *pieces, int count))
{
	SERVE(fd, ssize_t, transfer_vector(fd, pieces, count, true));
	return NEXT(writev)(fd, pieces, count);
}

INTERPOSE(ssize_t, recv, (int fd, void *data, size_t size, int flags))
{
	SERVE(fd, ssize_t, anyv_fd_recvfrom(fd, data, size, flags, NULL, NULL));
	return NEXT(recv)(fd, data, size, flags);
}

INTERPOSE(ssize_t, send, (int fd, const void *data, size_t size, int flags))
{
	SERVE(fd, ssize_t, anyv_fd_sendto(fd, data, size, flags, NULL, 0));
	return NEXT(send)(fd, data, size, flags);
}

INTERPOSE(ssize_t, recvfrom,
	  (int fd, void *data, size_t size, int flags, __SOCKADDR_ARG address, socklen_t *length))
{
	SERVE(fd, ssize_t, anyv_fd_recvfrom(fd, data, size, flags, address.__sockaddr__, length));
	return NEXT(recvfrom)(fd, data, size, flags, address, length);
}

INTERPOSE(ssize_t, sendto,
	  (int fd, const void *data, size_t size, int flags, __CONST_SOCKADDR_ARG address,
	   socklen_t length))
{
	SERVE(fd, ssize_t, anyv_fd_sendto(fd, data, size, flags, address.__sockaddr__, length));
	return NEXT(sendto)(fd, data, size, flags, address, length);
}

INTERPOSE(ssize_t, recvmsg, (int fd, struct msghdr *message, int flags))
{
	SERVE(fd, ssize_t, message ? anyv_fd_recvmsg(fd, message, flags) : -EFAULT);
	return NEXT(recvmsg)(fd, message, flags);
}

/* A descriptor that goes to another process must work there without us. */
static void hand_back_passed(const struct msghdr *message)
{
	for (struct cmsghdr *header = CMSG_FIRSTHDR(message); header;
	     header = CMSG_NXTHDR((struct msghdr *)message, header)) {
		const char *end = (char *)header + header->cmsg_len;
		int fd;

		if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS ||
		    end > (char *)message->msg_control + message->msg_controllen)
			continue;
		for (const char *at = (char *)CMSG_DATA(header); at + sizeof(fd) <= end;
		     at += sizeof(fd)) {
			memcpy(&fd, at, sizeof(fd));
			if (anyv_serves(fd) && anyv_hand_to_kernel(fd) != fd)
				anyv_explain(
					"a TCP socket was passed with SCM_RIGHTS while bytes that came over SDP were unread; only the sender can read those");
		}
	}
}

INTERPOSE(ssize_t, sendmsg, (int fd, const struct msghdr *message, int flags))
{
	SERVE(fd, ssize_t, message ? anyv_fd_sendmsg(fd, message, flags) : -EFAULT);
	if (message && message->msg_control)
		hand_back_passed(message);
	return NEXT(sendmsg)(fd, message, flags);
}

static ssize_t transfer_many(int fd, struct mmsghdr *messages, unsigned count, int flags,
			     bool sends)
{
	unsigned done = 0;

	for (; done < ANYV_MIN(count, (unsigned)IOV_MAX); done++) {
		struct msghdr *message = &messages[done].msg_hdr;
		ssize_t result = sends ? anyv_fd_sendmsg(fd, message, flags)
				       : anyv_fd_recvmsg(fd, message, flags & ~MSG_WAITFORONE);
		struct anyv_io whole;

		if (result < 0)
			return done ? done : result;
		messages[done].msg_len = (unsigned)result;
		if (sends && !anyv_io_start(&whole, message, 0) && (size_t)result < whole.left)
			return done + 1;
		if (flags & MSG_WAITFORONE)
			flags |= MSG_DONTWAIT;
	}
	return done;
}

INTERPOSE(int, sendmmsg, (int fd, struct mmsghdr *messages, unsigned count, int flags))
{
	SERVE(fd, int, transfer_many(fd, messages, count, flags, true));
	return NEXT(sendmmsg)(fd, messages, count, flags);
}

/* The kernel looks at the time-out only between messages, so ending early is within its rules. */
INTERPOSE(int, recvmmsg,
	  (int fd, struct mmsghdr *messages, unsigned count, int flags, struct timespec *timeout))
{
	SERVE(fd, int,
	      transfer_many(fd, messages, count, flags | (timeout ? MSG_WAITFORONE : 0), false));
	return NEXT(recvmmsg)(fd, messages, count, flags, timeout);
}

ssize_t __read_chk(int fd, void *data, size_t size, size_t room)
{
	if (size > room)
		__chk_fail();
	return read(fd, data, size);
}

ssize_t __recv_chk(int fd, void *data, size_t size, size_t room, int flags)
{
	if (size > room)
		__chk_fail();
	return recv(fd, data, size, flags);
}

ssize_t __recvfrom_chk(int fd, void *data, size_t size, size_t room, int flags,
		       struct sockaddr *address, socklen_t *length)
{
	if (size > room)
		__chk_fail();
	return recvfrom(fd, data, size, flags, address, length);
}

static ssize_t send_file(int fd, int file, off_t *offset, size_t count)
{
	off_t position = offset ? *offset : lseek(file, 0, SEEK_CUR);
	ssize_t result = 0;
	size_t total = 0;
	char *chunk;

	if (position < 0)
		return offset || errno == ESPIPE ? -EINVAL : -errno;
	chunk = malloc(FILE_CHUNK);
	if (!chunk)
		return -ENOMEM;
	while (total < count) {
		ssize_t got = pread(file, chunk, ANYV_MIN(count - total, FILE_CHUNK), position);

		result = got < 0 ? -errno : got ? write(fd, chunk, (size_t)got) : 0;
		if (got > 0 && result < 0)
			result = -errno;
		if (result <= 0)
			break;
		total += (size_t)result;
		position += result;
		if (result < got)
			break;
	}
	free(chunk);
	if (offset)
		*offset = position;
	else
		lseek(file, position, SEEK_SET);
	return total ? (ssize_t)total : result;
}

/* For calls that only the kernel can serve. An RDS socket refuses them there. */
static int source_of(int fd)
{
	return anyv_serves(fd) ? anyv_hand_to_kernel(fd) : fd;
}

INTERPOSE(ssize_t, sendfile, (int fd, int file, off_t *offset, size_t count))
{
	SERVE(fd, ssize_t, send_file(fd, file, offset, count));
	return NEXT(sendfile)(fd, source_of(file), offset, count);
}

ALIAS(sendfile64, sendfile);

INTERPOSE(ssize_t, splice,
	  (int from, off64_t *from_offset, int to, off64_t *to_offset, size_t count,
	   unsigned flags))
{
	source_of(to);
	return NEXT(splice)(source_of(from), from_offset, to, to_offset, count, flags);
}
