/* XRC: one connection, many SRQs. The active side sends. */
#include "harness/endpoint.h"

#include <fcntl.h>
#include <stdio.h>

static struct ibv_xrcd *try_open_domain(int fd, int flags)
{
	struct ibv_xrcd_init_attr init = { IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd,
					   flags };

	require(has_capability(IBV_DEVICE_XRC), "XRC");
	return ibv_open_xrcd(side.context, &init);
}

static int temporary_file(void)
{
	FILE *file = tmpfile();

	CHECK(file);
	return fileno(file);
}

/* An endpoint whose receives go to a new SRQ of the domain. Its own QP is not used. */
static struct endpoint *make_inbox(struct ibv_xrcd *xrcd, uint32_t *number)
{
	struct endpoint *inbox = ENDPOINT(.pd = OWN(ibv_alloc_pd(side.context)));
	struct ibv_srq_init_attr_ex init = {
		.attr = { .max_wr = 8, .max_sge = 1 },
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
			     IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
		.srq_type = IBV_SRQT_XRC,
		.pd = inbox->mr->pd,
		.xrcd = xrcd,
		.cq = inbox->recv_cq,
	};

	inbox->srq = OWN(ibv_create_srq_ex(side.context, &init));
	OK(ibv_get_srq_num(inbox->srq, number));
	return inbox;
}

static struct endpoint *connect_xrc(struct ibv_xrcd *xrcd, uint64_t send_ops)
{
	return side.active ? CONNECTED(.type = IBV_QPT_XRC_SEND, .send_ops = send_ops)
			   : CONNECTED(.type = IBV_QPT_XRC_RECV, .xrcd = xrcd);
}

/* Sends, and then one-sided work, which the SRQ's protection domain governs. */
static void use_inbox(struct endpoint *ep, struct endpoint *inbox, uint32_t number)
{
	ep->remote_srq = (uint32_t)trade_number(number);
	trade_target(ep, inbox->iova, inbox->mr->rkey);
	for (size_t length = 10; length <= 10000; length *= 10) {
		if (side.active) {
			send_pattern(ep, length, length);
			continue;
		}
		post_receive(inbox, KIB, length);
		CHECK_EQ(expect(inbox->recv_cq, KIB, IBV_WC_SUCCESS).byte_len, length);
		CHECK_FILLED(inbox->buffer + KIB, length, length);
	}
	if (side.active) {
		fill(ep->buffer + 8, 100, 1);
		perform(ep, IBV_WR_RDMA_WRITE, 8, 100);
		perform(ep, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8);
		perform(ep, IBV_WR_RDMA_READ, 0, 8);
	}
	meet();
	CHECK_EQ(*word_at(side.active ? ep : inbox, 0), 1);
	CHECK_FILLED((side.active ? ep : inbox)->buffer + 8, 100, 1);
}

static void use_new_inbox(struct endpoint *ep, struct ibv_xrcd *xrcd)
{
	uint32_t number;
	struct endpoint *inbox = make_inbox(xrcd, &number);

	use_inbox(ep, inbox, number);
}

static void several_srqs(void)
{
	struct ibv_xrcd *xrcd = OWN(try_open_domain(-1, O_CREAT));
	struct endpoint *ep = connect_xrc(xrcd, 0);

	use_new_inbox(ep, xrcd);
	use_new_inbox(ep, xrcd);
	CHECK_EQ(ibv_close_xrcd(xrcd), EBUSY);
}

static void through_builders(void)
{
	struct ibv_xrcd *xrcd = OWN(try_open_domain(-1, O_CREAT));
	struct endpoint *ep = connect_xrc(xrcd, IBV_QP_EX_WITH_SEND);
	uint32_t number;
	struct endpoint *inbox = make_inbox(xrcd, &number);

	post_receive(inbox, 0, 100);
	number = (uint32_t)trade_number(number);
	if (side.active) {
		struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(ep->qp);

		fill(ep->buffer, 100, 1);
		ibv_wr_start(qp);
		qp->wr_id = 1;
		qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_send(qp);
		ibv_wr_set_xrc_srqn(qp, number);
		ibv_wr_set_sge(qp, ep->mr->lkey, ep->iova, 100);
		OK(ibv_wr_complete(qp));
		expect(ep->send_cq, 1, IBV_WC_SUCCESS);
	} else {
		CHECK_EQ(expect(inbox->recv_cq, 0, IBV_WC_SUCCESS).qp_num, ep->qp->qp_num);
		CHECK_FILLED(inbox->buffer, 100, 1);
	}
}

static void srq_of_another_domain(void)
{
	struct endpoint *ep = connect_xrc(OWN(try_open_domain(-1, O_CREAT)), 0);
	uint32_t number;
	struct endpoint *inbox = make_inbox(OWN(try_open_domain(-1, O_CREAT)), &number);

	post_receive(inbox, 0, 8);
	ep->remote_srq = (uint32_t)trade_number(number);
	if (side.active)
		expect_failure(ep, request(ep, IBV_WR_SEND, 0, 8), IBV_WC_REM_INV_REQ_ERR);
	meet();
	expect_nothing(inbox->recv_cq);
}

/* The passive side's child owns the SRQ, and the passive side the QP. */
static void srq_in_another_process(void)
{
	int fd = temporary_file();
	struct ibv_xrcd *xrcd = OWN(try_open_domain(fd, O_CREAT));
	struct endpoint *ep = connect_xrc(xrcd, 0);

	use_new_inbox(ep, xrcd);
	pid_t child = side.active ? -1 : fork();

	if (child == 0) {
		open_device();
		use_new_inbox(ep, OWN(try_open_domain(fd, 0)));
		_exit(0);
	}
	if (side.active)
		use_new_inbox(ep, xrcd);
	else
		await_child(child);
	use_new_inbox(ep, xrcd);
}

static struct ibv_qp *try_open_qp(struct ibv_xrcd *xrcd, uint32_t number)
{
	struct ibv_qp_open_attr attr = {
		.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
		.qp_num = number,
		.xrcd = xrcd,
		.qp_type = IBV_QPT_XRC_RECV,
	};

	return ibv_open_qp(side.context, &attr);
}

/* A receiving QP lasts until its last handle goes, even if that is in another process. */
static void opened_qp(void)
{
	bool in_child = side.variant;
	int fd = temporary_file(), opened[2], released[2];
	struct ibv_xrcd *xrcd = OWN(try_open_domain(fd, O_CREAT));
	struct endpoint *ep = connect_xrc(xrcd, 0);
	uint32_t number = ep->qp->qp_num;

	if (side.active) {
		use_new_inbox(ep, xrcd);
		return;
	}
	OK(pipe(opened) | pipe(released));
	pid_t child = in_child ? fork() : 0;

	if (child != 0) {
		await_readable(opened[0]);
		RELEASE(ep->qp);
		CHECK_EQ(write(released[1], "", 1), 1);
		await_child(child);
		return;
	}
	if (in_child) {
		open_device();
		xrcd = OWN(try_open_domain(fd, 0));
	}
	CHECK(try_open_qp(OWN(try_open_domain(-1, O_CREAT)), number) == NULL);
	struct ibv_qp *qp = OWN(try_open_qp(xrcd, number));

	CHECK_EQ(qp->qp_num, number);
	CHECK_EQ(write(opened[1], "", 1), 1);
	if (in_child)
		await_readable(released[0]);
	else
		RELEASE(ep->qp);
	CHECK_EQ(state_of(qp), IBV_QPS_RTR);
	use_new_inbox(ep, xrcd);
	RELEASE(qp);
	CHECK(try_open_qp(xrcd, number) == NULL);
	if (in_child)
		_exit(0);
}

static void open_flags(void)
{
	int fd = temporary_file();

	CHECK(try_open_domain(fd, 0) == NULL);
	struct ibv_xrcd *xrcd = OWN(try_open_domain(fd, O_CREAT | O_EXCL));

	CHECK(try_open_domain(fd, O_CREAT | O_EXCL) == NULL);
	RELEASE(OWN(try_open_domain(fd, 0)));
	RELEASE(xrcd);
	CHECK(try_open_domain(fd, 0) == NULL);
}

/* clang-format off */
CASES({ "xrc.several_srqs", PAIR, several_srqs, 0 },
      { "xrc.builders", PAIR, through_builders, 0 },
      { "xrc.srq_of_another_domain", PAIR, srq_of_another_domain, 0 },
      { "xrc.srq_in_another_process", PAIR, srq_in_another_process, 0 },
      { "xrc.opened_qp.same_process", PAIR, opened_qp, false },
      { "xrc.opened_qp.another_process", PAIR, opened_qp, true },
      { "xrc.open_flags", SOLO, open_flags, 0 })
