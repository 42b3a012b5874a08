#include "ulp/rds/inbox.h"

#include "ulp/rds/rdma.h"
#include "ulp/rds/region.h"
#include "ulp/rds/session.h"
#include "ulp/rds/station.h"

#include <errno.h>
#include <linux/rds.h>
#include <stdlib.h>
#include <sys/time.h>

/* What may arrive after a port is marked: the senders' buffers, if they heed the mark. */
#define FLOOD_BYTES (64 * ANYV_RDS_MAX_MESSAGE)

static size_t footprint(const struct anyv_rds_message *message)
{
	return sizeof(*message) + message->envelope.length;
}

bool anyv_rds_inbox_is_flooded(struct anyv_rds_socket *socket)
{
	if (socket->waiting <= socket->receive_limit || socket->memory < FLOOD_BYTES)
		return false;
	return socket->flooded = true;
}

void anyv_rds_inbox_put(struct anyv_rds_socket *socket, const struct in6_addr *sender,
			struct anyv_rds_message *message)
{
	if (!socket) {
		anyv_rds_count(ANYV_RDS_UNDELIVERABLE,
			       message->envelope.source != ANYV_RDS_RESERVED_PORT);
		free(message);
		return;
	}
	if (message->envelope.used)
		anyv_rds_region_used(socket, message->envelope.used_key);
	if (socket->timestamps)
		gettimeofday(&message->arrival, NULL);
	message->sender = *sender;
	anyv_list_append(&socket->inbox, &message->node);
	socket->memory += footprint(message);
	socket->waiting += anyv_rds_charge(message);
	if (socket->waiting > socket->receive_limit)
		anyv_rds_congest(socket->station, socket->port, true);
	anyv_rds_count(ANYV_RDS_RECEIVED_MESSAGES, 1);
	anyv_rds_count(ANYV_RDS_RECEIVED_BYTES, message->envelope.length);
	anyv_socket_changed(&socket->base, POLLIN);
}

void anyv_rds_inbox_relieve(struct anyv_rds_socket *socket)
{
	if (socket->waiting >= socket->receive_limit / 2)
		return;
	anyv_rds_congest(socket->station, socket->port, false);
	if (socket->flooded)
		anyv_rds_review_all();
	socket->flooded = false;
}

static ssize_t take_message(struct anyv_rds_socket *socket, struct anyv_io *io)
{
	struct anyv_rds_message *message = ANYV_RDS_MESSAGE(socket->inbox.first);
	const struct anyv_rds_envelope *envelope = &message->envelope;
	size_t size = anyv_io_put(io, message->data, envelope->length);
	struct sockaddr_storage name;

	if (size < envelope->length)
		io->message->msg_flags |= MSG_TRUNC;
	if (io->flags & MSG_TRUNC)
		size = envelope->length;
	anyv_io_name(io, &name, anyv_rds_address_write(&message->sender, envelope->source, &name));
	if (envelope->cookie)
		anyv_io_control(io, SOL_RDS, RDS_CMSG_RDMA_DEST, &envelope->cookie,
				sizeof(envelope->cookie));
	if (socket->timestamps && message->arrival.tv_sec)
		anyv_io_control(io, SOL_SOCKET, SCM_TIMESTAMP, &message->arrival,
				sizeof(message->arrival));
	if (!(io->flags & MSG_PEEK)) {
		anyv_list_pop(&socket->inbox);
		socket->memory -= footprint(message);
		socket->waiting -= anyv_rds_charge(message);
		free(message);
		anyv_rds_inbox_relieve(socket);
	}
	return (ssize_t)size;
}

/* Notifications come first, and alone. */
ssize_t anyv_rds_inbox_take(struct anyv_rds_socket *socket, struct anyv_io *io)
{
	uint64_t uncongested = socket->uncongested;

	if (socket->notices.first) {
		anyv_rds_notices_take(socket, io);
		return 0;
	}
	socket->uncongested = 0;
	if (uncongested && socket->monitors) {
		anyv_io_control(io, SOL_RDS, RDS_CMSG_CONG_UPDATE, &uncongested,
				sizeof(uncongested));
		return 0;
	}
	return socket->inbox.first ? take_message(socket, io) : -EAGAIN;
}

void anyv_rds_socket_sent(struct anyv_rds_socket *socket, size_t bytes)
{
	bool was_full = socket->sending >= socket->send_limit;

	socket->sending -= bytes;
	if (socket->closed) {
		if (!socket->sending)
			anyv_rds_defer(&socket->end);
	} else if (!socket->sending || (was_full && socket->sending < socket->send_limit)) {
		anyv_socket_changed(&socket->base, POLLOUT);
	}
}

void anyv_rds_socket_uncongested(struct anyv_rds_socket *socket, uint64_t ports)
{
	if (!(socket->refused & ports))
		return;
	socket->uncongested |= socket->refused & ports;
	socket->refused &= ~ports;
	anyv_socket_changed(&socket->base, POLLIN | POLLOUT | POLLWRBAND);
}
