/* What must hold while a responder lingers over a request, under --check with a profile. */
#include "harness/endpoint.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

#define SIZE (12 * KIB)
#define ROUNDS 100

/* Both sides map one word, and each adds to it through the other's QP. */
static void atomics_on_shared_word(void)
{
	struct endpoint *ep = CONNECTED(RC, .size = SIZE);
	int own_file = sealed_file(SIZE), file = own_file;
	int pid = (int)trade_number((uint64_t)getpid()), theirs = (int)trade_number((uint64_t)file);
	char path[64];

	meet();
	snprintf(path, sizeof(path), "/proc/%d/fd/%d", pid, theirs);
	if (side.active)
		file = open(path, O_RDWR);
	uint64_t *word = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);

	CHECK(word != MAP_FAILED);
	struct ibv_mr *mr = OWN(ibv_reg_mr(side.pd, word, sizeof(*word), FULL_ACCESS));

	trade_target(ep, (uintptr_t)word, mr->rkey);
	for (int i = 0; i < ROUNDS; i++) {
		meet();
		perform(ep, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, sizeof(*word));
	}
	meet();
	CHECK_EQ(*word, 2 * ROUNDS);
}

/* Whatever tells either side of a WRITE, all of it is there by then. */
static void write_is_whole(void)
{
	struct endpoint *ep = CONNECTED(RC, .size = SIZE);

	for (size_t i = 0; i < ROUNDS; i++) {
		size_t offset = i % 7, length = 1 + i * i * 37 % (SIZE - 8);
		enum { BY_COMPLETION, BY_IMMEDIATE, BY_SEND } told = i % 3;

		if (side.active) {
			struct ibv_send_wr *wr =
				request(ep,
					told == BY_IMMEDIATE ? IBV_WR_RDMA_WRITE_WITH_IMM
							     : IBV_WR_RDMA_WRITE,
					offset, length);

			fill(ep->buffer + offset, length, i);
			wr->next = told == BY_SEND ? request(ep, IBV_WR_SEND, 0, 0) : NULL;
			for (post(ep, wr); wr; wr = wr->next)
				expect(ep->send_cq, wr->wr_id, IBV_WC_SUCCESS);
		} else if (told != BY_COMPLETION) {
			post_receive(ep, 0, 0);
			expect(ep->recv_cq, 0, IBV_WC_SUCCESS);
			CHECK_FILLED(ep->buffer + offset, length, i);
		}
		meet();
		CHECK_FILLED(ep->buffer + offset, length, i);
		CHECK_BLANK(ep->buffer + offset + length, SIZE - offset - length);
		memset(ep->buffer, 0, SIZE);
		meet();
	}
}

static bool has_last_byte(const struct endpoint *ep)
{
	OK(ibv_poll_cq(ep->recv_cq, 1, &(struct ibv_wc){ 0 }));
	return __atomic_load_n(&ep->buffer[SIZE - 1], __ATOMIC_ACQUIRE);
}

/* The target believes the last byte, and deregisters. No more bytes may land, and a WRITE that was
 * cut short must fail. */
static void deregistered_meanwhile(void)
{
	struct endpoint *ep = CONNECTED(RC, .size = SIZE);
	bool whole = true;

	for (size_t i = 0; whole; i++) {
		struct ibv_mr *mr = OWN(ibv_reg_mr(side.pd, ep->buffer, SIZE, FULL_ACCESS));

		CHECK_LE(i, 2 * ROUNDS);
		memset(ep->buffer, 0, SIZE);
		trade_target(ep, (uintptr_t)ep->buffer, mr->rkey);
		if (side.active) {
			fill(ep->buffer, SIZE, i);
			post(ep, request(ep, IBV_WR_RDMA_WRITE, 0, SIZE));
			enum ibv_wc_status status = next_completion(ep->send_cq).status;

			RELEASE(mr);
			whole = trade_number(0);
			CHECK_EQ(status, whole ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR);
		} else {
			WAIT_UNTIL(has_last_byte(ep));
			RELEASE(mr);
			whole = is_filled(ep->buffer, SIZE, i);
			trade_number(whole);
			CHECK_EQ(is_filled(ep->buffer, SIZE, i), whole);
		}
	}
}

/* Long enough that it would otherwise be copied from both ends at once. */
static void every_word_in_order(void)
{
	const size_t length = 2 * MIB, step = 4 * KIB + 72;
	struct endpoint *ep = CONNECTED(RC, .size = length);

	CHECK(ibv_query_qp_data_in_order(ep->qp, IBV_WR_RDMA_WRITE, 0));
	for (uint8_t round = 1; round <= 8; round++) {
		if (side.active)
			memset(ep->buffer, round, length);
		meet();
		if (side.active)
			perform(ep, IBV_WR_RDMA_WRITE, 0, length);
		for (bool is_whole = side.active; !is_whole;) {
			bool has_later = false;

			is_whole =
				__atomic_load_n(&ep->buffer[length - 1], __ATOMIC_ACQUIRE) == round;
			for (size_t at = length - 1; at >= step; at -= step) {
				bool is_new =
					__atomic_load_n(&ep->buffer[at], __ATOMIC_ACQUIRE) == round;

				CHECK(is_new || !has_later);
				has_later = is_new;
			}
		}
	}
}

/* The target closes its QP as soon as it has the completion. */
static void answered_before_closing(void)
{
	for (int i = 0; i < 16; i++) {
		struct endpoint *ep = CONNECTED(RC, .size = SIZE);

		post_receive(ep, 0, 0);
		meet();
		if (side.active)
			perform(ep, IBV_WR_RDMA_WRITE_WITH_IMM, 0, SIZE);
		else
			expect(ep->recv_cq, 0, IBV_WC_SUCCESS);
		RELEASE(ep->qp);
	}
}

CASES({ "lingering.answered_before_closing", PAIR, answered_before_closing, 0 },
      { "in_order.every_word", PAIR, every_word_in_order, 0 },
      { "lingering.atomics_on_shared_word", PAIR, atomics_on_shared_word, 0 },
      { "lingering.write_is_whole", PAIR, write_is_whole, 0 },
      { "lingering.deregistered_meanwhile", PAIR, deregistered_meanwhile, 0 })
