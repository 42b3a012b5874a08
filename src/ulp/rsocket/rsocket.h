/* rsockets, for the descriptor layer. The calls return -errno, and are made without the lock. */
#pragma once

#include "ulp/socket/socket.h"

anyv_socket_maker anyv_rs_make_stream, anyv_rs_make_datagram;

/* If `fd` is a stream that has been shut down, or is `closing`, waits until the peer's device has
 * all that was sent. No kernel would send it after an _exit(). */
void anyv_rs_settle(int fd, bool closing);

int64_t anyv_rs_iomap(int fd, void *address, size_t length, int protection, int64_t offset);
int anyv_rs_iounmap(int fd, void *address, size_t length);
ssize_t anyv_rs_iowrite(int fd, const void *data, size_t length, int64_t offset, int flags);
