/* The devices of this process. A forked child, which may enter another network namespace, lists
 * them afresh. */
#include "base/loop.h"
#include "base/proc.h"
#include "base/settings.h"
#include "device/state.h"
#include "observe/log.h"
#include "observe/rules.h"

#include <stdio.h>

static void name_device(struct ibv_device *verbs, const struct anyv_identity *identity)
{
	verbs->node_type = IBV_NODE_CA;
	verbs->transport_type = IBV_TRANSPORT_IB;
	(void)snprintf(verbs->name, sizeof(verbs->name), "%s", identity->name);
	(void)snprintf(verbs->dev_name, sizeof(verbs->dev_name), "%s", identity->uverbs_name);
	(void)snprintf(verbs->dev_path, sizeof(verbs->dev_path), "/sys/class/infiniband_verbs/%s",
		       identity->uverbs_name);
	(void)snprintf(verbs->ibdev_path, sizeof(verbs->ibdev_path), "/sys/class/infiniband/%s",
		       identity->name);
}

static int describe(unsigned index)
{
	struct anyv_device *device = &anyv_devices()->devices[index];
	unsigned port_count = anyv_settings()->profile.devices[index].ports;
	uint64_t netns = anyv_proc_namespace("thread-self/ns/net");
	static struct anyv_identity identity; /* under the loop lock; a stack may be small */

	for (unsigned i = 0; i < port_count; i++) {
		int error = anyv_identity_read(anyv_port_index(index, i + 1), &identity);

		if (error)
			return anyv_fail(-error, "%s", identity.error);
		/* An interface may have come since the first port was listed. */
		if (identity.index)
			identity.deal = anyv_devices()->devices[0].ports[0].identity.deal;
		/* A child that has stayed may be using its parent's contexts, and their GID
		 * indexes. */
		if (!device->netns || device->netns != netns)
			device->ports[i].identity = identity;
	}
	device->index = index;
	device->port_count = port_count;
	device->netns = netns;
	anyv_devices()->own.follows_all = false;
	name_device(&device->verbs, &identity);
	anyv_release(&anyv_devices()->own.described[index], true);
	return 0;
}

static bool is_described(unsigned index)
{
	return anyv_acquire(&anyv_devices()->own.described[index]);
}

struct anyv_device *anyv_device_at(unsigned index)
{
	const struct anyv_setting_values *settings = anyv_settings();
	int error = 0;

	if (settings->error[0] || anyv_rules_load() || index >= settings->devices) {
		error = -ENODEV;
	} else if (!is_described(index)) {
		anyv_loop_lock();
		/* All, since a fault or a notice reaches only those that are listed. */
		for (unsigned i = 0; i < settings->devices && !error; i++)
			error = is_described(i) ? 0 : describe(i);
		anyv_loop_unlock();
	}
	if (error) {
		errno = -error;
		return NULL;
	}
	return &anyv_devices()->devices[index];
}

int anyv_device_check_port(const struct anyv_device *device, const char *what, uint32_t port_num)
{
	if (port_num - 1 < device->port_count)
		return 0;
	anyv_explain_cause(what, "%s is %u; the device has ports 1..%u", what, port_num,
			   device->port_count);
	return -EINVAL;
}

int anyv_device_probe_port(const struct anyv_device *device, const char *verb, uint32_t port_num)
{
	if (port_num - 1 < device->port_count)
		return 0;
	return anyv_refuse(EINVAL, "%s: port_num is %u; the device has ports 1..%u", verb, port_num,
			   device->port_count);
}
