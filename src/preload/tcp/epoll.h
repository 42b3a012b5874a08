/* What is noted of the program's epoll sets. The kernel's set stays complete, but changes for moved
 * connections wait until it is next asked, since event loops make several for each message. */
#pragma once

#include "preload/tcp/state.h"

/* The set may be waited on in ways that we do not see: no change waits any more. */
void anyv_tcp_set_expose(struct anyv_tcp_file *set);
/* This thread is about to read the socket, which exposes a set that another waits on. */
void anyv_tcp_set_note_reader(const struct anyv_tcp_file *file);
/* It is about to be closed. */
void anyv_tcp_set_forget(struct anyv_tcp_file *set);
/* Leaves the socket's place in its set, if it has one, to the kernel. */
void anyv_tcp_set_leave(struct anyv_tcp_file *file);
