#include "device/qp_rules.h"

#include "device/address.h"
#include "device/allowance.h"

#include <linux/capability.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#define ALTERNATE_PATH (IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE)
#define PLACE (IBV_QP_PKEY_INDEX | IBV_QP_PORT)
#define DESTINATION (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)
#define RESPONDING (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define REQUESTING (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)
#define RUNNING (IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | ALTERNATE_PATH)
#define STANDARD_ATTRIBUTES (2 * IBV_QP_DEST_QPN - 1)
#define CONTROLLED_QKEY 0x80000000U

/* The attributes that mean anything to each type. A transition's masks are cut down to these. */
static const struct {
	const char *name;
	int attributes;
} types[] = {
	[IBV_QPT_RC] = { "RC", ~IBV_QP_QKEY },
	[IBV_QPT_UC] = { "UC", ~(IBV_QP_QKEY | RESPONDING | REQUESTING) },
	[IBV_QPT_UD] = { "UD", PLACE | IBV_QP_QKEY | IBV_QP_SQ_PSN | IBV_QP_CUR_STATE |
				       IBV_QP_EN_SQD_ASYNC_NOTIFY },
	[IBV_QPT_RAW_PACKET] = { "RAW_PACKET", IBV_QP_PORT },
	[IBV_QPT_XRC_SEND] = { "XRC_SEND", ~(IBV_QP_QKEY | RESPONDING) },
	[IBV_QPT_XRC_RECV] = { "XRC_RECV", ~(IBV_QP_QKEY | (REQUESTING & ~IBV_QP_TIMEOUT)) },
};

struct transition {
	bool exists;
	int required, optional;
};

/* Any state may also go to RESET, and any but RESET to ERR, with no attributes. */
static const struct transition transitions[IBV_QPS_ERR + 1][IBV_QPS_ERR + 1] = {
	[IBV_QPS_RESET][IBV_QPS_INIT] = { true, PLACE | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY, 0 },
	[IBV_QPS_INIT][IBV_QPS_INIT] = { true, 0, PLACE | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY },
	[IBV_QPS_INIT][IBV_QPS_RTR] = { true, DESTINATION | RESPONDING,
					IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX |
						IBV_QP_QKEY },
	[IBV_QPS_RTR][IBV_QPS_RTS] = { true, IBV_QP_SQ_PSN | REQUESTING,
				       RUNNING | IBV_QP_MIN_RNR_TIMER | IBV_QP_QKEY },
	[IBV_QPS_RTS][IBV_QPS_RTS] = { true, 0, RUNNING | IBV_QP_MIN_RNR_TIMER | IBV_QP_QKEY },
	[IBV_QPS_RTS][IBV_QPS_SQD] = { true, 0, IBV_QP_EN_SQD_ASYNC_NOTIFY },
	[IBV_QPS_SQD][IBV_QPS_RTS] = { true, 0, RUNNING | IBV_QP_MIN_RNR_TIMER | IBV_QP_QKEY },
	[IBV_QPS_SQD][IBV_QPS_SQD] = { true, 0,
				       PLACE | IBV_QP_AV | REQUESTING | RESPONDING |
					       ALTERNATE_PATH | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY },
	[IBV_QPS_SQE][IBV_QPS_RTS] = { true, 0,
				       IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY },
};

#define FIELD(mask, field, least, most) \
	{ \
		mask, #mask, #field, offsetof(struct ibv_qp_attr, field), \
			sizeof(((struct ibv_qp_attr *)0)->field), least, most \
	}
#define NOT_KEPT(mask) \
	{ \
		mask, #mask, NULL, 0, 0, 0, 0 \
	}

static const struct field {
	int mask;
	const char *mask_name, *name;
	size_t offset, size;
	uint32_t least, most; /* both 0 where any value will do, or another check applies */
} fields[] = {
	FIELD(IBV_QP_CUR_STATE, cur_qp_state, 0, 0),
	FIELD(IBV_QP_EN_SQD_ASYNC_NOTIFY, en_sqd_async_notify, 0, 0),
	FIELD(IBV_QP_ACCESS_FLAGS, qp_access_flags, 0, 0),
	FIELD(IBV_QP_PKEY_INDEX, pkey_index, 0, 0),
	FIELD(IBV_QP_PORT, port_num, 0, 0),
	FIELD(IBV_QP_QKEY, qkey, 0, 0),
	FIELD(IBV_QP_AV, ah_attr, 0, 0),
	FIELD(IBV_QP_PATH_MTU, path_mtu, IBV_MTU_256, IBV_MTU_4096),
	FIELD(IBV_QP_TIMEOUT, timeout, 0, 31),
	FIELD(IBV_QP_RETRY_CNT, retry_cnt, 0, 7),
	FIELD(IBV_QP_RNR_RETRY, rnr_retry, 0, 7),
	FIELD(IBV_QP_RQ_PSN, rq_psn, 0, 0),
	FIELD(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic, 0, ANYV_MAX_RD_ATOMIC),
	FIELD(IBV_QP_MIN_RNR_TIMER, min_rnr_timer, 0, 31),
	FIELD(IBV_QP_SQ_PSN, sq_psn, 0, 0),
	FIELD(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, 0, ANYV_MAX_RD_ATOMIC),
	FIELD(IBV_QP_PATH_MIG_STATE, path_mig_state, 0, 0),
	FIELD(IBV_QP_DEST_QPN, dest_qp_num, 0, 0),
	NOT_KEPT(IBV_QP_ALT_PATH),
	NOT_KEPT(IBV_QP_CAP),
	NOT_KEPT(IBV_QP_RATE_LIMIT),
};

#define for_each_field(field, wanted) \
	for (const struct field *(field) = fields; (field) < fields + ANYV_COUNT(fields); \
	     (field)++) \
		if ((field)->mask & (wanted))

const char *anyv_qp_type_name(enum ibv_qp_type type)
{
	return type < ANYV_COUNT(types) ? types[type].name : NULL;
}

const char *anyv_qp_state_name(enum ibv_qp_state state)
{
	static const char *const names[] = { "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR" };

	return state < ANYV_COUNT(names) ? names[state] : "an unknown state";
}

void anyv_qp_copy_attributes(struct ibv_qp_attr *to, const struct ibv_qp_attr *from, int mask)
{
	for_each_field (field, mask)
		memcpy((char *)to + field->offset, (const char *)from + field->offset, field->size);
}

static const char *name_mask(int mask, char *text, size_t size)
{
	size_t length = 0;

	for_each_field (field, mask) {
		length += (size_t)snprintf(text + length, size - length, "%s%s",
					   length ? " | " : "", field->mask_name);
		mask &= ~field->mask;
	}
	if (mask)
		(void)snprintf(text + length, size - length, "%s%#x", length ? " | " : "", mask);
	return text;
}

static int check_transition(const struct anyv_qp *qp, enum ibv_qp_state to, int mask)
{
	enum ibv_qp_state from = anyv_qp_state(qp);
	int meaningful = types[qp->verbs.qp_type].attributes, required, extra;
	const char *type = types[qp->verbs.qp_type].name;
	bool abandons = to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET);
	char names[ANYV_COUNT(fields) * 32];

	if (to > IBV_QPS_ERR || !(abandons || transitions[from][to].exists))
		return anyv_fail(
			EINVAL,
			"modify_qp: qp_state is %s (%d), and QP %#08x is in %s; a QP goes RESET, INIT, RTR, RTS, and leaves ERR only for RESET",
			anyv_qp_state_name(to), to, qp->verbs.qp_num, anyv_qp_state_name(from));
	required = transitions[from][to].required & meaningful;
	if (required & ~mask)
		return anyv_fail(EINVAL,
				 "modify_qp: attr_mask lacks %s, which a %s QP needs from %s to %s",
				 name_mask(required & ~mask, names, sizeof(names)), type,
				 anyv_qp_state_name(from), anyv_qp_state_name(to));
	if (from == IBV_QPS_SQD && !anyv_qp_is_reliable(qp))
		meaningful &= ~(IBV_QP_PORT | IBV_QP_AV);
	extra = mask &
		~(IBV_QP_STATE |
		  ((transitions[from][to].required | transitions[from][to].optional) & meaningful));
	if (extra)
		return anyv_fail(
			EINVAL,
			"modify_qp: attr_mask has %s, which a %s QP does not take from %s to %s",
			name_mask(extra, names, sizeof(names)), type, anyv_qp_state_name(from),
			anyv_qp_state_name(to));
	return 0;
}

static int check_range(const struct field *field, const struct ibv_qp_attr *attr)
{
	const char *place = (const char *)attr + field->offset;
	uint32_t value = *(const uint8_t *)place;

	if (field->size == sizeof(value))
		memcpy(&value, place, sizeof(value));
	if (!field->most || (value >= field->least && value <= field->most))
		return 0;
	anyv_explain_cause(field, "modify_qp: %s is %u; the device allows %u..%u", field->name,
			   value, field->least, field->most);
	return -EINVAL;
}

/* Gives the port that the QP is to have. As on Linux, a path moves it only in SQD. */
static int choose_port(const struct anyv_qp *qp, const struct ibv_qp_attr *attr, int mask,
		       uint8_t *port_num)
{
	const struct anyv_device *device = qp->object.device;
	int error;

	*port_num = mask & IBV_QP_PORT ? attr->port_num : anyv_port_num(qp->port->identity.index);
	if ((error = anyv_device_check_port(device, "modify_qp: port_num", *port_num)) ||
	    !(mask & IBV_QP_AV) ||
	    (error = anyv_device_check_port(device, "modify_qp: ah_attr.port_num",
					    attr->ah_attr.port_num)))
		return error;
	if (!(mask & IBV_QP_PORT) && anyv_qp_state(qp) == IBV_QPS_SQD)
		*port_num = attr->ah_attr.port_num;
	if (attr->ah_attr.port_num != *port_num)
		return anyv_fail(EINVAL,
				 "modify_qp: ah_attr.port_num is %u; it must be the QP's port, %u",
				 attr->ah_attr.port_num, *port_num);
	return 0;
}

static int check_against_port(const struct anyv_qp *qp, const struct ibv_qp_attr *attr, int mask,
			      uint8_t port_num)
{
	const struct anyv_identity *identity = &qp->object.device->ports[port_num - 1].identity;
	/* An XRC_RECV QP may outlive its context, but not its device. */
	const struct ibv_context *context =
		&(struct ibv_context){ .device = &qp->object.device->verbs };

	if ((mask & IBV_QP_PKEY_INDEX) && attr->pkey_index >= identity->pkey_count)
		return anyv_fail(EINVAL, "modify_qp: pkey_index is %u; the port has P_Keys 0..%u",
				 attr->pkey_index, identity->pkey_count - 1);
	if ((mask & IBV_QP_PATH_MTU) && attr->path_mtu > identity->largest_mtu)
		return anyv_allow(context, ANYV_LIMIT_ACTIVE_MTU, "modify_qp: path_mtu in bytes",
				  anyv_mtu_bytes(attr->path_mtu));
	if ((mask & IBV_QP_PATH_MTU) && attr->path_mtu > identity->active_mtu)
		return anyv_fail(
			EINVAL, "modify_qp: path_mtu is %u bytes; the port's active_mtu is %u",
			anyv_mtu_bytes(attr->path_mtu), anyv_mtu_bytes(identity->active_mtu));
	if ((mask & IBV_QP_MAX_QP_RD_ATOMIC) &&
	    anyv_allow(context, ANYV_LIMIT_INIT_RD_ATOM, "modify_qp: max_rd_atomic",
		       attr->max_rd_atomic))
		return -EINVAL;
	return mask & IBV_QP_MAX_DEST_RD_ATOMIC
		       ? anyv_allow(context, ANYV_LIMIT_RD_ATOM, "modify_qp: max_dest_rd_atomic",
				    attr->max_dest_rd_atomic)
		       : 0;
}

static bool has_raw_network_access(void)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = { 0 };

	return !syscall(SYS_capget, &header, sets) &&
	       (sets[0].effective & CAP_TO_MASK(CAP_NET_RAW));
}

int anyv_allow_raw(const struct ibv_context *context, const char *verb)
{
	const struct anyv_adapter *adapter = anyv_adapter_of(context);

	if (!has_raw_network_access())
		return anyv_fail(
			EPERM,
			"%s: raw Ethernet needs CAP_NET_RAW; without root, start with `unshare --map-root-user`",
			verb);
	if (!(adapter->of[ANYV_LIMIT_FLAGS] & IBV_DEVICE_MANAGED_FLOW_STEERING))
		return anyv_refuse_lacking(ANYV_LIMIT_FLAGS, adapter->qp_type_error, verb,
					   "raw Ethernet");
	if (anyv_settings()->link_layer == ANYV_LINK_IB)
		return anyv_fail(EOPNOTSUPP, "%s: raw Ethernet needs --link-layer roce", verb);
	return 0;
}

/* What Linux refuses before a driver sees the transition. */
static int check_before_driver(const struct anyv_qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	char names[ANYV_COUNT(fields) * 32];

	if (qp->rss)
		return anyv_fail(ENOSYS,
				 "modify_qp: an RSS QP has no state; modify its work queues");
	if (mask & ~STANDARD_ATTRIBUTES)
		return anyv_fail(EOPNOTSUPP,
				 "modify_qp: attr_mask has %s, which the device does not support",
				 name_mask(mask & ~STANDARD_ATTRIBUTES, names, sizeof(names)));
	if ((mask & IBV_QP_QKEY) && (attr->qkey & CONTROLLED_QKEY) && !has_raw_network_access())
		return anyv_fail(
			EPERM, "modify_qp: qkey is %#x; one with its top bit set needs CAP_NET_RAW",
			attr->qkey);
	if (mask & IBV_QP_ALT_PATH)
		return anyv_fail(
			qp->port->identity.lid ? EOPNOTSUPP : EINVAL,
			"modify_qp: attr_mask has IBV_QP_ALT_PATH; neither RoCE nor this device has alternate paths");
	return 0;
}

int anyv_qp_check_modification(const struct anyv_qp *qp, const struct ibv_qp_attr *attr, int mask,
			       struct anyv_path *path)
{
	enum ibv_qp_state state = anyv_qp_state(qp),
			  to = mask & IBV_QP_STATE ? attr->qp_state : state;
	int error = check_before_driver(qp, attr, mask);
	uint8_t port_num;

	if (error)
		return error;
	/* The CM gives the XRC types attributes of both roles, and Linux drops the other's. */
	if (qp->verbs.qp_type >= IBV_QPT_XRC_SEND)
		mask &= types[qp->verbs.qp_type].attributes | IBV_QP_QKEY;
	if ((mask & IBV_QP_PATH_MIG_STATE) && attr->path_mig_state != IBV_MIG_MIGRATED)
		return anyv_fail(
			EOPNOTSUPP,
			"modify_qp: path_mig_state is %d; the device has no alternate paths",
			attr->path_mig_state);
	if ((mask & IBV_QP_CUR_STATE) && attr->cur_qp_state != state)
		return anyv_fail(EINVAL, "modify_qp: cur_qp_state is %s; the QP is in %s",
				 anyv_qp_state_name(attr->cur_qp_state), anyv_qp_state_name(state));
	error = check_transition(qp, to, mask);
	if (!error && to == state && anyv_qp_is_draining(qp))
		error = anyv_fail(
			EINVAL,
			"modify_qp: the QP is in SQD with sq_draining 1; its attributes change only once it has drained");
	for_each_field (field, mask)
		error = error ? error : check_range(field, attr);
	if (!error && !(error = choose_port(qp, attr, mask, &port_num)))
		error = check_against_port(qp, attr, mask, port_num);
	if (!error && (mask & IBV_QP_AV))
		error = anyv_path_from_attr("modify_qp", qp->object.device, &attr->ah_attr, path);
	return error;
}
