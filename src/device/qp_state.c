/* What happens when a QP changes state. */
#include "device/health.h"
#include "device/matching.h"
#include "device/pause.h"
#include "device/qp_rules.h"
#include "device/traffic.h"

/* A frame is one packet, so the transport is given 16 KiB. */
#define FRAME_MTU ((enum ibv_mtu)7)

/* How often the library thread looks whether peers have left a QP that has failed. */
#define SETTLING_INTERVAL (100 * ANYV_US)

/* False if it had failed already. */
static bool become_failed(struct anyv_qp *qp)
{
	if (qp->sq.queued)
		anyv_up.abandon(qp);
	if (anyv_qp_state(qp) == IBV_QPS_ERR)
		return false;
	anyv_store(&qp->state, IBV_QPS_ERR);
	anyv_store(&qp->shared->open, 0);
	return true;
}

void anyv_qp_enter_error(struct anyv_qp *qp)
{
	if (become_failed(qp))
		anyv_timer_start(&qp->settle_timer, anyv_now());
}

void anyv_qp_open_to_peers(struct anyv_qp *qp)
{
	if (!anyv_qp_receives(qp) || !qp->intake.rq || qp->domain || qp->matching)
		return;
	qp->was_open = true;
	anyv_release(&qp->shared->open, qp->revision);
}

void anyv_qp_fail(struct anyv_qp *qp)
{
	anyv_lock(&qp->lock);
	anyv_qp_enter_error(qp);
	anyv_sq_flush(qp);
	anyv_unlock(&qp->lock);
}

static void close_to_peers(struct anyv_qp *qp)
{
	qp->revision = 0;
	anyv_store(&qp->shared->open, 0);
}

/* Peers have left. What they have completed is delivered; whatever comes after is void. */
static void end_connection(struct anyv_qp *qp)
{
	if (!qp->is_shadow)
		anyv_up.drain();
	if (qp->domain)
		anyv_up.recall_requests(qp);
	if (qp->matching)
		anyv_matching_abandon(qp);
	anyv_traffic_note_arrivals(qp);
	if (qp->epoch)
		qp->attr.rq_psn = (uint32_t)anyv_load(&qp->shared->expected);
	qp->epoch = 0;
	qp->grace = 0;
	anyv_store(&qp->shared->expected, 0);
	anyv_timer_cancel(&qp->settle_timer);
}

static void shut_out_peers(struct anyv_qp *qp)
{
	close_to_peers(qp);
	if (qp->was_open)
		anyv_await_peers();
	end_connection(qp);
}

static void finish_failing(struct anyv_qp *qp)
{
	/* It gives up its part of a congestion window. */
	anyv_lock(&qp->lock);
	anyv_up.kick(qp);
	anyv_unlock(&qp->lock);
	if (qp->settled)
		return;
	anyv_receives_flush(qp);
	if (qp->verbs.srq || qp->domain)
		anyv_qp_raise(qp, IBV_EVENT_QP_LAST_WQE_REACHED);
}

void anyv_qp_settle(struct anyv_qp *qp)
{
	shut_out_peers(qp);
	finish_failing(qp);
}

void anyv_qp_settle_when_quiet(struct anyv_timer *timer)
{
	struct anyv_qp *qp = ANYV_CONTAINER(timer, struct anyv_qp, settle_timer);

	close_to_peers(qp);
	if (qp->was_open && !anyv_up.quiesce(&qp->grace)) {
		anyv_timer_start(timer, anyv_now() + SETTLING_INTERVAL);
		return;
	}
	end_connection(qp);
	finish_failing(qp);
}

/* Programs post a last unsignalled WRITE and then close the QP. By any other way it has gone. */
static void send_queued(struct anyv_qp *qp)
{
	anyv_lock(&qp->lock);
	if (qp->sq.queued)
		anyv_up.hasten(qp);
	anyv_unlock(&qp->lock);
}

/* With no timer, which would wake the library thread for nothing. */
static void fail_now(struct anyv_qp *qp)
{
	send_queued(qp);
	anyv_lock(&qp->lock);
	become_failed(qp);
	anyv_sq_flush(qp);
	anyv_unlock(&qp->lock);
	anyv_qp_settle(qp);
}

void anyv_qp_reset(struct anyv_qp *qp)
{
	enum ibv_qp_state before;

	/* A peer's queued requests meet the QP as it was. */
	if (qp->was_open)
		anyv_up.drain();
	send_queued(qp);
	shut_out_peers(qp);
	anyv_lock(&qp->lock);
	if (qp->sq.queued)
		anyv_up.abandon(qp);
	before = anyv_qp_state(qp);
	anyv_store(&qp->state, IBV_QPS_RESET);
	anyv_store(&qp->shared->parting, 0);
	anyv_timer_cancel(&qp->settle_timer);
	anyv_receives_discard(qp);
	if (qp->send_cq)
		anyv_cq_purge(qp->send_cq, qp->verbs.qp_num);
	if (qp->verbs.recv_cq && qp->intake.cq != qp->send_cq)
		anyv_cq_purge(qp->intake.cq, qp->verbs.qp_num);
	qp->sq.done = qp->sq.started = qp->sq.tail;
	anyv_release(&qp->sq.retired, qp->sq.tail);
	qp->attr = (struct ibv_qp_attr){ .cap = qp->attr.cap };
	anyv_up.modified(qp, before, IBV_QP_STATE);
	anyv_traffic_end(qp);
	anyv_unlock(&qp->lock);
}

void anyv_qp_set_port(struct anyv_qp *qp, uint8_t port_num)
{
	qp->port = &qp->object.device->ports[port_num - 1];
	anyv_store(&qp->shared->port, (uint8_t)qp->port->identity.index);
	anyv_store(&qp->shared->lid, qp->port->identity.lid);
}

void anyv_qp_publish(struct anyv_qp *qp)
{
	struct anyv_shared_qp *shared = qp->shared;
	uint32_t reads = qp->attr.max_dest_rd_atomic;

	anyv_store(&shared->epoch, qp->epoch);
	anyv_store(&shared->dest_qpn, qp->attr.dest_qp_num);
	anyv_store(&shared->gids, anyv_path_digest(&qp->path.dgid, &qp->path.sgid));
	anyv_store(&shared->dlid, qp->path.dlid);
	anyv_store(&shared->mtu, anyv_mtu_bytes(qp->attr.path_mtu));
	anyv_store(&shared->access, qp->attr.qp_access_flags);
	anyv_store(&shared->qkey, qp->attr.qkey);
	anyv_store(&shared->pkey, qp->pkey);
	/* Adapters round it up too. */
	anyv_store(&shared->max_reads, reads ? (uint16_t)anyv_power_of_two_above(reads) : 0);
}

static uint32_t next_revision(void)
{
	uint32_t *last = &anyv_devices()->last_revision;

	return *last = *last % (ANYV_NO_REVISION - 1) + 1;
}

static void apply(struct anyv_qp *qp, const struct ibv_qp_attr *attr, int mask,
		  const struct anyv_path *path)
{
	enum ibv_qp_state before = anyv_qp_state(qp),
			  to = mask & IBV_QP_STATE ? attr->qp_state : before;

	close_to_peers(qp);
	qp->revision = next_revision();
	if (to != before)
		qp->attr.en_sqd_async_notify = 0;
	anyv_qp_copy_attributes(&qp->attr, attr, mask);
	qp->attr.rq_psn &= ANYV_QPN_MASK;
	qp->attr.sq_psn &= ANYV_QPN_MASK;
	qp->attr.dest_qp_num &= ANYV_QPN_MASK;
	if (mask & IBV_QP_AV) {
		qp->path = *path;
		qp->attr.port_num = attr->ah_attr.port_num;
	}
	if (mask & (IBV_QP_PORT | IBV_QP_AV))
		anyv_qp_set_port(qp, qp->attr.port_num);
	if ((mask & IBV_QP_AV) && path->global)
		qp->attr.ah_attr.grh.hop_limit = path->hop_limit;
	if (qp->verbs.qp_type == IBV_QPT_UD)
		qp->attr.path_mtu = qp->port->identity.active_mtu;
	if (anyv_qp_is_raw(qp))
		qp->attr.path_mtu = FRAME_MTU;
	qp->pkey = qp->port->identity.pkeys[qp->attr.pkey_index];
	if (before == IBV_QPS_INIT && to == IBV_QPS_RTR) {
		qp->epoch = qp->revision;
		anyv_store(&qp->shared->expected, anyv_psn_word(qp->epoch, qp->attr.rq_psn));
	}
	if (before == IBV_QPS_RTS)
		qp->sq.drain_to = qp->sq.started + qp->sq.queued;
	anyv_qp_publish(qp);
	anyv_store(&qp->state, to);
	anyv_up.modified(qp, before, mask);
	/* A connected QP in RTR must see its first message, to raise COMM_EST. */
	if (to > IBV_QPS_RTR || qp->verbs.qp_type == IBV_QPT_UD)
		anyv_qp_open_to_peers(qp);
}

/* This may wait, so the modification must be checked again afterwards. */
static int find_path(struct anyv_qp *qp, const struct ibv_qp_attr *attr, int mask,
		     struct anyv_path *path)
{
	int error;

	anyv_lock(&qp->lock);
	error = anyv_qp_check_modification(qp, attr, mask, path);
	anyv_unlock(&qp->lock);
	return error ? error : anyv_up.resolve("modify_qp", path);
}

int anyv_qp_modify(struct anyv_qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	enum ibv_qp_state to = mask & IBV_QP_STATE ? attr->qp_state : IBV_QPS_UNKNOWN;
	struct anyv_path path;
	int error;

	if (anyv_is_inherited(&qp->object))
		return anyv_refuse_inherited("QP");
	if (to != IBV_QPS_RESET && to != IBV_QPS_ERR &&
	    (error = anyv_device_check_alive(qp->object.device)))
		return error;
	qp = qp->original ? qp->original : qp;
	if ((mask & IBV_QP_AV) && (error = find_path(qp, attr, mask, &path)))
		return error;
	/* What has already arrived meets the QP as it was. */
	anyv_up.drain();
	anyv_lock(&qp->lock);
	error = anyv_qp_check_modification(qp, attr, mask, &(struct anyv_path){ 0 });
	if (!error && to == IBV_QPS_RTR)
		error = anyv_traffic_begin(qp, &path, attr->dest_qp_num);
	if (!error && to != IBV_QPS_RESET && to != IBV_QPS_ERR)
		apply(qp, attr, mask, &path);
	anyv_unlock(&qp->lock);
	if (error)
		return error;
	if (to == IBV_QPS_RESET) {
		anyv_qp_reset(qp);
	} else if (to == IBV_QPS_ERR) {
		fail_now(qp);
	} else if ((mask & IBV_QP_ACCESS_FLAGS) && qp->was_open) {
		anyv_await_peers();
	}
	return 0;
}

int anyv_qp_query(struct anyv_qp *handle, struct ibv_qp_attr *attr, struct ibv_qp_init_attr *init)
{
	struct anyv_qp *qp = handle->original ? handle->original : handle;

	if (anyv_is_inherited(&qp->object))
		return anyv_refuse_inherited("QP");
	anyv_up.drain();
	anyv_lock(&qp->lock);
	*attr = qp->attr;
	if (anyv_qp_is_raw(qp))
		attr->path_mtu = qp->port->identity.active_mtu;
	attr->qp_state = attr->cur_qp_state = handle->verbs.state = anyv_qp_state(qp);
	attr->sq_draining = anyv_qp_is_draining(qp);
	anyv_unlock(&qp->lock);
	*init = (struct ibv_qp_init_attr){ .qp_context = handle->verbs.qp_context,
					   .send_cq = qp->verbs.send_cq,
					   .recv_cq = qp->verbs.recv_cq,
					   .srq = qp->verbs.srq,
					   .cap = attr->cap,
					   .qp_type = qp->verbs.qp_type,
					   .sq_sig_all = qp->sq.forced_flags != 0 };
	return 0;
}
