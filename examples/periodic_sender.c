/* periodic_sender: a UD QP that sends a reading at each tick of a timer, and one that receives
 * them. The two would normally be in different programs, and exchange their addresses by other
 * means.
 *
 *	cc periodic_sender.c -o periodic_sender -libverbs
 *	anyverbs run -- ./periodic_sender
 */
#include <err.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <sys/timerfd.h>
#include <unistd.h>

enum { READINGS = 20, PERIOD_NS = 5000000, QKEY = 0x11111111, PORT = 1, GID_INDEX = 0 };

/* A UD receive starts with 40 bytes of network header, whether or not you want them. */
static struct slot {
	struct ibv_grh header;
	uint64_t reading;
} slots[READINGS];

static void *need(void *object, const char *what)
{
	if (!object)
		err(1, "cannot make %s", what);
	return object;
}

/* Most verbs return an errno, and do not set it. */
static void check(int error, const char *what)
{
	errno = error;
	if (error)
		err(1, "cannot %s", what);
}

static struct ibv_qp *make_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr shape = { .send_cq = cq,
					  .recv_cq = cq,
					  .cap = { 1, READINGS, 1, 1, sizeof(uint64_t) },
					  .qp_type = IBV_QPT_UD };
	struct ibv_qp *qp = need(ibv_create_qp(pd, &shape), "a QP");
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .qkey = QKEY, .port_num = PORT };

	check(ibv_modify_qp(qp, &attr,
			    IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
	      "enter INIT");
	attr.qp_state = IBV_QPS_RTR;
	check(ibv_modify_qp(qp, &attr, IBV_QP_STATE), "enter RTR");
	attr.qp_state = IBV_QPS_RTS;
	check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN), "enter RTS");
	return qp;
}

static struct ibv_ah *address_of_this_port(struct ibv_pd *pd)
{
	struct ibv_ah_attr path = { .grh = { .sgid_index = GID_INDEX, .hop_limit = 1 },
				    .is_global = 1, /* RoCE has no other kind of address */
				    .port_num = PORT };
	struct ibv_port_attr port;

	check(ibv_query_port(pd->context, PORT, &port), "query the port");
	if (ibv_query_gid(pd->context, PORT, GID_INDEX, &path.grh.dgid))
		err(1, "cannot query the GID");
	path.dlid = port.lid;
	return need(ibv_create_ah(pd, &path), "an address handle");
}

/* Prints what has arrived. Returns how many sends have completed. */
static int take_completions(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int sends = 0, count;

	while ((count = ibv_poll_cq(cq, 1, &wc)) > 0) {
		if (wc.status)
			errx(1, "a request failed: %s", ibv_wc_status_str(wc.status));
		if (wc.opcode == IBV_WC_RECV)
			printf("reading %d\n", (int)slots[wc.wr_id].reading);
		else
			sends++;
	}
	if (count < 0)
		errx(1, "cannot poll");
	return sends;
}

int main(void)
{
	struct ibv_device **devices = need(ibv_get_device_list(NULL), "a list of devices");
	struct ibv_context *context =
		need(devices[0] ? ibv_open_device(devices[0]) : NULL, "a context");
	struct ibv_pd *pd = need(ibv_alloc_pd(context), "a PD");
	struct ibv_cq *cq = need(ibv_create_cq(context, 128, NULL, NULL, 0), "a CQ");
	struct ibv_mr *mr =
		need(ibv_reg_mr(pd, slots, sizeof(slots), IBV_ACCESS_LOCAL_WRITE), "a region");
	struct ibv_qp *sender = make_qp(pd, cq), *receiver = make_qp(pd, cq);
	struct ibv_ah *ah = address_of_this_port(pd);
	struct itimerspec period = { { 0, PERIOD_NS }, { 0, PERIOD_NS } };
	int timer = timerfd_create(CLOCK_MONOTONIC, 0);

	/* A datagram that finds no receive is dropped. */
	for (unsigned i = 0; i < READINGS; i++) {
		struct ibv_sge span = { (uintptr_t)&slots[i], sizeof(slots[i]), mr->lkey };
		struct ibv_recv_wr wr = { .wr_id = i, .sg_list = &span, .num_sge = 1 }, *bad;

		check(ibv_post_recv(receiver, &wr, &bad), "post a receive");
	}
	/* Unlike sleeping between sends, a periodic timer does not drift. */
	timerfd_settime(timer, 0, &period, NULL);
	for (uint64_t reading = 1, ticks; read(timer, &ticks, sizeof(ticks)) > 0; reading++) {
		/* Inline data is copied by the call, so it needs no region. */
		struct ibv_sge span = { (uintptr_t)&reading, sizeof(reading), 0 };
		struct ibv_send_wr wr = { .sg_list = &span,
					  .num_sge = 1,
					  .opcode = IBV_WR_SEND,
					  .send_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED,
					  .wr.ud = { ah, receiver->qp_num, QKEY } };
		struct ibv_send_wr *bad;

		if (reading > READINGS)
			break;
		check(ibv_post_send(sender, &wr, &bad), "post a send");
		/* Its completion frees the send queue's slot. It does not prove delivery. */
		while (!take_completions(cq))
			;
	}
	take_completions(cq);

	close(timer);
	ibv_destroy_qp(sender);
	ibv_destroy_qp(receiver);
	ibv_destroy_ah(ah);
	ibv_dereg_mr(mr);
	ibv_destroy_cq(cq);
	ibv_dealloc_pd(pd);
	ibv_close_device(context);
	ibv_free_device_list(devices);
	return 0;
}
