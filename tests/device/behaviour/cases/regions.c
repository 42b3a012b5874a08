/* Any memory can be registered, and stays the program's own. */
#include "harness/endpoint.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/utsname.h>
#include <sys/vfs.h>

#define PAGE ((size_t)getpagesize())
#define LENGTH (10 * PAGE)

/* The bytes around the region must come through untouched. */
static void exercise_within(uint8_t *memory, size_t size, size_t before, size_t after)
{
	struct endpoint *ep = CONNECTED(RC);

	fill(memory, size, 1);
	use_memory(ep, memory + before, size - before - after, FULL_ACCESS);
	CHECK_FILLED(memory, size, 1);
	fill(memory + size - after, after, 2);
	exercise(ep);
	fill(ep->buffer, ep->size, 3);
	RELEASE(ep->mr);
	CHECK_FILLED(memory, before, 1);
	CHECK_FILLED(ep->buffer, ep->size, 3);
	CHECK_FILLED(memory + size - after, after, 2);
}

static void heap(void)
{
	exercise_within(OWN(malloc((size_t)side.variant)), (size_t)side.variant, 8, 8);
}

static void stack(void)
{
	_Alignas(8) uint8_t memory[LENGTH];

	exercise_within(memory, sizeof(memory), 8, 8);
}

static void program_data(void)
{
	static _Alignas(8) uint8_t memory[40 * KIB] = { 1 };

	exercise_within(memory, sizeof(memory), 8, 8);
}

static void unaligned(void)
{
	exercise_within(map_pages(LENGTH), LENGTH, side.active ? 4093 : 11,
			side.active ? 11 : 4093);
}

static uint8_t *map_file(int fd, int flags, size_t offset)
{
	OK(fd < 0 ? 0 : ftruncate(fd, (off_t)(offset + LENGTH)));
	void *memory = mmap(NULL, LENGTH, PROT_READ | PROT_WRITE, flags, fd, (off_t)offset);

	CHECK(memory != MAP_FAILED);
	return memory;
}

/* Since Linux 6.5, only if the file system keeps no track of dirty pages. */
static bool can_pin_for_writing(int fd)
{
	struct statfs filesystem;
	struct utsname system;

	OK(fstatfs(fd, &filesystem));
	OK(uname(&system));
	return filesystem.f_type == TMPFS_MAGIC || strverscmp(system.release, "6.5") < 0;
}

/* Only the shared pages of the file matter, wherever in the range they lie. */
static void check_unpinnable(int fd)
{
	uint8_t *memory = map_pages(3 * LENGTH), *shared = memory + LENGTH;

	OK(ftruncate(fd, LENGTH));
	CHECK(mmap(shared, LENGTH, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) ==
	      shared);
	REFUSED(ibv_reg_mr(side.pd, shared, LENGTH, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	REFUSED(ibv_reg_mr(side.pd, shared - 1, 2, IBV_ACCESS_MW_BIND), EFAULT);
	REFUSED(ibv_reg_mr(side.pd, memory, 3 * LENGTH, FULL_ACCESS), EFAULT);
	OWN(ibv_reg_mr(side.pd, shared - 1, 1, FULL_ACCESS));
	OWN(ibv_reg_mr(side.pd, memory, 3 * LENGTH, IBV_ACCESS_REMOTE_READ));
	if (side.device.odp_caps.general_caps & IBV_ODP_SUPPORT)
		OWN(ibv_reg_mr(side.pd, shared, LENGTH, FULL_ACCESS | IBV_ACCESS_ON_DEMAND));
}

enum backing { SHARED_FILE, PRIVATE_FILE, SHARED_MEMFD, PRIVATE_MEMFD };

/* What a peer writes reaches the file exactly if the mapping is shared. */
static void file_backed(void)
{
	bool shared = side.variant == SHARED_FILE || side.variant == SHARED_MEMFD;
	FILE *file =
		side.variant < SHARED_MEMFD ? tmpfile() : fdopen(memfd_create("data", 0), "w+");
	struct endpoint *ep = CONNECTED(RC);
	uint8_t *contents = map_pages(LENGTH);

	CHECK(file);
	if (shared && !can_pin_for_writing(fileno(file))) {
		check_unpinnable(fileno(file));
		OK(fclose(file));
		return;
	}
	use_memory(ep, map_file(fileno(file), shared ? MAP_SHARED : MAP_PRIVATE, 3 * PAGE), LENGTH,
		   FULL_ACCESS);
	exercise(ep);
	CHECK_EQ(pread(fileno(file), contents, LENGTH, 3 * PAGE), LENGTH);
	if (shared)
		OK(memcmp(contents, ep->buffer, LENGTH));
	else
		CHECK_BLANK(contents, LENGTH);
	OK(fclose(file));
	exercise(ep);
}

static void posix_shared_memory(void)
{
	int fd = open("/dev/shm", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);

	if (fd < 0 || !can_pin_for_writing(fd))
		fd = memfd_create("for want of tmpfs", 0);
	exercise_within(map_file(fd, MAP_SHARED, 0), LENGTH, 0, 0);
}

static void shared_anonymous(void)
{
	exercise_within(map_file(-1, MAP_SHARED | MAP_ANONYMOUS, 0), LENGTH, 0, 0);
}

static void across_mappings(void)
{
	uint8_t *memory = map_pages(3 * LENGTH);
	int fd = sealed_file(LENGTH);

	CHECK(mmap(memory + LENGTH, LENGTH, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd,
		   0) != MAP_FAILED);
	exercise_within(memory, 3 * LENGTH, 104, 104);
}

static void overlapping(void)
{
	const struct {
		size_t start, length;
	} ranges[] = { { 2 * PAGE, 4 * PAGE },
		       { 0, LENGTH },
		       { 2 * PAGE, 4 * PAGE },
		       { 3 * PAGE + 8, 6 * PAGE } };
	struct endpoint *ep = CONNECTED(RC);
	struct ibv_mr *mrs[COUNT(ranges)];
	uint8_t *memory = map_pages(LENGTH);

	for (size_t i = 0; i < COUNT(ranges); i++)
		mrs[i] = OWN(ibv_reg_mr(side.pd, memory + ranges[i].start, ranges[i].length,
					FULL_ACCESS));
	for (size_t gone = 0; gone < COUNT(ranges); gone++) {
		for (size_t i = gone; i < COUNT(ranges); i++) {
			ep->mr = mrs[i];
			ep->buffer = mrs[i]->addr;
			ep->iova = (uintptr_t)ep->buffer;
			ep->size = mrs[i]->length;
			exercise(ep);
		}
		RELEASE(mrs[gone]);
	}
}

/* As malloc does: the same address, with other pages behind it. */
static void address_reused(void)
{
	struct endpoint *ep = CONNECTED(RC);
	uint8_t *memory = map_pages(LENGTH);

	for (int round = 0; round < 3; round++) {
		CHECK(mmap(memory, LENGTH, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == memory);
		use_memory(ep, memory, LENGTH, FULL_ACCESS);
		CHECK_BLANK(memory, LENGTH);
		exercise(ep);
		RELEASE(ep->mr);
	}
	OK(madvise(memory, LENGTH, MADV_DONTNEED));
	CHECK_BLANK(memory, LENGTH);
}

static void iova(void)
{
	struct endpoint *ep = CONNECTED(RC);

	ep->iova = (uint64_t)side.variant << 40;
	ep->mr = OWN(ibv_reg_mr_iova(side.pd, ep->buffer, ep->size, ep->iova, FULL_ACCESS));
	exercise(ep);
	trade_target(ep, (uintptr_t)ep->buffer, ep->mr->rkey);
	if (side.active)
		expect_failure(ep, request(ep, IBV_WR_RDMA_WRITE, 0, 8), IBV_WC_REM_ACCESS_ERR);
}

static void relaxed_ordering(void)
{
	struct endpoint *ep = CONNECTED(RC);

	use_memory(ep, ep->buffer, ep->size, FULL_ACCESS | IBV_ACCESS_RELAXED_ORDERING);
	exercise(ep);
}

static void read_only_pages(void)
{
	struct endpoint *ep = CONNECTED(RC);
	uint8_t *memory = map_pages(LENGTH);

	if (side.active) {
		post_receive(ep, 0, LENGTH);
	} else {
		fill(memory, LENGTH, 1);
		OK(mprotect(memory, LENGTH, PROT_READ));
		REFUSED(ibv_reg_mr(side.pd, memory, LENGTH, IBV_ACCESS_LOCAL_WRITE), EFAULT);
		use_memory(ep, memory, LENGTH, IBV_ACCESS_REMOTE_READ);
		perform(ep, IBV_WR_SEND, 0, LENGTH);
	}
	trade_target(ep, ep->iova, ep->mr->rkey);
	if (side.active) {
		expect_pattern(ep, 0, LENGTH, 1);
		memset(ep->buffer, 0, LENGTH);
		perform(ep, IBV_WR_RDMA_READ, 0, LENGTH);
		CHECK_FILLED(ep->buffer, LENGTH, 1);
	}
}

static void refusals(void)
{
	uint8_t *memory = map_pages(LENGTH);

	REFUSED(ibv_reg_mr(side.pd, memory, PAGE, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	REFUSED(ibv_reg_mr(side.pd, memory, PAGE, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
	REFUSED(ibv_reg_mr(side.pd, memory, PAGE, 1 << 19), EINVAL);
	REFUSED(ibv_reg_mr(side.pd, memory, SIZE_MAX, 0), EINVAL);
	OK(mprotect(memory, PAGE, PROT_NONE));
	REFUSED(ibv_reg_mr(side.pd, memory, PAGE, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	OK(munmap(memory + 5 * PAGE, PAGE));
	REFUSED(ibv_reg_mr(side.pd, memory + PAGE, LENGTH - PAGE, IBV_ACCESS_LOCAL_WRITE), EFAULT);
}

static void many_regions(void)
{
	enum { REGIONS = 1000, SIZE = 64 };
	struct endpoint *ep = CONNECTED(RC);
	uint32_t keys[REGIONS], remote_keys[REGIONS];

	for (size_t i = 0; i < REGIONS; i++)
		keys[i] = OWN(ibv_reg_mr(side.pd, ep->buffer + i * SIZE, SIZE, FULL_ACCESS))->rkey;
	trade(keys, remote_keys, sizeof(keys));
	for (size_t i = 0; side.active && i < REGIONS; i += 7) {
		ep->remote.rkey = remote_keys[i];
		fill(ep->buffer + i * SIZE, SIZE, i);
		perform(ep, IBV_WR_RDMA_WRITE, i * SIZE, SIZE);
	}
	meet();
	for (size_t i = 0; i < REGIONS; i += 7)
		CHECK_FILLED(ep->buffer + i * SIZE, SIZE, i);
}

/* Registering pages again, and letting that go, loses nothing that a peer is writing to them. */
static void registered_under_traffic(void)
{
	enum { WORDS = 2000 };
	struct endpoint *ep = CONNECTED(RC);

	if (side.active) {
		fill(ep->buffer, 8 * WORDS, 1);
		for (size_t i = 0; i < WORDS; i++)
			perform(ep, IBV_WR_RDMA_WRITE, 8 * i, 8);
	} else {
		for (size_t i = 0; !peer_is_waiting(); i++) {
			RELEASE(OWN(ibv_reg_mr(side.pd, ep->buffer + i % 4 * PAGE, 2 * PAGE,
					       FULL_ACCESS)));
			usleep(50);
		}
	}
	meet();
	CHECK_FILLED(ep->buffer, 8 * WORDS, 1);
}

/* clang-format off */
CASES({ "regions.heap.small", PAIR, heap, 100 },
      { "regions.heap.medium", PAIR, heap, 30000 },
      { "regions.heap.large", PAIR, heap, 1000000 },
      { "regions.stack", PAIR, stack, 0 },
      { "regions.program_data", PAIR, program_data, 0 },
      { "regions.unaligned", PAIR, unaligned, 0 },
      { "regions.file.shared", PAIR, file_backed, SHARED_FILE },
      { "regions.file.private", PAIR, file_backed, PRIVATE_FILE },
      { "regions.memfd.shared", PAIR, file_backed, SHARED_MEMFD },
      { "regions.memfd.private", PAIR, file_backed, PRIVATE_MEMFD },
      { "regions.tmpfs", PAIR, posix_shared_memory, 0 },
      { "regions.shared_anonymous", PAIR, shared_anonymous, 0 },
      { "regions.across_mappings", PAIR, across_mappings, 0 },
      { "regions.overlapping", PAIR, overlapping, 0 },
      { "regions.address_reused", PAIR, address_reused, 0 },
      { "regions.iova.zero", PAIR, iova, 0 },
      { "regions.iova.high", PAIR, iova, 0xabcdef },
      { "regions.relaxed_ordering", PAIR, relaxed_ordering, 0 },
      { "regions.read_only_pages", PAIR, read_only_pages, 0 },
      { "regions.refusals", SOLO, refusals, 0 },
      { "regions.many", PAIR, many_regions, 0 },
      { "regions.registered_under_traffic", PAIR, registered_under_traffic, 0 })
