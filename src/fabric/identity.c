#include "fabric/identity.h"

#include "base/sockaddr.h"
#include "base/util.h"

#include <endian.h>
#include <errno.h>
#include <limits.h>
#include <linux/if.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* IPv6, UDP, BTH, XRCETH, AtomicETH and ICRC: what Linux allows for, so both ends agree. */
#define ROCE_OVERHEAD (40 + 8 + 12 + 4 + 28 + 4)
#define LINK_LOCAL_PREFIX 0xfe80000000000000ULL

/* The order of the GID table, within --net's addresses and then within the rest. Programs take the
 * first GID or the first IPv4 one, and IPv4 loopback is the address that every local peer has. */
enum rank { IPV4_LOOPBACK, IPV4, IPV6, IPV6_LINK_LOCAL, RANKS };

static union ibv_gid gid_of_ipv4(in_addr_t address)
{
	union ibv_gid gid = { .raw = { [10] = 0xff, [11] = 0xff } };

	memcpy(&gid.raw[12], &address, sizeof(address));
	return gid;
}

static bool gid_of_interface(const struct ifaddrs *entry, union ibv_gid *gid)
{
	const void *address = entry->ifa_addr;
	int family = address ? entry->ifa_addr->sa_family : AF_UNSPEC;

	if (family == AF_INET)
		*gid = gid_of_ipv4(((const struct sockaddr_in *)address)->sin_addr.s_addr);
	else if (family == AF_INET6)
		memcpy(gid, &((const struct sockaddr_in6 *)address)->sin6_addr, sizeof(*gid));
	return family == AF_INET || family == AF_INET6;
}

static enum rank rank_of(const union ibv_gid *gid)
{
	if (anyv_gid_is_ipv4(gid))
		return gid->raw[12] == IN_LOOPBACKNET ? IPV4_LOOPBACK : IPV4;
	return gid->global.subnet_prefix == htobe64(LINK_LOCAL_PREFIX) ? IPV6_LINK_LOCAL : IPV6;
}

/* An IPv4 address may have a label, "eth0:1", in place of its interface's name. */
static bool is_on_interface(const char *label, const char *name)
{
	size_t length = strlen(name);

	return strncmp(label, name, length) == 0 && (!label[length] || label[length] == ':');
}

/* `net` is an interface, an address, or address%interface. */
static bool net_names(const char *net, const char *label, const union ibv_gid *gid)
{
	const char *zone = strchrnul(net, '%');
	char address[INET6_ADDRSTRLEN];
	struct in6_addr named;

	snprintf(address, sizeof(address), "%.*s", (int)(zone - net), net);
	if (!anyv_ip_parse(address, &named))
		return is_on_interface(label, net);
	return !memcmp(&named, gid, sizeof(named)) && (!*zone || is_on_interface(label, zone + 1));
}

static struct anyv_gid *find_entry(struct anyv_identity *identity, const struct anyv_gid *wanted)
{
	for (struct anyv_gid *entry = identity->gids; entry < identity->gids + identity->gid_count;
	     entry++)
		if (anyv_gid_equal(&entry->gid, &wanted->gid) &&
		    strcmp(entry->ifname, wanted->ifname) == 0)
			return entry;
	return NULL;
}

static void add_gid(struct anyv_identity *identity, const union ibv_gid *gid, const char *label,
		    bool is_named)
{
	struct anyv_gid entry = { .gid = *gid };

	snprintf(entry.ifname, sizeof(entry.ifname), "%.*s", (int)strcspn(label, ":"), label);
	if (identity->gid_count == ANYV_MAX_GIDS || find_entry(identity, &entry))
		return;
	entry.ifindex = if_nametoindex(entry.ifname);
	/* A port uses one interface. */
	if (is_named && !identity->gid_count && !identity->net_ifindex)
		identity->net_ifindex = entry.ifindex;
	entry.on_wire = is_named && entry.ifindex == identity->net_ifindex;
	identity->gids[identity->gid_count++] = entry;
}

/* Adds the addresses that `net` names, or all if it is NULL. */
static void add_gids(struct anyv_identity *identity, const struct ifaddrs *addresses,
		     const char *net)
{
	union ibv_gid gid;

	for (enum rank rank = 0; rank < RANKS; rank++)
		for (const struct ifaddrs *entry = addresses; entry; entry = entry->ifa_next)
			if (gid_of_interface(entry, &gid) && rank_of(&gid) == rank &&
			    (!net || net_names(net, entry->ifa_name, &gid)))
				add_gid(identity, &gid, entry->ifa_name, net);
}

enum ibv_mtu anyv_mtu_within(int interface_mtu)
{
	enum ibv_mtu mtu = IBV_MTU_4096;

	while (mtu && (128 << mtu) + ROCE_OVERHEAD > interface_mtu)
		mtu--;
	return mtu;
}

/* The MTU, or -errno. */
static int read_interface_mtu(const char name[IF_NAMESIZE])
{
	struct ifreq request = { 0 };
	/* Not socket(), which librspreload would turn into an rsocket. */
	int result, fd = (int)syscall(SYS_socket, AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return -errno;
	memcpy(request.ifr_name, name, IF_NAMESIZE);
	result = ioctl(fd, SIOCGIFMTU, &request) ? -errno : request.ifr_mtu;
	close(fd);
	return result;
}

static int refuse_net(struct anyv_identity *identity, int error, const char *net, const char *why)
{
	snprintf(identity->error, sizeof(identity->error), "--net is \"%s\": %s", net, why);
	return -error;
}

static int attach_net(struct anyv_identity *identity, const struct ifaddrs *addresses,
		      const char *net)
{
	int mtu;

	add_gids(identity, addresses, net);
	if (!identity->gid_count && if_nametoindex(net))
		return refuse_net(identity, EADDRNOTAVAIL, net, "that interface has no IP address");
	if (!identity->gid_count)
		return refuse_net(identity, ENODEV, net,
				  "no interface here has that name or address; see `ip address`");
	mtu = read_interface_mtu(identity->gids[0].ifname);
	if (mtu < 0)
		return refuse_net(identity, -mtu, net, strerror(-mtu));
	identity->interface_mtu = mtu;
	identity->active_mtu = ANYV_MIN(anyv_mtu_within(mtu), identity->largest_mtu);
	if (!identity->active_mtu)
		return refuse_net(identity, EMSGSIZE, net, "RoCEv2 needs an MTU of at least 352");
	return 0;
}

/* Connection managers tell machines apart by GUID, so one on a network takes after its address. */
static __be64 make_guid(const struct anyv_identity *identity, unsigned index)
{
	uint32_t machine = 0;

	if (identity->gids[0].on_wire) {
		uint32_t words[4];

		memcpy(words, &identity->gids[0].gid, sizeof(words));
		machine = be32toh(words[0] ^ words[1] ^ words[2] ^ words[3]);
	}
	return htobe64((uint64_t)ANYV_VENDOR_ID << 40 | (uint64_t)machine << 8 | (index + 1));
}

static void make_infiniband(struct anyv_identity *identity)
{
	/* Full and limited membership of the default partition, then two other partitions. */
	static const uint16_t pkeys[ANYV_PKEY_COUNT] = { 0xffff, 0x7fff, 0x8001, 0x8002 };

	memcpy(identity->pkeys, pkeys, sizeof(pkeys));
	identity->pkey_count = ANYV_PKEY_COUNT;
	identity->lid = (uint16_t)(identity->index + 1);
	memset(identity->gids, 0, sizeof(identity->gids));
	identity->gids[0].gid.global.subnet_prefix = htobe64(LINK_LOCAL_PREFIX);
	identity->gids[0].gid.global.interface_id = make_guid(identity, identity->index);
	identity->gid_count = 1;
}

static union ibv_gid loopback_of(unsigned index)
{
	return gid_of_ipv4(htonl(INADDR_LOOPBACK + index));
}

static void add_other_gids(struct anyv_identity *identity, const struct ifaddrs *addresses)
{
	/* Shared memory needs no interface, so these GIDs exist even while lo is down. */
	anyv_for_each_bit (index, identity->deal.ports) {
		union ibv_gid loopback = loopback_of(index);

		add_gid(identity, &loopback, "lo", false);
	}
	add_gids(identity, addresses, NULL);
}

/* Interfaces with nothing but link-local addresses, as the ends of containers' veths, get none. */
static void deal_interfaces(struct anyv_identity *listed)
{
	struct anyv_deal *deal = &listed->deal;

	for (const struct anyv_gid *entry = listed->gids; entry < listed->gids + listed->gid_count;
	     entry++) {
		if (rank_of(&entry->gid) == IPV6_LINK_LOCAL || !strcmp(entry->ifname, "lo"))
			continue;
		anyv_for_each_bit (index, deal->ports) {
			if (!deal->interfaces[index][0])
				memcpy(deal->interfaces[index], entry->ifname, IF_NAMESIZE);
			if (!strcmp(deal->interfaces[index], entry->ifname))
				break;
		}
	}
}

unsigned anyv_deal_owner(const struct anyv_deal *deal, const union ibv_gid *address,
			 const char *label)
{
	anyv_for_each_bit (index, deal->ports) {
		union ibv_gid loopback = loopback_of(index);

		if (anyv_gid_equal(address, &loopback) ||
		    (deal->interfaces[index][0] && is_on_interface(label, deal->interfaces[index])))
			return index;
	}
	return 0;
}

static const struct anyv_fake_address *find_fake(const struct anyv_interface_fakes *fakes,
						 const union ibv_gid *gid)
{
	for (unsigned i = 0; fakes && i < fakes->count; i++)
		if (anyv_gid_equal(&fakes->addresses[i].gid, gid))
			return &fakes->addresses[i];
	return NULL;
}

static uint32_t owners_of(const struct anyv_setting_values *settings,
			  const struct anyv_identity *listed, const struct anyv_gid *entry)
{
	char net[ANYV_NET_SIZE];

	if (entry->on_wire)
		return UINT32_MAX;
	for (unsigned item = 0; item < anyv_net_count(settings); item++)
		if (item != listed->net &&
		    net_names(anyv_net_item(settings, item, net), entry->ifname, &entry->gid))
			return 0;
	return 1U << anyv_deal_owner(&listed->deal, &entry->gid, entry->ifname);
}

/* Leaves out the addresses of the other ports. `fakes` may be NULL. */
static void keep_own(const struct anyv_setting_values *settings, struct anyv_identity *listed,
		     const struct anyv_interface_fakes *fakes)
{
	unsigned count = listed->gid_count;

	listed->gid_count = 0;
	for (unsigned i = 0; i < count; i++) {
		struct anyv_gid entry = listed->gids[i];
		const struct anyv_fake_address *fake = find_fake(fakes, &entry.gid);
		uint32_t owners =
			fake && fake->ports ? fake->ports : owners_of(settings, listed, &entry);

		listed->gids[i] = (struct anyv_gid){ 0 };
		if (owners & 1U << listed->index)
			listed->gids[listed->gid_count++] = entry;
	}
}

int anyv_identity_derive(const struct anyv_setting_values *settings,
			 const struct ifaddrs *addresses, unsigned index,
			 struct anyv_identity *identity)
{
	unsigned device = anyv_port_device(index);
	enum ibv_mtu mtu = anyv_mtu_of(settings->profile.devices[device].of[ANYV_LIMIT_ACTIVE_MTU]);

	*identity = (struct anyv_identity){ .index = index,
					    .pkeys = { 0xffff },
					    .pkey_count = 1,
					    .active_mtu = mtu,
					    .largest_mtu = mtu,
					    .deal.ports = anyv_ports_named(settings, "", 0) | 1 };
	anyv_device_name(settings, device, identity->name);
	snprintf(identity->uverbs_name, sizeof(identity->uverbs_name), "uverbs%u", device);
	if (settings->net[0]) {
		char net[ANYV_NET_SIZE];
		int error;

		identity->net = anyv_identity_place(identity) % anyv_net_count(settings);
		error = attach_net(identity, addresses,
				   anyv_net_item(settings, identity->net, net));
		if (error)
			return error;
	}
	add_other_gids(identity, addresses);
	if (!settings->net[0])
		deal_interfaces(identity);
	identity->guid = make_guid(identity, device);
	if (settings->link_layer == ANYV_LINK_IB)
		make_infiniband(identity);
	else
		keep_own(settings, identity, NULL);
	return 0;
}

bool anyv_fakes_remove(const struct anyv_interface_fakes *fakes, const union ibv_gid *gid)
{
	const struct anyv_fake_address *fake = find_fake(fakes, gid);

	return fake && !fake->present;
}

static void add_fakes(struct anyv_identity *listed, const struct anyv_interface_fakes *fakes)
{
	for (unsigned i = 0; i < fakes->count; i++)
		if (anyv_gid_index(listed, &fakes->addresses[i].gid) < 0)
			add_gid(listed, &fakes->addresses[i].gid, listed->gids[0].ifname, false);
}

/* The link is down too if its interface has gone, or can carry no RoCE packet. */
static void follow_link(struct anyv_identity *identity, const struct ifaddrs *addresses,
			int fake_mtu)
{
	char name[IF_NAMESIZE] = "";
	int mtu = fake_mtu ? fake_mtu : INT_MAX;
	bool is_up = !identity->net_ifindex;

	if (!is_up && if_indextoname(identity->net_ifindex, name) && !fake_mtu)
		mtu = read_interface_mtu(name);
	for (const struct ifaddrs *entry = addresses; entry; entry = entry->ifa_next)
		is_up |= !strcmp(entry->ifa_name, name) && (entry->ifa_flags & IFF_LOWER_UP);
	if (anyv_mtu_within(mtu))
		identity->active_mtu = ANYV_MIN(anyv_mtu_within(mtu), identity->largest_mtu);
	if (mtu > 0 && mtu < INT_MAX)
		identity->interface_mtu = mtu;
	identity->link_is_down = !is_up || (mtu > 0 && !anyv_mtu_within(mtu));
}

static bool place_gid(struct anyv_identity *identity, const struct anyv_gid *entry)
{
	struct anyv_gid *place = find_entry(identity, &(struct anyv_gid){ 0 });

	if (!place && identity->gid_count < ANYV_MAX_GIDS)
		place = &identity->gids[identity->gid_count++];
	if (place)
		*place = *entry;
	return place;
}

ANYV_OUT_OF_LINE bool anyv_identity_follow(const struct anyv_setting_values *settings,
					   const struct ifaddrs *addresses,
					   const struct anyv_interface_fakes *fakes,
					   struct anyv_identity *identity)
{
	struct anyv_identity listed = { .index = identity->index,
					.net = identity->net,
					.net_ifindex = identity->net_ifindex,
					.deal = identity->deal };
	char net[ANYV_NET_SIZE];
	bool changed = false;

	follow_link(identity, addresses, fakes->mtus[identity->index]);
	if (identity->net_ifindex)
		add_gids(&listed, addresses, anyv_net_item(settings, identity->net, net));
	add_other_gids(&listed, addresses);
	add_fakes(&listed, fakes);
	keep_own(settings, &listed, fakes);
	for (struct anyv_gid *entry = identity->gids; entry < identity->gids + identity->gid_count;
	     entry++) {
		bool is_listed = find_entry(&listed, entry);

		/* An adapter keeps it as its default GID. It returns only after the link has. */
		entry->is_kept = !is_listed &&
				 (entry->is_kept || (identity->link_is_down && entry->on_wire &&
						     rank_of(&entry->gid) == IPV6_LINK_LOCAL));
		if (!anyv_gid_is_zero(&entry->gid) &&
		    (anyv_fakes_remove(fakes, &entry->gid) || !(is_listed || entry->is_kept))) {
			*entry = (struct anyv_gid){ 0 };
			changed = true;
		}
	}
	for (struct anyv_gid *entry = listed.gids; entry < listed.gids + listed.gid_count; entry++)
		if (!anyv_fakes_remove(fakes, &entry->gid) && !find_entry(identity, entry))
			changed |= place_gid(identity, entry);
	return changed;
}

int anyv_identity_read(unsigned index, struct anyv_identity *identity)
{
	struct ifaddrs *addresses;
	int error;

	if (getifaddrs(&addresses)) {
		error = errno;
		snprintf(identity->error, sizeof(identity->error),
			 "cannot list the network interfaces: %s", strerror(error));
		return -error;
	}
	error = anyv_identity_derive(anyv_settings(), addresses, index, identity);
	freeifaddrs(addresses);
	return error;
}
