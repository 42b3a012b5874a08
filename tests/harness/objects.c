/* Owns what a case makes, and destroys it afterwards. */
#include "case.h"

#include <fcntl.h>
#include <sys/mman.h>

static struct owned {
	void *object;
	enum kind kind;
	const char *origin;
} owned[4096];
static size_t owned_count;

void *own(void *object, enum kind kind, const char *origin)
{
	if (!object)
		FAIL("%s failed: %s", origin, strerror(errno));
	CHECK(owned_count < COUNT(owned));
	owned[owned_count++] = (struct owned){ object, kind, origin };
	return object;
}

static int destroy(void *object, enum kind kind)
{
	switch (kind) {
	case KIND_AH:
		return ibv_destroy_ah(object);
	case KIND_CHANNEL:
		return ibv_destroy_comp_channel(object);
	case KIND_CONTEXT:
		return ibv_close_device(object);
	case KIND_CQ:
		return ibv_destroy_cq(object);
	case KIND_DM:
		return ibv_free_dm(object);
	case KIND_MR:
		return ibv_dereg_mr(object);
	case KIND_MW:
		return ibv_dealloc_mw(object);
	case KIND_PD:
		return ibv_dealloc_pd(object);
	case KIND_QP:
		return ibv_destroy_qp(object);
	case KIND_SRQ:
		return ibv_destroy_srq(object);
	case KIND_TD:
		return ibv_dealloc_td(object);
	case KIND_XRCD:
		return ibv_close_xrcd(object);
	case KIND_HEAP:
		free(object);
	}
	return 0;
}

void release(void *object)
{
	size_t after = owned_count;

	while (after > 0 && owned[after - 1].object != object)
		after--;
	CHECK(after > 0);
	struct owned entry = owned[after - 1];

	memmove(&owned[after - 1], &owned[after], (owned_count - after) * sizeof(entry));
	owned[--owned_count].object = NULL;
	int error = destroy(entry.object, entry.kind);

	if (error)
		FAIL("destroying the result of %s gave %d", entry.origin, error);
}

void release_all(void)
{
	while (owned_count > 0)
		release(owned[owned_count - 1].object);
}

int sealed_file(size_t length)
{
	int fd = memfd_create("sealed", MFD_CLOEXEC | MFD_ALLOW_SEALING);

	OK(ftruncate(fd, (off_t)length));
	OK(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK));
	return fd;
}

uint8_t *map_pages(size_t length)
{
	void *pages =
		mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(pages != MAP_FAILED);
	return pages;
}
