/* A pcap file of Ethernet frames, which any number of processes append to at once. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Creates the file if need be. With `afresh` it is emptied, unless another process has it open this
 * way. Returns a close-on-exec descriptor, or -errno with the cause in `why`. */
int anyv_capture_open(const char *path, bool afresh, char *why, size_t why_size);

/* One write, so frames never mix. 0 or -errno. Not a cancellation point. */
int anyv_capture_append(int fd, const void *frame, size_t size);

/* A writer may claim names, such as its addresses, until it closes the file; others can ask. */
void anyv_capture_claim(int fd, const void *name, size_t size);
bool anyv_capture_is_claimed(int fd, const void *name, size_t size);
