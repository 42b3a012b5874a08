/* Bytes that came over SDP and that the program had not read when its connection went back to the
 * kernel. They wait in a file, whose position every process that has the socket shares. */
#pragma once

#include "ulp/socket/socket.h"

struct anyv_unread {
	int fd; /* -1 while there are none */
};

/* `socket` is the descriptor that they belong to. */
int anyv_unread_append(struct anyv_unread *unread, int socket, const void *data, size_t length);
size_t anyv_unread_size(const struct anyv_unread *unread);
/* Follows MSG_PEEK and MSG_TRUNC. Closes the file when it has been read to its end. */
size_t anyv_unread_take(struct anyv_unread *unread, struct anyv_io *io);
void anyv_unread_close(struct anyv_unread *unread);

/* Whether a program that closes every descriptor must be kept from closing this one. No lock. */
bool anyv_unread_guards(int fd);
/* The lowest such descriptor from `fd` on, or -1. */
int anyv_unread_next(int fd);

/* After an exec: calls `found` for each inherited file, with its socket. */
void anyv_unread_find(void (*found)(int socket, int file));
