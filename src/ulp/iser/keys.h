/* Edits the text of a login as it passes. The client and the server negotiate with each other, and
 * authenticate end to end. The bridge speaks only for the keys that belong to one transport, and
 * lowers offers that it could not carry. */
#pragma once

#include "ulp/iser/pdu.h"

enum { ANYV_ISER_PAIR = 1024 }; /* the longest key=value that may straddle two PDUs */

struct anyv_iser_keys {
	bool serves_rdma;
	const char *portal; /* where the client reached us */

	bool discovery, logged_in;
	uint32_t immediate_data, initial_r2t, first_burst, most_burst;
	uint32_t tcp_segment;	  /* the most data that the TCP peer takes in a PDU */
	uint32_t initiator_takes; /* in a SEND */
	uint32_t target_takes;
	uint32_t solicited_only; /* a write's address is that of its first solicited byte */
	uint32_t rdma_extensions;

	uint32_t owed; /* answers to the client, a bit for each key */
	bool offered, declared, addressed, mid_request;
	struct anyv_iser_tail {
		uint32_t length;
		char text[ANYV_ISER_PAIR];
	} tails[2];
	char problem[160]; /* what the last -EPROTO was about */
};

void anyv_iser_keys_init(struct anyv_iser_keys *keys, bool serves_rdma, const char *portal);

/* Edits a whole Login or Text PDU of either direction in place. Its data has, and has room for,
 * ANYV_ISER_INLINE bytes at most. Returns 0 or -EPROTO. */
int anyv_iser_keys_edit(struct anyv_iser_keys *keys, struct anyv_pdu *pdu);
