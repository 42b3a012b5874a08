#include "link/shm/chain.h"

#include "link/shm/offer.h"
#include "link/shm/target.h"
#include "link/tap/tap.h"

#include <sys/syscall.h>
#include <valgrind/valgrind.h>

/* A longer request hardly notices its system call. */
enum { LONGEST_LINK = 32 << 10 };
/* For an errand: one packet at any MTU. */
enum { LONGEST_LISTED = 256 };

struct chain {
	struct anyv_qp *qp;
	struct anyv_peer *peer;
	struct anyv_access access;
	bool writes;
	unsigned requests, local_count, remote_count;
	size_t length;
	/* A span of each request, for as long as all would fit an errand. */
	struct anyv_spans listed_local, listed_remote;
	struct iovec remote[ANYV_LANE_IOVECS]; /* the local ones are in the lane, for the fence */
};

static const struct anyv_send *request_at(const struct anyv_qp *qp, unsigned index)
{
	return anyv_sq_at(&qp->sq, qp->sq.done + index);
}

static bool resolve(const struct chain *chain, const struct anyv_send *send,
		    struct anyv_spans *local, struct anyv_span *remote)
{
	struct ibv_sge range = { send->remote.address, (uint32_t)send->length, send->remote.rkey };

	if (send->length - 1 >= LONGEST_LINK || anyv_span_resolve(remote, &chain->access, &range) ||
	    anyv_peer_reach(chain->peer, remote, chain->writes) ||
	    anyv_outbox_would_overtake(chain->peer, remote) ||
	    anyv_send_resolve(chain->qp, send, 0, range.length, local))
		return false;
	for (unsigned i = 0; i < local->count; i++)
		if (!local->at[i].address)
			return false;
	return true;
}

_Static_assert(ANYV_LANE_IOVECS - 1 <= ANYV_MAX_SGE, "a list has room for every request");

static bool add(struct chain *chain, const struct anyv_send *send)
{
	struct iovec *iovecs = chain->peer->lane->iovecs,
		     *next = chain->remote + chain->remote_count;
	struct anyv_spans local;
	struct anyv_span remote;

	if (!resolve(chain, send, &local, &remote) ||
	    chain->local_count + local.count >= ANYV_LANE_IOVECS)
		return false;
	for (unsigned i = 0; i < local.count; i++)
		iovecs[chain->local_count++] =
			(struct iovec){ anyv_pointer(local.at[i].address), local.at[i].length };
	if (chain->writes)
		chain->local_count = anyv_split_last_word(iovecs, chain->local_count);
	/* The kernel looks up the pages of each remote piece anew. */
	if (chain->remote_count &&
	    (uintptr_t)next[-1].iov_base + next[-1].iov_len == remote.address)
		next[-1].iov_len += remote.length;
	else
		chain->remote[chain->remote_count++] =
			(struct iovec){ anyv_pointer(remote.address), remote.length };
	if (chain->listed_remote.count == chain->requests && local.count == 1 &&
	    remote.length <= LONGEST_LISTED && anyv_may_offer_short(chain->peer, &remote)) {
		chain->listed_local.at[chain->listed_local.count++] = local.at[0];
		chain->listed_remote.at[chain->listed_remote.count++] = remote;
	}
	chain->length += remote.length;
	chain->requests++;
	return true;
}

/* Returns how many bytes are known to be in place. */
static size_t call_kernel(const struct chain *chain)
{
	const struct anyv_peer *peer = chain->peer;
	long copied;

	if (!anyv_peer_may_be_called(peer))
		return 0;
	VALGRIND_DISABLE_ERROR_REPORTING;
	copied = syscall(chain->writes ? SYS_process_vm_writev : SYS_process_vm_readv,
			 (long)peer->thread, peer->lane->iovecs, (unsigned long)chain->local_count,
			 chain->remote, (unsigned long)chain->remote_count, 0UL);
	VALGRIND_ENABLE_ERROR_REPORTING;
	if (copied < 0 || ((size_t)copied < chain->length &&
			   anyv_lane_was_emptied(peer->lane, chain->local_count)))
		return 0;
	return (size_t)copied;
}

/* The same. A chain that is parked with the target is collected one request at a time. */
static size_t offer_or_call(const struct chain *chain, const struct anyv_shared_qp *target)
{
	enum anyv_outcome outcome = ANYV_USE_PACKETS;

	if (chain->listed_remote.count == chain->requests)
		outcome = anyv_offer_chain(chain->peer, target, chain->writes, &chain->listed_local,
					   &chain->listed_remote);
	if (outcome == ANYV_USE_PACKETS)
		return call_kernel(chain);
	return outcome == ANYV_DONE ? chain->length : 0;
}

ANYV_OUT_OF_LINE unsigned anyv_chain_execute(struct anyv_qp *qp, struct anyv_peer *peer,
					     struct anyv_shared_qp *target, uint32_t epoch)
{
	unsigned opcode = request_at(qp, 0)->opcode, done = 0;
	uint32_t packets = 0;
	struct chain chain;

	chain.writes = opcode == IBV_WR_RDMA_WRITE;
	/* Fault rules must see each request, and an overdue write must not be made again. */
	if (!(chain.writes ? ANYV_PIECES_LAND_IN_ORDER : opcode == IBV_WR_RDMA_READ) ||
	    request_at(qp, 1)->opcode != opcode || !peer->thread || !peer->can_copy ||
	    target->mtu != anyv_qp_mtu(qp) || anyv_is_tapped(~0U) ||
	    peer->offers.overdue_qpn == target->qpn)
		return 0;
	chain.qp = qp;
	chain.peer = peer;
	chain.access = (struct anyv_access){ peer->arena, target->pd, target->qpn,
					     ANYV_KEY_VALID | ANYV_KEY_DIRECT |
						     anyv_send_kinds[opcode].remote_access };
	chain.length = chain.requests = chain.local_count = chain.remote_count = 0;
	chain.listed_local.count = chain.listed_remote.count = 0;
	while (chain.requests < qp->sq.tail - qp->sq.done &&
	       request_at(qp, chain.requests)->opcode == opcode &&
	       add(&chain, request_at(qp, chain.requests)))
		continue;
	if (chain.requests < 2)
		return 0;
	anyv_store(&peer->lane->copying_for, anyv_copy_tag(peer->mark, target->qpn));
	for (size_t left = offer_or_call(&chain, target);
	     done < chain.requests && request_at(qp, done)->length <= left; done++) {
		left -= request_at(qp, done)->length;
		packets += anyv_packet_count(request_at(qp, done)->length, qp->attr.path_mtu);
	}
	return done && anyv_target_advance(target, epoch, qp, packets) ? done : 0;
}
