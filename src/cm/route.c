#include "cm/route.h"

#include "cm/address.h"
#include "cm/channel.h"
#include "cm/connection.h"
#include "observe/log.h"

#include <errno.h>
#include <string.h>

/* Linux's value for RoCE: QPs time out after half a second. */
#define PACKET_LIFE 16
#define SELECTOR_EXACTLY 2
#define PKEY_BITS 0x7fff
#define PRIMARY_PATH (IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL)

int anyv_pkey_index(const struct anyv_identity *identity, uint16_t pkey)
{
	int limited = -1;

	for (unsigned i = 0; i < identity->pkey_count && (pkey & PKEY_BITS); i++) {
		if (identity->pkeys[i] == (pkey | (PKEY_BITS + 1)))
			return (int)i;
		if (identity->pkeys[i] == (pkey & PKEY_BITS))
			limited = (int)i;
	}
	return limited;
}

void anyv_route_set_source(struct anyv_id *id, const struct anyv_phys_port *phys_port,
			   const union ibv_gid *address, sa_family_t family)
{
	struct rdma_addr *shown = &id->endpoint.rdma.route.addr;
	const struct anyv_identity *identity;

	anyv_address_write(address, id->port.number, family, address, &shown->src_storage);
	if (!phys_port)
		return;
	id->phys_port = phys_port;
	identity = anyv_id_identity(id);
	id->endpoint.device = (int)anyv_port_device(identity->index);
	id->route.path.sgid = anyv_address_gid(identity, address);
	id->route.pkey = identity->pkeys[0];
	id->endpoint.rdma.port_num = anyv_port_num(identity->index);
	shown->addr.ibaddr.sgid = id->route.path.sgid;
	shown->addr.ibaddr.pkey = htobe16(id->route.pkey);
}

void anyv_route_aim(struct anyv_id *id, const union ibv_gid *dgid, uint16_t dlid)
{
	const struct anyv_identity *identity = anyv_id_identity(id);
	struct anyv_id_route *route = &id->route;

	route->path.dgid = *dgid;
	route->path.slid = identity->lid;
	route->path.dlid = dlid;
	route->path.global = !identity->lid;
	route->path.hop_limit = identity->lid ? 0 : ANYV_CM_HOP_LIMIT;
	route->mtu = (uint8_t)identity->active_mtu;
	route->packet_life = PACKET_LIFE;
	id->endpoint.rdma.route.addr.addr.ibaddr.dgid = *dgid;
}

void anyv_route_follow_answer(struct anyv_id *id, const struct anyv_path *path, uint8_t mtu)
{
	if (mtu && mtu < id->route.mtu)
		id->path_record.mtu = id->route.mtu = mtu;
	if (anyv_gid_equal(&id->route.path.dgid, &path->sgid))
		return;
	id->connection->path.dgid = id->route.path.dgid = path->sgid;
	id->connection->path.dlid = id->route.path.dlid = path->slid;
}

void anyv_route_publish(struct anyv_id *id)
{
	struct rdma_route *shown = &id->endpoint.rdma.route;
	const struct anyv_id_route *route = &id->route;

	id->path_record = (struct ibv_sa_path_rec){
		.dgid = route->path.dgid,
		.sgid = route->path.sgid,
		.dlid = htobe16(route->path.dlid),
		.slid = htobe16(route->path.slid),
		.flow_label = htobe32(route->path.flow_label),
		.hop_limit = route->path.hop_limit,
		.traffic_class = route->path.traffic_class,
		.reversible = 1,
		.numb_path = 1,
		.pkey = htobe16(route->pkey),
		.sl = route->path.sl,
		.mtu_selector = SELECTOR_EXACTLY,
		.mtu = route->mtu,
		.rate_selector = SELECTOR_EXACTLY,
		.rate = route->rate,
		.packet_life_time_selector = SELECTOR_EXACTLY,
		.packet_life_time = route->packet_life,
		.preference = PRIMARY_PATH, /* as librdmacm has it */
	};
	shown->path_rec = &id->path_record;
	shown->num_paths = 1;
	shown->addr.addr.ibaddr.dgid = route->path.dgid;
	shown->addr.addr.ibaddr.pkey = id->path_record.pkey;
}

void anyv_route_ah_attr(const struct anyv_id *id, struct ibv_ah_attr *attr)
{
	const struct anyv_path *path = &id->route.path;

	memset(attr, 0, sizeof(*attr));
	attr->grh.dgid = path->dgid;
	attr->grh.flow_label = path->flow_label;
	attr->grh.sgid_index = (uint8_t)anyv_gid_index(anyv_id_identity(id), &path->sgid);
	attr->grh.hop_limit = path->hop_limit;
	attr->grh.traffic_class = path->traffic_class;
	attr->dlid = path->dlid;
	attr->sl = path->sl;
	attr->static_rate = id->route.rate;
	attr->is_global = path->global;
	attr->port_num = anyv_port_num(anyv_id_identity(id)->index);
}

static int finish_route(struct anyv_id *id)
{
	anyv_route_publish(id);
	id->state = ANYV_ID_ROUTE_RESOLVED;
	return anyv_event_channel_report(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
}

static int resolve_route(struct anyv_id *id)
{
	struct anyv_id_route *route = &id->route;

	if (id->state != ANYV_ID_ADDRESS_RESOLVED)
		return anyv_id_wrong_state(id, "rdma_resolve_route");
	route->path.traffic_class = id->options.tos;
	if (id->options.ack_timeout)
		route->packet_life = id->options.ack_timeout - 1;
	if (route->path.global) {
		union ibv_gid destination;
		uint16_t port = 0;

		/* Linux's label, from which both ends derive their UDP source port. */
		(void)anyv_address_read(&id->endpoint.rdma.route.addr.dst_addr, &destination,
					&port);
		route->path.flow_label = (id->port.number * 31U + port) & 0xfffff;
	}
	return finish_route(id);
}

int anyv_cm_resolve_route(struct rdma_cm_id *rdma)
{
	int error = anyv_id_enter(rdma);

	return anyv_id_leave(error ? error : resolve_route(anyv_id_of(rdma)));
}

static int use_record(struct anyv_id *id, const struct ibv_path_record *record)
{
	const struct anyv_identity *identity = anyv_id_identity(id);
	uint32_t flow_and_hops = be32toh(record->flowlabel_hoplimit);
	struct anyv_id_route *route = &id->route;
	uint8_t mtu = record->mtu & 0x3f;

	if (!anyv_gid_equal(&record->sgid, &route->path.sgid) ||
	    !anyv_gid_equal(&record->dgid, &route->path.dgid))
		return anyv_fail(
			EINVAL,
			"RDMA_OPTION_IB_PATH: sgid and dgid must be those of the resolved addresses");
	if (mtu < IBV_MTU_256 || mtu > identity->active_mtu)
		return anyv_fail(EINVAL, "RDMA_OPTION_IB_PATH: mtu is %u; the port allows %u..%u",
				 mtu, IBV_MTU_256, identity->active_mtu);
	if (anyv_pkey_index(identity, be16toh(record->pkey)) < 0)
		return anyv_fail(EINVAL, "RDMA_OPTION_IB_PATH: pkey %#x is not in the port's table",
				 be16toh(record->pkey));
	route->pkey = be16toh(record->pkey);
	route->mtu = mtu;
	route->rate = record->rate & 0x3f;
	route->packet_life = ANYV_MIN(record->packetlifetime & 0x3f, 30);
	route->path.flow_label = (flow_and_hops >> 8) & 0xfffff;
	route->path.traffic_class = record->tclass;
	route->path.sl = be16toh(record->qosclass_sl) & 0xf;
	if (identity->lid)
		route->path.dlid = be16toh(record->dlid);
	if (identity->lid || (uint8_t)flow_and_hops)
		route->path.hop_limit = (uint8_t)flow_and_hops;
	route->path.global = !identity->lid || route->path.hop_limit > 1;
	return finish_route(id);
}

int anyv_route_set_path(struct anyv_id *id, const void *value, size_t size)
{
	const struct ibv_path_data *paths = value;

	if (id->state != ANYV_ID_ADDRESS_RESOLVED)
		return anyv_id_wrong_state(id, "RDMA_OPTION_IB_PATH");
	for (size_t i = 0; size % sizeof(*paths) == 0 && i < size / sizeof(*paths); i++)
		if (paths[i].flags == PRIMARY_PATH)
			return use_record(id, &paths[i].path);
	return anyv_fail(
		EINVAL,
		"RDMA_OPTION_IB_PATH: optval must be whole ibv_path_data records, one with flags %#x (GMP, primary, bidirectional)",
		PRIMARY_PATH);
}
