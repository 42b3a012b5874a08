#include "ulp/bridge/stream.h"

#include "base/timer.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

enum {
	MOST_PARTS = 256,
	READS_PER_TURN = 16, /* so that one busy stream does not starve the others */
};

#define LINGER (2 * ANYV_SECOND)
#define LINGER_FOR_REST (10 * ANYV_SECOND)

static void halt(struct anyv_stream *stream)
{
	stream->stopped = true;
	stream->reading = false;
	stream->outputs = (struct anyv_list){ 0 };
	anyv_task_cancel(stream->reactor, &stream->service);
	anyv_reactor_watch(stream->reactor, &stream->source, 0);
}

static void break_off(struct anyv_stream *stream, int error)
{
	halt(stream);
	stream->ops->ended(stream, error);
}

static struct anyv_output *output_of(struct anyv_node *node)
{
	return ANYV_CONTAINER(node, struct anyv_output, node);
}

/* Returns how many parts, and their total in `length`. */
static size_t gather(const struct anyv_stream *stream, struct iovec *parts, size_t *length)
{
	size_t count = 0, skip = stream->written;

	*length = 0;
	for (struct anyv_node *node = stream->outputs.first; node; node = node->next)
		for (unsigned i = 0; i < output_of(node)->count; i++) {
			struct iovec part = output_of(node)->parts[i];

			if (skip >= part.iov_len) {
				skip -= part.iov_len;
				continue;
			}
			parts[count] =
				(struct iovec){ (char *)part.iov_base + skip, part.iov_len - skip };
			*length += parts[count].iov_len;
			skip = 0;
			if (++count == MOST_PARTS)
				return count;
		}
	return count;
}

static void retire(struct anyv_stream *stream)
{
	while (stream->outputs.first) {
		struct anyv_output *output = output_of(stream->outputs.first);
		size_t length = 0;

		for (unsigned i = 0; i < output->count; i++)
			length += output->parts[i].iov_len;
		if (stream->written < length)
			return;
		stream->written -= length;
		anyv_list_pop(&stream->outputs);
		if (output->done && !stream->stopped)
			output->done(output);
	}
}

static int flush(struct anyv_stream *stream)
{
	while (stream->connected && !stream->full && stream->outputs.first) {
		struct iovec parts[MOST_PARTS];
		size_t length;
		struct msghdr message = { .msg_iov = parts,
					  .msg_iovlen = gather(stream, parts, &length) };
		ssize_t sent = sendmsg(stream->source.fd, &message, MSG_NOSIGNAL);

		if (sent < 0 && errno != EAGAIN)
			return -errno;
		sent = ANYV_MAX(sent, 0);
		stream->full = (size_t)sent < length;
		stream->written += (size_t)sent;
		retire(stream);
		if (!stream->stopped)
			stream->ops->moved(stream, 0, (size_t)sent);
	}
	return 0;
}

static void advance(struct anyv_stream *stream, size_t length)
{
	if (stream->to)
		stream->to += length;
	stream->wanted -= length;
}

/* Reads into the caller's memory, and what follows into `ahead`, which is empty. */
static void receive(struct anyv_stream *stream)
{
	size_t direct = stream->to ? stream->wanted : 0;
	struct iovec parts[] = { { stream->to, direct }, { stream->ahead, ANYV_STREAM_AHEAD } };
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = ANYV_COUNT(parts) };
	ssize_t got = recvmsg(stream->source.fd, &message, 0);

	stream->readable = got == (ssize_t)(direct + ANYV_STREAM_AHEAD);
	if (got > 0) {
		direct = ANYV_MIN(direct, (size_t)got);
		advance(stream, direct);
		stream->ahead_start = 0;
		stream->ahead_end = (size_t)got - direct;
		stream->ops->moved(stream, (size_t)got, 0);
	} else if (got == 0) {
		stream->at_end = true;
		stream->ops->ended(stream, 0);
	} else if (errno != EAGAIN) {
		break_off(stream, -errno);
	}
}

static void fill(struct anyv_stream *stream)
{
	for (int reads = 0; stream->reading;) {
		size_t length = ANYV_MIN(stream->wanted, stream->ahead_end - stream->ahead_start);

		if (stream->to)
			memcpy(stream->to, stream->ahead + stream->ahead_start, length);
		stream->ahead_start += length;
		advance(stream, length);
		if (!stream->wanted) {
			stream->reading = false;
			stream->ops->filled(stream);
		} else if (!stream->readable) {
			return;
		} else if (reads++ == READS_PER_TURN) {
			stream->readable = false; /* epoll will say so again */
		} else {
			receive(stream);
		}
	}
}

static void serve(struct anyv_stream *stream)
{
	uint32_t events = 0;
	int error;

	/* A finished write may make room for a read, and a read may queue a write. */
	do {
		fill(stream);
		anyv_task_cancel(stream->reactor, &stream->service);
		error = flush(stream);
	} while (!error && stream->service.node.linked);
	if (stream->stopped)
		return;
	/* Input stays watched until some is known to wait, which saves most changes. */
	if (!stream->readable && !stream->at_end)
		events |= EPOLLIN;
	if (stream->full || !stream->connected)
		events |= EPOLLOUT;
	if (!error)
		error = anyv_reactor_watch(stream->reactor, &stream->source, events);
	if (error)
		break_off(stream, error);
}

static void run_service(struct anyv_task *task)
{
	serve(ANYV_CONTAINER(task, struct anyv_stream, service));
}

static void on_ready(struct anyv_source *source, uint32_t events)
{
	struct anyv_stream *stream = ANYV_CONTAINER(source, struct anyv_stream, source);

	if (!stream->connected) {
		int error = 0;

		getsockopt(source->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){ sizeof(error) });
		if (error) {
			break_off(stream, -error);
			return;
		}
		stream->connected = true;
	}
	if (events & (EPOLLIN | EPOLLHUP | EPOLLERR))
		stream->readable = !stream->at_end;
	if (events & (EPOLLOUT | EPOLLHUP | EPOLLERR))
		stream->full = false;
	serve(stream);
}

static void begin(struct anyv_stream *stream, int fd)
{
	/* A host that vanishes is noticed after a minute. */
	static const struct {
		int level, name, value;
	} options[] = {
		{ IPPROTO_TCP, TCP_NODELAY, 1 },   { SOL_SOCKET, SO_KEEPALIVE, 1 },
		{ IPPROTO_TCP, TCP_KEEPIDLE, 30 }, { IPPROTO_TCP, TCP_KEEPINTVL, 10 },
		{ IPPROTO_TCP, TCP_KEEPCNT, 3 },
	};

	for (size_t i = 0; i < ANYV_COUNT(options); i++)
		setsockopt(fd, options[i].level, options[i].name, &options[i].value, sizeof(int));
	stream->open = true;
	stream->source = (struct anyv_source){ .fd = fd, .ready = on_ready };
	stream->service.run = run_service;
	anyv_task_defer(stream->reactor, &stream->service);
}

void anyv_stream_adopt(struct anyv_stream *stream, int fd)
{
	stream->connected = true;
	begin(stream, fd);
}

int anyv_stream_dial(struct anyv_stream *stream, const struct sockaddr_storage *address)
{
	int fd = socket(address->ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return -errno;
	begin(stream, fd);
	if (connect(fd, (const struct sockaddr *)address, sizeof(*address)) && errno != EINPROGRESS)
		return -errno;
	return 0;
}

void anyv_stream_read(struct anyv_stream *stream, void *to, size_t length)
{
	if (stream->stopped)
		return;
	stream->reading = true;
	stream->to = to;
	stream->wanted = length;
	anyv_task_defer(stream->reactor, &stream->service);
}

void anyv_stream_write(struct anyv_stream *stream, struct anyv_output *output)
{
	if (stream->stopped)
		return;
	output->node = (struct anyv_node){ 0 };
	anyv_list_append(&stream->outputs, &output->node);
	anyv_task_defer(stream->reactor, &stream->service);
}

/* Makes the outputs, which their owners will free, into one of ours. */
static bool copy_outputs(struct anyv_stream *stream)
{
	FILE *copy = open_memstream((char **)&stream->copy.iov_base, &stream->copy.iov_len);
	bool whole = copy;

	anyv_list_for_each (node, &stream->outputs)
		for (unsigned i = 0; whole && i < output_of(node)->count; i++) {
			struct iovec part = output_of(node)->parts[i];

			whole = fwrite(part.iov_base, 1, part.iov_len, copy) == part.iov_len;
		}
	stream->rest = (struct anyv_output){ .parts = &stream->copy, .count = 1 };
	return copy && !fclose(copy) && whole;
}

void anyv_stream_stop(struct anyv_stream *stream)
{
	bool copied;

	if (stream->stopped)
		return;
	stream->stopped = true;
	copied = !flush(stream) && stream->outputs.first && stream->delivers_rest &&
		 copy_outputs(stream);
	halt(stream);
	if (copied)
		anyv_list_append(&stream->outputs, &stream->rest.node);
}

static void finish(struct anyv_stream *stream)
{
	anyv_alarm_stop(stream->reactor, &stream->linger);
	anyv_reactor_watch(stream->reactor, &stream->source, 0);
	if (stream->open)
		close(stream->source.fd);
	free(stream->copy.iov_base);
	stream->ops->closed(stream);
}

/* To close over unread input would reset the connection, and lose replies on their way. */
static void linger(struct anyv_source *source, uint32_t events)
{
	struct anyv_stream *stream = ANYV_CONTAINER(source, struct anyv_stream, source);
	ssize_t got = recv(source->fd, NULL, 1 << 20, MSG_TRUNC);
	bool lost;

	stream->full = false;
	lost = (got < 0 && errno != EAGAIN) || flush(stream) ||
	       (!stream->outputs.first && shutdown(source->fd, SHUT_WR));
	events = (got ? EPOLLIN : 0) | (stream->outputs.first ? EPOLLOUT : 0);
	if (lost || !events || anyv_reactor_watch(stream->reactor, source, events))
		finish(stream);
}

static void stop_lingering(struct anyv_alarm *alarm)
{
	finish(ANYV_CONTAINER(alarm, struct anyv_stream, linger));
}

void anyv_stream_close(struct anyv_stream *stream)
{
	stream->source.ready = linger;
	stream->linger.ring = stop_lingering;
	anyv_alarm_start(stream->reactor, &stream->linger,
			 stream->outputs.first ? LINGER_FOR_REST : LINGER);
	if (stream->connected)
		linger(&stream->source, 0);
	else
		finish(stream);
}
