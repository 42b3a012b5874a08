/* The loop lock guards it, except where a field says otherwise. A forked child starts afresh. */
#pragma once

#include "base/list.h"
#include "base/lock.h"
#include "base/process.h"

#define ANYV_CHANNEL_BUCKETS 61
#define ANYV_CONNECTION_BUCKET_BITS 11

enum anyv_connection_key { ANYV_BY_LOCAL_ID, ANYV_BY_REMOTE_ID, ANYV_BY_REMOTE_QP, ANYV_KEYS };

struct anyv_cm_state {
	struct anyv_list listeners;

	/* Programs often destroy a channel while their event thread is still looping, so a channel
	 * is looked up before it is touched. */
	struct anyv_channel_bucket {
		struct anyv_list channels;
		/* Calls for an event that have begun, and those that have got the loop lock. */
		atomic_uint readers_come;
		unsigned readers_admitted;
	} buckets[ANYV_CHANNEL_BUCKETS];

	/* Not the loop lock, with which nobody may sleep. */
	ANYV_MUTEX(ANYV_RANK_LEAF) ack_mutex;
	pthread_cond_t ack_done;

	struct anyv_list connections[ANYV_KEYS][1U << ANYV_CONNECTION_BUCKET_BITS];
	struct anyv_list orphans;
	unsigned orphan_count;
	uint32_t hash_multiplier; /* secret, since peers choose two of the keys */
	uint16_t last_reached;	  /* the port of the last local request, if it had a listener */
	atomic_bool used_wire;
};
