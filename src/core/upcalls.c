#include "device/upcalls.h"

#include "cm/news.h"
#include "core/restrack.h"
#include "link/acks.h"
#include "link/carrier.h"
#include "link/ethernet.h"
#include "link/host.h"
#include "link/port.h"
#include "link/progress.h"
#include "link/roce/wire.h"
#include "link/shm/mapping.h"
#include "link/shm/poll.h"
#include "link/shm/quiesce.h"
#include "link/xrc/delegation.h"
#include "link/xrc/handles.h"

const struct anyv_upcalls anyv_up = {
	.join = anyv_link_join,
	.attach = anyv_endpoint_attach,
	.detach = anyv_endpoint_detach,
	.resolve = anyv_path_resolve,
	.port_changed = anyv_port_changed,
	.modified = anyv_endpoint_modified,
	.join_group = anyv_wire_join_group,
	.leave_group = anyv_wire_leave_group,
	.listen_for_frames = anyv_ethernet_listen,
	.quiesce = anyv_quiesce,
	.stalled_may_touch = anyv_stalled_may_touch,
	.drain = anyv_link_drain,
	.recall_mappings = anyv_mappings_recall,
	.recall_requests = anyv_delegation_recall,
	.share_event = anyv_handles_share_event,
	.close_remote = anyv_handle_close,
	.direct = anyv_direct_run,
	.collect = anyv_queue_look,
	.abandon = anyv_queue_abandon,
	.hasten = anyv_queue_hasten,
	.kick = anyv_link_kick,
	.poll = anyv_rings_poll,
	.expect_sleep = anyv_progress_expect_sleep,
	.await_peer = anyv_endpoint_await_peer,

	.prefers_direct = anyv_carrier_prefers_direct,
	.send = anyv_carrier_send,
	.flush = anyv_wire_flush,
	.acknowledged = anyv_carrier_acknowledged,
	.stop_awaiting = anyv_carrier_stop_awaiting,
	.reply_soon = anyv_acks_reply_soon,
	.run_soon = anyv_acks_run_soon,
	.is_lossy = anyv_carrier_is_lossy,
	.in_transit = anyv_carrier_in_transit,
	.may_lack_core = anyv_host_may_lack_core,
	.catch_up = anyv_carrier_catch_up,
	.blame = anyv_carrier_blame,

	.mad_received = anyv_cm_mad_received,
	.member_died = anyv_cm_member_died,
	.rejection = anyv_cm_rejection,
	.devices_dying = anyv_cm_devices_dying,
	.restrack = anyv_restrack_write,
};
