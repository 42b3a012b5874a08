/* What the preloaded library tells the device of the program's calls to libc. An adapter has no
 * need to know: it pins the pages that are registered, and the kernel holds its state. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum anyv_memory_change {
	ANYV_MEMORY_FREED,     /* it stays for now, but the allocator may unmap it unseen */
	ANYV_MEMORY_PROTECTED, /* it stays, but may no longer be read or written */
	ANYV_MEMORY_UNMAPPED,  /* whatever is at those addresses afterwards is other memory */
	ANYV_MEMORY_DISCARDED, /* the same, but the mapping stays */
};

/* The bytes that a call takes from a file, which is named as for fstatat(). */
struct anyv_file_cut {
	int fd;
	const char *path, *call;
	uint64_t start, end; /* UINT64_MAX if the file is to end at `start` */
};

struct anyv_identity;

struct anyv_interposed {
	/* Called before the change. If it returns true, the second must follow the change, and
	 * say how much did become unmapped. */
	bool (*memory_will_change)(uintptr_t start, size_t length, enum anyv_memory_change change);
	void (*memory_has_changed)(uintptr_t start, size_t unmapped, const char *call);
	bool (*is_registered)(uintptr_t start, size_t length);
	/* Does both of the first two wherever those bytes are mapped: with PROTECTED before the
	 * call, and if that returns true and the call succeeds, with UNMAPPED after it. */
	bool (*cut_file)(const struct anyv_file_cut *cut, enum anyv_memory_change change);
	/* Of the System V segment that is attached there; or 0. */
	size_t (*segment_length)(uintptr_t start);
	/* After libraries have been mapped, and before their constructors run. */
	void (*note_load)(void);
	/* As anyv_fds_surrender(). */
	int (*surrender_fds)(unsigned first, unsigned last);
	/* A port as verbs show it: its GIDs keep their places, and a fault takes its link down.
	 * False until it is listed. */
	bool (*identify)(unsigned index, struct anyv_identity *identity);
	/* May be called in a signal handler, or in a child of vfork(). */
	void (*will_exit)(void);

	/* The rest is for --check. */
	const bool *checking;
	/* Between the first two, for a block that is being freed. If true, it must not be. */
	bool (*keep_block)(void *block, size_t length, const char *call);
	bool (*is_private)(uintptr_t start, size_t length);
};

/* The preloaded library defines it, and libibverbs sets it on being loaded. */
extern const struct anyv_interposed *_Atomic anyverbs_interposed;
/* The same library counts the calls of dlopen() and dlmopen(). */
extern struct anyv_loads {
	_Atomic unsigned count;
	_Atomic bool bypass_interposers; /* something has been bound straight to libc */
} anyverbs_loads;

/* Of the sockets library, if that is loaded. It needs its connections, so it precedes will_exit. */
void anyverbs_finish_sockets(void);

/* Of the same; see preload/sockets/heap.h. */
extern const struct anyv_socket_heap {
	bool (*is_wanted)(void); /* by the calling thread, now */
	bool (*has)(const void *block);
	void *(*take)(size_t alignment, size_t size, bool zeroes);
	void *(*resize)(void *block, size_t size);
	void (*give)(void *block);
	/* A socket call may wait for the calling thread, which takes no signal. */
	void (*note_library_thread)(void);
	/* The free() that its interposer passes other blocks to. */
	void *(*next_free)(void);
} anyverbs_socket_heap;
