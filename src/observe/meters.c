#include "observe/meters.h"

#include <dlfcn.h>

/* By name, since the caller's own copy of this folder is not the one that serves the fabric. */
static void enlist(struct anyv_meters *meters, bool listed)
{
	void (*in_libibverbs)(struct anyv_meters *, bool) =
		dlsym(RTLD_DEFAULT, "anyv_meters_enlist");

	if (in_libibverbs)
		in_libibverbs(meters, listed);
}

void anyv_meters_publish(struct anyv_meters *meters)
{
	enlist(meters, true);
}

void anyv_meters_withdraw(struct anyv_meters *meters)
{
	enlist(meters, false);
}
