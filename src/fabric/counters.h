/* The counters of the fabric's ports.
 *
 * A connected QP counts in a block of one file, which all members map in chunks. Nothing there is
 * ever cleared or moved: the next QP with the same two ends goes on in the same block, and a dead
 * member's chunks pass to the living. So the file's sum only grows, wherever a process is killed.
 */
#pragma once

#include "base/util.h"

#include <stdatomic.h>
#include <stdbool.h>

enum anyv_request_kind {
	ANYV_REQUEST_SEND,
	ANYV_REQUEST_WRITE,
	ANYV_REQUEST_READ,
	ANYV_REQUEST_ATOMIC,
	ANYV_REQUEST_LOCAL, /* it never leaves the device */
	ANYV_REQUEST_KINDS,
};

/* X(name, the name that mlx5 gives it under hw_counters) */
#define ANYV_INCIDENTS(X) \
	X(RNR_NAK, "rnr_nak_retry_err") \
	X(RETRANSMIT, "roce_adp_retrans") \
	X(TIMEOUT, "local_ack_timeout_err") \
	X(SEQUENCE_NAK, "packet_seq_err") \
	X(SEND_ERROR, "req_cqe_error") \
	X(DENIED, "req_remote_access_errors") \
	X(INVALID, "req_remote_invalid_request") \
	X(CNP_HANDLED, "rp_cnp_handled") \
	X(NO_RECEIVE, "out_of_buffer") \
	X(OUT_OF_SEQUENCE, "out_of_sequence") \
	X(DUPLICATE, "duplicate_request") \
	X(RECEIVE_ERROR, "resp_cqe_error") \
	X(TOO_SHORT, "resp_local_length_error") \
	X(DENIAL, "resp_remote_access_errors") \
	X(CNP_SENT, "np_cnp_sent")

#define ANYV_INCIDENT_ID(name, text) ANYV_INCIDENT_##name,
enum anyv_incident { ANYV_INCIDENTS(ANYV_INCIDENT_ID) ANYV_INCIDENT_COUNT };

/* What a QP's far end is, if not a port of this fabric, which goes by its index. */
enum { ANYV_END_WIRE = 32, ANYV_END_DATAGRAMS, ANYV_END_FRAMES, ANYV_ENDS_COUNT };

/* Of requests that have succeeded. Each has one packet, and the longer ones more. */
struct anyv_requests {
	uint64_t count, bytes, more_packets;
};

/* The target of a local request may never hear of it, so its requester counts for both ports. Each
 * field has one writer at a time, and the two sides of a QP write different cache lines. */
struct anyv_counts {
	ANYV_OWN_LINE struct anyv_requests posted[ANYV_REQUEST_KINDS];
	uint64_t dropped_at_peer; /* for want of a receive */
	ANYV_OWN_LINE uint64_t receives, receive_bytes;
	struct anyv_requests served[ANYV_REQUEST_LOCAL]; /* as packets */
	uint8_t port, far_end;				 /* never change */
	struct anyv_counts *next_free;			 /* in the process that has the chunk */
	uint64_t incidents[ANYV_INCIDENT_COUNT];
	uint64_t outages; /* of the port; counted while no QP has the block */
};

#define ANYV_COUNTS_CHUNK_SIZE (1U << 16) /* the largest page */

struct anyv_counts_chunk {
	atomic_uint owner; /* a member, living or not; or 0 */
	atomic_uint used;  /* releases the ends of those blocks */
	struct anyv_counts
		blocks[(ANYV_COUNTS_CHUNK_SIZE - ANYV_CACHE_LINE) / sizeof(struct anyv_counts)];
};

/* On joining, while the directory is sure to be there. 0 or -errno. */
int anyv_counts_open(void);

/* These two need a joined process and the loop lock. The first explains a failure, and gives NULL
 * with errno set. A block does not start at zero. */
struct anyv_counts *anyv_counts_take(unsigned port, unsigned far_end);
void anyv_counts_give_back(struct anyv_counts *counts);
