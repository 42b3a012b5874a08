/* The TCP side of a session: exact reads and queued writes, both in the caller's memory. */
#pragma once

#include "ulp/reactor/reactor.h"

#include <sys/uio.h>

/* Bytes to write. Set the first three; they and the bytes must stay until `done`. */
struct anyv_output {
	const struct iovec *parts; /* any number; a part may be empty */
	unsigned count;
	void (*done)(struct anyv_output *output); /* the kernel has it all; may be NULL */
	struct anyv_node node;
};

struct anyv_stream;

struct anyv_stream_ops {
	void (*filled)(struct anyv_stream *stream);
	void (*moved)(struct anyv_stream *stream, size_t read, size_t written);
	/* With 0 the peer has sent its last byte, and writes go on. After -errno nothing does. */
	void (*ended)(struct anyv_stream *stream, int error);
	void (*closed)(struct anyv_stream *stream); /* may free the stream */
};

enum { ANYV_STREAM_AHEAD = 8192 };

/* Zero it and set the first group. */
struct anyv_stream {
	struct anyv_reactor *reactor;
	const struct anyv_stream_ops *ops;
	bool delivers_rest; /* what is unwritten when it stops */

	struct anyv_source source;
	struct anyv_task service;
	struct anyv_alarm linger;
	bool open, connected, readable, full, at_end, stopped;

	bool reading;
	uint8_t *to;
	size_t wanted;
	size_t ahead_start, ahead_end;
	uint8_t ahead[ANYV_STREAM_AHEAD];

	struct anyv_list outputs;
	size_t written; /* of the first output */
	struct anyv_output rest;
	struct iovec copy; /* its bytes */
};

/* Takes over a connected socket that does not block. */
void anyv_stream_adopt(struct anyv_stream *stream, int fd);
/* Returns 0 or -errno; a later failure comes through ended(). */
int anyv_stream_dial(struct anyv_stream *stream, const struct sockaddr_storage *address);

void anyv_stream_read(struct anyv_stream *stream, void *to, size_t length);
void anyv_stream_write(struct anyv_stream *stream, struct anyv_output *output);

/* Writes what the socket takes at once, copies or forgets the rest, and forgets the read. Only
 * closed() may follow. */
void anyv_stream_stop(struct anyv_stream *stream);
/* Once it has stopped: lets the peer take what was written, and calls closed(), perhaps at once.
 * Not from one of the stream's callbacks. */
void anyv_stream_close(struct anyv_stream *stream);
