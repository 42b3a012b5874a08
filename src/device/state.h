/* The loop lock guards it, except where a field says otherwise. */
#pragma once

#include "base/list.h"
#include "base/state.h"
#include "device/device.h"
#include "device/pages_maps.h"
#include "fabric/groups.h"

enum anyv_count {
	ANYV_COUNT_SENDS, /* requests of any kind that have succeeded */
	ANYV_COUNT_SEND_BYTES,
	ANYV_COUNT_RNRS,
	ANYV_COUNT_RETRANSMITS,
	ANYV_COUNT_ERRORS,
	/* These are counted with the shard's lock, on a line apart from the sender's. */
	ANYV_COUNT_RECEIVES = ANYV_CACHE_LINE / sizeof(uint64_t),
	ANYV_COUNT_RECEIVE_BYTES,
	ANYV_COUNTS,
};

struct anyv_traffic {
	uint64_t of[ANYV_COUNTS];
};

struct anyv_numbers {
	unsigned used;
	void **objects;
};

struct anyv_multicast_group {
	union ibv_gid gid; /* as anyv_group_canonical() gives it */
	struct anyv_qp **qps;
	unsigned count;
};

struct anyv_device_state {
	/* What a forked child has no part in. */
	struct anyv_device_own {
		struct anyv_arena *arena;    /* NULL until the process joins a fabric */
		atomic_bool places_in_order; /* ibv_query_qp_data_in_order has said so */
		struct anyv_numbers qp_numbers, srq_numbers;
		struct anyv_region_index *_Atomic regions;

		/* Blocks are powers of two. A free block begins with the offset of the next. */
		ANYV_OWN_LINE struct anyv_heap {
			int fd;
			uint32_t top, free[32];
			struct anyv_list quarantine;
		} heap;

		struct anyv_keys {
			struct anyv_key_owner_slot *slots;
			uint32_t multiplier, used, first_free, last_free, free_count;
		} keys;

		struct anyv_recovery {
			struct anyv_timer timer;
			uint64_t grace; /* 0 unless it has paused the peers */
		} recovery;

		struct anyv_pinning {
			bool is_prepared, refuses_files;
			int maps_fd; /* -1 where the kernel answers no queries */
			/* For any thread's guarded copies. The second is /proc/self/mem, once a
			 * file may shrink; or 0 or -1. */
			atomic_int pid, memory_fd;
			dev_t last_untracked;
			struct anyv_mapping program, last_sealed;
		} pinning;

		struct anyv_mapping_marks {
			bool is_prepared, advises;
			int fd; /* a userfaultfd, or -1 */
			ANYV_LOCK(ANYV_RANK_LEAF)
			lock; /* a test of the advice changes it for a moment */
		} marks;

		uint64_t pinned_pages; /* that an adapter would have pinned */

		struct anyv_watch interface_watch;
		struct anyv_timer interface_timer, stranded_timer;
		bool follows_all; /* no device has been listed since the interfaces were read */

		unsigned cqs_in_shard[ANYV_SHARDS];
		struct anyv_multicast_group groups[ANYV_MAX_GROUPS];
		struct anyv_list flow_rules;
		struct anyv_traffic past_traffic;	 /* of the QPs that have gone */
		atomic_bool described[ANYV_MAX_DEVICES]; /* each releases its device */
	} own;

	/* Oldest first. A child's include those that it has inherited. */
	struct anyv_list contexts, xrc_domains, cqs, srqs, qps, opened_qps;
	unsigned srq_count;
	uint32_t last_pd, last_cq, last_channel, last_opened_qp, last_revision, last_stream;
	uint32_t last_wq_table;
	/* Set on loading; see stale.h and unseen.h. */
	bool allocator_calls_libc, has_stack_key;
	pthread_key_t stack_key;
	atomic_bool unmaps_unseen;
	struct anyv_code_read {
		/* For the last two. It also keeps fork() from copying the loader's lock, held. */
		ANYV_MUTEX(ANYV_RANK_CODE) lock;
		atomic_bool has_begun;
		atomic_uint loads; /* one more than anyverbs_loads had, or 0 */
		uint64_t objects, removals;
	} code_read;
	struct anyv_interface_fakes fakes;
	uint32_t port_events_reported; /* no destroy call waits for these */

	/* For --memory mapped; see pages.c. */
	struct anyv_pages *page_handles;
	unsigned page_handle_count, pages_unshared, mapping_count;
	struct anyv_store {
		bool open;
		int fd;
		dev_t device;
		uint64_t inode;
		uint64_t next_offset;
		uint64_t mapped;	/* bytes, unless the program has unmapped or grown some */
		bool is_read_privately; /* so unmapped does not mean unused */
	} store;
	/* Mappings, collected before any is changed. They are kept off the heap, which may itself
	 * have moved pages if the program freed a buffer that is still registered. */
	struct anyv_parts {
		struct anyv_part *items;
		size_t count, capacity;
		bool incomplete;
	} forking;

	struct anyv_mapping_list {
		char *bytes;
		size_t length;
	} before_fork; /* under Valgrind */

	struct anyv_device devices[ANYV_MAX_DEVICES];
};

static inline struct anyv_device_state *anyv_devices(void)
{
	return anyv_process.device;
}

static inline struct anyv_arena *anyv_own_arena(void)
{
	return anyv_process.device->own.arena;
}
