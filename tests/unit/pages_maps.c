#include "device/pages_maps.h"

#include "base/util.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>

#include "harness/check.h"

static struct anyv_mapping last;

static bool keep(const struct anyv_mapping *mapping, void *context)
{
	(void)context;
	last = *mapping;
	return true;
}

static int feed(const char *text)
{
	struct anyv_maps_reader reader = { .visit = keep };

	return anyv_maps_feed(&reader, text, strlen(text));
}

static void reads_every_field(void)
{
	CHECK_EQ(feed("7f00a000-7f00c000 r-xs 3ff000000000 103:0a 912   /memfd:a b (deleted)\n"),
		 0);
	CHECK_EQ(last.start, 0x7f00a000);
	CHECK_EQ(last.end, 0x7f00c000);
	CHECK_EQ(last.protection, PROT_READ | PROT_EXEC);
	CHECK(last.shared);
	CHECK_EQ(last.offset, 0x3ff000000000);
	CHECK_EQ(last.device, makedev(0x103, 10));
	CHECK_EQ(last.inode, 912);
	CHECK_EQ(last.backing, ANYV_BACKING_MEMFD);
}

static void tells_backings_apart(void)
{
	static const struct {
		const char *tail;
		enum anyv_backing backing;
	} cases[] = {
		{ "0", ANYV_BACKING_ANONYMOUS },
		{ "0 ", ANYV_BACKING_ANONYMOUS },
		{ "0    [heap]", ANYV_BACKING_ANONYMOUS },
		{ "0    [anon:pool]", ANYV_BACKING_ANONYMOUS },
		{ "0    [stack]", ANYV_BACKING_OTHER },
		{ "0    /SYSV00000000 (deleted)", ANYV_BACKING_OTHER },
		{ "7    /anon_hugepage (deleted)", ANYV_BACKING_OTHER },
		{ "7    /dev/zero (deleted)", ANYV_BACKING_OTHER },
		{ "7    [anon_shmem:pool]", ANYV_BACKING_OTHER },
		{ "7    /tmp/memfd:x", ANYV_BACKING_FILE },
	};
	char line[128];

	for (size_t i = 0; i < ANYV_COUNT(cases); i++) {
		snprintf(line, sizeof(line), "1000-2000 rw-p 00000000 00:00 %s\n", cases[i].tail);
		CHECK_EQ(feed(line), 0);
		CHECK_EQ(last.backing, cases[i].backing);
	}
}

static void reads_on_after_a_long_path(void)
{
	char text[6000];

	snprintf(text, sizeof(text), "1-2 rw-p 0 00:00 5 /%05000d\n3-4 ---p 0 00:00 0\n", 0);
	CHECK_EQ(feed(text), 0);
	CHECK_EQ(last.start, 3);
}

static void rejects_malformed_lines(void)
{
	static const char *const lines[] = {
		"\n",
		"1000-2000 rw\n",
		"1000-2000 rw-p 0 00:00\n",
		"2000-1000 rw-p 0 00:00 0\n",
		"1000-10000000000000000 rw-p 0 00:00 0\n",
		"1000-2000 rw-p 0 00:00 1f\n",
	};

	for (size_t i = 0; i < ANYV_COUNT(lines); i++)
		CHECK_EQ(feed(lines[i]), -EPROTO);
}

int main(void)
{
	const struct test tests[] = {
		TEST(reads_every_field),
		TEST(tells_backings_apart),
		TEST(reads_on_after_a_long_path),
		TEST(rejects_malformed_lines),
	};

	return RUN_TESTS(tests, NULL, NULL);
}
