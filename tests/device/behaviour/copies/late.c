/* No byte lands after a deregistration has returned, however the writer is held up. */
#include "probe.h"

#include <sys/mman.h>

#define LENGTH (4 * MIB)

/* Longer than any wait that the library has. */
enum { SLOW_MS = 2500, ROUNDS = 8 };

static void be_slow(void)
{
	meet();
	sleep_ms(SLOW_MS);
}

/* Its thread sleeps, as on a page that comes from swap. It is waited for. */
static void slow_writer(void)
{
	struct endpoint *ep = connect_probed(4 * KIB);

	if (side.active) {
		fill(ep->buffer, 4 * KIB, 1);
		before_call = be_slow;
		perform(ep, IBV_WR_RDMA_WRITE, 0, 4 * KIB);
	} else {
		meet();
		RELEASE(ep->mr);
		CHECK_FILLED(ep->buffer, 4 * KIB, 1);
	}
	meet();
}

static uint8_t *map_memfd(size_t size)
{
	void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, sealed_file(size), 0);

	CHECK(pages != MAP_FAILED);
	return pages;
}

/* It writes without pause, so it is nearly always stopped inside a copy. It is not waited for. */
static void stopped_writer(void)
{
	uint8_t *memory = side.variant && !side.active ? map_memfd(LENGTH) : map_pages(LENGTH);

	for (int round = 0; round < ROUNDS; round++) {
		struct endpoint *ep = connect_probed(KIB);

		use_memory(ep, memory, LENGTH, FULL_ACCESS);
		trade_target(ep, ep->iova, ep->mr->rkey);
		if (side.active) {
			fill(memory, LENGTH, 1);
			/* A peer maps memory once it has used it often. */
			for (int i = 0; i < 64; i++) {
				perform(ep, IBV_WR_RDMA_WRITE, 0, 64 * KIB);
				usleep(100);
			}
		}
		meet();
		while (side.active) {
			post(ep, request(ep, IBV_WR_RDMA_WRITE, 0, LENGTH));
			if (next_completion(ep->send_cq).status != IBV_WC_SUCCESS)
				break;
		}
		if (!side.active) {
			sleep_ms(2);
			signal_peer(SIGSTOP);
			await_peer_stopped();
			RELEASE(ep->mr);
			memset(memory, 0, LENGTH);
			signal_peer(SIGCONT);
		}
		meet();
		if (!side.active)
			CHECK_BLANK(memory, LENGTH);
	}
}

static void *allocate_queues(void)
{
	struct ibv_cq *cq = ibv_create_cq(side.context, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr attr = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 1, 16384, 1, 4 }
	};
	struct ibv_qp *qp = ibv_create_qp(side.pd, &attr);

	OK(qp && ibv_destroy_qp(qp));
	OK(ibv_destroy_cq(cq));
	return qp;
}

/* A writer that has been left behind keeps only its own target's memory from being used again. */
static void stopped_writer_holds_little(void)
{
	struct endpoint *ep = connect_probed(KIB);

	if (side.active) {
		before_call = stop_self;
		expect_failure(ep, request(ep, IBV_WR_RDMA_WRITE, 0, 8), IBV_WC_RETRY_EXC_ERR);
	} else {
		await_peer_stopped();
		RELEASE(ep->qp);
		/* Together they are several times the arena. */
		for (int i = 0; i < 1000; i++)
			CHECK(allocate_queues());
		signal_peer(SIGCONT);
	}
	meet();
}

CASES({ "late.holds_little", PAIR, stopped_writer_holds_little, 0 },
      { "late.slow", PAIR, slow_writer, 0 }, { "late.stopped", PAIR, stopped_writer, false },
      { "late.stopped.memfd", PAIR, stopped_writer, true })
