#include "handover.h"

#include "pairs.h"

#include <signal.h>
#include <sys/wait.h>

long (*raw_call)(long number, ...);

__attribute__((constructor)) static void find_raw_call(void)
{
	raw_call = find_in_libc("syscall");
}

union rights {
	struct cmsghdr header;
	char room[CMSG_SPACE(sizeof(int))];
};

static int transfer_descriptor(int channel, int fd)
{
	union rights control = { .header = { CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS } };
	struct msghdr message = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 },
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = sizeof(control) };

	memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
	CHECK((fd < 0 ? recvmsg(channel, &message, 0) : sendmsg(channel, &message, 0)) == 1);
	memcpy(&fd, CMSG_DATA(&control.header), sizeof(fd));
	return fd;
}

void pass_descriptor(int channel, int fd)
{
	transfer_descriptor(channel, fd);
}

int take_descriptor(int channel)
{
	return transfer_descriptor(channel, -1);
}

void stop_child(pid_t child)
{
	CHECK(!kill(child, SIGSTOP) && waitpid(child, NULL, WUNTRACED) == child);
}
