/* Conversions between the kernel's structures and the library's. */
#include "abi/verbs/exports.h"

/* The fields that both path records hold under one name and type. */
#define COPY_PATH_FIELDS(to, from) \
	do { \
		memcpy(&(to)->dgid, &(from)->dgid, sizeof((to)->dgid)); \
		memcpy(&(to)->sgid, &(from)->sgid, sizeof((to)->sgid)); \
		(to)->dlid = (from)->dlid; \
		(to)->slid = (from)->slid; \
		(to)->flow_label = (from)->flow_label; \
		(to)->pkey = (from)->pkey; \
		(to)->hop_limit = (from)->hop_limit; \
		(to)->traffic_class = (from)->traffic_class; \
		(to)->numb_path = (from)->numb_path; \
		(to)->sl = (from)->sl; \
		(to)->mtu_selector = (from)->mtu_selector; \
		(to)->rate_selector = (from)->rate_selector; \
		(to)->rate = (from)->rate; \
		(to)->packet_life_time_selector = (from)->packet_life_time_selector; \
		(to)->packet_life_time = (from)->packet_life_time; \
		(to)->preference = (from)->preference; \
	} while (0)

void ibv_copy_path_rec_from_kern(struct ibv_sa_path_rec *to, struct ib_user_path_rec *from)
{
	COPY_PATH_FIELDS(to, from);
	to->raw_traffic = (int)from->raw_traffic;
	to->reversible = (int)from->reversible;
	to->mtu = (uint8_t)from->mtu;
}

void ibv_copy_path_rec_to_kern(struct ib_user_path_rec *to, struct ibv_sa_path_rec *from)
{
	COPY_PATH_FIELDS(to, from);
	to->raw_traffic = (uint32_t)from->raw_traffic;
	to->reversible = (uint32_t)from->reversible;
	to->mtu = from->mtu;
}

void ibv_copy_ah_attr_from_kern(struct ibv_ah_attr *to, struct ib_uverbs_ah_attr *from)
{
	to->is_global = from->is_global;
	to->port_num = from->port_num;
	to->dlid = from->dlid;
	to->src_path_bits = from->src_path_bits;
	to->sl = from->sl;
	to->static_rate = from->static_rate;
	to->grh.sgid_index = from->grh.sgid_index;
	to->grh.traffic_class = from->grh.traffic_class;
	to->grh.flow_label = from->grh.flow_label;
	to->grh.hop_limit = from->grh.hop_limit;
	memcpy(&to->grh.dgid, from->grh.dgid, sizeof(to->grh.dgid));
}

/* qp_state stays as it is: callers set it to ask the kernel for that state's attributes. */
void ibv_copy_qp_attr_from_kern(struct ibv_qp_attr *to, struct ib_uverbs_qp_attr *from)
{
	to->cur_qp_state = from->cur_qp_state;
	to->sq_draining = from->sq_draining;
	to->en_sqd_async_notify = from->en_sqd_async_notify;
	to->qp_access_flags = from->qp_access_flags;
	to->qkey = from->qkey;
	to->cap = (struct ibv_qp_cap){ from->max_send_wr, from->max_recv_wr, from->max_send_sge,
				       from->max_recv_sge, from->max_inline_data };

	to->dest_qp_num = from->dest_qp_num;
	to->sq_psn = from->sq_psn;
	to->rq_psn = from->rq_psn;
	to->max_rd_atomic = from->max_rd_atomic;
	to->max_dest_rd_atomic = from->max_dest_rd_atomic;
	to->retry_cnt = from->retry_cnt;
	to->rnr_retry = from->rnr_retry;
	to->min_rnr_timer = from->min_rnr_timer;

	to->path_mtu = from->path_mtu;
	to->path_mig_state = from->path_mig_state;
	to->port_num = from->port_num;
	to->alt_port_num = from->alt_port_num;
	to->pkey_index = from->pkey_index;
	to->alt_pkey_index = from->alt_pkey_index;
	to->timeout = from->timeout;
	to->alt_timeout = from->alt_timeout;
	ibv_copy_ah_attr_from_kern(&to->ah_attr, &from->ah_attr);
	ibv_copy_ah_attr_from_kern(&to->alt_ah_attr, &from->alt_ah_attr);
}
