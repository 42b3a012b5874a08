#include "observe/status.h"

#include "base/util.h"

const char *anyv_status_name(enum ibv_wc_status status)
{
#define NAME(name) [name] = #name
	static const char *const names[] = {
		NAME(IBV_WC_LOC_LEN_ERR),    NAME(IBV_WC_LOC_QP_OP_ERR),
		NAME(IBV_WC_LOC_PROT_ERR),   NAME(IBV_WC_WR_FLUSH_ERR),
		NAME(IBV_WC_MW_BIND_ERR),    NAME(IBV_WC_BAD_RESP_ERR),
		NAME(IBV_WC_LOC_ACCESS_ERR), NAME(IBV_WC_REM_INV_REQ_ERR),
		NAME(IBV_WC_REM_ACCESS_ERR), NAME(IBV_WC_REM_OP_ERR),
		NAME(IBV_WC_RETRY_EXC_ERR),  NAME(IBV_WC_RNR_RETRY_EXC_ERR),
		NAME(IBV_WC_FATAL_ERR),	     NAME(IBV_WC_RESP_TIMEOUT_ERR),
		NAME(IBV_WC_GENERAL_ERR),
	};
#undef NAME
	return status < ANYV_COUNT(names) ? names[status] : NULL;
}
