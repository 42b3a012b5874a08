/* What the files of a link share. */
#pragma once

#include "ulp/rds/assembly.h"
#include "ulp/rds/link.h"
#include "ulp/reactor/buffers.h"

struct anyv_rds_link {
	struct anyv_conn conn;
	struct anyv_rds_session *session; /* NULL once it is disowned */
	struct anyv_buffers sends, receives;
	uint8_t hello[ANYV_RDS_MAX_HELLO_SIZE];
	uint32_t depth;
	bool local;
	uint64_t dialled; /* when; 0 if the peer called */

	bool uses_credits;
	uint64_t credits; /* the peer's receives that we may fill */
	uint32_t owed;	  /* ours that it has yet to hear of */

	/* It starts at 0 on each link, since the peer may have lost its count. */
	uint64_t ack, ack_sent;
	struct anyv_alarm reminder;
	bool ack_due, nudge_due, map_due;
	uint32_t map_version;

	struct {
		const uint8_t *data; /* NULL between messages */
		struct anyv_rds_message *message;
		struct anyv_rds_envelope envelope;
		uint32_t offset;
		unsigned fence;
	} out;

	struct anyv_rds_assembly assembly;
	struct anyv_rds_message *incoming; /* whole if the assembly is between messages */
	struct anyv_list held;		   /* buffers that wait behind it */
};

static inline bool anyv_rds_link_owes_many(const struct anyv_rds_link *link)
{
	return link->uses_credits && link->owed >= link->depth / 4;
}

/* Both close it, and leave its session without it at once. */
void anyv_rds_link_disown(struct anyv_rds_link *link, int error, bool replaced);
void anyv_rds_link_violated(struct anyv_rds_link *link, const char *rule);

void anyv_rds_link_remind(struct anyv_alarm *alarm);
void anyv_rds_link_sent(struct anyv_request *request, const struct ibv_wc *wc);
void anyv_rds_link_received(struct anyv_request *request, const struct ibv_wc *wc);
