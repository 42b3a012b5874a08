/* Verbs that need a kernel driver: objects imported through a uverbs descriptor, dma-bufs, PCIe
 * hints, Ethernet framing and hardware counters. Every one fails whatever its arguments, so they
 * are left undeclared, and this file stays clear of verbs.h. */
#include "observe/log.h"

#include <errno.h>
#include <stddef.h>
#include <string.h>

#define UNSUPPORTED(type, verb, result) \
	type verb(void); \
	type verb(void) \
	{ \
		errno = -anyv_refuse(EOPNOTSUPP, #verb " is not supported"); \
		return result; \
	}

// clang-format off
UNSUPPORTED(void *, ibv_import_device, NULL)
UNSUPPORTED(void *, ibv_import_pd, NULL)
UNSUPPORTED(void *, ibv_import_mr, NULL)
UNSUPPORTED(void *, ibv_import_dm, NULL)
UNSUPPORTED(void, ibv_unimport_pd, )
UNSUPPORTED(void, ibv_unimport_mr, )
UNSUPPORTED(void, ibv_unimport_dm, )

UNSUPPORTED(void *, ibv_reg_dmabuf_mr, NULL)
UNSUPPORTED(int, ibv_dm_export_dmabuf_fd, -1)
UNSUPPORTED(void *, ibv_alloc_dmah, NULL)
UNSUPPORTED(int, ibv_dealloc_dmah, EOPNOTSUPP)

UNSUPPORTED(int, ibv_resolve_eth_l2_from_gid, -EOPNOTSUPP)

UNSUPPORTED(void *, ibv_create_comp_cntr, NULL)
UNSUPPORTED(int, ibv_destroy_comp_cntr, EOPNOTSUPP)
UNSUPPORTED(int, ibv_set_comp_cntr, EOPNOTSUPP)
UNSUPPORTED(int, ibv_set_err_comp_cntr, EOPNOTSUPP)
UNSUPPORTED(int, ibv_inc_comp_cntr, EOPNOTSUPP)
UNSUPPORTED(int, ibv_inc_err_comp_cntr, EOPNOTSUPP)
UNSUPPORTED(int, ibv_read_comp_cntr, EOPNOTSUPP)
UNSUPPORTED(int, ibv_read_err_comp_cntr, EOPNOTSUPP)
UNSUPPORTED(int, ibv_qp_attach_comp_cntr, EOPNOTSUPP)
// clang-format on

/* Callers may read the zeroed capabilities without looking at the result. */
int _ibv_query_comp_cntr_caps(void *context, void *caps, size_t caps_size);
int _ibv_query_comp_cntr_caps(void *context, void *caps, size_t caps_size)
{
	(void)context;
	memset(caps, 0, caps_size);
	return EOPNOTSUPP;
}
