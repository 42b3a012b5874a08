/* rdma-core's provider interface. libmlx5 and libefa import it and bind at once, and programs link
 * them whatever the device is. They call into it only for a device of their own, which they never
 * find here. Callers pass arguments that these functions do not declare and never read.
 * ibv_query_gid_type, which programs do call, is in port.c. */
#include <errno.h>
#include <stdbool.h>
#include <stddef.h>

#define REFUSE(type, name, result) \
	type name(void); \
	type name(void) \
	{ \
		errno = EOPNOTSUPP; \
		return result; \
	}
#define COMMAND(name) REFUSE(int, name, EOPNOTSUPP)
#define IGNORE(name) \
	void name(void); \
	void name(void) \
	{ \
	}

bool verbs_allow_disassociate_destroy;

// clang-format off
IGNORE(__verbs_log)
IGNORE(ibv_dmabuf_heap_destroy)
IGNORE(ibv_dmabuf_heap_free)
IGNORE(verbs_init_cq)
IGNORE(verbs_register_driver_25)
IGNORE(verbs_register_driver_33)
IGNORE(verbs_register_driver_34)
IGNORE(verbs_register_driver_57)
IGNORE(verbs_register_driver_59)
IGNORE(verbs_register_driver_64)
IGNORE(verbs_register_driver_65)
IGNORE(verbs_set_ops)
IGNORE(verbs_uninit_context)

REFUSE(unsigned, __ioctl_final_num_attrs, 0)
REFUSE(void *, _verbs_init_and_alloc_context, NULL)
REFUSE(void *, ibv_dmabuf_heap_alloc, NULL)
REFUSE(void *, ibv_dmabuf_heap_cc_shared_init, NULL)
REFUSE(int, ibv_read_ibdev_sysfs_file, -1)
REFUSE(void *, verbs_open_device, NULL)

COMMAND(execute_ioctl)
COMMAND(ibv_cmd_advise_mr)
COMMAND(ibv_cmd_alloc_dm)
COMMAND(ibv_cmd_alloc_dmah)
COMMAND(ibv_cmd_alloc_mw)
COMMAND(ibv_cmd_alloc_pd)
COMMAND(ibv_cmd_attach_mcast)
COMMAND(ibv_cmd_close_xrcd)
COMMAND(ibv_cmd_create_ah)
COMMAND(ibv_cmd_create_comp_cntr)
COMMAND(ibv_cmd_create_counters)
COMMAND(ibv_cmd_create_cq)
COMMAND(ibv_cmd_create_cq_ex)
COMMAND(ibv_cmd_create_cq_ex2)
COMMAND(ibv_cmd_create_flow)
COMMAND(ibv_cmd_create_flow_action_esp)
COMMAND(ibv_cmd_create_qp)
COMMAND(ibv_cmd_create_qp_ex)
COMMAND(ibv_cmd_create_qp_ex2)
COMMAND(ibv_cmd_create_rwq_ind_table)
COMMAND(ibv_cmd_create_srq)
COMMAND(ibv_cmd_create_srq_ex)
COMMAND(ibv_cmd_create_wq)
COMMAND(ibv_cmd_dealloc_mw)
COMMAND(ibv_cmd_dealloc_pd)
COMMAND(ibv_cmd_dereg_mr)
COMMAND(ibv_cmd_destroy_ah)
COMMAND(ibv_cmd_destroy_comp_cntr)
COMMAND(ibv_cmd_destroy_counters)
COMMAND(ibv_cmd_destroy_cq)
COMMAND(ibv_cmd_destroy_flow)
COMMAND(ibv_cmd_destroy_flow_action)
COMMAND(ibv_cmd_destroy_qp)
COMMAND(ibv_cmd_destroy_rwq_ind_table)
COMMAND(ibv_cmd_destroy_srq)
COMMAND(ibv_cmd_destroy_wq)
COMMAND(ibv_cmd_detach_mcast)
COMMAND(ibv_cmd_export_dmabuf_fd)
COMMAND(ibv_cmd_free_dm)
COMMAND(ibv_cmd_free_dmah)
COMMAND(ibv_cmd_get_context)
COMMAND(ibv_cmd_inc_comp_cntr)
COMMAND(ibv_cmd_inc_err_comp_cntr)
COMMAND(ibv_cmd_modify_cq)
COMMAND(ibv_cmd_modify_flow_action_esp)
COMMAND(ibv_cmd_modify_qp)
COMMAND(ibv_cmd_modify_qp_ex)
COMMAND(ibv_cmd_modify_srq)
COMMAND(ibv_cmd_modify_wq)
COMMAND(ibv_cmd_open_qp)
COMMAND(ibv_cmd_open_xrcd)
COMMAND(ibv_cmd_poll_cq)
COMMAND(ibv_cmd_post_recv)
COMMAND(ibv_cmd_post_send)
COMMAND(ibv_cmd_post_srq_recv)
COMMAND(ibv_cmd_qp_attach_comp_cntr)
COMMAND(ibv_cmd_query_comp_cntr_caps)
COMMAND(ibv_cmd_query_context)
COMMAND(ibv_cmd_query_device)
COMMAND(ibv_cmd_query_device_any)
COMMAND(ibv_cmd_query_device_ex)
COMMAND(ibv_cmd_query_mr)
COMMAND(ibv_cmd_query_port)
COMMAND(ibv_cmd_query_port_speed)
COMMAND(ibv_cmd_query_qp)
COMMAND(ibv_cmd_query_srq)
COMMAND(ibv_cmd_read_comp_cntr)
COMMAND(ibv_cmd_read_counters)
COMMAND(ibv_cmd_read_err_comp_cntr)
COMMAND(ibv_cmd_reg_dm_mr)
COMMAND(ibv_cmd_reg_dmabuf_mr)
COMMAND(ibv_cmd_reg_mr)
COMMAND(ibv_cmd_reg_mr_ex)
COMMAND(ibv_cmd_req_notify_cq)
COMMAND(ibv_cmd_rereg_mr)
COMMAND(ibv_cmd_resize_cq)
COMMAND(ibv_cmd_set_comp_cntr)
COMMAND(ibv_cmd_set_err_comp_cntr)
// clang-format on
