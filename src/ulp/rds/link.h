/* One RC connection of a session: fragments, acknowledgements, credits and congestion maps. */
#pragma once

#include "ulp/rds/state.h"

/* For a session without a link. Failure comes as anyv_rds_session_unlinked(). */
void anyv_rds_link_dial(struct anyv_rds_session *session);
/* Returns NULL, or why the request is refused. */
const char *anyv_rds_link_accept(struct anyv_rds_session *session,
				 const struct rdma_cm_event *request,
				 const struct anyv_rds_hello *hello);

/* Sends as much as buffers and credits allow. */
void anyv_rds_link_flush(struct anyv_rds_link *link);
/* Offers again a message that had nowhere to go, and takes those behind it. */
void anyv_rds_link_resume(struct anyv_rds_link *link);
void anyv_rds_link_acknowledge(struct anyv_rds_link *link);

/* Has the process at the other end of a local session review its station. */
void anyv_rds_link_nudge(struct anyv_rds_session *session);

/* Whether it has sent only some of the message's fragments. `link` may be NULL. */
bool anyv_rds_link_is_sending(const struct anyv_rds_link *link,
			      const struct anyv_rds_message *message);

static inline bool anyv_rds_is_cancelled(const struct anyv_rds_message *message)
{
	return message->cancelled || (message->record && message->record->cancelled);
}
