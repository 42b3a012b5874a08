#include "observe/supervisor.h"

#include "observe/calls.h"

#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define NAME(name, text) text,
const char *const anyv_object_names[ANYV_OBJECT_KIND_COUNT] = { ANYV_OBJECT_KINDS(NAME) };

static struct sockaddr_un launcher, sweep;

static void find(struct sockaddr_un *address, const char *variable)
{
	const char *path = secure_getenv(variable);

	address->sun_family = AF_UNIX;
	snprintf(address->sun_path, sizeof(address->sun_path), "%s", path ? path : "");
}

/* Before the program can change its environment, or a launcher put its own socket there. */
__attribute__((constructor)) static void find_supervisors(void)
{
	find(&launcher, ANYV_CHECK_SOCKET);
	find(&sweep, ANYV_SWEEP_SOCKET);
}

static bool tell(const struct sockaddr_un *address, const struct anyv_note *note, bool wait)
{
	char *text = note->text ? note->text : "";
	struct iovec pieces[] = { { (void *)note, offsetof(struct anyv_note, text) },
				  { text, strlen(text) + 1 } };
	const struct msghdr message = { .msg_iov = pieces, .msg_iovlen = 2 };
	int fd, cancel_state;
	bool told;

	if (!address->sun_path[0])
		return false;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	told = fd >= 0 &&
	       !TEMP_FAILURE_RETRY(connect(fd, (const void *)address, sizeof(*address))) &&
	       TEMP_FAILURE_RETRY(sendmsg(fd, &message, MSG_NOSIGNAL)) > 0;
	if (told && wait)
		TEMP_FAILURE_RETRY(recv(fd, &(char){ 0 }, 1, 0));
	if (fd >= 0)
		close(fd);
	pthread_setcancelstate(cancel_state, NULL);
	return told;
}

bool anyv_is_swept(void)
{
	return sweep.sun_path[0];
}

void anyv_tell_sweep(struct anyv_note *note)
{
	if (!anyv_is_swept())
		return;
	note->process = anyv_process_number();
	tell(&sweep, note, true);
}

bool anyv_tell_launcher(const struct anyv_note *note)
{
	return tell(&launcher, note, false);
}
