/* Where adapters differ among themselves, every way still gives what packets give. */
#include "harness/endpoint.h"

enum { READS = 8 };

/* The change is the responder's. */
static struct endpoint *connect_with(void (*change)(struct ibv_qp_attr *attr))
{
	struct endpoint *ep = ENDPOINT(RC);

	trade_addresses(ep);
	ep->attr.timeout = 10;
	ep->attr.retry_cnt = 1;
	ep->attr.max_rd_atomic = READS;
	if (!side.active)
		change(&ep->attr);
	bring_up(ep, IBV_QPS_RTS);
	meet();
	return ep;
}

static void allow_one_read(struct ibv_qp_attr *attr)
{
	attr->max_dest_rd_atomic = 1;
}

static void too_many_reads(void)
{
	struct endpoint *ep = connect_with(allow_one_read);
	struct ibv_send_wr *wrs[READS];

	for (size_t i = 0; side.active && i < READS; i++)
		perform(ep, IBV_WR_RDMA_READ, 0, 8);
	for (size_t i = 0; side.active && i < READS; i++) {
		wrs[i] = request(ep, IBV_WR_RDMA_READ, 0, 8);
		if (i)
			wrs[i - 1]->next = wrs[i];
	}
	if (side.active) {
		post(ep, wrs[0]);
		expect(ep->send_cq, wrs[0]->wr_id, IBV_WC_SUCCESS);
		expect(ep->send_cq, wrs[1]->wr_id, IBV_WC_REM_INV_REQ_ERR);
	}
	meet();
}

static void allow_no_read(struct ibv_qp_attr *attr)
{
	attr->max_dest_rd_atomic = 0;
}

static void without_resources(void)
{
	struct endpoint *ep = connect_with(allow_no_read);

	if (side.active) {
		/* Enough for the target to be mapped, if it can be. */
		for (int i = 0; i < 200; i++)
			perform(ep, IBV_WR_RDMA_WRITE, 0, 8);
		expect_failure(ep, request(ep, (enum ibv_wr_opcode)side.variant, 0, 8),
			       IBV_WC_REM_INV_REQ_ERR);
	}
	meet();
}

static void misdirect(struct ibv_qp_attr *attr)
{
	attr->ah_attr.dlid = 77;
}

/* The responder's answers go to a port that does not exist. */
static void answers_astray(void)
{
	struct endpoint *ep = connect_with(misdirect);

	require(side.port.link_layer == IBV_LINK_LAYER_INFINIBAND, "LIDs");
	post_receive(ep, 0, 8);
	meet();
	if (side.active)
		expect_failure(ep, request(ep, (enum ibv_wr_opcode)side.variant, 0, 8),
			       IBV_WC_RETRY_EXC_ERR);
	meet();
}

static void wait_long_for_receives(struct ibv_qp_attr *attr)
{
	attr->min_rnr_timer = 28; /* 163.84 ms */
}

/* A receive that is posted during the wait does not end it. */
static void rnr_wait_is_whole(void)
{
	struct endpoint *ep = connect_with(wait_long_for_receives);
	uint64_t start = now_us();

	if (side.active)
		post(ep, request(ep, IBV_WR_SEND, 0, 8));
	/* Connecting another QP has the responder take in what was sent before. */
	check_connection(CONNECTED(RC));
	if (side.active) {
		expect(ep->send_cq, ep->last_id, IBV_WC_SUCCESS);
		CHECK_GE(now_us() - start, 163840);
	} else {
		post_receive(ep, 0, 8);
	}
	meet();
}

/* A failed receive counts as solicited, though a datagram's sender does not learn of it. */
static void datagram_too_long(void)
{
	struct ibv_comp_channel *channel = OWN(ibv_create_comp_channel(side.context));
	struct endpoint *ep = CONNECTED(.type = IBV_QPT_UD, .recv_cq = make_cq(64, channel));

	check_connection(ep);
	post_receive(ep, 0, GRH_SIZE + 8);
	OK(ibv_req_notify_cq(ep->recv_cq, 1));
	/* Or the library thread would come upon the datagram by chance. */
	sleep_ms(2 * SETTLE_MS);
	meet();
	if (side.active) {
		send_pattern(ep, 9, 1);
	} else {
		expect_notification(ep->recv_cq);
		expect(ep->recv_cq, 0, IBV_WC_LOC_LEN_ERR);
	}
	meet();
}

/* clang-format off */
CASES({ "refusals.too_many_reads", PAIR, too_many_reads, 0 },
      { "refusals.without_resources.read", PAIR, without_resources, IBV_WR_RDMA_READ },
      { "refusals.without_resources.atomic_write", PAIR, without_resources, IBV_WR_ATOMIC_WRITE },
      { "refusals.answers_astray.send", PAIR, answers_astray, IBV_WR_SEND },
      { "refusals.answers_astray.write", PAIR, answers_astray, IBV_WR_RDMA_WRITE },
      { "refusals.datagram_too_long", PAIR, datagram_too_long, 0 },
      { "refusals.rnr_wait_is_whole", PAIR, rnr_wait_is_whole, 0 })
