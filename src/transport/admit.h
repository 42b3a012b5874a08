/* What a responder accepts. The one that serves packets asks here, and so does every way that does
 * without packets; so all that is read lies in the arena, which may be a peer's. */
#pragma once

#include "device/path.h"
#include "device/spans.h"
#include "transport/packet.h"

static inline enum anyv_service anyv_service_of(enum ibv_qp_type type)
{
	switch (type) {
	case IBV_QPT_RC:
		return ANYV_RC;
	case IBV_QPT_UC:
		return ANYV_UC;
	case IBV_QPT_UD:
		return ANYV_UD;
	default:
		return ANYV_XRC;
	}
}

/* What fails these two is dropped in silence. */
static inline bool anyv_responder_hears(const struct anyv_shared_qp *qp, enum anyv_service service,
					uint16_t pkey)
{
	return service == anyv_service_of(qp->type) && anyv_pkeys_match(pkey, anyv_load(&qp->pkey));
}

static inline bool anyv_responder_takes_qkey(const struct anyv_shared_qp *qp, uint32_t qkey)
{
	return qkey == anyv_load(&qp->qkey);
}

/* `reads` counts the READs and atomics in flight, this one included. */
static inline bool anyv_responder_has_resources(const struct anyv_shared_qp *qp, unsigned reads)
{
	return reads <= anyv_load(&qp->max_reads);
}

/* For a one-sided request: finds the memory that it names. An empty range needs no key. */
static ANYV_ALWAYS_INLINE enum anyv_cause
anyv_responder_admit(const struct anyv_shared_qp *qp, const struct anyv_access *access, bool atomic,
		     const struct ibv_sge *range, struct anyv_span *span)
{
	enum anyv_cause cause;

	*span = anyv_span_of(0, 0);
	if (anyv_unlikely(!(anyv_load(&qp->access) & access->needs & ANYV_REMOTE_ACCESS)))
		return ANYV_CAUSE_QP_ACCESS;
	if (atomic && range->addr % sizeof(uint64_t))
		return ANYV_CAUSE_ALIGNMENT;
	cause = range->length ? anyv_span_resolve(span, access, range) : ANYV_FINE;
	return !cause && atomic && span->address % sizeof(uint64_t) ? ANYV_CAUSE_ALIGNMENT : cause;
}

static inline enum anyv_operation anyv_atomic_operation(enum ibv_wr_opcode opcode)
{
	if (opcode == IBV_WR_ATOMIC_WRITE)
		return ANYV_ATOMIC_WRITE;
	return opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? ANYV_FETCH_ADD : ANYV_COMPARE_SWAP;
}

static inline uint64_t anyv_atomic_result(enum anyv_operation operation, uint64_t found,
					  uint64_t operand, uint64_t compare)
{
	if (operation == ANYV_FETCH_ADD)
		return found + operand;
	return operation == ANYV_ATOMIC_WRITE || found == compare ? operand : found;
}

/* Whether a connected packet has the addresses that the QP was told of. */
static inline bool anyv_responder_is_at(const struct anyv_shared_qp *qp,
					const struct anyv_path *path)
{
	return path->slid ? anyv_load(&qp->lid) == path->dlid
			  : anyv_load(&qp->gids) == anyv_path_digest(&path->sgid, &path->dgid);
}
