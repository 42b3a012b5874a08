/* How a TCP connection moves to SDP, and how it comes back. */
#include "observe/log.h"
#include "preload/sockets/tcp.h"
#include "ulp/sdp/socket.h"

#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#define VERDICT_TIME ANYV_SECOND
#define RECALL_PATIENCE (10 * ANYV_SECOND)
#define LINGER_CHECK (100 * ANYV_MS)
#define LINGER_TIME (120 * ANYV_SECOND)
/* A peer stops writing at a recall, when it has at most 4 MiB queued and less on the way. */
#define MOST_DRAINED (16 << 20)

static unsigned recalls;

void anyv_tcp_set_sdp_option(struct anyv_tcp *tcp, int level, int name, int value)
{
	tcp->sdp->ops->set_option(tcp->sdp, level, name, &value, sizeof(value));
}

void anyv_tcp_drop_sdp(struct anyv_tcp *tcp)
{
	if (!tcp->sdp)
		return;
	anyv_list_remove(&tcp->sdp->observers, &tcp->observer.node);
	tcp->sdp->ops->close(tcp->sdp);
	tcp->sdp = NULL;
}

void anyv_tcp_start_alarm(struct anyv_tcp *tcp, uint64_t delay)
{
	tcp->overdue = false;
	anyv_alarm_start(anyv_sockets_reactor(), &tcp->alarm, delay);
}

static void stop_alarm(struct anyv_tcp *tcp)
{
	tcp->overdue = false;
	if (tcp->alarm.node.linked)
		anyv_alarm_stop(anyv_sockets_reactor(), &tcp->alarm);
}

void anyv_tcp_settle(struct anyv_tcp *tcp)
{
	if (tcp->phase == ANYV_TCP_PLAIN && tcp->unread.fd < 0 && !tcp->socket.error &&
	    !tcp->kernel_error)
		anyv_socket_release(&tcp->socket);
}

static void end_sdp(struct anyv_tcp *tcp)
{
	recalls -= tcp->recalling;
	tcp->recalling = tcp->broken = tcp->writes_moved = false;
	tcp->phase = ANYV_TCP_PLAIN;
	anyv_tcp_drop_sdp(tcp);
	stop_alarm(tcp);
}

void anyv_tcp_give_up(struct anyv_tcp *tcp)
{
	bool was_joined = tcp->phase == ANYV_TCP_JOINED;

	end_sdp(tcp);
	anyv_socket_changed(&tcp->socket, was_joined ? ANYV_POLL_ALL : 0);
	anyv_tcp_settle(tcp);
}

/* Bytes are lost, and neither program may take the stream for whole. */
static void reset(struct anyv_tcp *tcp, const char *why)
{
	anyv_detail("resetting the TCP connection on descriptor %d: %s", tcp->socket.fd, why);
	(void)!connect(tcp->socket.fd, &(struct sockaddr){ .sa_family = AF_UNSPEC },
		       sizeof(struct sockaddr));
	anyv_tcp_give_up(tcp);
}

static bool greet(struct anyv_tcp *tcp, const void *bytes, size_t length)
{
	struct msghdr message = { .msg_iov = &(struct iovec){ (void *)bytes, length },
				  .msg_iovlen = 1 };
	struct anyv_io io;

	anyv_io_start(&io, &message, 0);
	return anyv_tcp_sdp_transfer(tcp, &io, true) == (ssize_t)length;
}

static ssize_t read_sdp(struct anyv_tcp *tcp, void *to, size_t length, bool from_kernel)
{
	struct msghdr message = { .msg_iov = &(struct iovec){ to, length }, .msg_iovlen = 1 };
	struct anyv_io io;

	anyv_io_start(&io, &message, to ? 0 : MSG_TRUNC);
	return from_kernel ? anyv_tcp_kernel_receive(tcp, &io, length)
			   : anyv_tcp_sdp_transfer(tcp, &io, false);
}

static void join(struct anyv_tcp *tcp)
{
	tcp->phase = ANYV_TCP_JOINED;
	stop_alarm(tcp);
	greet(tcp, &(uint8_t){ ANYV_GREETING_READY }, 1);
	anyv_tcp_watch_kernel(tcp);
}

static void end_sdp_writes(struct anyv_tcp *tcp)
{
	if (tcp->sdp_write_ended)
		return;
	tcp->sdp_write_ended = true;
	tcp->sdp->ops->shutdown(tcp->sdp, SHUT_WR);
}

/* Returns false if the peer does not speak this protocol. */
static bool exchange_greetings(struct anyv_tcp *tcp)
{
	uint8_t bytes[ANYV_GREETING_SIZE];
	ssize_t got;

	if (anyv_tcp_knows_offset(tcp) || tcp->sdp_read_ended)
		return true;
	got = read_sdp(tcp, bytes, anyv_greeting_lacks(&tcp->greeting), false);
	if (got <= 0)
		return true;
	if (!anyv_greeting_take(&tcp->greeting, bytes, (size_t)got))
		return false;
	if (!tcp->writes_moved && !tcp->sdp_write_ended) {
		uint64_t offset = htobe64(anyv_load(&tcp->counts->written));

		tcp->writes_moved = true;
		greet(tcp, &offset, sizeof(offset));
	}
	anyv_socket_changed(&tcp->socket, (tcp->wants_room ? POLLOUT : 0) |
						  (tcp->sdp->ops->poll(tcp->sdp) & POLLIN));
	return exchange_greetings(tcp);
}

static int sdp_readable(struct anyv_tcp *tcp)
{
	int readable = 0;

	tcp->sdp->ops->ioctl(tcp->sdp, FIONREAD, &readable);
	return readable;
}

/* Moves what has come over SDP, and the kernel's bytes before it, to the file of unread bytes.
 * Returns 0 when SDP has no more for now, -EAGAIN while it waits for the kernel, or an error. */
static int drain(struct anyv_tcp *tcp)
{
	static char buffer[64 * 1024]; /* under the lock */

	while (!tcp->sdp_read_ended && anyv_tcp_knows_offset(tcp) && sdp_readable(tcp)) {
		uint64_t prefix = anyv_tcp_prefix(tcp);
		ssize_t got = read_sdp(tcp, buffer,
				       prefix ? ANYV_MIN(prefix, sizeof(buffer)) : sizeof(buffer),
				       prefix);
		int error;

		if (got <= 0)
			return got ? (int)got : -ECONNRESET;
		tcp->drained += prefix ? 0 : (size_t)got;
		if (tcp->drained > MOST_DRAINED)
			return -EPROTO;
		error = anyv_unread_append(&tcp->unread, tcp->socket.fd, buffer, (size_t)got);
		if (error)
			return error;
	}
	/* Nothing is readable, so this only looks for the end. */
	if (!tcp->sdp_read_ended && !sdp_readable(tcp))
		read_sdp(tcp, buffer, 1, false);
	return 0;
}

static bool kernel_has_hung_up(const struct anyv_tcp *tcp)
{
	struct pollfd fd = { .fd = tcp->socket.fd, .events = POLLRDHUP };

	return poll(&fd, 1, 0) > 0;
}

/* SDP has failed. A peer that has died also ends the kernel's connection; one that lives has lost
 * bytes. */
static void judge_failure(struct anyv_tcp *tcp, bool recalled)
{
	if (!kernel_has_hung_up(tcp)) {
		if (tcp->overdue)
			reset(tcp, "its SDP stream has failed");
		else if (!tcp->alarm.node.linked)
			anyv_tcp_start_alarm(tcp, VERDICT_TIME);
		return;
	}
	if (!tcp->sdp_read_ended && (recalled || anyv_sdp_starved(tcp->sdp) ||
				     (!anyv_tcp_prefix(tcp) && anyv_tcp_kernel_readable(tcp))))
		reset(tcp, "its peer has gone, and may have had more to send");
	else
		anyv_tcp_give_up(tcp);
}

/* Across a network, only a probe finds that the peer's process has died. */
static void probe_if_orphaned(struct anyv_tcp *tcp)
{
	bool wanted = tcp->hung_up && !(tcp->sdp->ops->poll(tcp->sdp) & POLLRDHUP);

	if (wanted == tcp->probing)
		return;
	tcp->probing = wanted;
	anyv_tcp_set_sdp_option(tcp, IPPROTO_TCP, TCP_KEEPIDLE, 1);
	anyv_tcp_set_sdp_option(tcp, SOL_SOCKET, SO_KEEPALIVE, wanted);
}

static void advance_joined(struct anyv_tcp *tcp)
{
	bool recalled = anyv_sdp_recalled(tcp->sdp), ending = recalled || tcp->recalling;
	int error;

	if (!exchange_greetings(tcp)) {
		reset(tcp, "its peer's SDP stream starts with no greeting");
		return;
	}
	tcp->broken |= anyv_socket_events(tcp->sdp) & POLLERR;
	if (!tcp->greeting.length && (tcp->broken || tcp->sdp_read_ended)) {
		anyv_tcp_give_up(tcp);
		return;
	}
	if (ending || (tcp->write_shut && tcp->writes_moved))
		end_sdp_writes(tcp);
	if (!ending && !tcp->broken) {
		probe_if_orphaned(tcp);
		if (tcp->sdp_read_ended && tcp->sdp_write_ended)
			anyv_tcp_give_up(tcp);
		return;
	}
	error = drain(tcp);
	anyv_socket_changed(&tcp->socket, POLLIN | POLLOUT);
	if (error && error != -EAGAIN)
		reset(tcp, strerror(-error));
	else if (ending && tcp->sdp_read_ended)
		anyv_tcp_give_up(tcp);
	else if (tcp->broken && !error)
		judge_failure(tcp, recalled);
}

static void stop_lingering(struct anyv_tcp *tcp)
{
	anyv_sockets_linger(-tcp->lingers);
	tcp->lingers = false;
}

static void destroy(struct anyv_tcp *tcp)
{
	end_sdp(tcp);
	stop_lingering(tcp);
	if (tcp->task.node.linked)
		anyv_task_cancel(anyv_sockets_reactor(), &tcp->task);
	if (tcp->counts != &tcp->own_counts) {
		atomic_fetch_sub(&tcp->counts->holders, 1);
		munmap(tcp->counts, sizeof(*tcp->counts));
	}
	free(tcp);
}

/* Closing the SDP socket while bytes may still arrive would abort it, and lose those of ours. */
static void advance_closed(struct anyv_tcp *tcp)
{
	ssize_t got;

	while ((got = read_sdp(tcp, NULL, INT32_MAX, false)) > 0)
		continue;
	if (got != -EAGAIN || (tcp->overdue && anyv_now() > tcp->patience_ends)) {
		destroy(tcp);
	} else if (tcp->overdue) {
		/* The peer is stopped. An exit need not wait for it if it has everything. */
		if (!anyv_socket_unsent(tcp->sdp))
			stop_lingering(tcp);
		anyv_tcp_start_alarm(tcp, tcp->lingers ? LINGER_CHECK : LINGER_TIME);
	}
}

void anyv_tcp_advance(struct anyv_tcp *tcp)
{
	if (tcp->closed) {
		advance_closed(tcp);
		return;
	}
	if (anyv_tcp_has_met(tcp))
		join(tcp);
	if (tcp->phase == ANYV_TCP_JOINED)
		advance_joined(tcp);
	else if (tcp->overdue)
		anyv_tcp_give_up(tcp);
	else
		anyv_tcp_dial_if_due(tcp);
}

static void defer(struct anyv_tcp *tcp)
{
	anyv_task_defer(anyv_sockets_reactor(), &tcp->task);
}

static void run_task(struct anyv_task *task)
{
	anyv_tcp_advance(ANYV_CONTAINER(task, struct anyv_tcp, task));
}

static void ring(struct anyv_alarm *alarm)
{
	struct anyv_tcp *tcp = ANYV_CONTAINER(alarm, struct anyv_tcp, alarm);

	tcp->overdue = true;
	anyv_tcp_advance(tcp);
}

static void sdp_changed(struct anyv_observer *observer, unsigned events)
{
	struct anyv_tcp *tcp = ANYV_CONTAINER(observer, struct anyv_tcp, observer);
	bool flowing = anyv_tcp_knows_offset(tcp);

	if (!flowing || tcp->sdp_write_ended || events & ~(unsigned)(POLLIN | POLLOUT))
		defer(tcp);
	if (flowing || tcp->writes_moved)
		anyv_socket_changed(&tcp->socket, events & (flowing ? ANYV_POLL_ALL : POLLOUT));
}

static void kernel_changed(struct anyv_source *source, uint32_t events)
{
	struct anyv_tcp *tcp = ANYV_CONTAINER(source, struct anyv_tcp, source);

	tcp->hung_up |= !!(events & (POLLRDHUP | POLLHUP | POLLERR));
	anyv_socket_changed(&tcp->socket, events);
	defer(tcp);
}

void anyv_tcp_watch_kernel(struct anyv_tcp *tcp)
{
	int error;

	if (anyv_likely(tcp->source.events))
		return;
	tcp->source.fd = tcp->socket.fd;
	error = anyv_sockets_start();
	if (!error)
		error = anyv_reactor_watch(anyv_sockets_reactor(), &tcp->source,
					   EPOLLIN | EPOLLOUT | EPOLLPRI | EPOLLRDHUP | EPOLLET);
	/* Nothing would end a wait. */
	if (error && error != -ENETDOWN)
		tcp->socket.error = ENOBUFS;
}

void anyv_tcp_prepare(struct anyv_tcp *tcp)
{
	tcp->observer = (struct anyv_observer){ .changed = sdp_changed };
	tcp->source = (struct anyv_source){ .ready = kernel_changed };
	tcp->task = (struct anyv_task){ .run = run_task };
	tcp->alarm = (struct anyv_alarm){ .ring = ring };
}

void anyv_tcp_close(struct anyv_socket *socket)
{
	struct anyv_tcp *tcp = anyv_tcp_of(socket);
	bool joined = tcp->phase == ANYV_TCP_JOINED;

	/* As the kernel does, tell the peer that bytes were lost. */
	if (!tcp->shared && (anyv_unread_size(&tcp->unread) || (tcp->broken && !tcp->hung_up) ||
			     (joined && anyv_tcp_knows_offset(tcp) && sdp_readable(tcp))))
		setsockopt(socket->fd, SOL_SOCKET, SO_LINGER, &(struct linger){ .l_onoff = 1 },
			   sizeof(struct linger));
	if (tcp->source.events)
		anyv_reactor_watch(anyv_sockets_reactor(), &tcp->source, 0);
	anyv_unread_close(&tcp->unread);
	if (!joined) {
		destroy(tcp);
		return;
	}
	tcp->closed = tcp->lingers = true;
	tcp->patience_ends = anyv_now() + LINGER_TIME;
	anyv_sockets_linger(+1);
	anyv_sdp_recall(tcp->sdp);
	end_sdp_writes(tcp);
	anyv_tcp_start_alarm(tcp, LINGER_CHECK);
	defer(tcp);
}

void anyv_tcp_recall(struct anyv_tcp *tcp)
{
	if (tcp->phase != ANYV_TCP_JOINED) {
		anyv_tcp_give_up(tcp);
		return;
	}
	recalls += !tcp->recalling;
	tcp->recalling = true;
	anyv_sdp_recall(tcp->sdp);
	defer(tcp);
}

static bool all_are_back(void)
{
	return !recalls;
}

void anyv_tcp_await_recalls(void)
{
	if (!recalls || anyv_sockets_serve_until(all_are_back, RECALL_PATIENCE))
		return;
	anyv_explain("a TCP connection had to leave SDP, and its peer did not answer for %llu s",
		     RECALL_PATIENCE / ANYV_SECOND);
	anyv_list_for_each (node, &anyv_sockets) {
		struct anyv_tcp *tcp = anyv_as_tcp(anyv_socket_of(node));

		if (tcp && tcp->recalling)
			reset(tcp, "its peer does not answer");
	}
}
