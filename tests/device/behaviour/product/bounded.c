/* What a peer can make this process hold. */
#include "harness/endpoint.h"

#include <stdio.h>
#include <sys/mman.h>

enum { REGIONS = 6000, USES = 40, MOST_MAPPINGS = 4096 };

static unsigned count_mappings(void)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	unsigned lines = 0;

	for (int c; (c = getc_unlocked(maps)) != EOF;)
		lines += c == '\n';
	fclose(maps);
	return lines;
}

static void register_pages(struct address *places)
{
	size_t page = (size_t)getpagesize();
	int fd = sealed_file(REGIONS * page);
	char *pages;

	pages = mmap(NULL, REGIONS * page, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	for (size_t i = 0; i < REGIONS; i++) {
		struct ibv_mr *mr = ibv_reg_mr(side.pd, pages + i * page, 64, FULL_ACCESS);

		CHECK(mr);
		places[i] = (struct address){ .buffer = (uintptr_t)mr->addr, .rkey = mr->rkey };
	}
}

/* The server has many small regions in a memfd, and the client uses each often. */
static void mappings(void)
{
	static struct address places[REGIONS];
	struct endpoint *ep = CONNECTED(RC);
	unsigned before;

	check_connection(ep);
	before = count_mappings();
	if (!side.active)
		register_pages(places);
	for (size_t i = 0; i < REGIONS; i++) {
		trade_target(ep, places[i].buffer, places[i].rkey);
		for (int use = 0; side.active && use < USES; use++)
			perform(ep, IBV_WR_RDMA_WRITE, 0, 8);
	}
	meet();
	CHECK_LE(count_mappings(), before + MOST_MAPPINGS + 16);
	/* They go with the context. */
	meet();
	_exit(0);
}

CASES({ "bounded.mappings", PAIR, mappings, 0 })
