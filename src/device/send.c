/* Posting to a send queue, and completing from it. */
#include "device/send.h"

#include "base/lines.h"
#include "device/address.h"
#include "device/link.h"
#include "device/matching.h"

#include <inttypes.h>
#include <stdlib.h>

#define RELIABLE (1 << IBV_QPT_RC | 1 << IBV_QPT_XRC_SEND)
#define CONNECTED (RELIABLE | 1 << IBV_QPT_UC)
#define ANY (CONNECTED | 1 << IBV_QPT_UD)
#define KIND(name, traits, qp_types, access, completion) \
	[IBV_WR_##name] = { \
		#name, traits, qp_types, access, IBV_QP_EX_WITH_##name, IBV_WC_##completion \
	}

const struct anyv_send_kind anyv_send_kinds[ANYV_SEND_OPCODES] = {
	KIND(SEND, ANYV_SENDS, ANY, 0, SEND),
	KIND(SEND_WITH_IMM, ANYV_SENDS | ANYV_WITH_IMMEDIATE, ANY, 0, SEND),
	KIND(SEND_WITH_INV, ANYV_SENDS, RELIABLE, 0, SEND),
	KIND(RDMA_WRITE, ANYV_WRITES, CONNECTED, IBV_ACCESS_REMOTE_WRITE, RDMA_WRITE),
	KIND(RDMA_WRITE_WITH_IMM, ANYV_WRITES | ANYV_WITH_IMMEDIATE, CONNECTED,
	     IBV_ACCESS_REMOTE_WRITE, RDMA_WRITE),
	KIND(RDMA_READ, ANYV_READS | ANYV_FILLS_BUFFER, RELIABLE, IBV_ACCESS_REMOTE_READ,
	     RDMA_READ),
	KIND(ATOMIC_CMP_AND_SWP, ANYV_ATOMIC | ANYV_FILLS_BUFFER, RELIABLE,
	     IBV_ACCESS_REMOTE_ATOMIC, COMP_SWAP),
	KIND(ATOMIC_FETCH_AND_ADD, ANYV_ATOMIC | ANYV_FILLS_BUFFER, RELIABLE,
	     IBV_ACCESS_REMOTE_ATOMIC, FETCH_ADD),
	KIND(ATOMIC_WRITE, ANYV_ATOMIC, RELIABLE, IBV_ACCESS_REMOTE_WRITE, ATOMIC_WRITE),
	KIND(LOCAL_INV, ANYV_LOCAL, CONNECTED, 0, LOCAL_INV),
	KIND(BIND_MW, ANYV_LOCAL, CONNECTED, 0, BIND_MW),
};

/* An entry is the request, then its scatter list; or one SGE and the inline data that it names. */
int anyv_sq_open(struct anyv_sq *sq, struct ibv_qp_cap *cap)
{
	uint32_t list_size = (uint32_t)sizeof(struct ibv_sge) * ANYV_MAX(cap->max_send_sge, 1);

	cap->max_inline_data = ANYV_MAX(cap->max_inline_data, list_size);
	sq->capacity = cap->max_send_wr;
	sq->max_sge = cap->max_send_sge;
	sq->max_inline = cap->max_inline_data;
	sq->mask = anyv_power_of_two_above(sq->capacity) - 1;
	sq->stride = (uint32_t)anyv_align_up(
		sizeof(struct anyv_send) + sizeof(struct ibv_sge) + sq->max_inline, 8);
	sq->ring = anyv_allocate_lines((size_t)(sq->mask + 1) * sq->stride);
	return sq->ring ? 0 : -ENOMEM;
}

static int describe_bind(const struct ibv_send_wr *wr, struct anyv_bind *bind)
{
	const struct ibv_mw_bind_info *info = &wr->bind_mw.bind_info;

	if (!wr->bind_mw.mw || (!info->mr && info->length))
		return anyv_fail(
			EINVAL,
			"post_send: a bind needs bind_mw.mw, and bind_info.mr unless its length is 0");
	*bind = (struct anyv_bind){ .address = info->addr,
				    .length = info->length,
				    .window_key = wr->bind_mw.mw->rkey,
				    .new_key = wr->bind_mw.rkey,
				    .region_key = info->mr ? info->mr->lkey : 0,
				    .access = info->mw_access_flags };
	return 0;
}

static ANYV_ALWAYS_INLINE int describe_target(const struct anyv_qp *qp,
					      const struct ibv_send_wr *wr, struct anyv_send *send)
{
	unsigned traits = anyv_send_traits(send);

	if (qp->verbs.qp_type == IBV_QPT_UD) {
		if (!wr->wr.ud.ah)
			return anyv_fail(
				EINVAL,
				"post_send: wr.ud.ah is NULL; a datagram needs an address handle");
		send->datagram.path = ((const struct anyv_ah *)wr->wr.ud.ah)->path;
		send->datagram.qpn = wr->wr.ud.remote_qpn & ANYV_QPN_MASK;
		/* The high bit asks for the QP's own Q_Key. */
		send->datagram.qkey =
			wr->wr.ud.remote_qkey >> 31 ? qp->attr.qkey : wr->wr.ud.remote_qkey;
	} else if ((traits & ANYV_ATOMIC) && (traits & ANYV_FILLS_BUFFER)) {
		send->remote.address = wr->wr.atomic.remote_addr;
		send->remote.rkey = wr->wr.atomic.rkey;
		send->remote.compare_add = wr->wr.atomic.compare_add;
		send->remote.swap = wr->wr.atomic.swap;
	} else if (wr->opcode == IBV_WR_BIND_MW) {
		return describe_bind(wr, &send->bind);
	} else {
		send->remote.address = wr->wr.rdma.remote_addr;
		send->remote.rkey = wr->wr.rdma.rkey;
	}
	return 0;
}

static ANYV_COLD int refuse_opcode(const struct anyv_qp *qp, unsigned opcode)
{
	if (opcode >= ANYV_SEND_OPCODES || !anyv_send_kinds[opcode].name)
		return anyv_fail(EOPNOTSUPP, "post_send: opcode %u is not supported", opcode);
	return anyv_fail(EINVAL, "post_send: opcode is IBV_WR_%s; a %s QP cannot carry it",
			 anyv_send_kinds[opcode].name, anyv_qp_type_name(qp->verbs.qp_type));
}

/* `send` borrows the scatter list of `wr`. */
static ANYV_ALWAYS_INLINE int describe(const struct anyv_qp *qp, const struct ibv_send_wr *wr,
				       uint32_t ahead, struct anyv_send *send)
{
	const struct anyv_sq *sq = &qp->sq;
	unsigned opcode = wr->opcode, flags = wr->send_flags, num_sge = (unsigned)wr->num_sge;

	if (anyv_unlikely(opcode >= ANYV_SEND_OPCODES ||
			  !(anyv_send_kinds[opcode].qp_types & 1 << qp->verbs.qp_type)))
		return refuse_opcode(qp, opcode);
	if (anyv_send_kinds[opcode].traits & (ANYV_LOCAL | ANYV_FILLS_BUFFER))
		flags &= ~(unsigned)IBV_SEND_INLINE;
	if (anyv_send_kinds[opcode].traits & ANYV_LOCAL)
		num_sge = 0;
	if (anyv_unlikely(num_sge > sq->max_sge))
		return anyv_fail(EINVAL, "post_send: num_sge is %d; the QP was made for %u",
				 wr->num_sge, sq->max_sge);
	if (anyv_unlikely(sq->tail + ahead - anyv_acquire(&sq->retired) >= sq->capacity))
		return anyv_refuse(
			ENOMEM,
			"post_send: the queue is full; max_send_wr is %u, and an entry is free once a signalled completion at or after it is polled",
			sq->capacity);
	send->wr_id = wr->wr_id;
	send->sges = wr->sg_list;
	send->num_sge = (uint8_t)num_sge;
	send->opcode = (uint8_t)opcode;
	send->flags = (uint8_t)(flags | (sq->signals_all ? IBV_SEND_SIGNALED : 0));
	send->immediate = wr->imm_data;
	send->srqn = wr->qp_type.xrc.remote_srqn;
	send->length = num_sge ? wr->sg_list[0].length : 0;
	for (unsigned i = 1; anyv_unlikely(i < num_sge); i++)
		send->length += wr->sg_list[i].length;
	if (anyv_unlikely((flags & IBV_SEND_INLINE) && send->length > sq->max_inline))
		return anyv_fail(EINVAL,
				 "post_send: %" PRIu64 " bytes are inline; max_inline_data is %u",
				 send->length, sq->max_inline);
	return describe_target(qp, wr, send);
}

static ANYV_OUT_OF_LINE void store(struct anyv_sq *sq, const struct anyv_send *send,
				   uint32_t position)
{
	struct anyv_send *entry = anyv_sq_at(sq, position);
	struct ibv_sge *sges = (struct ibv_sge *)(entry + 1);
	char *data = (char *)(sges + 1);

	*entry = *send;
	entry->sges = sges;
	if (!(send->flags & IBV_SEND_INLINE)) {
		for (unsigned i = 0; i < send->num_sge; i++)
			sges[i] = send->sges[i];
		return;
	}
	entry->num_sge = 1;
	sges[0] = (struct ibv_sge){ (uintptr_t)data, (uint32_t)send->length, 0 };
	for (unsigned i = 0; i < send->num_sge; data += send->sges[i++].length)
		if (send->sges[i].length)
			memcpy(data, anyv_pointer(send->sges[i].addr), send->sges[i].length);
}

void anyv_sq_append(struct anyv_sq *sq, const struct anyv_send *send)
{
	store(sq, send, sq->tail++);
}

enum anyv_cause anyv_send_resolve(const struct anyv_qp *qp, const struct anyv_send *send,
				  uint32_t skip, uint32_t length, struct anyv_spans *spans)
{
	struct anyv_access access = { anyv_arena, qp->pd, 0,
				      anyv_send_traits(send) & ANYV_FILLS_BUFFER
					      ? ANYV_LOCAL_WRITE
					      : ANYV_LOCAL_READ };

	if (!(send->flags & IBV_SEND_INLINE))
		return anyv_spans_resolve(spans, &access, send->sges, send->num_sge, skip, length);
	/* Inline data has one SGE once it is stored, and until then is only resolved whole. */
	spans->count = 0;
	for (unsigned i = 0; i < send->num_sge; i++)
		if (send->sges[i].length)
			spans->at[spans->count++] =
				(struct anyv_span){ send->sges[i].addr + skip,
						    ANYV_MIN(send->sges[i].length - skip, length),
						    0 };
	return ANYV_FINE;
}

static ANYV_OUT_OF_LINE ANYV_FLATTEN void report(struct anyv_qp *qp, uint64_t wr_id,
						 enum ibv_wc_opcode opcode, uint32_t length,
						 enum ibv_wc_status status, enum anyv_cause cause)
{
	struct anyv_cqe *entry = anyv_cq_begin(qp->send_cq);

	entry->wc.wr_id = wr_id;
	entry->wc.status = status;
	entry->wc.vendor_err = cause;
	if (status >= IBV_WC_REM_INV_REQ_ERR && status <= IBV_WC_REM_OP_ERR)
		entry->wc.vendor_err |= ANYV_CAUSE_AT_PEER;
	entry->wc.qp_num = qp->verbs.qp_num;
	/* An adapter leaves these undefined in an error completion. */
	if (anyv_likely(status == IBV_WC_SUCCESS)) {
		entry->wc.opcode = opcode;
		entry->wc.byte_len = length;
	}
	entry->retired = &qp->sq.retired;
	entry->retire_to = qp->sq.done;
	anyv_cq_commit(qp->send_cq, entry, ANYV_COMPLETION_PLAIN);
}

/* Returns whether the request gets a completion. */
static ANYV_ALWAYS_INLINE bool count_done(struct anyv_qp *qp, const struct anyv_send *send,
					  enum ibv_wc_status status)
{
	struct anyv_sq *sq = &qp->sq;

	if (sq->started == sq->done++)
		sq->started++;
	if (status != IBV_WC_SUCCESS)
		return true;
	qp->traffic.of[ANYV_COUNT_SENDS]++;
	qp->traffic.of[ANYV_COUNT_SEND_BYTES] += send->length;
	return send->flags & IBV_SEND_SIGNALED;
}

static void finish(struct anyv_qp *qp, const struct anyv_send *send, enum ibv_wc_status status,
		   enum anyv_cause cause)
{
	if (!count_done(qp, send, status))
		return;
	if (anyv_unlikely(qp->sq.serves_rendezvous))
		anyv_rendezvous_finish(qp, send, status, cause);
	else
		report(qp, send->wr_id, anyv_send_kinds[send->opcode].completion,
		       (uint32_t)send->length, status, cause);
}

void anyv_sq_complete(struct anyv_qp *qp)
{
	finish(qp, anyv_sq_at(&qp->sq, qp->sq.done), IBV_WC_SUCCESS, ANYV_FINE);
}

void anyv_sq_flush(struct anyv_qp *qp)
{
	while (qp->sq.done != qp->sq.tail)
		finish(qp, anyv_sq_at(&qp->sq, qp->sq.done), IBV_WC_WR_FLUSH_ERR, ANYV_FINE);
}

void anyv_sq_fail(struct anyv_qp *qp, enum ibv_wc_status status, enum anyv_cause cause)
{
	const struct anyv_send *send = anyv_sq_at(&qp->sq, qp->sq.done);
	bool refused = status >= IBV_WC_REM_INV_REQ_ERR && status <= IBV_WC_REM_OP_ERR;

	anyv_cause_explain(cause, refused ? ANYV_REFUSED_BY_PEER : ANYV_SENDING, qp->verbs.qp_num,
			   "%s with wr_id %" PRIu64 " failed with %s",
			   anyv_send_kinds[send->opcode].name, send->wr_id,
			   anyv_status_name(status));
	qp->traffic.of[ANYV_COUNT_ERRORS]++;
	/* The state changes first, since the program may look at it when it sees the completion. */
	if (anyv_qp_is_reliable(qp))
		anyv_qp_enter_error(qp);
	else
		anyv_store(&qp->state, IBV_QPS_SQE);
	finish(qp, send, status, cause);
	anyv_sq_flush(qp);
}

static int check_state(const struct anyv_qp *qp)
{
	enum ibv_qp_state state = anyv_qp_state(qp);

	if (anyv_unlikely(state < IBV_QPS_RTS))
		return anyv_fail(EINVAL, "post_send: QP %#08x is in %s; it must first reach RTS",
				 qp->verbs.qp_num, anyv_qp_state_name(state));
	return 0;
}

static ANYV_OUT_OF_LINE void start_queued(struct anyv_qp *qp)
{
	if (anyv_qp_state(qp) >= IBV_QPS_SQE)
		anyv_sq_flush(qp);
	else
		anyv_link_kick(qp);
}

/* The loop lock comes before the QP's, so work that needs it starts over with both. */
static void start_with_loop(struct anyv_qp *qp)
{
	anyv_loop_lock();
	anyv_lock(&qp->lock);
	start_queued(qp);
	anyv_unlock(&qp->lock);
	anyv_loop_unlock();
}

static void unlock_and_catch_up(struct anyv_qp *qp)
{
	bool wants_loop = qp->wants_loop;

	qp->wants_loop = false;
	anyv_unlock(&qp->lock);
	if (anyv_likely(!wants_loop))
		return;
	start_with_loop(qp);
	/* A datagram's peer is first met here, and programs post unsignalled and then exit. */
	if (qp->verbs.qp_type == IBV_QPT_UD) {
		anyv_link_await_peer(qp);
		start_with_loop(qp);
	}
}

static bool can_follow_plan(const struct anyv_qp *qp)
{
	return qp->plan.member && qp->sq.done == qp->sq.tail && anyv_qp_state(qp) == IBV_QPS_RTS;
}

/* False if the request is left as it was, to be checked in full. */
static bool post_by_plan(struct anyv_qp *qp, const struct ibv_send_wr *wr)
{
	struct anyv_sq *sq = &qp->sq;
	struct anyv_send send;

	if (anyv_unlikely(wr->num_sge != 1 || (unsigned)wr->opcode >= ANYV_SEND_OPCODES ||
			  sq->tail - anyv_acquire(&sq->retired) >= sq->capacity))
		return false;
	send.sges = wr->sg_list;
	send.length = wr->sg_list->length;
	send.opcode = (uint8_t)wr->opcode;
	send.flags = (uint8_t)wr->send_flags;
	send.immediate = wr->imm_data;
	send.remote.address = wr->wr.rdma.remote_addr;
	send.remote.rkey = wr->wr.rdma.rkey;
	if (anyv_unlikely((send.flags & IBV_SEND_INLINE) && send.length > sq->max_inline) ||
	    anyv_unlikely(!anyv_link_follow_plan(qp, &send)))
		return false;
	send.flags |= sq->signals_all ? IBV_SEND_SIGNALED : 0;
	sq->tail++;
	if (count_done(qp, &send, IBV_WC_SUCCESS))
		report(qp, wr->wr_id, anyv_send_kinds[send.opcode].completion,
		       (uint32_t)send.length, IBV_WC_SUCCESS, ANYV_FINE);
	return true;
}

/* The link can carry such requests out together, if it finds them queued. */
static bool begins_chain(const struct ibv_send_wr *wr)
{
	return wr->next && wr->next->opcode == wr->opcode &&
	       (wr->opcode == IBV_WR_RDMA_WRITE || wr->opcode == IBV_WR_RDMA_READ);
}

/* Releases the locks. */
static ANYV_OUT_OF_LINE ANYV_FLATTEN int post_in_full(struct anyv_qp *qp, struct ibv_send_wr *wr,
						      struct ibv_send_wr **bad_wr)
{
	struct anyv_sq *sq = &qp->sq;
	struct anyv_send send;
	int error = check_state(qp);

	for (; !error && wr && !(error = describe(qp, wr, 0, &send)); wr = wr->next) {
		if (sq->done == sq->tail && anyv_qp_state(qp) == IBV_QPS_RTS && !begins_chain(wr) &&
		    anyv_link_execute(qp, &send))
			finish(qp, &send, IBV_WC_SUCCESS, ANYV_FINE);
		else
			store(sq, &send, sq->tail);
		sq->tail++;
	}
	if (sq->done != sq->tail)
		start_queued(qp);
	if (qp->batch)
		anyv_unlock(&qp->batch_lock);
	unlock_and_catch_up(qp);
	if (error)
		*bad_wr = wr;
	return error;
}

int anyv_sq_post(struct anyv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
	if (anyv_is_inherited(&qp->object)) {
		*bad_wr = wr;
		return anyv_refuse_inherited("QP");
	}
	if (qp->batch)
		anyv_lock(&qp->batch_lock);
	anyv_lock(&qp->lock);
	if (anyv_unlikely(!wr || !can_follow_plan(qp)))
		return post_in_full(qp, wr, bad_wr);
	do {
		if (anyv_unlikely(!post_by_plan(qp, wr)))
			return post_in_full(qp, wr, bad_wr);
	} while (anyv_unlikely(wr = wr->next));
	if (qp->batch)
		anyv_unlock(&qp->batch_lock);
	anyv_unlock(&qp->lock);
	return 0;
}

int anyv_sq_stage(struct anyv_qp *qp, const struct ibv_send_wr *wr, uint32_t ahead)
{
	struct anyv_send send;
	int error = describe(qp, wr, ahead, &send);

	if (!error)
		store(&qp->sq, &send, qp->sq.tail + ahead);
	return error;
}

static ANYV_FLATTEN bool submit_by_plan(struct anyv_qp *qp)
{
	const struct anyv_send *send = anyv_sq_at(&qp->sq, qp->sq.tail);

	if (!can_follow_plan(qp) || send->num_sge != 1 || !anyv_link_follow_plan(qp, send))
		return false;
	qp->sq.tail++;
	finish(qp, send, IBV_WC_SUCCESS, ANYV_FINE);
	return true;
}

int anyv_sq_submit(struct anyv_qp *qp, uint32_t count)
{
	int error;

	if (anyv_is_inherited(&qp->object))
		return anyv_refuse_inherited("QP");
	anyv_lock(&qp->lock);
	error = check_state(qp);
	if (!error) {
		while (count && submit_by_plan(qp))
			count--;
		qp->sq.tail += count;
		if (qp->sq.done != qp->sq.tail)
			start_queued(qp);
	}
	unlock_and_catch_up(qp);
	return error;
}
