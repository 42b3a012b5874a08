/* Fork needs no preparation: no page is pinned, so copy-on-write cannot part a region from its
 * owner. */
#include "abi/verbs/exports.h"
#include "observe/watch.h"

int ibv_fork_init(void)
{
	ANYV_WATCH(ibv_fork_init);
	return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
	return IBV_FORK_UNNEEDED;
}

int ibv_dontfork_range(void *base, size_t size)
{
	(void)base;
	(void)size;
	return 0;
}

int ibv_dofork_range(void *base, size_t size)
{
	(void)base;
	(void)size;
	return 0;
}
