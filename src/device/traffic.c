#include "device/traffic.h"

#include "observe/stage.h"

#include <errno.h>
#include <unistd.h>

/* Ports may have an address in common, that of --net. */
static unsigned far_end_of(const struct anyv_qp *qp, const struct anyv_path *path, uint32_t qpn)
{
	anyv_member member = anyv_member_at(anyv_qpn_slot(qpn));
	uint32_t ports;

	if (anyv_qp_is_unconnected(qp))
		return anyv_qp_is_raw(qp) ? ANYV_END_FRAMES : ANYV_END_DATAGRAMS;
	if (path->slid)
		return (path->dlid - 1U) % ANYV_PORT_INDEXES;
	ports = member ? anyv_member_ports_with(member, &path->dgid) : 0;
	if (!ports && anyv_settings()->net[0])
		return ANYV_END_WIRE;
	return !ports || (ports & anyv_qp_port_bit(qp)) ? qp->port->identity.index
							: (unsigned)__builtin_ctz(ports);
}

static struct anyv_traffic totals_of(const struct anyv_counts *counts)
{
	struct anyv_traffic totals = { {
		[ANYV_COUNT_RNRS] = counts->incidents[ANYV_INCIDENT_RNR_NAK],
		[ANYV_COUNT_RETRANSMITS] = counts->incidents[ANYV_INCIDENT_RETRANSMIT],
		[ANYV_COUNT_ERRORS] = counts->incidents[ANYV_INCIDENT_SEND_ERROR] +
				      counts->incidents[ANYV_INCIDENT_RECEIVE_ERROR],
		[ANYV_COUNT_RECEIVES] = counts->receives,
		[ANYV_COUNT_RECEIVE_BYTES] = counts->receive_bytes,
	} };

	for (unsigned kind = 0; kind < ANYV_REQUEST_KINDS; kind++) {
		totals.of[ANYV_COUNT_SENDS] += counts->posted[kind].count;
		totals.of[ANYV_COUNT_SEND_BYTES] += counts->posted[kind].bytes;
	}
	return totals;
}

int anyv_traffic_begin(struct anyv_qp *qp, const struct anyv_path *path, uint32_t dest_qpn)
{
	struct anyv_traffic found;

	/* A shadow has no device, and its requests are counted where they come from. */
	qp->counts = qp->is_shadow ? anyv_counts_take(0, 0)
				   : anyv_counts_take(qp->port->identity.index,
						      far_end_of(qp, path, dest_qpn));
	if (!qp->counts)
		return -errno;
	found = totals_of(qp->counts);
	for (unsigned i = 0; i < ANYV_COUNTS; i++)
		qp->traffic.of[i] -= found.of[i];
	anyv_stage_reach(ANYV_STAGE_CONNECTED);
	return 0;
}

struct anyv_traffic anyv_traffic_of(const struct anyv_qp *qp)
{
	struct anyv_traffic traffic =
		qp->counts ? totals_of(qp->counts) : (struct anyv_traffic){ 0 };

	anyv_traffic_add(&traffic, &qp->traffic);
	return traffic;
}

void anyv_traffic_end(struct anyv_qp *qp)
{
	if (!qp->counts)
		return;
	qp->traffic = anyv_traffic_of(qp);
	anyv_counts_give_back(qp->counts);
	qp->counts = NULL;
	qp->sq.one_packet_below = 0;
}

/* A connection's first message comes here too, whatever its length. */
ANYV_OUT_OF_LINE void anyv_traffic_count_packets(struct anyv_qp *qp, struct anyv_requests *kind,
						 uint64_t length)
{
	uint32_t mtu = anyv_mtu_bytes(qp->attr.path_mtu);

	if (length)
		kind->more_packets += (length - 1) >> __builtin_ctz(mtu);
	if (!qp->sq.one_packet_below && kind != &qp->counts->posted[ANYV_REQUEST_LOCAL]) {
		qp->sq.one_packet_below = mtu + 1;
		anyv_stage_reach(ANYV_STAGE_MESSAGE);
	}
}

/* A local peer's WRITE or READ leaves no other trace here than the PSN. */
void anyv_traffic_note_arrivals(const struct anyv_qp *qp)
{
	if (qp->epoch &&
	    (qp->traffic.of[ANYV_COUNT_RECEIVES] + qp->counts->receives ||
	     (((uint32_t)anyv_load(&qp->shared->expected) ^ qp->attr.rq_psn) & ANYV_QPN_MASK)))
		anyv_stage_reach(ANYV_STAGE_MESSAGE);
}

__attribute__((destructor)) static void note_last_arrivals(void)
{
	if (!anyv_stage_is_awaited() || getpid() != anyv_process.base->pid ||
	    !anyv_loop_lock_anywhere())
		return;
	for_each_own_qp (qp)
		anyv_traffic_note_arrivals(qp);
	anyv_loop_unlock();
}
