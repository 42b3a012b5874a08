/* A target that is looking at its lane serves short writes and reads, without a system call. */
#include "probe.h"

#define SPACING (16 * KIB)
#define WATCHED_LENGTH ((size_t)1001)
#define ASLEEP 0x100

static const size_t lengths[] = { 1, 8, 32, 33, WATCHED_LENGTH, 4 * KIB + 1 };

/* Each length has a place of its own. Zeros go first, so the served write shows. */
static void perform_until_served(struct endpoint *ep, enum ibv_wr_opcode opcode, size_t place)
{
	uint8_t *bytes = ep->buffer + place * SPACING;
	size_t length = lengths[place];
	uint64_t deadline = now_us() + 30000000;
	unsigned before;

	note("%zu bytes", length);
	before_call = dawdle;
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

/* Returns when a write has not completed inside its post call. */
static void write_until_held(struct endpoint *ep)
{
	uint64_t deadline = now_us() + 30000000;

	before_call = dawdle;
	do {
		CHECK_LE(now_us(), deadline);
		fill(ep->buffer, WATCHED_LENGTH, ep->last_id + 1);
		post(ep, request(ep, IBV_WR_RDMA_WRITE, 0, WATCHED_LENGTH));
	} while (ibv_poll_cq(ep->send_cq, 1, &(struct ibv_wc){ 0 }));
}

/* The target has taken a write and not stored it. The write neither completes, nor is made a second
 * time, nor is overtaken. */
static void target_interrupted(void)
{
	struct endpoint *ep = connect_probed(SPACING);
	uint64_t held;
	unsigned before;

	post_receive(ep, 2 * KIB, 8);
	watched_length = WATCHED_LENGTH;
	before_watched_store = side.active ? NULL : stop_self;
	meet();
	if (!side.active) {
		while (!ibv_poll_cq(ep->recv_cq, 1, &(struct ibv_wc){ 0 }))
			continue;
		CHECK_FILLED(ep->buffer, WATCHED_LENGTH, trade_number(0));
		return;
	}
	write_until_held(ep);
	held = ep->last_id;
	before = calls;
	await_peer_stopped();
	post(ep, request(ep, IBV_WR_SEND, 0, 8));
	expect_nothing(ep->send_cq);
	signal_peer(side.variant);
	if (side.variant == SIGKILL) {
		expect(ep->send_cq, held, IBV_WC_RETRY_EXC_ERR);
		expect(ep->send_cq, held + 1, IBV_WC_WR_FLUSH_ERR);
		return;
	}
	expect(ep->send_cq, held, IBV_WC_SUCCESS);
	expect(ep->send_cq, held + 1, IBV_WC_SUCCESS);
	CHECK_EQ(calls, before);
	trade_number(held);
}

static atomic_bool was_delayed;

static void delay_store(void)
{
	sleep_ms(SETTLE_MS);
	was_delayed = true;
}

/* The target is slow to store a write, and deregisters the region as soon as it has. A write that
 * has landed succeeds. */
static void target_slow(void)
{
	struct endpoint *ep = connect_probed(SPACING);
	uint64_t deadline = now_us() + 30000000;

	watched_length = WATCHED_LENGTH;
	before_watched_store = side.active ? NULL : delay_store;
	meet();
	if (!side.active) {
		while (!was_delayed)
			OK(ibv_poll_cq(ep->recv_cq, 1, &(struct ibv_wc){ 0 }));
		RELEASE(ep->mr);
		CHECK_FILLED(ep->buffer, WATCHED_LENGTH, trade_number(0));
		return;
	}
	before_call = dawdle;
	do {
		CHECK_LE(now_us(), deadline);
		fill(ep->buffer, WATCHED_LENGTH, ep->last_id + 1);
		post(ep, request(ep, IBV_WR_RDMA_WRITE, 0, WATCHED_LENGTH));
	} while (next_completion(ep->send_cq).status == IBV_WC_SUCCESS);
	trade_number(ep->last_id - 1);
}

/* While a write is held, another QP sends to the same bytes. A second store would undo that. */
static void held_behind_send(void)
{
	struct endpoint *ep = connect_probed(SPACING), *other = CONNECTED(RC);
	struct ibv_sge sge = sge_at(ep, 0, 8);

	check_connection(other);
	OK(try_receive(other, 0, &sge, 1));
	watched_length = WATCHED_LENGTH;
	before_watched_store = side.active ? NULL : stop_self;
	meet();
	if (!side.active) {
		while (!ibv_poll_cq(other->recv_cq, 1, &(struct ibv_wc){ 0 }))
			continue;
		meet();
		CHECK_FILLED(ep->buffer, 8, 0);
		return;
	}
	write_until_held(ep);
	await_peer_stopped();
	send_pattern(other, 8, 0);
	expect_nothing(ep->send_cq);
	signal_peer(SIGCONT);
	expect(ep->send_cq, ep->last_id, IBV_WC_SUCCESS);
	meet();
}

/* The requester alone starts afresh while a write is held. Its next write has the same PSN. */
static void held_across_reset(void)
{
	struct endpoint *ep = connect_probed(SPACING);

	post_receive(ep, 2 * KIB, 8);
	watched_length = WATCHED_LENGTH;
	before_watched_store = side.active ? NULL : stop_self;
	meet();
	if (!side.active) {
		while (!ibv_poll_cq(ep->recv_cq, 1, &(struct ibv_wc){ 0 }))
			continue;
		CHECK_FILLED(ep->buffer + KIB, 8, 7);
		return;
	}
	write_until_held(ep);
	await_peer_stopped();
	move(ep, IBV_QPS_RESET);
	ep->attr.sq_psn = (ep->attr.sq_psn + (uint32_t)ep->last_id - 1) & 0xffffff;
	bring_up(ep, IBV_QPS_RTS);
	fill(ep->buffer + KIB, 8, 7);
	post(ep, request(ep, IBV_WR_RDMA_WRITE, KIB, 8));
	signal_peer(SIGCONT);
	expect(ep->send_cq, ep->last_id, IBV_WC_SUCCESS);
	perform(ep, IBV_WR_SEND, 0, 8);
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

/* Single reads go first, to show the requester that its calls are slow. */
static void warm_up(struct endpoint *ep)
{
	before_call = dawdle;
	for (int i = 0; i < 150; i++)
		perform(ep, IBV_WR_RDMA_READ, 2 * KIB, 8);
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

/* The target stops in the middle of a chain. No write is made twice, and the next is not skipped.
 */
static void chain_interrupted(void)
{
	struct endpoint *ep = connect_probed(SPACING);
	uint64_t first;
	unsigned before;

	require(WRITES_CHAIN, "chained writes");
	watched_length = LINK_LENGTH - 2;
	before_watched_store = side.active ? NULL : stop_self;
	meet();
	if (!side.active) {
		poll_until_met(ep, 0);
		check_links(ep, trade_number(0));
		CHECK_FILLED(ep->buffer + KIB, 8, 1);
		return;
	}
	warm_up(ep);
	for (struct wait wait = { 0 };; keep_waiting(&wait, "a chain that is held")) {
		struct ibv_wc wc[LINKS];

		first = ep->last_id + 1;
		fill_links(ep, first);
		before = calls;
		post_chain(ep, IBV_WR_RDMA_WRITE);
		if (!ibv_poll_cq(ep->send_cq, LINKS, wc))
			break;
	}
	await_peer_stopped();
	fill(ep->buffer + KIB, 8, 1);
	post(ep, request(ep, IBV_WR_RDMA_WRITE, KIB, 8));
	expect_nothing(ep->send_cq);
	signal_peer(SIGCONT);
	expect_links(ep, first);
	expect(ep->send_cq, ep->last_id, IBV_WC_SUCCESS);
	CHECK_LE(calls - before, 1);
	meet();
	trade_number(first);
}

/* A target that has been serving is stopped. Its requester goes on alone, and what was offered and
 * taken back is not stored when the target resumes. */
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

/* clang-format off */
CASES({ "short.poller.write", PAIR, served, IBV_WR_RDMA_WRITE },
      { "short.poller.write_with_imm", PAIR, served, IBV_WR_RDMA_WRITE_WITH_IMM },
      { "short.poller.read", PAIR, served, IBV_WR_RDMA_READ },
      { "short.library_thread.write", PAIR, served, IBV_WR_RDMA_WRITE | ASLEEP },
      { "short.library_thread.read", PAIR, served, IBV_WR_RDMA_READ | ASLEEP },
      { "short.chain.read", PAIR, chain_of_reads, 0 },
      { "short.chain.target_stopped", PAIR, chain_interrupted, 0 },
      { "short.target_stopped", PAIR, target_interrupted, SIGCONT },
      { "short.target_stopped_behind_send", PAIR, held_behind_send, 0 },
      { "short.target_stopped_across_reset", PAIR, held_across_reset, 0 },
      { "short.target_slow", PAIR, target_slow, 0 },
      { "short.target_killed", FATAL, target_interrupted, SIGKILL },
      { "short.target_stops_looking", PAIR, target_stops_looking, 0 })
