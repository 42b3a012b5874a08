/* A send of medium length can travel in the lane or be copied into place. Which is quicker depends
 * on how close the two cores lie and how promptly the receiver polls, so a sender tries both now
 * and then, and keeps to the winner. Calls are made inside anyv_peer_enter(). */
#pragma once

#include "transport/carrier.h"

#define ANYV_LONGEST_MEDIUM_SEND (64U << 10)

struct anyv_medium {
	uint32_t turn; /* sends since the last trial began */
	bool hopeless;
	uint64_t began; /* when the send under trial was first tried; or 0 */
	struct anyv_trial {
		uint64_t time, bytes;
	} in_place, in_lane;
};

/* Before each try of such a send: whether it goes in the lane. And after it. */
bool anyv_medium_begin(struct anyv_medium *medium);
void anyv_medium_end(struct anyv_medium *medium, uint32_t length, enum anyv_outcome outcome);
