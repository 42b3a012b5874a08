/* A link and a fabric with no local peers. Each function of device/link.h must be here: one
 * that is missing pulls in the real link, and the linker reports multiple definitions. */
#include "device/link.h"

#include "world.h"

#include <stdlib.h>

static bool joined;

anyv_member anyv_member_self(void)
{
	return joined;
}

int anyv_link_start(void)
{
	joined = true;
	return 0;
}

static void reply(struct anyv_timer *timer)
{
	if (!anyv_responder_reply(ANYV_CONTAINER(timer, struct endpoint, reply)->transport.qp))
		anyv_timer_start(timer, anyv_now() + ANYV_US);
}

int anyv_link_attach(struct anyv_qp *qp)
{
	struct endpoint *endpoint = calloc(1, sizeof(*endpoint));

	if (!endpoint)
		return -ENOMEM;
	endpoint->reply.fire = reply;
	anyv_transport_open(&endpoint->transport, qp);
	return 0;
}

void anyv_link_detach(struct anyv_qp *qp)
{
	anyv_timer_cancel(&endpoint_of(qp)->reply);
	anyv_transport_close(qp->transport);
	free(endpoint_of(qp));
}

void anyv_link_modified(struct anyv_qp *qp, enum ibv_qp_state before, int mask)
{
	anyv_transport_modified(qp, before, mask);
}

void anyv_link_kick(struct anyv_qp *qp)
{
	anyv_requester_run(qp);
}

int anyv_link_check_route(const struct anyv_qp *qp, const struct anyv_path *path, uint32_t qpn)
{
	return 0;
}

bool anyv_link_execute(struct anyv_qp *qp, const struct anyv_send *send)
{
	return false;
}

bool anyv_link_follow_plan(struct anyv_qp *qp, const struct anyv_send *send)
{
	return false;
}

bool anyv_link_has_stalled_peer(void)
{
	return false;
}

bool anyv_link_stalled_only_on(uint32_t qpn)
{
	return false;
}

uint32_t anyv_link_hand_over(struct anyv_cq *cq, struct ibv_wc *wc, uint32_t most, bool *wants_poll)
{
	*wants_poll = true;
	return 0;
}

bool anyv_link_poll(const struct anyv_cq *cq)
{
	return false;
}

int anyv_link_join_group(const union ibv_gid *group)
{
	return -EOPNOTSUPP;
}

void anyv_link_leave_group(const union ibv_gid *group)
{
}

void anyv_link_await_peer(struct anyv_qp *qp)
{
}

void anyv_link_fence(void)
{
}

void anyv_link_drain(void)
{
}

void anyv_link_region_gone(uint32_t slot, uint32_t serial)
{
}

void anyv_link_recall(struct anyv_qp *qp)
{
}

void anyv_link_share_event(const struct anyv_qp *qp, enum ibv_event_type event)
{
}

void anyv_link_close_remote(const struct anyv_qp *handle)
{
}

void anyv_link_expect_sleep(void)
{
}

/* Only completion channels and multicast groups use these. */

int anyv_fabric_fd(void)
{
	return -1;
}

void anyv_member_file(anyv_member member, const char *suffix, char name[ANYV_MEMBER_FILE_SIZE])
{
	name[0] = '\0';
}

anyv_member anyv_member_at(unsigned slot)
{
	return slot == 1;
}
