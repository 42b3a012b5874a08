/* Publishes counters as a protocol does, and waits. */
#include "observe/meters.h"

#include <infiniband/verbs.h>
#include <unistd.h>

int main(void)
{
	static const char *const labels[] = { "bytes", "odd \"label\"" };
	static anyv_meter values[2][2] = { { 40, 7 }, { 1, 0 } };
	static struct anyv_meters groups[2];
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices ? ibv_open_device(devices[0]) : NULL;

	for (int i = 0; i < 2; i++) {
		groups[i] = (struct anyv_meters){
			.name = "test", .labels = labels, .values = values[i], .count = 2
		};
		anyv_meters_publish(&groups[i]);
	}
	anyv_meter_add(&values[1][0], 1);
	if (!context || !ibv_create_cq(context, 5, NULL, NULL, 0))
		return 1;
	pause();
}
