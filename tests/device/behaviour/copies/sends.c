/* A SEND travels in the ring or is copied into place, by its length and its receive's memory. */
#include "probe.h"

#include <sys/mman.h>

#include <pthread.h>

enum { MESSAGES = 200, WINDOW = 8 };

#define SLOT (64 * KIB)
#define LONGEST_IN_RING (32 * KIB)

static size_t length_of(size_t message)
{
	return message % 3 ? LONGEST_IN_RING - 100 * 211 + message * 211 : SLOT - 1;
}

/* The receiver polls only when a whole window has completed. */
static void by_length(void)
{
	struct endpoint *ep = connect_probed(WINDOW * SLOT);

	for (size_t base = 0; base < MESSAGES; base += WINDOW) {
		for (size_t i = 0; !side.active && i < WINDOW; i++)
			post_receive(ep, i * SLOT, SLOT);
		meet();
		for (size_t i = base; side.active && i < base + WINDOW; i++) {
			unsigned before = calls;

			send_pattern(ep, length_of(i), i);
			CHECK_EQ(calls != before, length_of(i) > LONGEST_IN_RING);
		}
		meet();
		for (size_t i = 0; !side.active && i < WINDOW; i++)
			expect_pattern(ep, i * SLOT, length_of(base + i), base + i);
	}
}

static void stop_at_second_call(void)
{
	before_call = stop_self;
}

/* A client is stopped when part of its message lies in a receive of an SRQ, and its QP is
 * destroyed. The next client's message must not come with those bytes. */
static void srq_keeps_messages_apart(void)
{
	const size_t size = 6 * MIB, shorter = 8;
	struct ibv_srq *srq = side.active ? NULL : make_srq(2);
	struct endpoint *ep = connect_probed(size), *lost = CONNECTED(RC, .srq = srq);
	struct endpoint *next = CONNECTED(RC, .srq = srq);
	struct ibv_wc wc;

	for (uint64_t id = 0; !side.active && id < 2; id++) {
		struct ibv_sge sge = sge_at(ep, id * (size - KIB), id ? KIB : size - KIB);

		OK(try_receive(lost, id, &sge, 1));
	}
	meet();
	if (side.active) {
		struct ibv_send_wr *wr = request(lost, IBV_WR_SEND, 0, 8);

		fill(ep->buffer, size, 1);
		wr->sg_list[0] = sge_at(ep, 0, size - KIB);
		before_call = stop_at_second_call;
		post(lost, wr);
		send_pattern(next, shorter, 2);
		meet();
		return;
	}
	await_peer_stopped();
	CHECK(ep->buffer[0]);
	RELEASE(lost->qp);
	signal_peer(SIGCONT);
	wc = expect(next->recv_cq, 1, IBV_WC_SUCCESS);
	CHECK_EQ(wc.byte_len, shorter);
	CHECK_FILLED(ep->buffer + size - KIB, shorter, 2);
	CHECK_BLANK(ep->buffer + size - KIB + shorter, KIB - shorter);
	meet();
}

/* The second half of a message must wait, for an earlier one to the same bytes. It has begun, so
 * SQD drains it, and holds back the next. */
static void drains_what_has_begun(void)
{
	const size_t half = 64 * KIB;
	struct endpoint *ep = connect_probed(2 * half);
	struct ibv_sge halves[] = { sge_at(ep, half, half), sge_at(ep, 0, half) };
	struct ibv_qp_attr attr;

	post_receive(ep, 0, 8);
	OK(try_receive(ep, 1, halves, COUNT(halves)));
	meet();
	if (!side.active) {
		stop_self();
		meet();
		expect(ep->recv_cq, 0, IBV_WC_SUCCESS);
		CHECK_EQ(expect(ep->recv_cq, 1, IBV_WC_SUCCESS).byte_len, 2 * half);
		meet();
		return;
	}
	await_peer_stopped();
	perform(ep, IBV_WR_SEND, 0, 8);
	post(ep, request(ep, IBV_WR_SEND, 0, 2 * half));
	ep->attr.en_sqd_async_notify = 1;
	OK(try_move(ep, IBV_QPS_SQD, IBV_QP_EN_SQD_ASYNC_NOTIFY));
	post(ep, request(ep, IBV_WR_RDMA_READ, 0, 8));
	OK(ibv_query_qp(ep->qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }));
	signal_peer(SIGCONT);
	CHECK(attr.sq_draining);
	expect_event(IBV_EVENT_SQ_DRAINED, ep->qp);
	expect(ep->send_cq, ep->last_id - 1, IBV_WC_SUCCESS);
	expect_nothing(ep->send_cq);
	meet();
	move(ep, IBV_QPS_RTS);
	expect(ep->send_cq, ep->last_id, IBV_WC_SUCCESS);
	meet();
}

struct rival {
	struct endpoint *from, *to;
};

static struct endpoint *inbox;

static void post_scattered_receive(struct endpoint *ep)
{
	struct ibv_sge sges[SGE_LIMIT];

	for (size_t i = 0; i < SGE_LIMIT; i++)
		sges[i] = sge_at(inbox, i, 1);
	OK(try_receive(ep, 0, sges, SGE_LIMIT));
}

static void *send_and_overwrite(void *argument)
{
	const struct rival *rival = argument;

	rival->from->remote.buffer = inbox->iova;
	rival->from->remote.rkey = inbox->mr->rkey;
	for (int i = 0; i < 20000; i++) {
		perform(rival->from, IBV_WR_SEND, 0, SGE_LIMIT);
		if (ibv_poll_cq(rival->to->recv_cq, 1, &(struct ibv_wc){ 0 }))
			post_scattered_receive(rival->to);
		perform(rival->from, IBV_WR_RDMA_WRITE, 0, SGE_LIMIT);
	}
	return NULL;
}

/* The message that loses an SRQ's last receive to another is dropped. A write to that receive's
 * bytes must not wait for it. */
static void loser_holds_up_nothing(void)
{
	struct ibv_srq *srq = make_srq(1);
	struct rival rivals[2];
	pthread_t thread;

	for (size_t i = 0; i < COUNT(rivals); i++) {
		rivals[i].from = ENDPOINT(.type = IBV_QPT_UC);
		rivals[i].to = inbox = ENDPOINT(.type = IBV_QPT_UC, .srq = srq);
		connect_locally(rivals[i].from, rivals[i].to);
	}
	post_scattered_receive(inbox);
	OK(pthread_create(&thread, NULL, send_and_overwrite, &rivals[0]));
	send_and_overwrite(&rivals[1]);
	OK(pthread_join(thread, NULL));
}

/* A file may shrink, so the sender makes even a short copy. It still needs nothing of its target.
 */
static void into_file(void)
{
	struct endpoint *ep = connect_probed(4 * KIB);

	if (!side.active) {
		int file = memfd_create("receives", MFD_CLOEXEC);

		OK(ftruncate(file, 4 * KIB));
		post_receive(ep, 0, 64);
		use_memory(ep, mmap(NULL, 4 * KIB, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0),
			   4 * KIB, FULL_ACCESS);
		post_receive(ep, 64, 64);
		post_receive(ep, 128, 64);
		meet();
		stop_self();
		expect(ep->recv_cq, 0, IBV_WC_SUCCESS);
		expect_pattern(ep, 64, 64, 2);
		expect_pattern(ep, 128, 64, 3);
		return;
	}
	meet();
	await_peer_stopped();
	for (uint64_t seed = 1; seed <= 3; seed++)
		send_pattern(ep, 64, seed);
	signal_peer(SIGCONT);
}

CASES({ "send.into_file", PAIR, into_file, 0 }, { "send.by_length", PAIR, by_length, 0 },
      { "send.drains_what_has_begun", PAIR, drains_what_has_begun, 0 },
      { "send.loser_holds_up_nothing", SOLO, loser_holds_up_nothing, 0 },
      { "send.srq_keeps_messages_apart", PAIR, srq_keeps_messages_apart, 0 })
