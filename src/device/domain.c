#include "device/domain.h"

#include "observe/log.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>

static uint32_t last_handle;
static struct anyv_list xrc_domains;

static int destroy_pd(struct anyv_object *object)
{
	struct anyv_pd *pd = ANYV_CONTAINER(object, struct anyv_pd, object);

	if (pd->users)
		return anyv_refuse(EBUSY, "dealloc_pd: %u objects still use it", pd->users);
	if (pd->base)
		pd->base->users--;
	if (pd->td)
		pd->td->users--;
	anyv_object_remove(object);
	free(pd);
	return 0;
}

int anyv_pd_create(struct ibv_context *context, struct ibv_pd **created)
{
	struct anyv_pd *pd = calloc(1, sizeof(*pd));

	if (!pd)
		return -ENOMEM;
	pd->verbs = (struct ibv_pd){ context, ++last_handle };
	anyv_object_add(&pd->object, context, destroy_pd);
	*created = &pd->verbs;
	return 0;
}

/* A driver may allocate as it likes despite the program's allocators, and our queues must lie in
 * the arena, so they are never called. */
int anyv_parent_domain_create(struct ibv_context *context,
			      const struct ibv_parent_domain_init_attr *attr,
			      struct ibv_pd **created)
{
	const uint32_t known =
		IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
	struct anyv_pd *pd;
	int error;

	if (!attr->pd || attr->comp_mask & ~known)
		return anyv_fail(
			EINVAL,
			"alloc_parent_domain: pd is %p and comp_mask %#x; it needs a pd, and knows the mask %#x",
			(void *)attr->pd, attr->comp_mask, known);
	error = anyv_pd_create(context, created);
	if (error)
		return error;
	pd = anyv_pd_of(*created);
	pd->verbs.handle = attr->pd->handle;
	pd->base = anyv_pd_of(attr->pd);
	pd->base->users++;
	pd->td = (struct anyv_td *)attr->td;
	if (pd->td)
		pd->td->users++;
	return 0;
}

static int destroy_td(struct anyv_object *object)
{
	struct anyv_td *td = ANYV_CONTAINER(object, struct anyv_td, object);

	if (td->users)
		return anyv_refuse(EBUSY, "dealloc_td: %u parent domains still use it", td->users);
	anyv_object_remove(object);
	free(td);
	return 0;
}

int anyv_td_create(struct ibv_context *context, const struct ibv_td_init_attr *attr,
		   struct ibv_td **created)
{
	struct anyv_td *td;

	if (attr->comp_mask)
		return anyv_fail(EINVAL, "alloc_td: comp_mask is %#x; it must be 0",
				 attr->comp_mask);
	td = calloc(1, sizeof(*td));
	if (!td)
		return -ENOMEM;
	td->verbs.context = context;
	anyv_object_add(&td->object, context, destroy_td);
	*created = &td->verbs;
	return 0;
}

static int close_xrcd(struct anyv_object *object)
{
	struct anyv_xrcd *xrcd = ANYV_CONTAINER(object, struct anyv_xrcd, object);

	if (xrcd->users)
		return anyv_refuse(EBUSY, "close_xrcd: %u QPs and SRQs still use it", xrcd->users);
	anyv_list_remove(&xrc_domains, &xrcd->node);
	anyv_object_remove(object);
	free(xrcd);
	return 0;
}

static int check_open_flags(const struct anyv_xrcd *wanted, int flags)
{
	bool exists = false;

	anyv_list_for_each (node, &xrc_domains)
		exists |= anyv_xrcd_same(ANYV_CONTAINER(node, struct anyv_xrcd, node), wanted);
	if (!exists && !(flags & O_CREAT))
		return anyv_refuse(EAGAIN,
				   "open_xrcd: oflags lacks O_CREAT, and the file has no domain");
	if (exists && (flags & O_EXCL))
		return anyv_refuse(EINVAL,
				   "open_xrcd: oflags has O_EXCL, and the file has a domain");
	return 0;
}

int anyv_xrcd_open(struct ibv_context *context, const struct ibv_xrcd_init_attr *attr,
		   struct ibv_xrcd **opened)
{
	struct stat file = { .st_ino = ++last_handle };
	struct anyv_xrcd wanted = { .verbs.context = context }, *xrcd;
	int error;

	if (attr->comp_mask != (IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS))
		return anyv_fail(EINVAL, "open_xrcd: comp_mask is %#x; it must be FD | OFLAGS",
				 attr->comp_mask);
	if (attr->fd != -1 && fstat(attr->fd, &file))
		return anyv_fail(EBADF, "open_xrcd: fd is %d; it must be open, or -1", attr->fd);
	wanted.file_device = file.st_dev;
	wanted.file_inode = file.st_ino;
	error = check_open_flags(&wanted, attr->oflags);
	if (error)
		return error;
	xrcd = malloc(sizeof(*xrcd));
	if (!xrcd)
		return -ENOMEM;
	*xrcd = wanted;
	anyv_list_append(&xrc_domains, &xrcd->node);
	anyv_object_add(&xrcd->object, context, close_xrcd);
	*opened = &xrcd->verbs;
	return 0;
}
