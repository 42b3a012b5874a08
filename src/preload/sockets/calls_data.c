/* Interposers that move bytes. */
#include "observe/log.h"
#include "preload/sockets/interpose.h"
#include "preload/sockets/proxy.h"
#include "preload/sockets/relay.h"

#include <aio.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/sendfile.h>
#include <sys/uio.h>
#include <unistd.h>

enum { FILE_CHUNK = 128 * 1024 };

/* A relay could not read beyond the mark. */
#define REFUSE_URGENT_DATA(fd, type, flags) \
	SERVE_IF((flags)&MSG_OOB &&anyv_is_proxy(fd), type, \
		 anyv_fail(EOPNOTSUPP, "an SDP socket that has been shared takes no urgent data"))

#define SEND(fd, message, flags, kernel_call) \
	SERVE_IF(true, ssize_t, anyv_relay_send(fd, message, flags)); \
	TRANSFER(send, fd, message, flags, kernel_call)

static bool waits_for_all_on_proxy(int fd, int flags)
{
	return flags & MSG_WAITALL && anyv_is_proxy(fd);
}

/* TCP ignores a send's address, and a proxy refuses it. */
static ssize_t or_unaddressed(ssize_t result, int fd, const struct msghdr *message, int flags)
{
	return result < 0 && errno == EISCONN && anyv_is_proxy(fd)
		       ? sendmsg(fd, VECTOR(message->msg_iov, message->msg_iovlen), flags)
		       : result;
}

static ssize_t read_socket(int fd, void *data, size_t size)
{
	return size ? anyv_fd_recvfrom(fd, data, size, 0, NULL, NULL) : 0;
}

INTERPOSE(ssize_t, read, (int fd, void *data, size_t size))
{
	SERVE(fd, ssize_t, read_socket(fd, data, size));
	TRANSFER(receive, fd, BUFFER(data, size), 0, NEXT(read)(fd, data, size));
}

INTERPOSE(ssize_t, write, (int fd, const void *data, size_t size))
{
	SERVE(fd, ssize_t, anyv_fd_sendto(fd, data, size, 0, NULL, 0));
	SEND(fd, BUFFER(data, size), 0, NEXT(write)(fd, data, size));
}

static ssize_t transfer_vector(int fd, const struct iovec *pieces, int count, bool sends)
{
	struct msghdr message = { .msg_iov = (struct iovec *)pieces, .msg_iovlen = (size_t)count };
	struct anyv_io whole;

	if (count < 0 || count > IOV_MAX)
		return -EINVAL;
	if (!sends && !anyv_io_start(&whole, &message, 0) && !whole.left)
		return 0;
	return sends ? anyv_fd_sendmsg(fd, &message, 0) : anyv_fd_recvmsg(fd, &message, 0);
}

INTERPOSE(ssize_t, readv, (int fd, const struct iovec *pieces, int count))
{
	SERVE(fd, ssize_t, transfer_vector(fd, pieces, count, false));
	TRANSFER(receive, fd, VECTOR(pieces, count), 0, NEXT(readv)(fd, pieces, count));
}

INTERPOSE(ssize_t, writev, (int fd, const struct iovec *pieces, int count))
{
	SERVE(fd, ssize_t, transfer_vector(fd, pieces, count, true));
	SEND(fd, VECTOR(pieces, count), 0, NEXT(writev)(fd, pieces, count));
}

INTERPOSE(ssize_t, recv, (int fd, void *data, size_t size, int flags))
{
	SERVE(fd, ssize_t, anyv_fd_recvfrom(fd, data, size, flags, NULL, NULL));
	TRANSFER(receive, fd, BUFFER(data, size), flags,
		 waits_for_all_on_proxy(fd, flags)
			 ? anyv_proxy_receive_all(fd, BUFFER(data, size), flags)
			 : NEXT(recv)(fd, data, size, flags));
}

INTERPOSE(ssize_t, send, (int fd, const void *data, size_t size, int flags))
{
	SERVE(fd, ssize_t, anyv_fd_sendto(fd, data, size, flags, NULL, 0));
	REFUSE_URGENT_DATA(fd, ssize_t, flags);
	SEND(fd, BUFFER(data, size), flags, NEXT(send)(fd, data, size, flags));
}

INTERPOSE(ssize_t, recvfrom,
	  (int fd, void *data, size_t size, int flags, __SOCKADDR_ARG address, socklen_t *length))
{
	struct anyv_tcp_call call;
	ssize_t moved;

	SERVE(fd, ssize_t, anyv_fd_recvfrom(fd, data, size, flags, address.__sockaddr__, length));
	moved = anyv_tcp_receive(&call, fd, BUFFER(data, size), flags);
	if (!moved && !waits_for_all_on_proxy(fd, flags))
		return anyv_tcp_finish(&call,
				       NEXT(recvfrom)(fd, data, size, flags, address, length));
	if (!moved)
		moved = anyv_tcp_finish(&call,
					anyv_proxy_receive_all(fd, BUFFER(data, size), flags));
	if (moved >= 0 && address.__sockaddr__ && length)
		*length = 0;
	return moved;
}

INTERPOSE(ssize_t, sendto,
	  (int fd, const void *data, size_t size, int flags, __CONST_SOCKADDR_ARG address,
	   socklen_t length))
{
	SERVE(fd, ssize_t, anyv_fd_sendto(fd, data, size, flags, address.__sockaddr__, length));
	REFUSE_URGENT_DATA(fd, ssize_t, flags);
	SEND(fd, BUFFER(data, size), flags,
	     or_unaddressed(NEXT(sendto)(fd, data, size, flags, address, length), fd,
			    BUFFER(data, size), flags));
}

INTERPOSE(ssize_t, recvmsg, (int fd, struct msghdr *message, int flags))
{
	SERVE(fd, ssize_t, message ? anyv_fd_recvmsg(fd, message, flags) : -EFAULT);
	TRANSFER(receive, fd, message, flags,
		 message && waits_for_all_on_proxy(fd, flags)
			 ? anyv_proxy_receive_all(fd, message, flags)
			 : NEXT(recvmsg)(fd, message, flags));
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
			anyv_hand_to_kernel(fd);
		}
	}
}

INTERPOSE(ssize_t, sendmsg, (int fd, const struct msghdr *message, int flags))
{
	SERVE(fd, ssize_t, message ? anyv_fd_sendmsg(fd, message, flags) : -EFAULT);
	REFUSE_URGENT_DATA(fd, ssize_t, flags);
	if (message && message->msg_control)
		hand_back_passed(message);
	SEND(fd, message, flags,
	     or_unaddressed(NEXT(sendmsg)(fd, message, flags), fd, message, flags));
}

static ssize_t transfer_many(int fd, struct mmsghdr *messages, unsigned count, int flags,
			     bool sends)
{
	unsigned done = 0;

	for (; done < ANYV_MIN(count, (unsigned)IOV_MAX); done++) {
		struct msghdr *message = &messages[done].msg_hdr;
		ssize_t result = sends ? sendmsg(fd, message, flags)
				       : recvmsg(fd, message, flags & ~MSG_WAITFORONE);
		struct anyv_io whole;

		if (result < 0)
			return done ? (ssize_t)done : -errno;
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
	SERVE_IF(messages && (anyv_serves(fd) || anyv_relay_is_own(fd) ||
			      (count && messages->msg_hdr.msg_name && anyv_is_proxy(fd))),
		 int, transfer_many(fd, messages, count, flags, true));
	REFUSE_URGENT_DATA(fd, int, flags);
	anyv_tcp_fall_back(fd);
	for (unsigned i = 0; messages && i < ANYV_MIN(count, (unsigned)IOV_MAX); i++)
		if (messages[i].msg_hdr.msg_control)
			hand_back_passed(&messages[i].msg_hdr);
	return NEXT(sendmmsg)(fd, messages, count, flags);
}

/* The kernel looks at the time-out only between messages, so ending early is within its rules. */
INTERPOSE(int, recvmmsg,
	  (int fd, struct mmsghdr *messages, unsigned count, int flags, struct timespec *timeout))
{
	SERVE(fd, int,
	      transfer_many(fd, messages, count, flags | (timeout ? MSG_WAITFORONE : 0), false));
	anyv_tcp_fall_back(fd);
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

static ANYV_HAS_CLEANUP ssize_t send_file(int fd, int file, off_t *offset, size_t count)
{
	off_t position = offset ? *offset : lseek(file, 0, SEEK_CUR);
	struct _pthread_cleanup_buffer scratch;
	ssize_t result = 0;
	size_t total = 0;
	char *chunk;

	if (position < 0)
		return offset || errno == ESPIPE ? -EINVAL : -errno;
	chunk = anyv_scratch_take(&scratch, FILE_CHUNK);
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
	anyv_scratch_free(&scratch);
	if (offset)
		*offset = position;
	else
		lseek(file, position, SEEK_SET);
	return total ? (ssize_t)total : result;
}

INTERPOSE(ssize_t, sendfile, (int fd, int file, off_t *offset, size_t count))
{
	SERVE_IF(anyv_serves(fd) || anyv_relay_is_own(fd), ssize_t,
		 send_file(fd, file, offset, count));
	anyv_hand_to_kernel(file);
	TRANSFER(send, fd, NULL, 0, NEXT(sendfile)(fd, file, offset, count));
}

ALIAS(sendfile64, sendfile);

/* Only the kernel can serve the rest. It refuses them for an RDS socket. */

INTERPOSE(ssize_t, splice,
	  (int from, off64_t *from_offset, int to, off64_t *to_offset, size_t count,
	   unsigned flags))
{
	anyv_hand_to_kernel(from);
	anyv_hand_to_kernel(to);
	return anyv_relay_finish_write(
		to, NEXT(splice)(from, from_offset, to, to_offset, count, flags));
}

INTERPOSE(ssize_t, preadv2,
	  (int fd, const struct iovec *pieces, int count, off_t offset, int flags))
{
	anyv_hand_to_kernel(fd);
	return NEXT(preadv2)(fd, pieces, count, offset, flags);
}

INTERPOSE(ssize_t, pwritev2,
	  (int fd, const struct iovec *pieces, int count, off_t offset, int flags))
{
	anyv_hand_to_kernel(fd);
	SERVE_IF(offset == -1 && !(flags & ~RWF_NOWAIT), ssize_t,
		 anyv_relay_send(fd, VECTOR(pieces, count), flags ? MSG_DONTWAIT : 0));
	return anyv_relay_finish_write(fd, NEXT(pwritev2)(fd, pieces, count, offset, flags));
}

#define ASYNCHRONOUS(name) \
	INTERPOSE(int, name, (struct aiocb * request)) \
	{ \
		anyv_hand_to_kernel(request->aio_fildes); \
		return NEXT(name)(request); \
	}

// clang-format off
ASYNCHRONOUS(aio_read)
ASYNCHRONOUS(aio_write)
// clang-format on

INTERPOSE(int, lio_listio,
	  (int mode, struct aiocb *const requests[restrict], int count,
	   struct sigevent *restrict event))
{
	for (int i = 0; i < count; i++)
		if (requests[i])
			anyv_hand_to_kernel(requests[i]->aio_fildes);
	return NEXT(lio_listio)(mode, requests, count, event);
}

ALIAS(preadv64v2, preadv2);
ALIAS(pwritev64v2, pwritev2);
ALIAS(aio_read64, aio_read);
ALIAS(aio_write64, aio_write);
ALIAS(lio_listio64, lio_listio);
