#include "preload/view/snapshot.h"

#include "base/file_size.h"
#include "base/timer.h"
#include "device/device.h"
#include "fabric/files.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* What every packet has beside its payload. RoCE's is that of IPv4. */
enum { INFINIBAND_OVERHEAD = 26, ROCE_OVERHEAD = 58 };

#define NAME(name, text) text,
const char *const anyv_hw_counter_names[ANYV_HW_COUNTERS] = {
	"rx_write_requests", "rx_read_requests", "rx_atomic_requests", ANYV_INCIDENTS(NAME)
};

/* The ports that this process's own rules would have down, had it opened the device at its first
 * look. */
static uint32_t down_by_own_rules(void)
{
	static _Atomic uint64_t first_look;
	const struct anyv_setting_values *settings = anyv_settings();
	struct anyv_rule_list *rules =
		settings->fault[0] || settings->faults[0] ? calloc(1, sizeof(*rules)) : NULL;
	uint64_t latest[ANYV_PORT_INDEXES] = { 0 }, elapsed;
	uint32_t down = 0, dead = 0;

	if (!rules)
		return 0;
	atomic_compare_exchange_strong(&first_look, &(uint64_t){ 0 }, anyv_now());
	elapsed = anyv_now() - anyv_load(&first_look);
	if (!anyv_rule_list_parse(rules, settings->fault) ||
	    (settings->faults[0] && !anyv_rule_list_read(rules, settings->faults)))
		rules->count = 0;
	for (const struct anyv_rule *rule = rules->at; rule < rules->at + rules->count; rule++) {
		uint32_t ports = anyv_ports_named(settings, rule->device, rule->port);
		bool downs = rule->fault == ANYV_FAULT_PORT_DOWN;

		if (rule->after > elapsed || !anyv_rule_is_for_this_process(rule))
			continue;
		dead |= rule->fault == ANYV_FAULT_DEVICE_FATAL ? ports : 0;
		anyv_for_each_bit (index, downs || rule->fault == ANYV_FAULT_PORT_UP ? ports : 0) {
			if (rule->after < latest[index])
				continue;
			latest[index] = rule->after;
			down &= ~(1U << index);
			if (downs && (!rule->duration || elapsed - rule->after < rule->duration))
				down |= 1U << index;
		}
	}
	free(rules);
	return down | dead;
}

static uint32_t down_in_members(const struct anyv_onlooker *fabric)
{
	uint32_t down = 0;

	for (unsigned slot = 0; slot < ANYV_SLOTS; slot++)
		if (anyv_onlooker_member_at(fabric, slot) &&
		    fabric->table->presence[slot].version == ANYV_FABRIC_VERSION)
			down |= anyv_load(&fabric->table->addresses[slot].ports_down);
	return down;
}

/* It has what each counter was when it was last cleared. */
static int open_cleared(const struct anyv_onlooker *fabric, unsigned index, int flags)
{
	char name[32];

	(void)snprintf(name, sizeof(name), ANYV_COUNTS_FILE ".cleared%u", index);
	return openat(fabric->members_fd, name, flags | O_NOFOLLOW | O_CLOEXEC,
		      ANYV_MEMBER_FILE_MODE);
}

/* Since the fabric was made. */
static int read_totals(const struct anyv_onlooker *fabric, const struct anyv_port_view *port,
		       uint64_t *counters, uint64_t *hw_counters)
{
	uint64_t overhead = port->identity.lid ? INFINIBAND_OVERHEAD : ROCE_OVERHEAD;
	struct anyv_port_counters sum;
	int error = anyv_port_counters_read(fabric->members_fd, port->identity.index, &sum);

	counters[ANYV_XMIT_DATA] =
		(sum.sent.bytes + sum.sent.packets * overhead + sum.frames_sent.bytes) / 4;
	counters[ANYV_RCV_DATA] =
		(sum.received.bytes + sum.received.packets * overhead + sum.frames_received.bytes) /
		4;
	counters[ANYV_XMIT_PACKETS] = sum.sent.packets + sum.frames_sent.packets;
	counters[ANYV_RCV_PACKETS] = sum.received.packets + sum.frames_received.packets;
	counters[ANYV_LINK_DOWNED] = sum.outages;
	*hw_counters++ = sum.served[ANYV_REQUEST_WRITE];
	*hw_counters++ = sum.served[ANYV_REQUEST_READ];
	*hw_counters++ = sum.served[ANYV_REQUEST_ATOMIC];
	memcpy(hw_counters, sum.incidents, sizeof(sum.incidents));
	return error;
}

static int read_counters(const struct anyv_onlooker *fabric, struct anyv_port_view *port)
{
	uint64_t cleared[ANYV_PORT_COUNTERS] = { 0 };
	int fd = open_cleared(fabric, port->identity.index, O_RDONLY), error;

	/* First, so that the totals are no older. */
	if (fd >= 0) {
		(void)!read(fd, cleared, sizeof(cleared));
		close(fd);
	}
	error = read_totals(fabric, port, port->counters, port->hw_counters);
	for (unsigned i = 0; i < ANYV_PORT_COUNTERS; i++)
		port->counters[i] -= cleared[i];
	return error;
}

int anyv_snapshot_clear(const struct anyv_snapshot *snapshot, const struct anyv_port_view *port,
			unsigned chosen)
{
	uint64_t totals[ANYV_PORT_COUNTERS], unused[ANYV_HW_COUNTERS];
	int fd, error;

	if (snapshot->fabric.members_fd < 0)
		return 0;
	if (!anyv_file_size_is_allowed(sizeof(totals)))
		return -EFBIG;
	error = read_totals(&snapshot->fabric, port, totals, unused);
	fd = error ? -1 : open_cleared(&snapshot->fabric, port->identity.index, O_WRONLY | O_CREAT);
	if (fd < 0)
		return error ? error : -errno;
	anyv_for_each_bit (i, chosen)
		if (pwrite(fd, &totals[i], sizeof(*totals), (off_t)(i * sizeof(*totals))) < 0)
			error = -errno;
	close(fd);
	return error;
}

/* Only the link of --net can be down. */
static int identify(unsigned index, struct anyv_identity *identity)
{
	static const struct anyv_interface_fakes none;
	struct ifaddrs *addresses;
	int error;

	if (getifaddrs(&addresses))
		return anyv_identity_read(index, identity);
	error = anyv_identity_derive(anyv_settings(), addresses, index, identity);
	if (!error && identity->net_ifindex)
		anyv_identity_follow(anyv_settings(), addresses, &none, identity);
	freeifaddrs(addresses);
	return error;
}

/* A process that has listed the device sees what its verbs say. Another sees `down`. */
static int view_port(struct anyv_port_view *port, unsigned index,
		     const struct anyv_interposed *library, uint32_t down)
{
	if (!library || !library->identify(index, &port->identity)) {
		int error = identify(index, &port->identity);

		if (error)
			return error;
		port->identity.link_is_down |= down >> index & 1;
	}
	anyv_port_describe(&port->identity, port->identity.link_is_down, &port->attr);
	return 0;
}

static int fill(struct anyv_snapshot *snapshot, const struct anyv_interposed *library, bool live)
{
	int error = live ? anyv_onlooker_open(&snapshot->fabric, NULL, 0) : 0;
	uint32_t down =
		live && !error ? down_in_members(&snapshot->fabric) | down_by_own_rules() : 0;

	for (unsigned i = 0; i < snapshot->count && !error; i++) {
		struct anyv_device_view *device = &snapshot->devices[i];
		struct ibv_device_attr_ex attr;

		for (unsigned n = 0; n < anyv_settings()->profile.devices[i].ports && !error; n++) {
			error = view_port(&device->ports[n], anyv_port_index(i, n + 1), library,
					  down);
			if (!error && snapshot->fabric.members_fd >= 0)
				error = read_counters(&snapshot->fabric, &device->ports[n]);
		}
		anyv_device_describe(&device->ports->identity, &attr);
		device->attr = attr.orig_attr;
	}
	return error;
}

struct anyv_snapshot *anyv_snapshot_take(const struct anyv_interposed *library, bool live)
{
	const struct anyv_setting_values *settings = anyv_settings();
	struct anyv_snapshot *snapshot;
	int error;

	if (settings->error[0]) {
		errno = ENODEV;
		return NULL;
	}
	snapshot = calloc(1, sizeof(*snapshot) + settings->devices * sizeof(*snapshot->devices));
	if (!snapshot)
		return NULL;
	snapshot->fabric.members_fd = -1;
	snapshot->count = settings->devices;
	error = fill(snapshot, library, live);
	if (!error)
		return snapshot;
	anyv_snapshot_free(snapshot);
	errno = -error;
	return NULL;
}

void anyv_snapshot_free(struct anyv_snapshot *snapshot)
{
	if (snapshot)
		anyv_onlooker_close(&snapshot->fabric);
	free(snapshot);
}
