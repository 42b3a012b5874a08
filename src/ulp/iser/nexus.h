/* What both directions of the iSER bridge share: the checks on each PDU, the login's keys, and the
 * tasks that await an answer. Sequence numbers pass through unchanged. */
#pragma once

#include "ulp/bridge/bridge.h"
#include "ulp/iser/keys.h"

extern const struct anyv_bridge_role anyv_iser_target, anyv_iser_initiator;

enum { ANYV_ISER_RECEIVES = 256, ANYV_ISER_BUCKETS = 256 };

/* A request with a task tag. Each role embeds it. */
struct anyv_iser_task {
	struct anyv_pdu request;
	struct anyv_node by_age, by_tag;
};

/* A receive buffer on its way to the stream. */
struct anyv_iser_arrival {
	struct anyv_output output;
	struct iovec parts[2];
	struct anyv_buffer *buffer;
};

struct anyv_nexus {
	struct anyv_session session;
	struct anyv_iser_keys keys;
	/* A whole message has come by RDMA. Pass it to anyv_nexus_forward() or _discard(). */
	void (*arrived)(struct anyv_nexus *nexus, struct anyv_buffer *buffer);
	/* The task was answered or aborted, and the nexus has forgotten it. */
	void (*retired)(struct anyv_nexus *nexus, struct anyv_iser_task *task);

	uint8_t private_data[4];
	struct anyv_buffers receives;
	struct anyv_iser_arrival arrivals[ANYV_ISER_RECEIVES];
	struct anyv_list tasks, buckets[ANYV_ISER_BUCKETS];
};

static inline struct anyv_iser_message *anyv_iser_message_in(const struct anyv_buffer *buffer)
{
	return (struct anyv_iser_message *)buffer->data;
}

/* For a role's prepare(), once the callbacks and the private data are set. */
int anyv_nexus_prepare(struct anyv_nexus *nexus, bool serves_rdma, struct rdma_conn_param *param);

/* Closes the session over a PDU from the client or the server. Returns false. */
__attribute__((format(printf, 3, 4))) bool
anyv_nexus_refuse(struct anyv_nexus *nexus, bool from_client, const char *format, ...);

/* Each of these returns false after closing the session. */

/* A basic header's opcode, and that its data is no longer than `most`. */
bool anyv_nexus_check_header(struct anyv_nexus *nexus, bool from_client, const struct anyv_pdu *pdu,
			     uint32_t most);
/* A received SEND of buffer->length bytes: its iSER header, the above, and that nothing is cut. */
bool anyv_nexus_check_message(struct anyv_nexus *nexus, const struct anyv_buffer *buffer);
/* Edits a whole PDU's keys, if it has any. */
bool anyv_nexus_translate(struct anyv_nexus *nexus, bool from_client, struct anyv_pdu *pdu);

/* Writes a received message's PDU to the stream, or does not; then receives into it again. */
void anyv_nexus_forward(struct anyv_nexus *nexus, struct anyv_buffer *buffer);
void anyv_nexus_discard(struct anyv_nexus *nexus, struct anyv_buffer *buffer);

struct anyv_iser_task *anyv_nexus_find(const struct anyv_nexus *nexus, uint32_t tag);
/* False if the request is to be dropped: the session is draining, or was closed over its tag. */
bool anyv_nexus_open(struct anyv_nexus *nexus, struct anyv_iser_task *task,
		     const struct anyv_pdu *request);
/* Retires the tasks that a whole PDU from the server ends, if any. */
void anyv_nexus_conclude(struct anyv_nexus *nexus, struct anyv_pdu *answer);
