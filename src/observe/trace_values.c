/* The structures and constants of verbs, as the trace prints them. */
#include "observe/trace.h"
#include "observe/trace_words.h"

#include <arpa/inet.h>
#include <inttypes.h>

#define MOST_LISTED 32 /* of a chain of requests, or a scatter list */

enum format { DECIMAL, SIGNED, HEX, WORD, FLAGS, GID, STRUCTURE };

struct field {
	const char *name;
	size_t offset, size;
	enum format format;
	const void *detail; /* its words, or its fields */
	int mask;	    /* printed if the call's mask has this; without one, if it is not 0 */
};

/* Each table defines T as its type. */
#define F(member, ...) \
	{ \
		.name = #member, .offset = offsetof(T, member), \
		.size = sizeof(__typeof__(((T *)0)->member)), .format = __VA_ARGS__ \
	}
#define ATTR(member, bit, ...) F(member, __VA_ARGS__, .mask = IBV_QP_##bit)

// clang-format off
#define T struct ibv_qp_cap
static const struct field cap[] = { F(max_send_wr, DECIMAL), F(max_recv_wr, DECIMAL),
	F(max_send_sge, DECIMAL), F(max_recv_sge, DECIMAL), F(max_inline_data, DECIMAL), { 0 } };
#undef T
#define T struct ibv_qp_init_attr
static const struct field qp_init[] = { F(qp_type, WORD, anyv_qp_type_words), F(send_cq, HEX),
	F(recv_cq, HEX), F(srq, HEX), F(cap, STRUCTURE, cap), F(sq_sig_all, DECIMAL), { 0 } };
#undef T
#define T struct ibv_qp_init_attr_ex
static const struct field qp_init_ex[] = { F(qp_type, WORD, anyv_qp_type_words), F(send_cq, HEX),
	F(recv_cq, HEX), F(srq, HEX), F(cap, STRUCTURE, cap), F(sq_sig_all, DECIMAL),
	F(comp_mask, HEX), F(pd, HEX), { 0 } };
#undef T
#define T struct ibv_global_route
static const struct field route[] = { F(dgid, GID), F(sgid_index, DECIMAL), F(hop_limit, DECIMAL),
	F(traffic_class, DECIMAL), F(flow_label, HEX), { 0 } };
#undef T
#define T struct ibv_ah_attr
static const struct field ah[] = { F(port_num, DECIMAL), F(dlid, DECIMAL), F(sl, DECIMAL),
	F(is_global, DECIMAL), F(grh, STRUCTURE, route), { 0 } };
#undef T
#define T struct ibv_qp_attr
static const struct field qp_attr[] = { ATTR(qp_state, STATE, WORD, anyv_qp_state_words),
	ATTR(cur_qp_state, CUR_STATE, WORD, anyv_qp_state_words),
	ATTR(qp_access_flags, ACCESS_FLAGS, FLAGS, anyv_access_words),
	ATTR(pkey_index, PKEY_INDEX, DECIMAL), ATTR(port_num, PORT, DECIMAL), ATTR(qkey, QKEY, HEX),
	ATTR(path_mtu, PATH_MTU, WORD, anyv_mtu_words), ATTR(dest_qp_num, DEST_QPN, HEX),
	ATTR(rq_psn, RQ_PSN, HEX), ATTR(sq_psn, SQ_PSN, HEX), ATTR(ah_attr, AV, STRUCTURE, ah),
	ATTR(timeout, TIMEOUT, DECIMAL), ATTR(retry_cnt, RETRY_CNT, DECIMAL),
	ATTR(rnr_retry, RNR_RETRY, DECIMAL), ATTR(min_rnr_timer, MIN_RNR_TIMER, DECIMAL),
	ATTR(max_rd_atomic, MAX_QP_RD_ATOMIC, DECIMAL),
	ATTR(max_dest_rd_atomic, MAX_DEST_RD_ATOMIC, DECIMAL), ATTR(cap, CAP, STRUCTURE, cap), { 0 } };
#undef T
#define T struct ibv_cq_init_attr_ex
static const struct field cq_init[] = { F(cqe, DECIMAL), F(channel, HEX), F(comp_vector, DECIMAL),
	F(wc_flags, HEX), F(comp_mask, HEX), { 0 } };
#undef T
#define T struct ibv_srq_attr
static const struct field srq_attr[] = { F(max_wr, DECIMAL), F(max_sge, DECIMAL),
	F(srq_limit, DECIMAL), { 0 } };
#undef T
#define T struct ibv_srq_init_attr
static const struct field srq_init[] = { F(attr, STRUCTURE, srq_attr), { 0 } };
#undef T
#define T struct ibv_srq_init_attr_ex
static const struct field srq_init_ex[] = { F(attr, STRUCTURE, srq_attr), F(comp_mask, HEX),
	F(srq_type, DECIMAL), F(pd, HEX), { 0 } };
#undef T
#define T struct ibv_port_attr
static const struct field port[] = { F(state, WORD, anyv_port_state_words),
	F(active_mtu, WORD, anyv_mtu_words), F(lid, DECIMAL),
	F(link_layer, WORD, anyv_link_layer_words), { 0 } };
#undef T
#define T struct ibv_alloc_dm_attr
static const struct field dm_attr[] = { F(length, DECIMAL), F(log_align_req, DECIMAL), { 0 } };
#undef T
#define T struct ibv_mw_bind_info
static const struct field bind_info[] = { F(mr, HEX), F(addr, HEX), F(length, DECIMAL),
	F(mw_access_flags, FLAGS, anyv_access_words), { 0 } };
#undef T
#define T struct ibv_mw_bind
static const struct field mw_bind[] = { F(wr_id, HEX), F(send_flags, FLAGS, anyv_send_flag_words),
	F(bind_info, STRUCTURE, bind_info), { 0 } };
#undef T
#define T struct ibv_wc
static const struct field wc[] = { F(wr_id, HEX), F(status, WORD, anyv_status_words),
	F(opcode, WORD, anyv_completion_words), F(byte_len, DECIMAL), F(qp_num, HEX), F(src_qp, HEX),
	F(wc_flags, FLAGS, anyv_wc_flag_words), F(imm_data, HEX), { 0 } };
static const struct field failed_wc[] = { F(wr_id, HEX), F(status, WORD, anyv_status_words),
	F(vendor_err, HEX), F(qp_num, HEX), { 0 } };
#undef T
#define T struct ibv_async_event
static const struct field event[] = { F(event_type, WORD, anyv_event_words), { 0 } };
#undef T
#define T struct rdma_conn_param
static const struct field conn_param[] = { F(private_data_len, DECIMAL),
	F(responder_resources, DECIMAL), F(initiator_depth, DECIMAL), F(retry_count, DECIMAL),
	F(rnr_retry_count, DECIMAL), F(srq, DECIMAL), F(qp_num, HEX), { 0 } };
#undef T
#define T struct rdma_cm_event
static const struct field cm_event[] = { F(event, WORD, anyv_cm_event_words), F(status, SIGNED),
	F(id, HEX), F(listen_id, HEX), { 0 } };
#undef T
#define T struct ibv_qp
static const struct field qp[] = { F(qp_num, HEX), { 0 } };
#undef T
#define T struct ibv_mr
static const struct field mr[] = { F(lkey, HEX), F(rkey, HEX), { 0 } };
#undef T

static const struct field *const tables[] = {
	[ANYV_TYPE_QP] = qp, [ANYV_TYPE_QP_EX] = qp, [ANYV_TYPE_MR] = mr,
	[ANYV_TYPE_CQ_INIT] = cq_init, [ANYV_TYPE_QP_INIT] = qp_init,
	[ANYV_TYPE_QP_INIT_EX] = qp_init_ex, [ANYV_TYPE_QP_ATTR] = qp_attr,
	[ANYV_TYPE_SRQ_INIT] = srq_init, [ANYV_TYPE_SRQ_INIT_EX] = srq_init_ex,
	[ANYV_TYPE_SRQ_ATTR] = srq_attr, [ANYV_TYPE_AH_ATTR] = ah, [ANYV_TYPE_PORT_ATTR] = port,
	[ANYV_TYPE_DM_ATTR] = dm_attr, [ANYV_TYPE_MW_BIND] = mw_bind, [ANYV_TYPE_WC] = wc,
	[ANYV_TYPE_ASYNC_EVENT] = event, [ANYV_TYPE_CONN_PARAM] = conn_param,
	[ANYV_TYPE_CM_EVENT] = cm_event,
};

static const struct field parameters[] = {
	{ "access", .format = FLAGS, anyv_access_words },
	{ "attr_mask", .format = FLAGS, anyv_qp_mask_words },
	{ "ps", .format = WORD, anyv_port_space_words },
	{ "flags", .format = HEX }, { "iova", .format = HEX }, { "srq_attr_mask", .format = HEX },
	{ "fields", .format = HEX }, { 0 }
};
// clang-format on

static void print_number(FILE *out, enum format format, const struct anyv_word *words,
			 uint64_t value)
{
	for (; words && words->name; words++) {
		if (format == WORD ? words->value != value : !(value & words->value))
			continue;
		fputs(words->name, out);
		value &= ~words->value;
		if (!value)
			return;
		fputc('|', out);
	}
	if (format == SIGNED)
		fprintf(out, "%d", (int)value);
	else
		fprintf(out, format == HEX || format == FLAGS ? "%#" PRIx64 : "%" PRId64, value);
}

void anyv_trace_number(FILE *out, const char *name, uint64_t value)
{
	const struct field *parameter = parameters;

	while (parameter->name && strcmp(parameter->name, name) != 0)
		parameter++;
	print_number(out, parameter->format, parameter->detail, value);
}

static void print_ip(FILE *out, int family, const void *address)
{
	char text[INET6_ADDRSTRLEN];

	fputs(inet_ntop(family, address, text, sizeof(text)), out);
}

static uint64_t load(const void *place, size_t size)
{
	return size == 1   ? *(const uint8_t *)place
	       : size == 2 ? *(const uint16_t *)place
	       : size == 4 ? *(const uint32_t *)place
			   : *(const uint64_t *)place;
}

static bool is_shown(const struct field *field, const char *place, int mask)
{
	if (field->mask)
		return field->mask & mask;
	for (size_t i = 0; i < field->size; i++)
		if (place[i])
			return true;
	return field->format == WORD;
}

static void print_fields(FILE *out, const struct field *field, const char *structure, int mask)
{
	const char *separator = "";

	fputc('{', out);
	for (; field->name; field++) {
		const char *place = structure + field->offset;

		if (!is_shown(field, place, mask))
			continue;
		fprintf(out, "%s%s=", separator, field->name);
		separator = ", ";
		if (field->format == STRUCTURE)
			print_fields(out, field->detail, place, 0);
		else if (field->format == GID)
			print_ip(out, AF_INET6, place);
		else
			print_number(out, field->format, field->detail, load(place, field->size));
	}
	fputc('}', out);
}

static void print_list(FILE *out, const struct ibv_sge *list, int count)
{
	fputs(", sg_list=[", out);
	for (int i = 0; list && count <= MOST_LISTED && i < count; i++)
		fprintf(out, "%s{addr=%#" PRIx64 ", length=%u, lkey=%#x}", i ? ", " : "",
			list[i].addr, list[i].length, list[i].lkey);
	fputs(count > MOST_LISTED ? "...]}" : "]}", out);
}

static void print_send(FILE *out, const struct ibv_send_wr *wr)
{
	enum ibv_wr_opcode opcode = wr->opcode;
	bool local = opcode == IBV_WR_LOCAL_INV || opcode == IBV_WR_BIND_MW;

	fprintf(out, "{wr_id=%#" PRIx64 ", opcode=", wr->wr_id);
	print_number(out, WORD, anyv_opcode_words, opcode);
	fputs(", send_flags=", out);
	print_number(out, FLAGS, anyv_send_flag_words, wr->send_flags);
	if (opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
		fprintf(out, ", imm_data=%#x", wr->imm_data);
	if (opcode == IBV_WR_SEND_WITH_INV || opcode == IBV_WR_LOCAL_INV)
		fprintf(out, ", invalidate_rkey=%#x", wr->invalidate_rkey);
	if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		fprintf(out, ", remote_addr=%#" PRIx64 ", rkey=%#x, compare_add=%#" PRIx64,
			wr->wr.atomic.remote_addr, wr->wr.atomic.rkey, wr->wr.atomic.compare_add);
	if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP)
		fprintf(out, ", swap=%#" PRIx64, wr->wr.atomic.swap);
	if (opcode <= IBV_WR_RDMA_WRITE_WITH_IMM || opcode == IBV_WR_RDMA_READ ||
	    opcode == IBV_WR_ATOMIC_WRITE)
		fprintf(out, ", remote_addr=%#" PRIx64 ", rkey=%#x", wr->wr.rdma.remote_addr,
			wr->wr.rdma.rkey);
	print_list(out, wr->sg_list, local ? 0 : wr->num_sge);
}

static void print_chain(FILE *out, const struct ibv_send_wr *send,
			const struct ibv_recv_wr *receive)
{
	for (int i = 0; (send || receive) && i < MOST_LISTED; i++) {
		fputs(i ? ", " : "[", out);
		if (send) {
			print_send(out, send);
			send = send->next;
		} else {
			fprintf(out, "{wr_id=%#" PRIx64, receive->wr_id);
			print_list(out, receive->sg_list, receive->num_sge);
			receive = receive->next;
		}
	}
	fputs(send || receive ? ", ...]" : "]", out);
}

static void print_address(FILE *out, const struct sockaddr *address)
{
	const struct sockaddr_in *four = (const void *)address;

	if (address->sa_family == AF_INET) {
		print_ip(out, AF_INET, &four->sin_addr);
	} else if (address->sa_family == AF_INET6) {
		fputc('[', out);
		print_ip(out, AF_INET6,
			 &((const struct sockaddr_in6 *)(const void *)address)->sin6_addr);
		fputc(']', out);
	} else {
		fprintf(out, "{sa_family=%d}", address->sa_family);
		return;
	}
	fprintf(out, ":%u", ntohs(four->sin_port));
}

static void print_text(FILE *out, const unsigned char *text)
{
	fputc('"', out);
	for (; *text; text++)
		fprintf(out, *text < ' ' || *text > '~' || strchr("\"\\", *text) ? "\\x%02x" : "%c",
			*text);
	fputc('"', out);
}

void anyv_trace_pointer(FILE *out, enum anyv_type type, const void *value, int mask)
{
	const struct field *table = type < ANYV_COUNT(tables) ? tables[type] : NULL;

	if (!value) {
		fputs("NULL", out);
		return;
	}
	switch (type) {
	case ANYV_TYPE_TEXT:
		print_text(out, value);
		break;
	case ANYV_TYPE_DEVICE:
		fputs(((const struct ibv_device *)value)->name, out);
		break;
	case ANYV_TYPE_SEND_WR:
		print_chain(out, value, NULL);
		break;
	case ANYV_TYPE_RECV_WR:
		print_chain(out, NULL, value);
		break;
	case ANYV_TYPE_WC:
		print_fields(out, ((const struct ibv_wc *)value)->status ? failed_wc : wc, value,
			     0);
		break;
	case ANYV_TYPE_GID:
	case ANYV_TYPE_GID_OUT:
		print_ip(out, AF_INET6, value);
		break;
	case ANYV_TYPE_ADDRESS:
		print_address(out, value);
		break;
	case ANYV_TYPE_CM_EVENT_OUT:
		print_fields(out, cm_event, *(void *const *)value, 0);
		break;
	case ANYV_TYPE_ID_OUT:
	case ANYV_TYPE_CQ_OUT:
		fprintf(out, "%p", *(void *const *)value);
		break;
	case ANYV_TYPE_INT_OUT:
		fprintf(out, "%d", *(const int *)value);
		break;
	default:
		if (!table || table == qp || table == mr)
			fprintf(out, "%p", value);
		if (table)
			print_fields(out, table, value, mask);
	}
}
