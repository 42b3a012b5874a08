/* Moving pages, in a program with one thread. */
#include "core/fork.h"
#include "pages_helpers.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>

static size_t allocated_pages(int fd)
{
	struct stat status;

	CHECK_EQ(fstat(fd, &status), 0);
	return (size_t)status.st_blocks * 512 / PAGE;
}

static int open_descriptors(void)
{
	DIR *directory = opendir("/proc/self/fd");
	int count = 0;

	CHECK(directory);
	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

static void assert_not_found(const void *start, size_t length)
{
	CHECK_EQ(anyv_pages_find((uintptr_t)start, length, &(struct anyv_extent){ 0 }), -ENOENT);
}

static void whole_pages_move_and_come_back(void)
{
	char *memory = filled(6, 'a');
	struct anyv_pages *pages = share(memory + 1, 6 * PAGE - 2);
	struct anyv_extent extent = extent_of(memory + 1, 6 * PAGE - 2);

	CHECK(is_anonymous(memory) && is_anonymous(memory + 5 * PAGE));
	CHECK(holds(memory, 6, 'a'));
	CHECK_EQ(extent.start, (uintptr_t)memory + PAGE);
	CHECK_EQ(extent.length, 4 * PAGE);
	CHECK(extent.writable);
	CHECK_EQ(fcntl(extent.fd, F_GETFD), FD_CLOEXEC);
	CHECK_EQ(pwrite(extent.fd, "b", 1, (off_t)extent.file_offset + 7), 1);
	CHECK_EQ(memory[PAGE + 7], 'b');

	unshare_pages(pages);
	CHECK(is_anonymous(memory + PAGE));
	CHECK_EQ(memory[PAGE + 7], 'b');
	CHECK(holds(memory + 2 * PAGE, 4, 'a'));
	CHECK_EQ(allocated_pages(extent.fd), 0);
	assert_not_found(memory, 6 * PAGE);
	CHECK_EQ(madvise(memory, 6 * PAGE, MADV_DONTNEED), 0);
	CHECK(holds(memory, 6, 0));
	close(extent.fd);
}

static void ranges_without_a_whole_page_hold_nothing(void)
{
	char *memory = filled(2, 'a');

	CHECK_NOT(share(memory, 0));
	CHECK_NOT(share(memory + 1, 2 * PAGE - 2));
	CHECK_NOT(share(NULL, SIZE_MAX));
	CHECK_NOT(share(anyv_pointer(UINTPTR_MAX - PAGE), 4 * PAGE));
	CHECK(is_anonymous(memory));
}

static void pages_are_moved_exactly_while_covered(void)
{
	enum { PAGES = 24, SLOTS = 5 };
	struct {
		struct anyv_pages *pages;
		size_t first, count;
	} slots[SLOTS] = { 0 };
	char *memory = filled(PAGES, 0), expected[PAGES] = { 0 };
	unsigned seed = 1, references[PAGES] = { 0 };

	for (int step = 0; step < 200 + SLOTS; step++) {
		__typeof__(slots[0]) *slot =
			&slots[step < 200 ? rand_r(&seed) % SLOTS : step - 200];
		size_t written = (size_t)rand_r(&seed) % PAGES;

		if (slot->pages) {
			unshare_pages(slot->pages);
			slot->pages = NULL;
			for (size_t i = 0; i < slot->count; i++)
				references[slot->first + i]--;
		} else if (step < 200) {
			slot->first = (size_t)rand_r(&seed) % PAGES;
			slot->count = (size_t)rand_r(&seed) % (PAGES - slot->first) + 1;
			slot->pages = share(memory + slot->first * PAGE, slot->count * PAGE);
			for (size_t i = 0; i < slot->count; i++)
				references[slot->first + i]++;
		}
		expected[written] = (char)step;
		memset(memory + written * PAGE, step, PAGE);
		for (size_t i = 0; i < PAGES; i++) {
			CHECK_EQ(is_moved(memory + i * PAGE), references[i] > 0);
			CHECK(holds(memory + i * PAGE, 1, expected[i]));
		}
	}
}

static void a_touched_page_of_another_region_is_not_offered(void)
{
	char *memory = filled(4, 'a');
	struct anyv_pages *pages = share(memory, 4 * PAGE);
	struct anyv_extent extent = extent_of(memory + 1, 3 * PAGE);

	CHECK_EQ(extent.start, (uintptr_t)memory + PAGE);
	CHECK_EQ(extent.length, 2 * PAGE);
	assert_not_found(memory + 1, 100);
	close(extent.fd);
	unshare_pages(pages);
}

static void assert_left_alone(const char *memory, size_t pages)
{
	struct anyv_mapping before = mapping_at(memory + PAGE);
	struct anyv_pages *held = share(memory, pages * PAGE);

	CHECK_EQ(mapping_at(memory + PAGE).inode, before.inode);
	assert_not_found(memory, pages * PAGE);
	unshare_pages(held);
}

static void other_kinds_of_memory_stay(void)
{
	char *read_only = filled(4, 'a'), *guarded = filled(5, 'a');
	FILE *file = tmpfile();

	CHECK(file);
	CHECK_EQ(ftruncate(fileno(file), (off_t)(4 * PAGE)), 0);
	CHECK_EQ(mprotect(read_only, 4 * PAGE, PROT_READ), 0);
	CHECK_EQ(mprotect(guarded, PAGE, PROT_NONE), 0);
	assert_left_alone(read_only, 4);
	assert_left_alone(guarded + PAGE, 4);
	assert_left_alone(map_at(NULL, 4, MAP_SHARED, -1), 4);
	assert_left_alone(map_at(NULL, 4, MAP_PRIVATE, fileno(file)), 4);
	assert_left_alone(map_at(NULL, 4, MAP_SHARED, fileno(file)), 4);
	assert_left_alone((char *)__builtin_frame_address(0) - 4 * PAGE, 4);
	assert_left_alone((char *)&errno - (uintptr_t)&errno % PAGE, 1);
	munmap(guarded, 5 * PAGE);
	fclose(file);
}

static void a_replaced_mapping_is_not_touched_or_reused(void)
{
	char *memory = filled(8, 'a');
	struct anyv_pages *first = share(memory, 8 * PAGE);
	struct anyv_extent old = extent_of(memory, 8 * PAGE);

	memset(map_at(memory, 8, MAP_PRIVATE, -1), 'b', 8 * PAGE);
	assert_not_found(memory, 8 * PAGE);
	struct anyv_pages *second = share(memory, 4 * PAGE);
	struct anyv_extent new = extent_of(memory, 4 * PAGE);

	CHECK_NE(new.file_offset, old.file_offset);
	CHECK_EQ(munmap(memory + 6 * PAGE, 2 * PAGE), 0);
	unshare_pages(first);
	CHECK_EQ(allocated_pages(new.fd), 4);
	CHECK(is_moved(memory) && holds(memory, 6, 'b'));
	CHECK_EQ(msync(memory + 6 * PAGE, PAGE, MS_ASYNC), -1);
	unshare_pages(second);
	CHECK(is_anonymous(memory) && holds(memory, 6, 'b'));
	close(old.fd);
	close(new.fd);
}

static void remapped_and_protected_pages_come_back_as_they_are(void)
{
	char *memory = filled(4, 'a'), *other = filled(4, 'b'), *target = filled(16, 'c');
	struct anyv_pages *pages = share(memory, 4 * PAGE), *others = share(other, 4 * PAGE);

	CHECK_EQ(mremap(memory, 4 * PAGE, 16 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, target),
		 target);
	CHECK(holds(target + 4 * PAGE, 12, 0));
	memset(target + 4 * PAGE, 'a', 12 * PAGE);
	CHECK_EQ(mprotect(other, 4 * PAGE, PROT_READ), 0);
	unshare_pages(pages);
	unshare_pages(others);
	CHECK(is_anonymous(target) && holds(target, 16, 'a'));
	CHECK(is_anonymous(other) && holds(other, 4, 'b'));
	CHECK_EQ(mapping_at(other).protection, PROT_READ);

	target = mremap(target, 16 * PAGE, 64 * PAGE, MREMAP_MAYMOVE);
	CHECK_NE(target, MAP_FAILED);
	CHECK(holds(target + 16 * PAGE, 48, 0));
}

/* Registration caches deregister long after the program has freed the buffer. */
static void the_heap_outlives_stale_registrations(void)
{
	struct {
		char *buffer;
		size_t count;
		struct anyv_pages *pages;
	} slots[8] = { 0 };
	unsigned seed = 2;

	for (int step = 0; step < 300; step++) {
		size_t i = (size_t)rand_r(&seed) % ANYV_COUNT(slots);
		size_t count = (size_t)rand_r(&seed) % 80 + 1;

		if (slots[i].buffer)
			CHECK(holds(slots[i].buffer, slots[i].count, (char)i));
		if (step % 2) {
			free(slots[i].buffer);
			slots[i].buffer = calloc(count, PAGE);
			CHECK(holds(slots[i].buffer, count, 0));
		} else {
			char *resized = realloc(slots[i].buffer, count * PAGE);

			CHECK(resized);
			slots[i].buffer = resized;
		}
		slots[i].count = count;
		memset(slots[i].buffer, (int)i, count * PAGE);
		if (step % 3 == 0) {
			unshare_pages(slots[i].pages);
			slots[i].pages = share(slots[i].buffer, count * PAGE);
		}
	}
	for (size_t i = 0; i < ANYV_COUNT(slots); i++) {
		free(slots[i].buffer);
		unshare_pages(slots[i].pages);
	}
}

static void a_late_peer_reaches_nothing(void)
{
	char *memory = filled(2, 'a');
	struct anyv_pages *keep = share(filled(1, 'k'), PAGE), *pages = share(memory, 2 * PAGE);
	struct anyv_extent old = extent_of(memory, 2 * PAGE);

	unshare_pages(pages);
	pages = share(memory, 2 * PAGE);
	CHECK_EQ(pwrite(old.fd, "x", 1, (off_t)old.file_offset), 1);
	CHECK(holds(memory, 2, 'a'));
	unshare_pages(pages);
	unshare_pages(keep);
	close(old.fd);
}

static void a_sparse_region_stays_sparse(void)
{
	size_t count = (4UL << 30) / PAGE, resident = 0;
	char *memory = map_at(NULL, count, MAP_PRIVATE | MAP_NORESERVE, -1);
	unsigned char *present = malloc(count);

	memory[0] = memory[count / 2 * PAGE] = memory[count * PAGE - 1] = 'a';
	struct anyv_pages *pages = share(memory, count * PAGE);
	struct anyv_extent extent = extent_of(memory, count * PAGE);

	/* Each touch may have brought a transparent huge page. */
	CHECK_RANGE(allocated_pages(extent.fd), 3, count / 100);
	unshare_pages(pages);
	CHECK_EQ(mincore(memory, count * PAGE, present), 0);
	for (size_t i = 0; i < count; i++)
		resident += present[i] & 1;
	CHECK_RANGE(resident, 3, count / 100);
	CHECK(memory[0] == 'a' && memory[count / 2 * PAGE] == 'a' &&
	      memory[count * PAGE - 1] == 'a');
	munmap(memory, count * PAGE);
	free(present);
	close(extent.fd);
}

static void all_regions_share_one_descriptor(void)
{
	struct anyv_pages *pages[200];
	char *memory = filled(ANYV_COUNT(pages), 'a');
	int before = open_descriptors();

	for (size_t i = 0; i < ANYV_COUNT(pages); i++)
		pages[i] = share(memory + i * PAGE, PAGE);
	CHECK_EQ(open_descriptors(), before + 1);
	for (size_t i = 0; i < ANYV_COUNT(pages); i++)
		unshare_pages(pages[i]);
	CHECK_EQ(open_descriptors(), before);
	CHECK(holds(memory, ANYV_COUNT(pages), 'a'));
}

static void a_grown_part_comes_back(void)
{
	char *memory = filled(4, 'a');
	struct anyv_pages *pages = share(memory, 2 * PAGE);

	CHECK_EQ(munmap(memory + 2 * PAGE, 2 * PAGE), 0);
	CHECK_EQ(mremap(memory, 2 * PAGE, 4 * PAGE, 0), memory);
	CHECK_EQ(mprotect(memory + 2 * PAGE, PAGE, PROT_READ), 0);
	unshare_pages(pages);
	for (size_t i = 0; i < 4; i++)
		CHECK(is_anonymous(memory + i * PAGE));
}

/* After as many deregistrations as the library lets pass before it counts the mappings. */
static bool moves_in_the_end(char *page)
{
	struct anyv_extent extent;
	struct anyv_pages *pages;
	bool moves;

	for (int i = 0; i < 1024; i++)
		unshare_pages(share(page + PAGE, PAGE));
	pages = share(page, PAGE);
	moves = !anyv_pages_find((uintptr_t)page, PAGE, &extent) && !close(extent.fd);
	unshare_pages(pages);
	return moves;
}

/* Each range that has moved leaves a mapping behind. */
static void moves_leave_mappings_to_the_program(void)
{
	const size_t count = 33000;
	char *page = map_at(NULL, count + 1, MAP_PRIVATE, -1), *crowd = page + PAGE;

	for (size_t i = 0; i < count; i += 2)
		CHECK_EQ(mprotect(crowd + i * PAGE, PAGE, PROT_READ), 0);
	CHECK(!moves_in_the_end(page));
	CHECK_EQ(mprotect(crowd, count * PAGE, PROT_READ), 0);
	CHECK(moves_in_the_end(page));
}

static void a_child_gets_its_own_copy_as_of_the_fork(void)
{
	char *memory = filled(64, 'a'), go = 0;
	struct anyv_pages *pages = share(memory, 64 * PAGE);
	int ready[2];

	CHECK_EQ(pipe(ready), 0);
	pid_t child = fork_test();

	if (!child) {
		CHECK_EQ(read(ready[0], &go, 1), 1);
		CHECK(is_anonymous(memory) && holds(memory, 64, 'a'));
		struct anyv_pages *own = share(memory, 64 * PAGE);

		unshare_pages(pages);
		CHECK(is_moved(memory));
		memset(memory, 'c', 64 * PAGE);
		unshare_pages(own);
		CHECK(is_anonymous(memory) && holds(memory, 64, 'c'));
		_exit(0);
	}
	memset(memory, 'p', 64 * PAGE);
	CHECK_EQ(write(ready[1], &go, 1), 1);
	assert_succeeds(child);
	CHECK(is_moved(memory) && holds(memory, 64, 'p'));
	unshare_pages(pages);
	close(ready[0]);
	close(ready[1]);
}

static void a_file_size_limit_only_stops_the_move(void)
{
	pid_t child = fork_test();

	if (!child) {
		CHECK_EQ(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 1 << 30, 1 << 30 }), 0);
		assert_left_alone(filled(4, 'a'), 4);
		_exit(0);
	}
	assert_succeeds(child);
}

static void the_programs_own_memfd_is_found(void)
{
	int fd = memfd_create("own", MFD_CLOEXEC | MFD_ALLOW_SEALING);

	CHECK_EQ(ftruncate(fd, (off_t)(6 * PAGE)), 0);
	char *memory = map_at(NULL, 8, MAP_SHARED, fd);

	assert_not_found(memory, 8 * PAGE);
	CHECK_EQ(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK), 0);
	struct anyv_extent extent = extent_of(memory + PAGE + 1, 100);

	CHECK_EQ(extent.start, (uintptr_t)memory + PAGE);
	CHECK_EQ(extent.file_offset, PAGE);
	CHECK_EQ(extent.length, PAGE);
	CHECK(extent.writable && extent.fd != fd);
	close(extent.fd);

	/* The longer part wins, as far as the file goes. */
	CHECK_EQ(mprotect(memory + PAGE, 7 * PAGE, PROT_READ), 0);
	extent = extent_of(memory, 8 * PAGE);
	CHECK_EQ(extent.file_offset, PAGE);
	CHECK_EQ(extent.length, 5 * PAGE);
	CHECK_NOT(extent.writable);
	close(extent.fd);

	assert_not_found(map_at(NULL, 2, MAP_PRIVATE, fd), 2 * PAGE);
	close(fd);
	assert_not_found(memory, 8 * PAGE);
}

int main(void)
{
	const struct test tests[] = {
		TEST(whole_pages_move_and_come_back),
		TEST(ranges_without_a_whole_page_hold_nothing),
		TEST(pages_are_moved_exactly_while_covered),
		TEST(a_touched_page_of_another_region_is_not_offered),
		TEST(other_kinds_of_memory_stay),
		TEST(a_replaced_mapping_is_not_touched_or_reused),
		TEST(remapped_and_protected_pages_come_back_as_they_are),
		TEST(the_heap_outlives_stale_registrations),
		TEST(a_late_peer_reaches_nothing),
		TEST(a_sparse_region_stays_sparse),
		TEST(all_regions_share_one_descriptor),
		TEST(a_grown_part_comes_back),
		TEST(moves_leave_mappings_to_the_program),
		TEST(a_child_gets_its_own_copy_as_of_the_fork),
		TEST(a_file_size_limit_only_stops_the_move),
		TEST(the_programs_own_memfd_is_found),
	};

	anyv_fork_install_handlers();
	return RUN_TESTS(tests, NULL, NULL);
}
