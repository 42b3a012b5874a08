#include "rig.h"

#include "protocols/network/frame.h"

#include <fcntl.h>
#include <stdlib.h>

#define MUST(call) REQUIRE(!(call), "the device refuses")

static struct anyv_device device = { .port_count = 1,
				     .ports[0].identity = { .pkeys = { 0xffff },
							    .pkey_count = 1,
							    .active_mtu = IBV_MTU_4096,
							    .gid_count = 2 } };
static struct anyv_context *context;
static struct ibv_pd *pd;
static struct anyv_node *last_lasting; /* the objects after it belong to the connection */

static void open_device(void)
{
	setenv("ANYVERBS_QUIET", "yes", 0);
	device.ports[0].identity.gids[0].gid = gid_of("fd00::1");
	device.ports[0].identity.gids[1].gid = gid_of("192.0.2.1");
	/* For good: there is one thread. */
	anyv_loop_lock();
	MUST(anyv_context_open(&device, &context));
	MUST(anyv_pd_create(&context->verbs.context, &pd));
}

struct ibv_mr *rig_register(void *address, size_t length, unsigned access)
{
	struct ibv_mr *mr;

	if (!context)
		open_device();

	struct anyv_registration wanted = {
		pd, address, length, (uintptr_t)address, access, false
	};

	MUST(anyv_region_register(&wanted, &mr));
	last_lasting = context->objects.last;
	return mr;
}

static struct anyv_cq *create_cq(void)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = 2 * RIG_DEPTH };
	struct anyv_cq *cq;

	MUST(anyv_cq_create(&context->verbs.context, &attr, &cq));
	return cq;
}

static struct anyv_qp *create_qp(enum ibv_qp_type type, struct anyv_cq *sent,
				 struct anyv_cq *received, struct ibv_xrcd *xrcd)
{
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = &sent->verbs,
		.recv_cq = &received->verbs,
		.cap = { RIG_DEPTH, RIG_DEPTH, RIG_SGES, RIG_SGES, 64 },
		.qp_type = type,
		.comp_mask = xrcd ? IBV_QP_INIT_ATTR_XRCD : IBV_QP_INIT_ATTR_PD,
		.pd = pd,
		.xrcd = xrcd,
	};
	struct anyv_qp *qp;

	MUST(anyv_qp_create(&context->verbs.context, &attr, &qp));
	return qp;
}

static void create_xrc(struct channel *channel)
{
	struct ibv_xrcd_init_attr domain = { IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1,
					     O_CREAT };
	struct ibv_srq_init_attr_ex attr = {
		.attr = { RIG_DEPTH, RIG_SGES, 0 },
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
			     IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
		.srq_type = IBV_SRQT_XRC,
		.pd = pd,
		.cq = &channel->received->verbs,
	};
	struct ibv_srq *srq;

	MUST(anyv_xrcd_open(&context->verbs.context, &domain, &attr.xrcd));
	MUST(anyv_srq_create(&context->verbs.context, &attr, &srq));
	channel->srq = anyv_srq_of(srq);
	channel->requester = create_qp(IBV_QPT_XRC_SEND, channel->sent, channel->received, NULL);
	channel->responder =
		create_qp(IBV_QPT_XRC_RECV, channel->sent, channel->received, attr.xrcd);
}

static void bring_up(struct anyv_qp *qp, const struct anyv_qp *peer, bool ipv4,
		     struct ibv_qp_attr attr)
{
	int responding = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	int requesting =
		IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

	if (!anyv_qp_is_reliable(qp))
		responding = requesting = 0;
	attr.port_num = attr.ah_attr.port_num = 1;
	attr.qp_access_flags = RIG_REMOTE;
	attr.dest_qp_num = peer->verbs.qp_num;
	attr.rq_psn = attr.sq_psn;
	attr.max_dest_rd_atomic = attr.max_rd_atomic;
	attr.ah_attr.is_global = 1;
	attr.ah_attr.grh.sgid_index = ipv4;
	attr.ah_attr.grh.dgid = device.ports[0].identity.gids[ipv4].gid;
	attr.qp_state = IBV_QPS_INIT;
	MUST(anyv_qp_modify(qp, &attr,
			    IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	MUST(anyv_qp_modify(qp, &attr,
			    IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				    IBV_QP_RQ_PSN | responding));
	attr.qp_state = IBV_QPS_RTS;
	MUST(anyv_qp_modify(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | requesting));
}

void rig_connect(struct channel channels[2], enum ibv_qp_type type, bool ipv4,
		 const struct ibv_qp_attr *attr)
{
	for (unsigned i = 0; i < 2; i++) {
		channels[i] = (struct channel){ .sent = create_cq() };
		channels[i].received = create_cq();
	}
	for (unsigned i = 0; i < 2; i++) {
		if (type == IBV_QPT_XRC_SEND)
			create_xrc(&channels[i]);
		else
			channels[i].requester = channels[!i].responder =
				create_qp(type, channels[i].sent, channels[!i].received, NULL);
	}
	for (unsigned i = 0; i < 2; i++) {
		bring_up(channels[i].requester, channels[i].responder, ipv4, *attr);
		if (type == IBV_QPT_XRC_SEND)
			bring_up(channels[i].responder, channels[i].requester, ipv4, *attr);
	}
}

void rig_disconnect(void)
{
	while (context->objects.last != last_lasting) {
		struct anyv_object *object =
			ANYV_CONTAINER(context->objects.last, struct anyv_object, node);

		MUST(object->destroy(object));
	}
}

void rig_post_send(const struct channel *channel, struct ibv_send_wr *wr)
{
	wr->qp_type.xrc.remote_srqn = channel->srq ? channel->srq->number : 0;
	MUST(anyv_sq_post(channel->requester, wr, &wr));
}

void rig_post_receive(const struct channel *channel, struct ibv_recv_wr *wr)
{
	MUST(channel->srq ? anyv_srq_post(channel->srq, wr, &wr)
			  : anyv_receive_post(channel->responder, wr, &wr));
}

bool rig_poll(struct anyv_cq *cq, struct ibv_wc *wc)
{
	if (!anyv_load(&cq->count))
		return false;
	struct anyv_cq_cursor cursor = anyv_cq_begin_taking(cq, 1);

	*wc = anyv_cq_take_next(&cursor)->wc;
	anyv_cq_end_taking(cq, &cursor);
	return true;
}
