#include "cli/notes.h"

#include "base/directory.h"
#include "cli/environment.h"
#include "cli/temporary.h"
#include "observe/calls.h"

#include <poll.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define SENDER_PATIENCE_MS 10000 /* between connecting and sending */

void anyv_note_listener_open(struct anyv_note_listener *listener, const char *variable)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };

	anyv_temporary_make("notes", listener->directory, sizeof(listener->directory));
	snprintf(address.sun_path, sizeof(address.sun_path), "%s/socket", listener->directory);
	listener->fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (listener->fd < 0 || bind(listener->fd, (void *)&address, sizeof(address)) ||
	    listen(listener->fd, SOMAXCONN)) {
		int error = errno;

		anyv_directory_remove(listener->directory);
		anyv_cli_fail("cannot listen at %s: %s", address.sun_path, strerror(error));
	}
	anyv_set_variable(variable, address.sun_path);
}

void anyv_note_listener_close(struct anyv_note_listener *listener)
{
	close(listener->fd);
	anyv_directory_remove(listener->directory);
}

int anyv_note_listener_take(struct anyv_note_listener *listener, struct anyv_note *note,
			    pid_t *sender)
{
	static char text[ANYV_NOTE_TEXT_SIZE];
	struct iovec pieces[] = { { note, offsetof(struct anyv_note, text) },
				  { text, sizeof(text) - 1 } };
	struct msghdr message = { .msg_iov = pieces, .msg_iovlen = 2 };

	for (int fd; (fd = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC)) >= 0; close(fd)) {
		struct ucred peer;

		memset(text, 0, sizeof(text));
		poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, SENDER_PATIENCE_MS);
		if (recvmsg(fd, &message, MSG_DONTWAIT) <= (ssize_t)pieces[0].iov_len ||
		    note->call >= ANYV_FALLIBLE_CALL_COUNT ||
		    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) }))
			continue;
		note->text = text;
		*sender = peer.pid;
		return fd;
	}
	return -1;
}
