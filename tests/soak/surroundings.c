/* A fabric that is deleted while in use, and resource limits that leave no room. */
#include "harness/endpoint.h"
#include "said.h"

#include <ftw.h>
#include <stdio.h>
#include <sys/resource.h>

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
	(void)status, (void)type, (void)walk;
	return remove(path);
}

static void delete_fabric(void)
{
	const char *fabric = getenv("ANYVERBS_FABRIC");

	CHECK(fabric);
	meet();
	if (side.active)
		OK(nftw(fabric, remove_entry, 4, FTW_DEPTH | FTW_PHYS));
	meet();
	capture_stderr();
}

/* Even the first completion event, whose FIFO the sender can no longer open. */
static void deleted_after_connecting(void)
{
	struct ibv_cq *cq = make_cq(256, OWN(ibv_create_comp_channel(side.context)));
	struct endpoint *ep = CONNECTED(.recv_cq = cq);

	check_connection(ep);
	delete_fabric();
	post_receive(ep, 0, 100);
	OK(ibv_req_notify_cq(cq, 0));
	meet();
	send_pattern(ep, 100, 1);
	expect_notification(cq);
	expect_pattern(ep, 0, 100, 1);
	exercise(CONNECTED(RC));
	REFUSED(ibv_create_comp_channel(side.context), ENOENT);
	CHECK_SAID(getenv("ANYVERBS_FABRIC"));
}

static void expect_no_contact(struct endpoint *ep, bool tries)
{
	ep->attr.timeout = 8;
	connect_sides(ep);
	if (tries)
		expect_failure(ep, request(ep, IBV_WR_RDMA_WRITE, 0, 8), IBV_WC_RETRY_EXC_ERR);
}

static void deleted_before_connecting(void)
{
	struct endpoint *ep = ENDPOINT(RC);

	delete_fabric();
	expect_no_contact(ep, true);
	CHECK_SAID("its socket has been deleted");
}

/* Gives the limit as it was. */
static rlim_t set_limit(int resource, rlim_t value)
{
	struct rlimit limit;

	OK(getrlimit(resource, &limit));
	OK(setrlimit(resource, &(struct rlimit){ value, limit.rlim_max }));
	return limit.rlim_cur;
}

static void no_room_to_join(void)
{
	rlim_t before;

	capture_stderr();
	before = set_limit(side.variant, 512 * MIB);
	REFUSED(ibv_create_cq(side.context, 1, NULL, NULL, 0),
		side.variant == RLIMIT_AS ? ENOMEM : EFBIG);
	CHECK_SAID(side.variant == RLIMIT_AS ? "ulimit -v" : "ulimit -f");
	set_limit(side.variant, before);
	make_cq(1, NULL);
}

static void no_room_for_a_peer(void)
{
	struct endpoint *ep = ENDPOINT(RC);
	rlim_t before = side.active ? set_limit(RLIMIT_AS, 1536 * MIB) : 0;

	capture_stderr();
	expect_no_contact(ep, side.active);
	meet();
	if (side.active) {
		CHECK_SAID("ulimit -v");
		set_limit(RLIMIT_AS, before);
	}
	exercise(CONNECTED(RC));
}

/* clang-format off */
CASES({ "deleted.after_connecting", PAIR, deleted_after_connecting, 0 },
      { "deleted.before_connecting", PAIR, deleted_before_connecting, 0 },
      { "ulimit.file_size", SOLO, no_room_to_join, RLIMIT_FSIZE },
      { "ulimit.address_space.own", SOLO, no_room_to_join, RLIMIT_AS },
      { "ulimit.address_space.peer", PAIR, no_room_for_a_peer, 0 })
