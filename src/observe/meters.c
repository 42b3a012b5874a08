#include "observe/meters.h"

#include <dlfcn.h>

/* By name, since the caller's own copy of this folder is not the one that serves the fabric. */
void anyv_meters_publish(struct anyv_meters *meters)
{
	__typeof__(anyv_meters_enlist) *enlist = dlsym(RTLD_DEFAULT, "anyv_meters_enlist");

	if (enlist)
		enlist(meters);
}
