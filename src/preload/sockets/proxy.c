#include "preload/sockets/proxy.h"

#include "base/sockaddr.h"
#include "observe/log.h"
#include "preload/tcp/tcp.h"
#include "ulp/socket/layer.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A proxy's mode has this while SO_LINGER asks for a reset. Of what any process can set and clear,
 * only the inode can be read after the last close. */
#define NO_LINGER S_ISVTX

union rights {
	struct cmsghdr header;
	char room[CMSG_SPACE(sizeof(int))];
};

static atomic_bool has_no_proxy;

bool anyv_proxy_read_name(int fd, struct anyv_proxy_name *name)
{
	socklen_t length = sizeof(*name);
	int saved_errno = errno;
	bool found = !syscall(SYS_getsockname, fd, name, &length) && length == sizeof(*name) &&
		     name->family == AF_UNIX &&
		     !memcmp(name->mark, ANYV_PROXY_MARK, sizeof(ANYV_PROXY_MARK));

	errno = saved_errno;
	return found;
}

bool anyv_is_proxy(int fd)
{
	return !anyv_load(&has_no_proxy) &&
	       anyv_proxy_read_name(fd, &(struct anyv_proxy_name){ 0 });
}

int anyv_proxy_bind(int fd, struct anyv_proxy_name *name)
{
	struct stat status;

	if (fstat(fd, &status))
		return -errno;
	name->family = AF_UNIX;
	memcpy(name->mark, ANYV_PROXY_MARK, sizeof(name->mark));
	name->inode = status.st_ino;
	anyv_store(&has_no_proxy, false);
	return bind(fd, (struct sockaddr *)name, sizeof(*name)) ? -errno : 0;
}

void anyv_proxy_look_once(void)
{
	int fd = 0;

	while (fd < FD_SETSIZE && !anyv_is_proxy(fd))
		fd++;
	anyv_store(&has_no_proxy, fd == FD_SETSIZE);
}

int anyv_proxy_address(int fd, bool peer, struct sockaddr *address, socklen_t *length)
{
	struct anyv_proxy_name name = { 0 };
	socklen_t size;

	if (!anyv_proxy_read_name(fd, &name) || !name.address[peer].sin6_family)
		return (int)anyv_fd_result(-ENOTCONN);
	size = anyv_sockaddr_size(name.address[peer].sin6_family);
	memcpy(address, &name.address[peer], ANYV_MIN(*length, size));
	*length = size;
	return 0;
}

void anyv_proxy_note_linger(int fd, const struct linger *linger)
{
	if (anyv_is_proxy(fd))
		fchmod(fd, ACCESSPERMS | (linger->l_onoff && !linger->l_linger ? NO_LINGER : 0));
}

bool anyv_proxy_resets(int inode)
{
	struct stat status;

	return !fstat(inode, &status) && status.st_mode & NO_LINGER;
}

void anyv_proxy_offer(int listener_end, int proxy)
{
	union rights rights = { .header = { CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS } };
	struct msghdr message = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 },
				  .msg_iovlen = 1,
				  .msg_control = &rights,
				  .msg_controllen = sizeof(rights) };

	memcpy(CMSG_DATA(&rights.header), &proxy, sizeof(proxy));
	sendmsg(listener_end, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

int anyv_proxy_accept(int fd, struct sockaddr *address, socklen_t *length, int flags)
{
	union rights rights = { .room = { 0 } };
	struct msghdr message = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 },
				  .msg_iovlen = 1,
				  .msg_control = &rights,
				  .msg_controllen = sizeof(rights) };
	struct linger linger = { 0 };
	int type = 0, accepted;
	ssize_t got;

	getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){ sizeof(type) });
	if (type != SOCK_SEQPACKET)
		return (int)anyv_fd_result(-EINVAL);
	got = recvmsg(fd, &message, flags & SOCK_CLOEXEC ? MSG_CMSG_CLOEXEC : 0);
	if (got < 0)
		return -1;
	if (!got)
		return (int)anyv_fd_result(anyv_fail(
			EINVAL, "accept: the process that made this SDP listener has ended"));
	if (!message.msg_controllen)
		return (int)anyv_fd_result(-EMFILE);
	memcpy(&accepted, CMSG_DATA(&rights.header), sizeof(accepted));
	getsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, &(socklen_t){ sizeof(linger) });
	if (linger.l_onoff)
		setsockopt(accepted, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger));
	if (flags & SOCK_NONBLOCK)
		fcntl(accepted, F_SETFL, O_NONBLOCK);
	if (address && length && anyv_proxy_address(accepted, true, address, length))
		*length = 0;
	return accepted;
}

/* The kernel's MSG_WAITALL would drop a reset that follows some bytes. */
ssize_t anyv_proxy_receive_all(int fd, struct msghdr *message, int flags)
{
	uint64_t start = anyv_now();
	ssize_t got = recvmsg(fd, message, flags & ~MSG_WAITALL);

	if (got <= 0 || flags & (MSG_DONTWAIT | MSG_PEEK) || fcntl(fd, F_GETFL) & O_NONBLOCK)
		return got;
	return anyv_tcp_receive_rest(fd, message, (size_t)got, start);
}
