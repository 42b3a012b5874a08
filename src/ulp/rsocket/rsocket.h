/* rsockets, for the descriptor layer. The calls return -errno, and are made without the lock. */
#pragma once

#include "ulp/socket/socket.h"

anyv_socket_maker anyv_rs_make_stream, anyv_rs_make_datagram;

int64_t anyv_rs_iomap(int fd, void *address, size_t length, int protection, int64_t offset);
int anyv_rs_iounmap(int fd, void *address, size_t length);
ssize_t anyv_rs_iowrite(int fd, const void *data, size_t length, int64_t offset, int flags);
