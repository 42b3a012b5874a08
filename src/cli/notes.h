/* The receiving end of observe/supervisor.h. */
#pragma once

#include "observe/supervisor.h"

#include <sys/types.h>

struct anyv_note_listener {
	int fd; /* readable when a note waits */
	char directory[32];
};

/* Names the socket in the environment, as `variable`. */
void anyv_note_listener_open(struct anyv_note_listener *listener, const char *variable);
void anyv_note_listener_close(struct anyv_note_listener *listener);

/* Gives -1 if no note waits. Otherwise its sender may wait until the descriptor given is closed.
 * The text lasts until the next call. */
int anyv_note_listener_take(struct anyv_note_listener *listener, struct anyv_note *note,
			    pid_t *sender);
