#include "observe/trace_words.h"

#include <rdma/rdma_cma.h>

#define W(name) \
	{ \
		IBV_ACCESS_##name, #name \
	}
const struct anyv_word anyv_access_words[] = {
	W(LOCAL_WRITE), W(REMOTE_WRITE), W(REMOTE_READ), W(REMOTE_ATOMIC),    W(MW_BIND),
	W(ZERO_BASED),	W(ON_DEMAND),	 W(HUGETLB),	 W(RELAXED_ORDERING), { 0 }
};
#undef W

#define W(name) \
	{ \
		IBV_QP_##name, #name \
	}
const struct anyv_word anyv_qp_mask_words[] = { W(STATE),
						W(CUR_STATE),
						W(EN_SQD_ASYNC_NOTIFY),
						W(ACCESS_FLAGS),
						W(PKEY_INDEX),
						W(PORT),
						W(QKEY),
						W(AV),
						W(PATH_MTU),
						W(TIMEOUT),
						W(RETRY_CNT),
						W(RNR_RETRY),
						W(RQ_PSN),
						W(MAX_QP_RD_ATOMIC),
						W(ALT_PATH),
						W(MIN_RNR_TIMER),
						W(SQ_PSN),
						W(MAX_DEST_RD_ATOMIC),
						W(PATH_MIG_STATE),
						W(CAP),
						W(DEST_QPN),
						W(RATE_LIMIT),
						{ 0 } };
#undef W

#define W(name) \
	{ \
		IBV_QPS_##name, #name \
	}
const struct anyv_word anyv_qp_state_words[] = { W(RESET), W(INIT), W(RTR), W(RTS),
						 W(SQD),   W(SQE),  W(ERR), { 0 } };
#undef W

#define W(name) \
	{ \
		IBV_QPT_##name, #name \
	}
const struct anyv_word anyv_qp_type_words[] = { W(RC),	     W(UC),	  W(UD),     W(RAW_PACKET),
						W(XRC_SEND), W(XRC_RECV), W(DRIVER), { 0 } };
#undef W

#define W(name) \
	{ \
		IBV_MTU_##name, #name \
	}
const struct anyv_word anyv_mtu_words[] = { W(256), W(512), W(1024), W(2048), W(4096), { 0 } };
#undef W

#define W(name) \
	{ \
		IBV_WR_##name, #name \
	}
const struct anyv_word anyv_opcode_words[] = { W(RDMA_WRITE),
					       W(RDMA_WRITE_WITH_IMM),
					       W(SEND),
					       W(SEND_WITH_IMM),
					       W(RDMA_READ),
					       W(ATOMIC_CMP_AND_SWP),
					       W(ATOMIC_FETCH_AND_ADD),
					       W(LOCAL_INV),
					       W(BIND_MW),
					       W(SEND_WITH_INV),
					       W(TSO),
					       W(ATOMIC_WRITE),
					       { 0 } };
#undef W

#define W(name) \
	{ \
		IBV_SEND_##name, #name \
	}
const struct anyv_word anyv_send_flag_words[] = { W(FENCE),  W(SIGNALED), W(SOLICITED),
						  W(INLINE), W(IP_CSUM),  { 0 } };
#undef W

#define W(name) \
	{ \
		IBV_WC_##name, #name \
	}
const struct anyv_word anyv_status_words[] = {
	W(SUCCESS),	      W(LOC_LEN_ERR),	 W(LOC_QP_OP_ERR),	W(LOC_PROT_ERR),
	W(WR_FLUSH_ERR),      W(MW_BIND_ERR),	 W(BAD_RESP_ERR),	W(LOC_ACCESS_ERR),
	W(REM_INV_REQ_ERR),   W(REM_ACCESS_ERR), W(REM_OP_ERR),		W(RETRY_EXC_ERR),
	W(RNR_RETRY_EXC_ERR), W(REM_ABORT_ERR),	 W(FATAL_ERR),		W(RESP_TIMEOUT_ERR),
	W(GENERAL_ERR),	      W(TM_ERR),	 W(TM_RNDV_INCOMPLETE), { 0 }
};
#undef W

#define W(name) \
	{ \
		IBV_WC_##name, #name \
	}
const struct anyv_word anyv_completion_words[] = {
	W(SEND),    W(RDMA_WRITE), W(RDMA_READ),    W(COMP_SWAP), W(FETCH_ADD),
	W(BIND_MW), W(LOCAL_INV),  W(ATOMIC_WRITE), W(RECV),	  W(RECV_RDMA_WITH_IMM),
	W(TM_ADD),  W(TM_DEL),	   W(TM_SYNC),	    W(TM_RECV),	  W(TM_NO_TAG),
	{ 0 }
};
#undef W

#define W(name) \
	{ \
		IBV_WC_##name, #name \
	}
const struct anyv_word anyv_wc_flag_words[] = { W(GRH),		  W(WITH_IMM),	  W(IP_CSUM_OK),
						W(WITH_INV),	  W(TM_SYNC_REQ), W(TM_MATCH),
						W(TM_DATA_VALID), { 0 } };
#undef W

#define W(name) \
	{ \
		IBV_EVENT_##name, #name \
	}
const struct anyv_word anyv_event_words[] = { W(CQ_ERR),
					      W(QP_FATAL),
					      W(QP_REQ_ERR),
					      W(QP_ACCESS_ERR),
					      W(COMM_EST),
					      W(SQ_DRAINED),
					      W(PATH_MIG),
					      W(PATH_MIG_ERR),
					      W(DEVICE_FATAL),
					      W(PORT_ACTIVE),
					      W(PORT_ERR),
					      W(LID_CHANGE),
					      W(PKEY_CHANGE),
					      W(SM_CHANGE),
					      W(SRQ_ERR),
					      W(SRQ_LIMIT_REACHED),
					      W(QP_LAST_WQE_REACHED),
					      W(CLIENT_REREGISTER),
					      W(GID_CHANGE),
					      { 0 } };
#undef W

#define W(name) \
	{ \
		IBV_PORT_##name, #name \
	}
const struct anyv_word anyv_port_state_words[] = { W(DOWN), W(INIT), W(ARMED), W(ACTIVE), { 0 } };
#undef W

#define W(name) \
	{ \
		IBV_LINK_LAYER_##name, #name \
	}
const struct anyv_word anyv_link_layer_words[] = { W(INFINIBAND), W(ETHERNET), { 0 } };
#undef W

#define W(name) \
	{ \
		RDMA_CM_EVENT_##name, #name \
	}
const struct anyv_word anyv_cm_event_words[] = { W(ADDR_RESOLVED),
						 W(ADDR_ERROR),
						 W(ROUTE_RESOLVED),
						 W(ROUTE_ERROR),
						 W(CONNECT_REQUEST),
						 W(CONNECT_RESPONSE),
						 W(CONNECT_ERROR),
						 W(UNREACHABLE),
						 W(REJECTED),
						 W(ESTABLISHED),
						 W(DISCONNECTED),
						 W(DEVICE_REMOVAL),
						 W(MULTICAST_JOIN),
						 W(MULTICAST_ERROR),
						 W(ADDR_CHANGE),
						 W(TIMEWAIT_EXIT),
						 { 0 } };
#undef W

#define W(name) \
	{ \
		RDMA_PS_##name, #name \
	}
const struct anyv_word anyv_port_space_words[] = { W(IPOIB), W(TCP), W(UDP), W(IB), { 0 } };
#undef W
