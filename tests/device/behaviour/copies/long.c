/* The target takes its share of a long copy. */
#include "probe.h"

#include <pthread.h>
#include <sys/mman.h>

#define LENGTH (MIB + 13)
#define GUARD (4 * KIB)
/* Shared, but not worth waking the target's library thread, which would take the offer at once. */
#define BRIEF (256 * KIB)

static bool is_source(enum ibv_wr_opcode opcode)
{
	return side.active != (opcode == IBV_WR_RDMA_READ);
}

/* Two pieces at each end, one of them too short to share, and more than one step. */
static void shared_with_poller(void)
{
	static const size_t lengths[] = { 100 * KIB + 1, 512 * KIB + 65, LENGTH,
					  4 * MIB + 200 * KIB };
	enum ibv_wr_opcode opcode = (enum ibv_wr_opcode)side.variant;
	struct endpoint *ep = connect_probed(5 * MIB);

	for (size_t i = 0; i < COUNT(lengths); i++) {
		size_t length = lengths[i], cut = i % 2 ? length - 100 : 100;
		struct ibv_sge sges[] = { sge_at(ep, 0, 50), sge_at(ep, 50, length - 50) };
		unsigned before = calls;
		bool helped = false;

		note("%zu bytes", length);
		memset(ep->buffer, 0, length + GUARD);
		if (is_source(opcode))
			fill(ep->buffer, length + GUARD, i);
		for (struct wait wait = { 0 }; !helped; keep_waiting(&wait, "the target's help")) {
			if (!is_source(opcode))
				memset(ep->buffer, 0, length);
			if (!side.active && is_send(opcode))
				OK(try_receive(ep, 0, sges, 2));
			meet();
			if (side.active) {
				struct ibv_send_wr *wr = request(ep, opcode, 0, cut);

				wr->sg_list[wr->num_sge++] = sge_at(ep, cut, length - cut);
				before_call = dawdle;
				complete(ep, wr);
				meet();
			} else if (is_send(opcode)) {
				while (!ibv_poll_cq(ep->recv_cq, 1, &(struct ibv_wc){ 0 }))
					continue;
				meet();
			} else {
				poll_until_met(ep, 0);
			}
			CHECK_FILLED(ep->buffer, length, i);
			if (!is_source(opcode))
				CHECK_BLANK(ep->buffer + length, GUARD);
			helped = trade_number(calls != before);
			helped = side.active ? helped : calls != before;
		}
	}
}

/* The target watches the last byte, and its library thread is slow with its share. */
static void shared_with_library_thread(void)
{
	const size_t length = 2 * MIB + 5;
	struct endpoint *ep = connect_probed(length);
	uint8_t *last = ep->buffer + length - 1;
	bool helped = false;

	fill(ep->buffer, length, 1);
	for (struct wait wait = { 0 }; !helped; keep_waiting(&wait, "the target's help")) {
		if (!side.active)
			memset(ep->buffer, 0, length);
		before_call = dawdle;
		meet();
		if (side.active) {
			perform(ep, IBV_WR_RDMA_WRITE, 0, length);
		} else {
			WAIT_UNTIL(__atomic_exchange_n(last, 0, __ATOMIC_ACQUIRE));
			CHECK_FILLED(ep->buffer, length - 1, 1);
		}
		meet();
		CHECK(side.active || !*last);
		helped = trade_number(calls);
		helped = side.active ? helped : calls;
	}
}

/* The target is about to make its call. The request completes without it, and when it resumes it
 * touches neither buffer. */
static void target_stopped(void)
{
	enum ibv_wr_opcode opcode = (enum ibv_wr_opcode)side.variant;
	struct endpoint *ep = connect_probed(LENGTH);

	if (is_source(opcode))
		fill(ep->buffer, LENGTH, 1);
	before_call = side.active ? await_peer_stopped : stop_self;
	meet();
	if (side.active) {
		perform(ep, opcode, 0, LENGTH);
		CHECK_FILLED(ep->buffer, LENGTH, 1);
		memset(ep->buffer, 0, LENGTH);
		signal_peer(SIGCONT);
		meet();
		CHECK_BLANK(ep->buffer, LENGTH);
	} else {
		poll_until_met(ep, 0);
		CHECK_FILLED(ep->buffer, LENGTH, 1);
	}
	check_connection(ep);
}

static void target_killed(void)
{
	struct endpoint *ep = connect_probed(LENGTH);

	before_call = side.active ? await_peer_stopped : kill_self;
	meet();
	if (side.active)
		expect_failure(ep, request(ep, (enum ibv_wr_opcode)side.variant, 0, LENGTH),
			       IBV_WC_RETRY_EXC_ERR);
	else
		poll_until_met(ep, 0);
}

static void requester_interrupted(void)
{
	struct endpoint *ep = connect_probed(BRIEF);

	if (!side.active) {
		fill(ep->buffer, BRIEF, 1);
		before_call = side.variant == SIGSTOP ? stop_self : kill_self;
		meet();
		expect_failure(ep, request(ep, IBV_WR_RDMA_WRITE, 0, BRIEF), IBV_WC_REM_ACCESS_ERR);
		meet();
		return;
	}
	meet();
	await_peer_stopped();
	RELEASE(ep->mr);
	/* Until now a library thread that happened to be awake was free to help. */
	calls = 0;
	memset(ep->buffer, 0, BRIEF);
	CHECK_EQ(ibv_poll_cq(ep->recv_cq, 1, &(struct ibv_wc){ 0 }), 0);
	if (side.variant == SIGSTOP) {
		signal_peer(SIGCONT);
		meet();
	}
	CHECK_EQ(calls, 0);
	CHECK_BLANK(ep->buffer, BRIEF);
}

static atomic_bool done_polling;

static void *poll_until_done(void *cq)
{
	while (!done_polling)
		CHECK_EQ(ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 }), 0);
	return NULL;
}

static void linger(void)
{
	sleep_ms(SETTLE_MS);
}

/* One thread deregisters while another holds a chunk. */
static void deregistered(void)
{
	struct endpoint *ep = connect_probed(LENGTH);
	pthread_t poller;

	if (side.active)
		fill(ep->buffer, LENGTH, 1);
	before_call = linger;
	meet();
	if (side.active) {
		do
			post(ep, request(ep, IBV_WR_RDMA_WRITE, 0, LENGTH));
		while (next_completion(ep->send_cq).status == IBV_WC_SUCCESS);
		meet();
		return;
	}
	OK(pthread_create(&poller, NULL, poll_until_done, ep->recv_cq));
	WAIT_UNTIL(calls);
	RELEASE(ep->mr);
	memset(ep->buffer, 0, LENGTH);
	meet();
	done_polling = true;
	OK(pthread_join(poller, NULL));
	CHECK_BLANK(ep->buffer, LENGTH);
}

static void wait_for_target(void)
{
	meet();
}

/* A page is missing from the target's share, on the side that the variant names. The library has
 * not been told. */
static void hole(void)
{
	struct endpoint *ep = connect_probed(LENGTH);
	size_t page = (size_t)getpagesize();
	__typeof__(mprotect) *unseen_mprotect = find_in_libc("mprotect");

	use_memory(ep, map_pages(LENGTH), LENGTH, FULL_ACCESS);
	if (side.active == side.variant)
		OK(unseen_mprotect(ep->buffer + MIB - 2 * page, page, PROT_NONE));
	trade_target(ep, ep->iova, ep->mr->rkey);
	if (side.active) {
		before_call = wait_for_target;
		expect_failure(ep, request(ep, IBV_WR_RDMA_WRITE, 0, LENGTH),
			       side.variant ? IBV_WC_LOC_PROT_ERR : IBV_WC_REM_ACCESS_ERR);
	} else {
		WAIT_UNTIL(!ibv_poll_cq(ep->recv_cq, 1, &(struct ibv_wc){ 0 }) && calls);
		meet();
	}
	meet();
}

/* clang-format off */
CASES({ "long.poller.write", PAIR, shared_with_poller, IBV_WR_RDMA_WRITE },
      { "long.poller.read", PAIR, shared_with_poller, IBV_WR_RDMA_READ },
      { "long.poller.send", PAIR, shared_with_poller, IBV_WR_SEND },
      { "long.library_thread", PAIR, shared_with_library_thread, 0 },
      { "long.target_stopped.write", PAIR, target_stopped, IBV_WR_RDMA_WRITE },
      { "long.target_stopped.read", PAIR, target_stopped, IBV_WR_RDMA_READ },
      { "long.target_killed.write", FATAL, target_killed, IBV_WR_RDMA_WRITE },
      { "long.target_killed.read", FATAL, target_killed, IBV_WR_RDMA_READ },
      { "long.requester_stopped", PAIR, requester_interrupted, SIGSTOP },
      { "long.requester_killed", FATAL, requester_interrupted, SIGKILL },
      { "long.deregistered", PAIR, deregistered, 0 },
      { "long.hole.remote", PAIR, hole, false },
      { "long.hole.local", PAIR, hole, true })
