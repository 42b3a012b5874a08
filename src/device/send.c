/* Posting to a send queue, and completing from it. */
#include "device/send.h"

#include "base/lines.h"
#include "device/address.h"
#include "device/allowance.h"
#include "device/matching.h"
#include "device/traffic.h"
#include "device/upcalls.h"
#include "observe/check/misuse.h"
#include "observe/stage.h"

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
	KIND(SEND, ANYV_SENDS, ANY | 1 << IBV_QPT_RAW_PACKET, 0, SEND),
	KIND(SEND_WITH_IMM, ANYV_SENDS | ANYV_WITH_IMMEDIATE, ANY, 0, SEND),
	KIND(SEND_WITH_INV, ANYV_SENDS | ANYV_NEEDS_OWNER, RELIABLE, 0, SEND),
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
	KIND(LOCAL_INV, ANYV_LOCAL | ANYV_NEEDS_OWNER, CONNECTED, 0, LOCAL_INV),
	KIND(BIND_MW, ANYV_LOCAL | ANYV_NEEDS_OWNER, CONNECTED, 0, BIND_MW),
};

/* An entry is the request, then its scatter list; or one SGE and the inline data that it names. */
int anyv_sq_open(struct anyv_sq *sq, enum ibv_qp_type type, struct ibv_qp_cap *cap)
{
	uint32_t list_size = (uint32_t)sizeof(struct ibv_sge) * ANYV_MAX(cap->max_send_sge, 1);

	cap->max_inline_data = ANYV_MAX(cap->max_inline_data, list_size);
	for (unsigned opcode = 0; opcode < ANYV_SEND_OPCODES; opcode++)
		sq->opcodes |= (anyv_send_kinds[opcode].qp_types >> type & 1U) << opcode;
	sq->capacity = cap->max_send_wr;
	sq->max_sge = sq->max_read_sge = cap->max_send_sge;
	sq->max_message = ANYV_MAX_MESSAGE;
	sq->max_inline = cap->max_inline_data;
	sq->mask = anyv_power_of_two_above(sq->capacity) - 1;
	sq->stride = (uint32_t)anyv_align_up(
		sizeof(struct anyv_send) + sizeof(struct ibv_sge) + sq->max_inline, 8);
	sq->ring = anyv_allocate_lines((size_t)(sq->mask + 1) * sq->stride);
	return sq->ring ? 0 : -ENOMEM;
}

bool anyv_adapter_has_opcode(const struct anyv_adapter *adapter, unsigned opcode)
{
	if (opcode == IBV_WR_BIND_MW)
		return adapter->of[ANYV_LIMIT_MW];
	return !(anyv_send_kinds[opcode].traits & ANYV_ATOMIC) || adapter->of[ANYV_LIMIT_ATOMICS];
}

int anyv_refuse_lacking_opcode(int error, const char *verb, unsigned opcode)
{
	return anyv_refuse_lacking(opcode == IBV_WR_BIND_MW ? ANYV_LIMIT_MW : ANYV_LIMIT_ATOMICS,
				   error, verb, anyv_send_kinds[opcode].name);
}

void anyv_sq_restrict(struct anyv_sq *sq, const struct anyv_adapter *adapter,
		      struct ibv_qp_cap *cap)
{
	for (unsigned opcode = 0; opcode < ANYV_SEND_OPCODES; opcode++)
		if (!anyv_adapter_has_opcode(adapter, opcode))
			sq->opcodes &= ~(1U << opcode);
	sq->max_read_sge = (uint32_t)ANYV_MIN(sq->max_sge, adapter->of[ANYV_LIMIT_SGE_RD]);
	sq->max_inline = (uint32_t)ANYV_MIN(sq->max_inline, adapter->of[ANYV_LIMIT_INLINE]);
	sq->max_message = (uint32_t)adapter->of[ANYV_LIMIT_MESSAGE];
	cap->max_inline_data = sq->max_inline;
}

static int describe_bind(const struct ibv_send_wr *wr, struct anyv_bind *bind)
{
	const struct ibv_mw_bind_info *info = &wr->bind_mw.bind_info;

	if (!wr->bind_mw.mw || (!info->mr && info->length))
		return anyv_refuse_misuse(
			ANYV_MISUSE_NULL,
			"post_send: a bind needs bind_mw.mw, and bind_info.mr unless its length is 0");
	*bind = (struct anyv_bind){ .address = info->addr,
				    .length = info->length,
				    .window_key = wr->bind_mw.mw->rkey,
				    .new_key = wr->bind_mw.rkey,
				    .region_key = info->mr ? info->mr->lkey : 0,
				    .access = info->mw_access_flags };
	return 0;
}

static ANYV_COLD int refuse_address(const struct anyv_qp *qp, const struct ibv_ah *ah)
{
	if (!ah)
		return anyv_refuse_misuse(
			ANYV_MISUSE_NULL,
			"post_send: wr.ud.ah is NULL; a datagram needs an address handle");
	return anyv_fail(
		EINVAL,
		"post_send: wr.ud.ah is in PD %u and the QP in PD %u; they must share a protection domain",
		ah->pd->handle, qp->pd);
}

static ANYV_ALWAYS_INLINE void describe_remote(const struct ibv_send_wr *wr, struct anyv_send *send)
{
	if (anyv_likely(!(send->traits & ANYV_ATOMIC)) || send->opcode == IBV_WR_ATOMIC_WRITE) {
		send->remote.address = wr->wr.rdma.remote_addr;
		send->remote.rkey = wr->wr.rdma.rkey;
		return;
	}
	send->remote.address = wr->wr.atomic.remote_addr;
	send->remote.rkey = wr->wr.atomic.rkey;
	send->remote.compare_add = wr->wr.atomic.compare_add;
	send->remote.swap = wr->wr.atomic.swap;
}

static ANYV_ALWAYS_INLINE int describe_target(const struct anyv_qp *qp,
					      const struct ibv_send_wr *wr, struct anyv_send *send)
{
	unsigned traits = anyv_send_traits(send);

	if (anyv_unlikely(qp->verbs.qp_type == IBV_QPT_UD)) {
		if (anyv_unlikely(!wr->wr.ud.ah || wr->wr.ud.ah->pd->handle != qp->pd))
			return refuse_address(qp, wr->wr.ud.ah);
		send->datagram.path = ((const struct anyv_ah *)wr->wr.ud.ah)->path;
		send->datagram.qpn = wr->wr.ud.remote_qpn & ANYV_QPN_MASK;
		/* The high bit asks for the QP's own Q_Key. */
		send->datagram.qkey =
			wr->wr.ud.remote_qkey >> 31 ? qp->attr.qkey : wr->wr.ud.remote_qkey;
	} else if (anyv_likely(!(traits & ANYV_LOCAL))) {
		describe_remote(wr, send);
	} else if (send->opcode == IBV_WR_BIND_MW) {
		return describe_bind(wr, &send->bind);
	}
	return 0;
}

static ANYV_COLD int refuse_opcode(const struct anyv_qp *qp, unsigned opcode)
{
	if (opcode >= ANYV_SEND_OPCODES || !anyv_send_kinds[opcode].name)
		return anyv_fail(EOPNOTSUPP, "post_send: opcode %u is not supported", opcode);
	if (anyv_send_kinds[opcode].qp_types >> qp->verbs.qp_type & 1)
		return anyv_refuse_lacking_opcode(EINVAL, "post_send", opcode);
	return anyv_fail(EINVAL, "post_send: opcode is IBV_WR_%s; a %s QP cannot carry it",
			 anyv_send_kinds[opcode].name, anyv_qp_type_name(qp->verbs.qp_type));
}

/* For a list that is too long for a READ. */
static ANYV_COLD bool refuses_list(const struct anyv_qp *qp, const struct ibv_send_wr *wr)
{
	if ((unsigned)wr->num_sge > qp->sq.max_sge) {
		anyv_explain("post_send: num_sge is %d; the QP was made for %u", wr->num_sge,
			     qp->sq.max_sge);
		return true;
	}
	return wr->opcode == IBV_WR_RDMA_READ &&
	       anyv_allow(qp->verbs.context, ANYV_LIMIT_SGE_RD, "post_send: a READ's num_sge",
			  (unsigned)wr->num_sge);
}

static uint64_t total_length(const struct ibv_send_wr *wr, unsigned num_sge)
{
	uint64_t length = 0;

	for (unsigned i = 0; i < num_sge; i++)
		length += wr->sg_list[i].length;
	return length;
}

/* `send` borrows the scatter list of `wr` until keep(). */
static ANYV_ALWAYS_INLINE int describe(const struct anyv_qp *qp, const struct ibv_send_wr *wr,
				       unsigned opcode, uint32_t ahead, struct anyv_send *send)
{
	const struct anyv_sq *sq = &qp->sq;
	unsigned flags = wr->send_flags | sq->forced_flags;
	unsigned num_sge = (unsigned)wr->num_sge, traits;

	if (anyv_unlikely(opcode >= ANYV_SEND_OPCODES) ||
	    anyv_unlikely(!(sq->opcodes >> opcode & 1)))
		return refuse_opcode(qp, opcode);
	traits = anyv_send_kinds[opcode].traits;
	if (traits & (ANYV_LOCAL | ANYV_FILLS_BUFFER)) {
		flags &= ~(unsigned)IBV_SEND_INLINE;
		num_sge = traits & ANYV_LOCAL ? 0 : num_sge;
	}
	if (anyv_unlikely(num_sge > sq->max_read_sge) && refuses_list(qp, wr))
		return -EINVAL;
	if (anyv_unlikely(sq->tail + ahead - anyv_acquire(&sq->retired) >= sq->capacity))
		return anyv_refuse(
			ENOMEM,
			"post_send: the queue is full; max_send_wr is %u, and an entry is free once a signalled completion at or after it is polled",
			sq->capacity);
	send->wr_id = wr->wr_id;
	send->sges = wr->sg_list;
	send->num_sge = (uint8_t)num_sge;
	send->opcode = (uint8_t)opcode;
	send->flags = (uint8_t)flags;
	send->traits = (uint8_t)traits;
	send->immediate = wr->imm_data;
	send->srqn = wr->qp_type.xrc.remote_srqn;
	send->length = anyv_likely(num_sge == 1) ? wr->sg_list->length : total_length(wr, num_sge);
	if (anyv_unlikely((flags & IBV_SEND_INLINE) && send->length > sq->max_inline))
		return anyv_fail(EINVAL,
				 "post_send: %" PRIu64 " bytes are inline; max_inline_data is %u",
				 send->length, sq->max_inline);
	return 0;
}

/* Puts it `ahead` places past the tail. */
static ANYV_ALWAYS_INLINE int enter(const struct anyv_qp *qp, const struct ibv_send_wr *wr,
				    uint32_t ahead)
{
	struct anyv_send *send = anyv_sq_at(&qp->sq, qp->sq.tail + ahead);
	int error = describe(qp, wr, wr->opcode, ahead, send);

	return error ? error : describe_target(qp, wr, send);
}

int anyv_sq_describe(const struct anyv_qp *qp, const struct ibv_send_wr *wr, unsigned opcode,
		     struct anyv_send *send)
{
	int error = describe(qp, wr, opcode, 0, send);

	if (!error && !(send->traits & ANYV_SENDS))
		describe_remote(wr, send);
	return error;
}

static void keep(struct anyv_send *send)
{
	const struct ibv_sge *borrowed = send->sges;
	struct ibv_sge *sges = (struct ibv_sge *)(send + 1);
	char *data = (char *)(sges + 1);

	send->sges = sges;
	if (!(send->flags & IBV_SEND_INLINE)) {
		for (unsigned i = 0; i < send->num_sge; i++)
			sges[i] = (struct ibv_sge){ borrowed[i].addr, borrowed[i].length,
						    borrowed[i].lkey };
		return;
	}
	sges[0] = (struct ibv_sge){ (uintptr_t)data, (uint32_t)send->length, 0 };
	for (unsigned i = 0; i < send->num_sge; data += borrowed[i++].length)
		if (borrowed[i].length)
			anyv_copy_bytes(data, anyv_pointer(borrowed[i].addr), borrowed[i].length);
	send->num_sge = 1;
}

void anyv_sq_append(struct anyv_sq *sq, const struct anyv_send *send)
{
	struct anyv_send *entry = anyv_sq_at(sq, sq->tail++);

	*entry = *send;
	entry->traits = anyv_send_kinds[send->opcode].traits;
	keep(entry);
}

static void resolve_inline(const struct anyv_send *send, uint32_t skip, uint32_t length,
			   struct anyv_spans *spans)
{
	spans->count = 0;
	for (const struct ibv_sge *sge = send->sges; length; sge++) {
		uint32_t skipped = ANYV_MIN(skip, sge->length),
			 taken = ANYV_MIN(sge->length - skipped, length);

		if (taken)
			spans->at[spans->count++] = anyv_span_of(sge->addr + skipped, taken);
		skip -= skipped;
		length -= taken;
	}
}

enum anyv_cause anyv_send_resolve(const struct anyv_qp *qp, const struct anyv_send *send,
				  uint32_t skip, uint32_t length, struct anyv_spans *spans)
{
	struct anyv_access access = {
		anyv_own_arena(), qp->pd, 0,
		ANYV_KEY_POSTABLE | (anyv_send_traits(send) & ANYV_FILLS_BUFFER ? ANYV_LOCAL_WRITE
										: ANYV_LOCAL_READ)
	};

	if (!(send->flags & IBV_SEND_INLINE))
		return anyv_spans_resolve(spans, &access, send->sges, send->num_sge, skip, length);
	resolve_inline(send, skip, length, spans);
	return ANYV_FINE;
}

void *anyv_send_bytes(const struct anyv_qp *qp, const struct anyv_send *send, uint32_t needs)
{
	struct anyv_access access = { anyv_own_arena(), qp->pd, 0, needs | ANYV_KEY_DIRECT };

	if (anyv_unlikely(send->num_sge != 1))
		return NULL;
	return anyv_pointer(send->flags & IBV_SEND_INLINE
				    ? send->sges->addr
				    : anyv_key_plain_address(&access, send->sges));
}

unsigned anyv_sq_count_reads(const struct anyv_sq *sq, uint32_t count)
{
	unsigned reads = 0;

	for (uint32_t i = 0; i < count; i++)
		reads += (anyv_send_traits(anyv_sq_at(sq, sq->done + i)) &
			  (ANYV_READS | ANYV_ATOMIC)) != 0;
	return reads;
}

static ANYV_ALWAYS_INLINE void report(struct anyv_qp *qp, const struct anyv_send *send,
				      enum ibv_wc_status status, enum anyv_cause cause)
{
	struct anyv_cqe *entry = anyv_cq_begin(qp->send_cq);

	entry->wc.wr_id = send->wr_id;
	entry->wc.status = status;
	entry->wc.vendor_err = cause;
	if (status >= IBV_WC_REM_INV_REQ_ERR && status <= IBV_WC_REM_OP_ERR)
		entry->wc.vendor_err |= ANYV_CAUSE_AT_PEER;
	entry->wc.qp_num = qp->verbs.qp_num;
	/* An adapter leaves these undefined in an error completion. */
	if (anyv_likely(status == IBV_WC_SUCCESS)) {
		entry->wc.opcode = anyv_send_kinds[send->opcode].completion;
		entry->wc.byte_len = (uint32_t)send->length;
		/* As on mlx5 and rxe, so the flag alone does not tell a receive. */
		entry->wc.wc_flags =
			anyv_send_traits(send) & ANYV_WITH_IMMEDIATE ? IBV_WC_WITH_IMM : 0;
	}
	entry->retired = &qp->sq.retired;
	entry->retire_to = qp->sq.done;
	anyv_cq_commit(qp->send_cq, entry, ANYV_COMPLETION_PLAIN);
}

static void finish(struct anyv_qp *qp, const struct anyv_send *send, enum ibv_wc_status status,
		   enum anyv_cause cause)
{
	struct anyv_sq *sq = &qp->sq;

	if (sq->started == sq->done++)
		sq->started++;
	if (status == IBV_WC_SUCCESS) {
		anyv_traffic_count(qp, send);
		if (!(send->flags & IBV_SEND_SIGNALED))
			return;
	}
	if (anyv_unlikely(sq->serves_rendezvous))
		anyv_rendezvous_finish(qp, send, status, cause);
	else
		report(qp, send, status, cause);
}

void anyv_sq_complete_unqueued(struct anyv_qp *qp, const struct anyv_send *send)
{
	qp->sq.started = qp->sq.done = ++qp->sq.tail;
	anyv_traffic_count(qp, send);
	if (send->flags & IBV_SEND_SIGNALED)
		report(qp, send, IBV_WC_SUCCESS, ANYV_FINE);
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

ANYV_COLD void anyv_sq_fail(struct anyv_qp *qp, enum ibv_wc_status status, enum anyv_cause cause)
{
	const struct anyv_send *send = anyv_sq_at(&qp->sq, qp->sq.done);
	bool refused = status >= IBV_WC_REM_INV_REQ_ERR && status <= IBV_WC_REM_OP_ERR;

	anyv_cause_explain(cause, refused ? ANYV_REFUSED_BY_PEER : ANYV_SENDING, qp->verbs.qp_num,
			   "%s with wr_id %" PRIu64 " failed with %s",
			   anyv_send_kinds[send->opcode].name, send->wr_id,
			   anyv_status_name(status));
	anyv_stage_reach(ANYV_STAGE_FAILED);
	anyv_qp_count(qp, ANYV_INCIDENT_SEND_ERROR);
	if (status == IBV_WC_REM_ACCESS_ERR)
		anyv_qp_count(qp, ANYV_INCIDENT_DENIED);
	if (status == IBV_WC_REM_INV_REQ_ERR)
		anyv_qp_count(qp, ANYV_INCIDENT_INVALID);
	/* The state changes first, since the program may look at it when it sees the completion. */
	if (anyv_qp_is_reliable(qp) || anyv_qp_is_raw(qp))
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

/* Only the requester reports that a queue has drained. */
bool anyv_sq_go_direct(struct anyv_qp *qp)
{
	return anyv_qp_may_send(qp) && qp->sq.done == qp->sq.started &&
	       anyv_up.direct(qp) != ANYV_USE_PACKETS && anyv_qp_may_send(qp);
}

void anyv_sq_go_on(struct anyv_qp *qp)
{
	if (anyv_qp_state(qp) >= IBV_QPS_SQE)
		anyv_sq_flush(qp);
	else
		anyv_up.kick(qp);
}

/* The loop lock comes before the QP's, so work that needs it starts over with both. */
static bool finishes_with_loop(struct anyv_qp *qp)
{
	bool finished;

	anyv_loop_lock();
	anyv_lock(&qp->lock);
	anyv_sq_go_on(qp);
	finished = qp->sq.done == qp->sq.tail;
	anyv_unlock(&qp->lock);
	anyv_loop_unlock();
	return finished;
}

static ANYV_OUT_OF_LINE void go_on_with_loop(struct anyv_qp *qp)
{
	/* A datagram's peer is first met here, and programs post unsignalled and then exit. */
	if (!finishes_with_loop(qp) && anyv_qp_is_unconnected(qp)) {
		anyv_up.await_peer(qp);
		finishes_with_loop(qp);
	}
}

ANYV_OUT_OF_LINE ANYV_FLATTEN int anyv_sq_post_locked(struct anyv_qp *qp, struct ibv_send_wr *wr,
						      struct ibv_send_wr **bad_wr)
{
	struct anyv_sq *sq = &qp->sq;
	uint32_t count = 0;
	bool went_direct;
	int error;

	for (error = check_state(qp); !error && wr && !(error = enter(qp, wr, count));
	     wr = wr->next)
		count++;
	sq->tail += count;
	went_direct = !count || anyv_sq_go_direct(qp);
	for (; sq->done != sq->tail && count; count--)
		if (count <= sq->tail - sq->done)
			keep(anyv_sq_at(sq, sq->tail - count));
	anyv_unlock(&qp->lock);
	if (qp->batch)
		anyv_unlock(&qp->batch_lock);
	if (anyv_unlikely(!went_direct))
		go_on_with_loop(qp);
	if (anyv_unlikely(error))
		*bad_wr = wr;
	return error;
}

ANYV_OUT_OF_LINE int anyv_sq_post(struct anyv_qp *qp, struct ibv_send_wr *wr,
				  struct ibv_send_wr **bad_wr)
{
	if (anyv_is_inherited(&qp->object)) {
		*bad_wr = wr;
		return anyv_refuse_inherited("QP");
	}
	if (qp->batch)
		anyv_lock(&qp->batch_lock);
	anyv_lock(&qp->lock);
	return anyv_sq_post_locked(qp, wr, bad_wr);
}

int anyv_sq_stage(struct anyv_qp *qp, const struct ibv_send_wr *wr, uint32_t ahead)
{
	int error = enter(qp, wr, ahead);

	if (!error)
		keep(anyv_sq_at(&qp->sq, qp->sq.tail + ahead));
	return error;
}

ANYV_FLATTEN int anyv_sq_submit(struct anyv_qp *qp, uint32_t count)
{
	bool went_direct;
	int error;

	if (anyv_is_inherited(&qp->object))
		return anyv_refuse_inherited("QP");
	anyv_lock(&qp->lock);
	error = check_state(qp);
	qp->sq.tail += error ? 0 : count;
	went_direct = error || anyv_sq_go_direct(qp);
	anyv_unlock(&qp->lock);
	if (anyv_unlikely(!went_direct))
		go_on_with_loop(qp);
	return error;
}
