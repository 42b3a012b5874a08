/* Registered memory that the program takes away. An adapter has pinned it, so the program lives,
 * and nothing else is reached through the key. Here the request fails. */
#include "harness/endpoint.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>

/* Large enough that malloc() maps it apart. */
#define SIZE (2 * MIB)
#define MARK 9

/* clang-format off */
enum deed { UNMAP, REPLACE, OVERLAY, MOVE, PROTECT, DETACH, DISCARD, FREE, REALLOCATE,
	    ATTACH_OVER, PROTECT_WITH_KEY, LOWER_BREAK, SET_BREAK, TRUNCATE, TRUNCATE_PATH, PUNCH,
	    REOPEN, OVERLAY_FILE };
/* clang-format on */
/* With the second, the call passes no interposer, and the new mapping may be registered too. */
enum { DEEDS = 31, BY_NUMBER = 32, UNSEEN = 64, REGISTERS = 128 };
/* The call is made by code that is loaded or looked up after the first registration. */
enum {
	OWN_CALL = 256,
	DEEP_BOUND = 512,
	OWN_NAMESPACE = 1024,
	LOOKED_UP = 2048,
	LOADED = 15 * OWN_CALL
};
enum stack_fate { KEPT, DISCARDED, REUSED /* for another mapping */ };
enum place { TARGET, SOURCE_OR_SINK };

static const size_t lengths[] = { 8, 4 * KIB, 100 * KIB };

static int file;

static uint8_t *attach(void *address)
{
	int segment = shmget(IPC_PRIVATE, SIZE, 0600), flags = address ? SHM_REMAP : 0;
	uint8_t *memory = side.variant & BY_NUMBER
				  // NOLINTNEXTLINE(performance-no-int-to-ptr)
				  ? (void *)syscall(SYS_shmat, segment, address, flags)
				  : shmat(segment, address, flags);

	OK(shmctl(segment, IPC_RMID, NULL));
	return memory;
}

/* It maps the second half. */
static uint8_t *map_file(void)
{
	file = memfd_create("region", MFD_CLOEXEC);
	OK(ftruncate(file, 2 * SIZE));
	return mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, SIZE);
}

static uint8_t *obtain(enum deed deed)
{
	if (deed >= TRUNCATE)
		return map_file();
	if (deed == LOWER_BREAK || deed == SET_BREAK) {
		void *volatile block;

		/* So that malloc() has room below. */
		CHECK(mallopt(M_TOP_PAD, 4 * MIB) && mallopt(M_MMAP_THRESHOLD, 2 * MIB));
		block = malloc(MIB);
		free(block);
		sbrk((intptr_t)(-(uintptr_t)sbrk(0) % (size_t)getpagesize()));
		return sbrk(SIZE);
	}
	if (deed == FREE || deed == REALLOCATE) {
		CHECK(mallopt(M_MMAP_THRESHOLD, MIB));
		return aligned_alloc(sizeof(uint64_t), SIZE);
	}
	return deed == DETACH ? attach(NULL) : map_pages(SIZE);
}

static void *find_syscall(void)
{
	const char *through_libc = "libbehaviour_libcs_syscall.so";

	if (side.variant & OWN_CALL)
		return dlsym(dlopen("libbehaviour_own_syscall.so", RTLD_NOW), "own_syscall");
	if (side.variant & DEEP_BOUND)
		return dlsym(dlopen(through_libc, RTLD_NOW | RTLD_DEEPBIND), "libcs_syscall");
	if (side.variant & OWN_NAMESPACE) {
		static void *library; /* there are few namespaces */

		library = library ? library : dlmopen(LM_ID_NEWLM, through_libc, RTLD_NOW);
		return dlsym(library, "libcs_syscall");
	}
	if (side.variant & LOOKED_UP)
		return dlsym(dlopen("libc.so.6", RTLD_NOW), "syscall");
	return side.variant & UNSEEN ? find_in_libc("syscall") : syscall;
}

/* As allocators and runtimes do. */
static void take_by_number(enum deed deed, uint8_t *memory)
{
	long (*call)(long, ...) = find_syscall();

	CHECK(call);
	if (deed == DISCARD)
		OK(call(SYS_madvise, memory, SIZE, MADV_DONTNEED));
	else if (deed == TRUNCATE)
		OK(call(SYS_ftruncate, file, SIZE));
	else if (deed == OVERLAY || deed == OVERLAY_FILE)
		CHECK(call(SYS_mmap, memory, SIZE, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0L) == (long)memory);
	else if (deed == MOVE)
		CHECK(call(SYS_mremap, memory, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED,
			   map_pages(SIZE)) != -1);
	else
		OK(call(deed == UNMAP	 ? SYS_munmap
			: deed == DETACH ? SYS_shmdt
					 : SYS_mprotect,
			memory, SIZE, PROT_NONE));
}

static void shrink(enum deed deed, uint8_t *memory)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", file);
	if (deed == TRUNCATE)
		OK(ftruncate(file, SIZE));
	else if (deed == TRUNCATE_PATH)
		OK(truncate(path, 0));
	else if (deed == REOPEN) /* as unseen as another process's doing */
		OK(close(open(path, O_RDWR | O_TRUNC)));
	else if (deed == PUNCH)
		OK(fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, SIZE, SIZE));
	else if (deed == SET_BREAK)
		OK(brk(memory));
	else
		CHECK(sbrk(-(intptr_t)SIZE) == memory + SIZE && sbrk(SIZE) == memory);
}

/* Returns whether other memory, with a mark, is at that address now. */
static bool take_away(enum deed deed, uint8_t *memory)
{
	uint8_t *page = memory - (uintptr_t)memory % (size_t)getpagesize();

	if (deed == ATTACH_OVER) {
		CHECK(attach(memory) == memory);
		return true;
	}
	if (side.variant & (BY_NUMBER | UNSEEN | LOADED)) {
		take_by_number(deed, memory);
		if (side.variant & REGISTERS)
			OWN(ibv_reg_mr(side.pd, memory, SIZE, FULL_ACCESS));
		return deed == OVERLAY || deed == OVERLAY_FILE || deed == DISCARD;
	}
	if (deed >= LOWER_BREAK) {
		shrink(deed, memory);
		return deed == LOWER_BREAK || deed == PUNCH;
	}
	if (deed == DISCARD) {
		OK(madvise(memory, SIZE, MADV_DONTNEED));
		return true;
	}
	if (deed == UNMAP || deed == REPLACE)
		OK(munmap(memory, SIZE));
	else if (deed == MOVE)
		CHECK(mremap(memory, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, map_pages(SIZE)) !=
		      MAP_FAILED);
	else if (deed == PROTECT)
		OK(mprotect(memory, SIZE, PROT_NONE));
	else if (deed == PROTECT_WITH_KEY)
		OK(pkey_mprotect(memory, SIZE, PROT_NONE, -1));
	else if (deed == DETACH)
		OK(shmdt(memory));
	else if (deed != OVERLAY)
		free(deed == FREE ? memory : realloc(memory, 64 * SIZE));
	if (deed == UNMAP || deed == PROTECT || deed == PROTECT_WITH_KEY)
		return false;
	CHECK(mmap(page, SIZE, PROT_READ | PROT_WRITE,
		   MAP_PRIVATE | MAP_ANONYMOUS |
			   (deed == OVERLAY ? MAP_FIXED : MAP_FIXED_NOREPLACE),
		   -1, 0) == page);
	return true;
}

static void try_once(enum deed deed, enum place place, enum ibv_wr_opcode opcode, size_t length)
{
	struct endpoint *ep = CONNECTED(RC);
	bool loses = side.active == (place == SOURCE_OR_SINK), is_replaced = false;
	uint8_t *memory = loses ? obtain(deed) : map_pages(SIZE);
	uintptr_t address = (uintptr_t)memory;

	note("opcode %d of %zu bytes, at the %s", opcode, length,
	     place == TARGET ? "target" : "requester");
	check_connection(ep);
	use_memory(ep, memory, SIZE, FULL_ACCESS);
	trade_target(ep, ep->iova, ep->mr->rkey);
	post_receive(ep, 0, SIZE);
	if (loses && (is_replaced = take_away(deed, memory)))
		fill((void *)address, length, MARK); // NOLINT(*-int-to-ptr,*.Malloc)
	meet();
	if (side.active)
		expect_failure(ep, request(ep, opcode, 0, length),
			       loses		 ? IBV_WC_LOC_PROT_ERR
			       : is_send(opcode) ? IBV_WC_REM_OP_ERR
						 : IBV_WC_REM_ACCESS_ERR);
	meet();
	if (is_replaced)
		CHECK_FILLED((void *)address, length, MARK); // NOLINT(performance-no-int-to-ptr)
	else if (!loses && !is_atomic(opcode))
		CHECK_BLANK(memory, length);
	RELEASE(ep->qp);
	RELEASE(ep->mr);
}

static void taken_away(void)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE,
						      IBV_WR_RDMA_READ };
	enum deed deed = (enum deed)(side.variant & DEEDS);

	for (enum place place = TARGET; place <= SOURCE_OR_SINK; place++) {
		for (size_t i = 0; i < COUNT(opcodes) * COUNT(lengths); i++)
			try_once(deed, place, opcodes[i % COUNT(opcodes)],
				 lengths[i / COUNT(opcodes)]);
		try_once(deed, place, IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
	}
}

/* The message has completed at its sender, and lies in the ring. */
static void with_message_under_way(void)
{
	struct endpoint *ep = CONNECTED(RC);

	check_connection(ep);
	use_memory(ep, map_pages(SIZE), SIZE, FULL_ACCESS);
	post_receive(ep, 0, 64);
	meet();
	if (side.active)
		send_pattern(ep, 64, 1);
	meet();
	if (side.active)
		return;
	OK(munmap(ep->buffer, SIZE));
	expect(ep->recv_cq, 0, IBV_WC_SUCCESS);
}

/* A peer that had mapped the file by then would itself take the SIGBUS. */
static void truncated_in_use(void)
{
	struct endpoint *ep = CONNECTED(RC);

	use_memory(ep, map_file(), SIZE, FULL_ACCESS);
	trade_target(ep, ep->iova, ep->mr->rkey);
	for (int i = 0; side.active && i < 64; i++) {
		perform(ep, IBV_WR_RDMA_WRITE, 0, 64 * KIB);
		usleep(100);
	}
	meet();
	if (!side.active && side.variant) {
		int status;

		if (!fork())
			_exit(ftruncate(file, SIZE + 1));
		CHECK(wait(&status) > 0 && !status);
	} else if (!side.active) {
		OK(ftruncate(file, SIZE + 1));
	}
	meet();
	if (side.active) {
		perform(ep, IBV_WR_RDMA_WRITE, 0, 8);
		expect_failure(ep, request(ep, IBV_WR_RDMA_WRITE, SIZE / 2, 8),
			       IBV_WC_REM_ACCESS_ERR);
	}
	meet();
}

/* A sanitizer may keep an array elsewhere, but never what alloca() gives. Caches of registrations
 * take whole pages, so the region starts below the library's frames. */
static void *register_own_stack(void *argument)
{
	struct endpoint *ep = argument;
	uint8_t *buffer = __builtin_alloca(side.variant == DISCARDED ? 256 * KIB : KIB);

	use_memory(ep, buffer - 8 * KIB, 9 * KIB, FULL_ACCESS);
	ep->buffer = buffer;
	ep->iova = (uintptr_t)buffer;
	return NULL;
}

/* glibc keeps it for the next thread, all but its top discarded, or unmaps it if it is large. A
 * cache of registrations outlives the thread, and meets the same buffer again. */
static void stack_of_ended_thread(void)
{
	struct endpoint *ep = CONNECTED(RC);
	pthread_attr_t attributes;
	pthread_t thread;

	if (!side.active) {
		OK(pthread_attr_init(&attributes));
		OK(pthread_attr_setstacksize(&attributes,
					     side.variant == REUSED ? 64 * MIB : 2 * MIB));
		OK(pthread_create(&thread, &attributes, register_own_stack, ep));
		OK(pthread_join(thread, NULL));
	}
	if (!side.active && side.variant == REUSED) {
		uint8_t *page = ep->buffer - ep->iova % (size_t)getpagesize();

		CHECK(mmap(page, (size_t)getpagesize(), PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == page);
	}
	trade_target(ep, ep->iova, ep->mr->rkey);
	if (side.active)
		fill(ep->buffer, 8, MARK);
	if (side.active && side.variant == KEPT)
		perform(ep, IBV_WR_RDMA_WRITE, 0, 8);
	else if (side.active)
		expect_failure(ep, request(ep, IBV_WR_RDMA_WRITE, 0, 8), IBV_WC_REM_ACCESS_ERR);
	meet();
	if (side.variant == KEPT)
		CHECK_FILLED(ep->buffer, 8, MARK);
}

/* The buffer's second half is past the pages of the library's file. */
static void buffer_of_unloaded_library(void)
{
	struct endpoint *ep = CONNECTED(RC);
	void *library = dlopen(PLUGIN, RTLD_NOW);

	CHECK(library && dlopen(PLUGIN, RTLD_NOW));
	use_memory(ep, (uint8_t *)dlsym(library, "plugin_buffer") + 32 * KIB, KIB, FULL_ACCESS);
	trade_target(ep, ep->iova, ep->mr->rkey);
	for (int users = 1; users >= 0; users--) {
		if (!side.active)
			OK(dlclose(library));
		meet();
		if (side.active && users)
			perform(ep, IBV_WR_RDMA_WRITE, 0, 8);
		else if (side.active)
			expect_failure(ep, request(ep, IBV_WR_SEND, 0, 8), IBV_WC_REM_OP_ERR);
		else if (users)
			post_receive(ep, 0, 8);
		meet();
	}
}

/* Programs trim what they have mapped, and let it grow. */
static void the_rest_stays(void)
{
	struct endpoint *ep = CONNECTED(RC);
	uint8_t *memory = map_pages(4 * SIZE);

	use_memory(ep, memory, 3 * SIZE, FULL_ACCESS);
	OK(munmap(memory, SIZE));
	OK(munmap(memory + 2 * SIZE, 2 * SIZE));
	CHECK(mremap(memory + SIZE, SIZE, 2 * SIZE, MREMAP_MAYMOVE) == memory + SIZE);
	ep->buffer += SIZE;
	ep->iova += SIZE;
	ep->size = 256 * KIB;
	trade_target(ep, ep->iova, ep->mr->rkey);
	exercise(ep);
}

/* A page with no neighbour in its mapping, and then each page of three, is replaced alone. */
static void one_page_replaced(void)
{
	long (*call)(long, ...) = find_in_libc("syscall");
	size_t size = (size_t)getpagesize();

	for (size_t round = 0; round < 4; round++) {
		struct endpoint *ep = CONNECTED(RC);
		size_t pages = round ? 3 : 1, lost = round ? round - 1 : 0;
		uint8_t *memory = map_pages(5 * size) + size;

		OK(mprotect(memory - size, size, PROT_NONE) ||
		   mprotect(memory + pages * size, size, PROT_NONE));
		use_memory(ep, memory, pages * size, FULL_ACCESS);
		trade_target(ep, ep->iova, ep->mr->rkey);
		if (side.active)
			perform(ep, IBV_WR_RDMA_WRITE, 0, pages * size);
		meet();
		if (side.active)
			fill(memory, pages * size, MARK);
		else
			CHECK(call(SYS_mmap, memory + lost * size, size, PROT_READ | PROT_WRITE,
				   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0L) != -1);
		meet();
		for (size_t i = 1; side.active && i < pages; i++)
			perform(ep, IBV_WR_RDMA_WRITE, (lost + i) % pages * size, size);
		if (side.active)
			expect_failure(ep, request(ep, IBV_WR_RDMA_WRITE, lost * size, 8),
				       IBV_WC_REM_ACCESS_ERR);
		meet();
		if (!side.active)
			CHECK_BLANK(memory + lost * size, size);
	}
}

static void advised(void)
{
	struct endpoint *ep = CONNECTED(RC);

	use_memory(ep, map_pages(SIZE), SIZE, FULL_ACCESS);
	OK(madvise(ep->buffer, SIZE, MADV_SEQUENTIAL));
	trade_target(ep, ep->iova, ep->mr->rkey);
	if (side.active)
		perform(ep, IBV_WR_RDMA_WRITE, 0, 8);
	meet();
}

static void refused_calls_change_nothing(void)
{
	struct endpoint *ep = CONNECTED(RC);
	uint8_t *memory = map_pages(256 * KIB);

	use_memory(ep, memory, 256 * KIB, FULL_ACCESS);
	CHECK(shmat(-1, memory, SHM_REMAP) == MAP_FAILED);
	CHECK(mmap(memory, ep->size, PROT_READ, MAP_SHARED | MAP_FIXED, -1, 0) == MAP_FAILED);
	CHECK(mremap(memory, ep->size, SIZE_MAX / 4, MREMAP_MAYMOVE) == MAP_FAILED);
	trade_target(ep, ep->iova, ep->mr->rkey);
	exercise(ep);
}

/* A cache of registrations outlives free(), and meets the same block again. */
static void freed_and_allocated_again(void)
{
	const size_t size = 64 * KIB;
	struct endpoint *ep = CONNECTED(RC);
	uint8_t *block = malloc(size);
	volatile uintptr_t address = (uintptr_t)block;

	OWN(malloc(size)); /* keeps the heap from shrinking */
	use_memory(ep, block, size, FULL_ACCESS);
	free(block);
	ep->buffer = OWN(malloc(size));
	CHECK_EQ((uintptr_t)ep->buffer, address);
	trade_target(ep, ep->iova, ep->mr->rkey);
	exercise(ep);
}

/* The library thread is older than the key. Where the CPU has none, it is -1, which changes
 * nothing.
 */
static void keyed(void)
{
	struct endpoint *ep = CONNECTED(RC);
	uint8_t *memory = map_pages(SIZE);

	OK(pkey_mprotect(memory, SIZE, PROT_READ | PROT_WRITE, pkey_alloc(0, 0)));
	use_memory(ep, memory, SIZE, FULL_ACCESS);
	trade_target(ep, ep->iova, ep->mr->rkey);
	if (side.active) {
		struct ibv_send_wr *wr = request(ep, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8);

		wr->wr.atomic.compare_add = MARK;
		complete(ep, wr);
	}
	meet();
	CHECK_EQ(*word_at(ep, 0), side.active ? 0 : MARK);
}

static void on_demand_follows(void)
{
	struct endpoint *ep = CONNECTED(RC);
	uint8_t *memory = map_pages(256 * KIB);

	use_memory(ep, memory, 256 * KIB, FULL_ACCESS | IBV_ACCESS_ON_DEMAND);
	CHECK(mmap(memory, ep->size, PROT_READ | PROT_WRITE,
		   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == memory);
	trade_target(ep, ep->iova, ep->mr->rkey);
	exercise(ep);
}

/* clang-format off */
CASES({ "unmapped.unmap", PAIR, taken_away, UNMAP },
      { "unmapped.replace", PAIR, taken_away, REPLACE },
      { "unmapped.overlay", PAIR, taken_away, OVERLAY },
      { "unmapped.move", PAIR, taken_away, MOVE },
      { "unmapped.protect", PAIR, taken_away, PROTECT },
      { "unmapped.detach", PAIR, taken_away, DETACH },
      { "unmapped.attach_over", PAIR, taken_away, ATTACH_OVER },
      { "unmapped.protect_with_key", PAIR, taken_away, PROTECT_WITH_KEY },
      { "unmapped.heap.sbrk", PAIR, taken_away, LOWER_BREAK },
      { "unmapped.heap.brk", PAIR, taken_away, SET_BREAK },
      { "unmapped.file.ftruncate", PAIR, taken_away, TRUNCATE },
      { "unmapped.file.truncate", PAIR, taken_away, TRUNCATE_PATH },
      { "unmapped.file.punch", PAIR, taken_away, PUNCH },
      { "unmapped.file.in_use", PAIR, truncated_in_use, 0 },
      { "unmapped.file.in_use_by_another", PAIR, truncated_in_use, 1 },
      { "unmapped.file.reopen", PAIR, taken_away, REOPEN },
      { "unmapped.thread_stack.kept", PAIR, stack_of_ended_thread, KEPT },
      { "unmapped.thread_stack.discarded", PAIR, stack_of_ended_thread, DISCARDED },
      { "unmapped.thread_stack.reused", PAIR, stack_of_ended_thread, REUSED },
      { "unmapped.library", PAIR, buffer_of_unloaded_library, 0 },
      { "unmapped.syscall.ftruncate", PAIR, taken_away, TRUNCATE | BY_NUMBER },
      { "unmapped.syscall.attach_over", PAIR, taken_away, ATTACH_OVER | BY_NUMBER },
      { "unmapped.syscall.unmap", PAIR, taken_away, UNMAP | BY_NUMBER },
      { "unmapped.syscall.overlay", PAIR, taken_away, OVERLAY | BY_NUMBER },
      { "unmapped.syscall.move", PAIR, taken_away, MOVE | BY_NUMBER },
      { "unmapped.syscall.protect", PAIR, taken_away, PROTECT | BY_NUMBER },
      { "unmapped.syscall.detach", PAIR, taken_away, DETACH | BY_NUMBER },
      { "unmapped.discard", PAIR, taken_away, DISCARD },
      { "unmapped.syscall.discard", PAIR, taken_away, DISCARD | BY_NUMBER },
      { "unseen.unmap", PAIR, taken_away, UNMAP | UNSEEN },
      { "unseen.overlay", PAIR, taken_away, OVERLAY | UNSEEN },
      { "unseen.overlay_and_register", PAIR, taken_away, OVERLAY | UNSEEN | REGISTERS },
      { "unseen.overlay_file", PAIR, taken_away, OVERLAY_FILE | UNSEEN },
      { "unseen.move", PAIR, taken_away, MOVE | UNSEEN },
      { "unseen.protect", PAIR, taken_away, PROTECT | UNSEEN },
      { "unseen.detach", PAIR, taken_away, DETACH | UNSEEN },
      { "unseen.one_page", PAIR, one_page_replaced, 0 },
      { "unseen.advised", PAIR, advised, 0 },
      { "unseen.the_rest_stays", PAIR, the_rest_stays, 0 },
      { "loaded.own_call.unmap", PAIR, taken_away, UNMAP | OWN_CALL },
      { "loaded.own_call.protect", PAIR, taken_away, PROTECT | OWN_CALL },
      { "loaded.bound_to_libc.deeply", PAIR, taken_away, UNMAP | DEEP_BOUND },
      { "loaded.bound_to_libc.apart", PAIR, taken_away, UNMAP | OWN_NAMESPACE },
      { "loaded.looked_up", PAIR, taken_away, UNMAP | LOOKED_UP },
      { "unmapped.heap.free", PAIR, taken_away, FREE },
      { "unmapped.heap.reallocate", PAIR, taken_away, REALLOCATE },
      { "unmapped.heap.allocated_again", PAIR, freed_and_allocated_again, 0 },
      { "unmapped.message_under_way", PAIR, with_message_under_way, 0 },
      { "unmapped.the_rest_stays", PAIR, the_rest_stays, 0 },
      { "unmapped.refused_calls", PAIR, refused_calls_change_nothing, 0 },
      { "unmapped.keyed", PAIR, keyed, 0 },
      { "unmapped.on_demand_follows", PAIR, on_demand_follows, 0 })
