#include "link/shm/target.h"

#include "link/shm/control.h"

#include <sys/syscall.h>

static void ask_for_recovery(struct anyv_peer *peer)
{
	anyv_control_send(peer, (struct anyv_control){ .type = ANYV_RECOVER }, -1);
}

ANYV_COLD void anyv_target_unclaim(struct anyv_peer *peer, struct anyv_shared_rq *rq, uint64_t head)
{
	if (!anyv_rq_unclaim(rq, &(struct anyv_claim){ .head = head }))
		ask_for_recovery(peer);
}

ANYV_OUT_OF_LINE void anyv_target_announce(struct anyv_peer *peer, struct anyv_shared_cq *cq,
					   bool solicited)
{
	uint32_t arming, taken = ANYV_NOTIFYING + anyv_member_slot(anyv_member_self());

	/* Pairs with the fence in anyv_cq_arm(): the program sees the slot, or we see it armed. */
	anyv_full_fence();
	arming = anyv_load(&cq->arming);
	if (anyv_arming_covers(arming, solicited) && anyv_load(&cq->moderated)) {
		anyv_outbox_ring(peer);
		return;
	}
	do {
		if (!anyv_arming_covers(arming, solicited))
			return;
	} while (!atomic_compare_exchange_weak(&cq->arming, &arming, taken));
	if (peer->channel != cq->channel || peer->channel_fd < 0) {
		if (peer->channel_fd >= 0)
			syscall(SYS_close, peer->channel_fd);
		peer->channel = cq->channel;
		peer->channel_fd = anyv_channel_open(anyv_load(&peer->ready), cq->channel);
	}
	if (peer->channel_fd < 0) {
		ask_for_recovery(peer);
		return;
	}
	anyv_channel_signal(peer->channel_fd, cq->token);
	atomic_compare_exchange_strong(&cq->arming, &taken, ANYV_UNARMED);
}
