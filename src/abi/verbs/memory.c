/* Domains, regions, windows and device memory. */
#include "abi/verbs/batch.h"
#include "abi/verbs/calls.h"
#include "device/unseen.h"
#include "observe/check/misuse.h"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	ANYV_WATCH(ibv_alloc_pd, context);
	struct ibv_pd *pd = NULL;

	return ANYV_AS_POINTER(ANYV_CONTROL(anyv_pd_create(context, &pd)), pd);
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	ANYV_WATCH(ibv_dealloc_pd, pd);
	return anyv_destroy(&anyv_pd_of(pd)->object);
}

static struct ibv_pd *alloc_parent_domain(struct ibv_context *context,
					  struct ibv_parent_domain_init_attr *attr)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_alloc_parent_domain, alloc_parent_domain, context, attr);
	struct ibv_pd *pd = NULL;

	return ANYV_AS_POINTER(ANYV_CONTROL(anyv_parent_domain_create(attr, &pd)), pd);
}

static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_alloc_td, alloc_td, context, attr);
	struct ibv_td *td = NULL;

	return ANYV_AS_POINTER(ANYV_CONTROL(anyv_td_create(context, attr, &td)), td);
}

static int dealloc_td(struct ibv_td *td)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_dealloc_td, dealloc_td, td);
	return anyv_destroy(&((struct anyv_td *)td)->object);
}

static struct ibv_xrcd *open_xrcd(struct ibv_context *context, struct ibv_xrcd_init_attr *attr)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_open_xrcd, open_xrcd, context, attr);
	struct ibv_xrcd *xrcd = NULL;

	return ANYV_AS_POINTER(ANYV_CONTROL(anyv_xrcd_open(context, attr, &xrcd)), xrcd);
}

static int close_xrcd(struct ibv_xrcd *xrcd)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_close_xrcd, close_xrcd, xrcd);
	return anyv_destroy(&anyv_xrcd_of(xrcd)->object);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
				unsigned int access)
{
	/* The header turns ibv_reg_mr into this call, or not, as the compiler pleases. */
	ANYV_WATCH_AS(iova == (uintptr_t)addr ? ANYV_CALL_ibv_reg_mr : ANYV_CALL_ibv_reg_mr_iova,
		      ibv_reg_mr_iova2, pd, addr, length, iova, access);
	struct anyv_registration wanted = { pd, addr, length, iova, access, false };
	struct ibv_mr *mr = NULL;

	anyv_unseen_prepare_to_register();
	return ANYV_AS_POINTER(ANYV_CONTROL(anyv_region_register(&wanted, &mr)), mr);
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
			       int access)
{
	return ibv_reg_mr_iova2(pd, addr, length, iova, (unsigned)access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, (unsigned)access);
}

static struct ibv_mr *alloc_null_mr(struct ibv_pd *pd)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_alloc_null_mr, alloc_null_mr, pd);
	struct ibv_mr *mr = NULL;

	return ANYV_AS_POINTER(ANYV_CONTROL(anyv_region_register_null(pd, &mr)), mr);
}

/* What libibverbs refuses without asking the kernel. */
static int check_change(const struct anyv_region *region, int flags,
			const struct anyv_registration *wanted)
{
	if (anyv_is_inherited(&region->object))
		return anyv_refuse_inherited("region");
	if (anyv_load(&region->entry->access) & ANYV_KEY_NULL)
		return anyv_fail(EINVAL, "rereg_mr: a null region cannot change");
	if ((flags & ~IBV_REREG_MR_FLAGS_SUPPORTED) ||
	    (wanted->access && !(flags & IBV_REREG_MR_CHANGE_ACCESS)))
		return anyv_fail(
			EINVAL,
			"rereg_mr: flags is %#x and access %#x; the flags are %#x, and an access needs CHANGE_ACCESS",
			flags, wanted->access, IBV_REREG_MR_FLAGS_SUPPORTED);
	if ((flags & IBV_REREG_MR_CHANGE_TRANSLATION) && (!wanted->address || !wanted->length))
		return anyv_fail(
			EINVAL,
			"rereg_mr: addr is %p and length %zu; CHANGE_TRANSLATION needs both",
			wanted->address, wanted->length);
	if ((flags & IBV_REREG_MR_CHANGE_PD) && !wanted->pd)
		return anyv_refuse_misuse(ANYV_MISUSE_NULL,
					  "rereg_mr: pd is NULL; CHANGE_PD needs one");
	return 0;
}

int ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *addr, size_t length,
		 int access)
{
	ANYV_WATCH(ibv_rereg_mr, mr, flags, pd, addr, length, access);
	struct anyv_registration wanted = { pd,	  addr, length, (uintptr_t)addr, (unsigned)access,
					    false };

	if (anyv_as_errno(check_change(anyv_region_of(mr), flags, &wanted)))
		return IBV_REREG_MR_ERR_INPUT;
	anyv_unseen_prepare_to_register();
	if (anyv_as_errno(ANYV_CONTROL(anyv_region_change(anyv_region_of(mr), flags, wanted))))
		return IBV_REREG_MR_ERR_CMD;
	return 0;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	ANYV_WATCH(ibv_dereg_mr, mr);
	return anyv_destroy(&anyv_region_of(mr)->object);
}

static int advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags,
		     struct ibv_sge *sg_list, uint32_t num_sge)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_advise_mr, advise_mr, pd, advice, flags, sg_list, num_sge);
	return anyv_as_errno(
		ANYV_CONTROL(anyv_regions_advise(pd, advice, flags, sg_list, num_sge)));
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_alloc_mw, alloc_mw, pd, type);
	struct ibv_mw *mw = NULL;

	return ANYV_AS_POINTER(ANYV_CONTROL(anyv_window_create(pd, type, &mw)), mw);
}

static int dealloc_mw(struct ibv_mw *mw)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_dealloc_mw, dealloc_mw, mw);
	return anyv_destroy(&((struct anyv_window *)mw)->object);
}

static int bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_bind_mw, bind_mw, qp, mw, bind);
	struct ibv_send_wr *bad_wr,
		wr = { .wr_id = bind->wr_id,
		       .opcode = IBV_WR_BIND_MW,
		       .send_flags = bind->send_flags,
		       .bind_mw = { mw, ibv_inc_rkey(mw->rkey), bind->bind_info } };
	int error;

	if (bind->bind_info.mw_access_flags & IBV_ACCESS_ZERO_BASED)
		return anyv_as_errno(anyv_fail(
			EINVAL,
			"bind_mw: mw_access_flags has IBV_ACCESS_ZERO_BASED, which only type 2 allows"));
	error = anyv_late_post(anyv_qp_of(qp), &wr, &bad_wr);
	if (!error)
		mw->rkey = wr.bind_mw.rkey;
	return anyv_as_errno(error);
}

static struct ibv_dm plain_dm; /* the device's own operations */

static int memcpy_to_dm(struct ibv_dm *dm, uint64_t dm_offset, const void *host_addr, size_t length)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_memcpy_to_dm, memcpy_to_dm, dm, dm_offset, host_addr, length);
	return plain_dm.memcpy_to_dm(dm, dm_offset, host_addr, length);
}

static int memcpy_from_dm(void *host_addr, struct ibv_dm *dm, uint64_t dm_offset, size_t length)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_memcpy_from_dm, memcpy_from_dm, host_addr, dm, dm_offset,
		      length);
	return plain_dm.memcpy_from_dm(host_addr, dm, dm_offset, length);
}

static void watch_dm(struct anyv_object *object)
{
	struct ibv_dm *dm = &ANYV_CONTAINER(object, struct anyv_device_memory, object)->verbs;

	if (!plain_dm.memcpy_to_dm)
		plain_dm = *dm;
	ANYV_SWAP(dm->memcpy_to_dm, memcpy_to_dm);
	ANYV_SWAP(dm->memcpy_from_dm, memcpy_from_dm);
}

static int create_dm(struct ibv_context *context, struct ibv_alloc_dm_attr *attr,
		     struct ibv_dm **dm)
{
	int error = anyv_device_memory_create(context, attr, dm);

	if (!error)
		anyv_watch_object(&((struct anyv_device_memory *)*dm)->object, watch_dm);
	return error;
}

static struct ibv_dm *alloc_dm(struct ibv_context *context, struct ibv_alloc_dm_attr *attr)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_alloc_dm, alloc_dm, context, attr);
	struct ibv_dm *dm = NULL;

	return ANYV_AS_POINTER(ANYV_CONTROL(create_dm(context, attr, &dm)), dm);
}

static int free_dm(struct ibv_dm *dm)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_free_dm, free_dm, dm);
	return anyv_destroy(&((struct anyv_device_memory *)dm)->object);
}

static struct ibv_mr *reg_dm_mr(struct ibv_pd *pd, struct ibv_dm *dm, uint64_t offset,
				size_t length, unsigned int access)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_reg_dm_mr, reg_dm_mr, pd, dm, offset, length, access);
	struct anyv_registration wanted = { pd, anyv_pointer(offset), length, 0, access, false };
	struct ibv_mr *mr = NULL;

	return ANYV_AS_POINTER(ANYV_CONTROL(anyv_region_register_device(
				       (struct anyv_device_memory *)dm, wanted, &mr)),
			       mr);
}

void anyv_install_memory_ops(struct verbs_context *verbs)
{
	verbs->alloc_parent_domain = alloc_parent_domain;
	verbs->alloc_td = alloc_td;
	verbs->dealloc_td = dealloc_td;
	verbs->open_xrcd = open_xrcd;
	verbs->close_xrcd = close_xrcd;
	verbs->alloc_null_mr = alloc_null_mr;
	verbs->advise_mr = advise_mr;
	verbs->alloc_dm = alloc_dm;
	verbs->free_dm = free_dm;
	verbs->reg_dm_mr = reg_dm_mr;
	verbs->context.ops.alloc_mw = alloc_mw;
	verbs->context.ops.dealloc_mw = dealloc_mw;
	verbs->context.ops.bind_mw = bind_mw;
}
