/* Large mappings of which little is ever touched, and the memfds behind them. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* mmap, left out of forked children, core dumps and mlockall(MCL_FUTURE). NULL with errno set. */
void *anyv_sparse_map(size_t length, int protection, int flags, int fd, uint64_t offset);

/* memfd_create, close-on-exec and above 2: a daemon that has closed stderr may still write to it.
 */
int anyv_sparse_file(const char *name, unsigned flags);
