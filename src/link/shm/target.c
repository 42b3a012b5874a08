#include "link/shm/target.h"

#include "link/shm/control.h"

#include <sys/syscall.h>

static void ask_for_recovery(struct anyv_peer *peer)
{
	anyv_control_send(peer, (struct anyv_control){ .type = ANYV_RECOVER }, -1);
}

/* The socket and the channel's descriptor are under the lock of the main lane. */
static struct anyv_peer *borrow_main(struct anyv_peer *peer)
{
	if (!peer->main)
		return peer;
	anyv_lock(&peer->main->lock);
	return peer->main;
}

static void return_main(const struct anyv_peer *peer)
{
	if (peer->main)
		anyv_unlock(&peer->main->lock);
}

ANYV_COLD void anyv_target_unclaim(struct anyv_peer *peer, struct anyv_shared_rq *rq, uint64_t head)
{
	if (anyv_rq_unclaim(rq, &(struct anyv_claim){ .head = head }))
		return;
	ask_for_recovery(borrow_main(peer));
	return_main(peer);
}

static void notify(struct anyv_peer *peer, struct anyv_shared_cq *cq, uint32_t arming,
		   bool solicited)
{
	uint32_t taken = ANYV_NOTIFYING + anyv_member_slot(anyv_member_self());

	if (anyv_load(&cq->moderated)) {
		anyv_outbox_ring(peer);
		return;
	}
	while (!atomic_compare_exchange_weak(&cq->arming, &arming, taken))
		if (!anyv_arming_covers(arming, solicited))
			return;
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

ANYV_OUT_OF_LINE void anyv_target_announce(struct anyv_peer *peer, struct anyv_shared_cq *cq,
					   bool solicited)
{
	uint32_t arming;

	/* Pairs with the fence in anyv_cq_arm(): the program sees the slot, or we see it armed. */
	anyv_full_fence();
	arming = anyv_load(&cq->arming);
	if (!anyv_arming_covers(arming, solicited))
		return;
	notify(borrow_main(peer), cq, arming, solicited);
	return_main(peer);
}
