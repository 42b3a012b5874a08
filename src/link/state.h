/* The loop lock guards it, except where a field says otherwise. A forked child starts afresh. */
#pragma once

#include "base/adapter.h"
#include "base/list.h"
#include "base/state.h"
#include "fabric/member.h"

#define ANYV_SHADOW_BUCKETS 256
#define ANYV_HOST_BUCKETS 256

/* QPs wait in one list for each of several send CQs, or else in the last. */
#define ANYV_BLOCKED 16U

/* With a bit for each of those lists, they tell a poll that there is more to do than its rings. */
enum anyv_attention {
	ANYV_LISTS = (2 << ANYV_BLOCKED) - 1,
	ANYV_WATCHING = 2 << ANYV_BLOCKED,
	ANYV_USES_WIRE = 4 << ANYV_BLOCKED,
};

struct anyv_link_state {
	/* Every thread reads these, and they seldom change. */
	struct anyv_local_state *local; /* the other members; NULL until the process joins */
	atomic_uint attention;
	atomic_uint taps; /* enum anyv_tap_flag */

	ANYV_OWN_LINE struct anyv_progress {
		atomic_bool napping;
		_Atomic uint64_t last_poll, banned_until;
		bool saw_traffic, expects_more;
		uint64_t last_traffic, linger_until, join_deadline;
		unsigned misses, wire_users;
		uint32_t sleeps;
	} progress;

	struct anyv_parking {
		struct anyv_parked {
			ANYV_OWN_LINE ANYV_LOCK(ANYV_RANK_PARKING) lock;
			atomic_uint count;
			atomic_uint looks; /* by polls, since the last reminder */
			struct anyv_list endpoints;
		} lists[ANYV_BLOCKED + 1];
		atomic_bool has_chores; /* replies or relays have found no room */
		struct anyv_timer reminder;
		bool reminded;	       /* the library thread's own */
		atomic_uint fruitless; /* reminders since anything moved */
	} parking;

	struct anyv_acks {
		struct anyv_list owing;
		struct anyv_qp *answered; /* only during a batch */
	} acks;

	struct anyv_relay {
		unsigned waiting;
		struct anyv_relay_queue {
			struct anyv_list packets;
			unsigned length;
		} queues[ANYV_SLOTS];
	} relay;

	struct anyv_tap {
		struct anyv_list held;
		unsigned held_count, overtakable, fate_count;
		struct anyv_timer release, next_event, outages[ANYV_PORT_INDEXES];
		bool exiting;
		struct anyv_fate {
			uint64_t request;
			bool rejected;
		} fates[64];
	} tap;

	struct anyv_xrc {
		struct anyv_list holders, incoming, outgoing;
		uint32_t last_serial;
		struct anyv_timer server, reporter;
		struct anyv_list shadows[ANYV_SHADOW_BUCKETS];
		struct anyv_list owing; /* the shadows that owe a report */
	} xrc;

	struct anyv_ethernet {
		unsigned qps;
		struct anyv_watch sockets[ANYV_MAX_NETS]; /* with no `ready` before a flow rule */
		uint64_t refused_since[ANYV_MAX_NETS];
	} ethernet;

	struct anyv_list hosts[ANYV_HOST_BUCKETS];

	/* These concern peers, but a child must be able to undo them. */
	struct anyv_list sockets;
	struct anyv_timer reaper, listen_timer, dial_timer;
	uint32_t management_psn;
};

static inline struct anyv_link_state *anyv_link(void)
{
	return anyv_process.link;
}
