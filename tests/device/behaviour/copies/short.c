/* A target that is polling its ring serves short writes and reads, without a system call. */
#include "probe.h"

#include <sys/mman.h>

#define SPACING (16 * KIB)
#define ASLEEP 0x100

static const size_t lengths[] = { 1, 8, 16, 17, 1001, 4 * KIB + 1 };

/* Each length has a place of its own. Zeros go first, so the served write shows. */
static void perform_until_served(struct endpoint *ep, enum ibv_wr_opcode opcode, size_t place)
{
	uint8_t *bytes = ep->buffer + place * SPACING;
	size_t length = lengths[place];
	uint64_t deadline = now_us() + 30000000;
	unsigned before;

	note("%zu bytes", length);
	before_call = side.variant & ASLEEP ? NULL : dawdle;
	do {
		CHECK_LE(now_us(), deadline);
		before = calls;
		memset(bytes, 0, length);
		perform(ep, opcode, place * SPACING, length);
		if (opcode != IBV_WR_RDMA_READ) {
			fill(bytes, length, place);
			before = calls;
			perform(ep, opcode, place * SPACING, length);
		}
		CHECK_FILLED(bytes, length, place);
	} while (calls != before);
}

static void served(void)
{
	enum ibv_wr_opcode opcode = (enum ibv_wr_opcode)(side.variant & ~ASLEEP);
	struct endpoint *ep = connect_probed(COUNT(lengths) * SPACING);

	for (size_t i = 0; !side.active && i < COUNT(lengths); i++)
		if (opcode == IBV_WR_RDMA_READ)
			fill(ep->buffer + i * SPACING, lengths[i], i);
	for (int i = 0; i < 8; i++)
		post_receive(ep, 0, 0);
	meet();
	for (size_t i = 0; side.active && i < COUNT(lengths); i++)
		perform_until_served(ep, opcode, i);
	if (side.active || (side.variant & ASLEEP))
		meet();
	else
		poll_until_met(ep, 0);
	for (size_t i = 0; i < COUNT(lengths); i++) {
		CHECK_FILLED(ep->buffer + i * SPACING, lengths[i], i);
		CHECK_BLANK(ep->buffer + i * SPACING + lengths[i], SPACING - lengths[i]);
	}
}

enum { LINKS = 5, LINK_LENGTH = 100, LINK_SPACING = 128 };

static void post_chain(struct endpoint *ep, enum ibv_wr_opcode opcode)
{
	struct ibv_send_wr *links[LINKS];

	for (size_t i = 0; i < LINKS; i++) {
		links[i] = request(ep, opcode, i * LINK_SPACING, LINK_LENGTH - i);
		if (i)
			links[i - 1]->next = links[i];
	}
	post(ep, links[0]);
}

static void fill_links(const struct endpoint *ep, uint64_t seed)
{
	for (size_t i = 0; i < LINKS; i++)
		fill(ep->buffer + i * LINK_SPACING, LINK_LENGTH - i, seed + i);
}

static void check_links(const struct endpoint *ep, uint64_t seed)
{
	for (size_t i = 0; i < LINKS; i++) {
		CHECK_FILLED(ep->buffer + i * LINK_SPACING, LINK_LENGTH - i, seed + i);
		CHECK_BLANK(ep->buffer + (i + 1) * LINK_SPACING - 20, 20);
	}
}

static void expect_links(struct endpoint *ep, uint64_t first)
{
	for (uint64_t id = first; id < first + LINKS; id++)
		expect(ep->send_cq, id, IBV_WC_SUCCESS);
}

/* Single reads go first, in which the requester finds that the target is polling. */
static void warm_up(struct endpoint *ep)
{
	before_call = dawdle;
	for (int i = 0; i < 150; i++)
		perform(ep, IBV_WR_RDMA_READ, 2 * KIB, 8);
}

/* The word ends as the count of additions, whichever side made each. */
static void atomics(void)
{
	struct endpoint *ep = connect_probed(SPACING);
	uint64_t count = 0;

	meet();
	if (side.active) {
		warm_up(ep);
		for (; count < 20000; count++) {
			struct ibv_send_wr *wr = request(ep, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8);

			wr->wr.atomic.compare_add = 1;
			complete(ep, wr);
			CHECK_EQ(*word_at(ep, 0), count);
		}
		meet();
	} else {
		poll_until_met(ep, 0);
		CHECK_EQ(*word_at(ep, 0), 20000);
	}
}

static void chain_of_reads(void)
{
	struct endpoint *ep = connect_probed(SPACING);
	unsigned before;

	fill_links(ep, 1);
	meet();
	if (!side.active) {
		poll_until_met(ep, 0);
		return;
	}
	warm_up(ep);
	for (struct wait wait = { 0 };; keep_waiting(&wait, "a chain that is served")) {
		before = calls;
		memset(ep->buffer, 0, KIB);
		post_chain(ep, IBV_WR_RDMA_READ);
		expect_links(ep, ep->last_id - LINKS + 1);
		check_links(ep, 1);
		if (calls == before)
			break;
	}
	meet();
}

/* A target that has been serving is stopped. Its requester goes on alone, and what was queued and
 * withdrawn is not stored when the target resumes. */
static void target_stops_looking(void)
{
	struct endpoint *ep = connect_probed(2 * SPACING);

	if (!side.active) {
		while (ibv_poll_cq(ep->recv_cq, 1, &(struct ibv_wc){ 0 }) || !ep->buffer[0])
			continue;
		stop_self();
		poll_until_met(ep, 0);
		CHECK_FILLED(ep->buffer + SPACING, 8, 2000);
		return;
	}
	perform_until_served(ep, IBV_WR_RDMA_WRITE, 1);
	ep->buffer[0] = 1;
	perform(ep, IBV_WR_RDMA_WRITE, 0, 1);
	await_peer_stopped();
	before_call = NULL;
	for (uint64_t seed = 1; seed <= 2000; seed++) {
		fill(ep->buffer + SPACING, 8, seed);
		perform(ep, IBV_WR_RDMA_WRITE, SPACING, 8);
	}
	signal_peer(SIGCONT);
	meet();
}

enum { DEREGISTER, DESTROY, UNMAP, REREGISTER, FAIL, FORBID };

static void tidy_up(struct endpoint *ep)
{
	if (side.variant == DEREGISTER)
		RELEASE(ep->mr);
	else if (side.variant == DESTROY)
		RELEASE(ep->qp);
	else if (side.variant == UNMAP)
		OK(munmap(ep->buffer, ep->size));
	else if (side.variant == REREGISTER)
		OK(ibv_rereg_mr(ep->mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0));
	else if (side.variant == FAIL)
		move(ep, IBV_QPS_ERR);
	else
		OK(ibv_modify_qp(ep->qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_ACCESS_FLAGS));
}

/* The write lies in a ring that nobody serves any more. By any other way it would have landed. */
static struct endpoint *leave_write_queued(void)
{
	struct endpoint *ep = connect_probed(2 * SPACING);

	if (!side.active) {
		poll_until_met(ep, 0);
		return ep;
	}
	perform_until_served(ep, IBV_WR_RDMA_WRITE, 1);
	before_call = NULL;
	meet();
	/* Both library threads go to sleep. */
	sleep_ms(SETTLE_MS);
	fill(ep->buffer, 8, 7);
	post(ep, request(ep, IBV_WR_RDMA_WRITE, 0, 8));
	return ep;
}

static void target_tidies_up(void)
{
	struct endpoint *ep = leave_write_queued();

	if (side.active) {
		stop_self();
		expect(ep->send_cq, ep->last_id, IBV_WC_SUCCESS);
	} else {
		await_peer_stopped();
		tidy_up(ep);
		signal_peer(SIGCONT);
		if (side.variant != UNMAP)
			CHECK_FILLED(ep->buffer, 8, 7);
	}
	meet();
}

static void target_exits(void)
{
	struct endpoint *ep = leave_write_queued();
	pid_t target = getpid();

	if (side.active) {
		stop_self();
		expect(ep->send_cq, ep->last_id, IBV_WC_SUCCESS);
		_exit(0);
	}
	await_peer_stopped();
	if (!fork()) {
		WAIT_UNTIL(getppid() != target);
		signal_peer(SIGCONT);
	} else if (!side.variant) {
		exit(0);
	}
	_exit(0);
}

static void requester_tidies_up(void)
{
	struct endpoint *ep = leave_write_queued();

	if (side.active) {
		tidy_up(ep);
		expect(ep->send_cq, ep->last_id, IBV_WC_SUCCESS);
	}
	meet();
	CHECK(side.active || is_filled(ep->buffer, 8, 7));
}

/* clang-format off */
CASES({ "short.poller.write", PAIR, served, IBV_WR_RDMA_WRITE },
      { "short.poller.write_with_imm", PAIR, served, IBV_WR_RDMA_WRITE_WITH_IMM },
      { "short.poller.read", PAIR, served, IBV_WR_RDMA_READ },
      { "short.library_thread.write", PAIR, served, IBV_WR_RDMA_WRITE | ASLEEP },
      { "short.library_thread.read", PAIR, served, IBV_WR_RDMA_READ | ASLEEP },
      { "short.atomics", PAIR, atomics, 0 },
      { "short.chain.read", PAIR, chain_of_reads, 0 },
      { "short.target_stops_looking", PAIR, target_stops_looking, 0 },
      { "short.target_deregisters", PAIR, target_tidies_up, DEREGISTER },
      { "short.target_destroys", PAIR, target_tidies_up, DESTROY },
      { "short.target_unmaps", PAIR, target_tidies_up, UNMAP },
      { "short.target_reregisters", PAIR, target_tidies_up, REREGISTER },
      { "short.target_fails", PAIR, target_tidies_up, FAIL },
      { "short.target_forbids", PAIR, target_tidies_up, FORBID },
      { "short.target_exits", PAIR, target_exits, false },
      { "short.target_exits_at_once", PAIR, target_exits, true },
      { "short.requester_deregisters", PAIR, requester_tidies_up, DEREGISTER },
      { "short.requester_unmaps", PAIR, requester_tidies_up, UNMAP })
