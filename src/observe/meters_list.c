/* Apart from meters.c, so that those who link that get no list of their own. */
#include "base/loop.h"
#include "observe/meters.h"
#include "observe/state.h"

void anyv_meters_enlist(struct anyv_meters *meters)
{
	anyv_loop_lock();
	anyv_list_append(&anyv_process.observe->meters, &meters->node);
	anyv_loop_unlock();
}

const struct anyv_list *anyv_meters_list(void)
{
	return &anyv_process.observe->meters;
}
