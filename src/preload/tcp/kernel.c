#include "preload/tcp/kernel.h"

#include "preload/next.h"

#include <errno.h>
#include <gnu/lib-names.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <string.h>

enum { STATE_ESTABLISHED = 1, STATE_CLOSE_WAIT = 8 };

static long (*libc_syscall)(long number, ...);

union rights {
	struct cmsghdr header;
	char room[CMSG_SPACE(ANYV_MOST_RIGHTS * sizeof(int))];
};

bool anyv_kernel_prepare(void)
{
	libc_syscall = dlvsym(dlopen(LIBC_SO, RTLD_NOW | RTLD_NOLOAD), "syscall", FIRST_GLIBC);
	return libc_syscall;
}

long anyv_kernel_call(long number, const long words[6])
{
	int saved_errno = errno;
	long result =
		libc_syscall(number, words[0], words[1], words[2], words[3], words[4], words[5]);

	result = result == -1 ? -errno : result;
	errno = saved_errno;
	return result;
}

int anyv_kernel_totals(int fd, struct anyv_tcp_totals *totals)
{
	struct tcp_info info = { 0 };
	long error = ANYV_KERNEL(getsockopt, fd, IPPROTO_TCP, TCP_INFO, (long)&info,
				 (long)&(socklen_t){ sizeof(info) });

	*totals = (struct anyv_tcp_totals){
		info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_notsent_bytes,
		info.tcpi_bytes_received,
		info.tcpi_state == STATE_ESTABLISHED || info.tcpi_state == STATE_CLOSE_WAIT
	};
	return (int)error;
}

uint64_t anyv_kernel_cookie(int fd)
{
	uint64_t cookie = 0;

	ANYV_KERNEL(getsockopt, fd, SOL_SOCKET, SO_COOKIE, (long)&cookie,
		    (long)&(socklen_t){ sizeof(cookie) });
	return cookie;
}

int anyv_kernel_option(int fd, int level, int name)
{
	int value = 0;

	ANYV_KERNEL(getsockopt, fd, level, name, (long)&value, (long)&(socklen_t){ sizeof(value) });
	return value;
}

void anyv_kernel_set_option(int fd, int level, int name, int value)
{
	ANYV_KERNEL(setsockopt, fd, level, name, (long)&value, sizeof(value));
}

unsigned anyv_kernel_address(struct sockaddr_un *address, const uint64_t *name, size_t words)
{
	static const char prefix[] = "\0anyverbs-tcp-";
	char *next = address->sun_path + sizeof(prefix) - 1;

	address->sun_family = AF_UNIX;
	memcpy(address->sun_path, prefix, sizeof(prefix));
	for (size_t digit = 0; digit < 16 * words; digit++)
		*next++ = "0123456789abcdef"[name[digit / 16] >> 4 * (digit % 16) & 15];
	return (unsigned)(next - (char *)address);
}

int anyv_kernel_send(int fd, const struct sockaddr_un *to, unsigned to_length, const void *bytes,
		     size_t length, const int *rights, size_t count)
{
	union rights control = { .room = { 0 } };
	struct msghdr message = { .msg_name = (void *)to,
				  .msg_namelen = to_length,
				  .msg_iov = &(struct iovec){ (void *)bytes, length },
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = count ? CMSG_SPACE(count * sizeof(int)) : 0 };
	long result;

	control.header = (struct cmsghdr){ CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS };
	if (count)
		memcpy(CMSG_DATA(&control.header), rights, count * sizeof(int));
	result = ANYV_KERNEL(sendmsg, fd, (long)&message, MSG_DONTWAIT | MSG_NOSIGNAL);
	return result < 0 ? (int)result : 0;
}

int anyv_kernel_receive(int fd, void *bytes, size_t length, int *rights, size_t count, int flags)
{
	union rights control = { .room = { 0 } };
	struct msghdr message = { .msg_iov = &(struct iovec){ bytes, length },
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = count ? CMSG_LEN(count * sizeof(int)) : 0 };
	long result = ANYV_KERNEL(recvmsg, fd, (long)&message, flags | MSG_DONTWAIT);
	size_t got;

	if (result < 0)
		return (int)result;
	got = message.msg_controllen ? (control.header.cmsg_len - CMSG_LEN(0)) / sizeof(int) : 0;
	if (got)
		memcpy(rights, CMSG_DATA(&control.header), got * sizeof(int));
	if ((size_t)result == length && got == count)
		return 0;
	while (got)
		anyv_kernel_close(&rights[--got]);
	return -EPROTO;
}

void anyv_kernel_close(int *fd)
{
	if (*fd >= 0)
		ANYV_KERNEL(close, *fd);
	*fd = -1;
}
