#include "link/tap/recorder.h"

#include "base/checksum.h"
#include "base/timer.h"
#include "fabric/table.h"
#include "link/roce/codec.h"
#include "link/roce/endpoint.h"
#include "link/roce/icrc.h"
#include "observe/capture.h"
#include "observe/log.h"

#include <net/ethernet.h>
#include <netinet/ip6.h>
#include <netinet/udp.h>
#include <sys/stat.h>

/* A claim ends with its process, whose last packets may still be on their way. */
#define CLAIM_MEMORY ANYV_SECOND

static int file = -1;
static uint64_t file_id;
static atomic_bool failed;

int anyv_recorder_open(void)
{
	char why[PATH_MAX + 128];
	struct stat status = { 0 };

	if (!anyv_settings()->pcap[0])
		return 0;
	/* A forked child shares its parent's. */
	if (file < 0)
		file = anyv_capture_open(anyv_settings()->pcap, false, why, sizeof(why));
	if (file < 0)
		return anyv_fail(-file, "%s", why);
	fstat(file, &status);
	file_id = ((uint64_t)status.st_dev << 40 ^ status.st_ino) << 1 | 1;
	for (unsigned i = 0; anyv_endpoint_is_open() && i < anyv_endpoint.address_count; i++)
		anyv_capture_claim(file, &anyv_endpoint.addresses[i], sizeof(union ibv_gid));
	return 0;
}

uint64_t anyv_recorder_file(void)
{
	return file_id;
}

bool anyv_sender_records(anyv_member sender, const struct anyv_path *path)
{
	static union ibv_gid claimed;
	static uint64_t until;

	if (sender)
		return anyv_table->taps[anyv_member_slot(sender)].capture == file_id;
	if (anyv_gid_equal(&claimed, &path->sgid) && anyv_now() < until)
		return true;
	if (!anyv_capture_is_claimed(file, &path->sgid, sizeof(path->sgid)))
		return false;
	claimed = path->sgid;
	until = anyv_now() + CLAIM_MEMORY;
	return true;
}

/* An InfiniBand port that goes by its LID appears as 127.0.0.LID. */
static union ibv_gid address_of(const struct anyv_path *path, const union ibv_gid *gid,
				uint16_t lid)
{
	uint32_t loopback = htonl(IN_LOOPBACKNET << 24 | lid);

	return path->global ? anyv_address_of_gid(gid) : anyv_address_of_ipv4(&loopback);
}

static void make_up_mac(const union ibv_gid *address, uint8_t mac[ETH_ALEN])
{
	mac[0] = anyv_gid_is_multicast(address) ? 0x03 : 0x02; /* locally administered */
	memcpy(mac + 1, address->raw + sizeof(*address) - (ETH_ALEN - 1), ETH_ALEN - 1);
}

static uint8_t *put_ip(uint8_t *cursor, const struct anyv_envelope *envelope,
		       const struct anyv_path *path, size_t size)
{
	uint8_t hops = path->hop_limit ? path->hop_limit : ANYV_USUAL_HOP_LIMIT;
	struct ip6_hdr ipv6 = { 0 };
	struct iphdr ipv4 = { .version = IPVERSION,
			      .ihl = sizeof(ipv4) / 4,
			      .tos = path->traffic_class,
			      .tot_len = htons((uint16_t)(sizeof(ipv4) + size)),
			      .frag_off = htons(IP_DF),
			      .ttl = hops,
			      .protocol = IPPROTO_UDP };

	if (anyv_gid_is_ipv4(&envelope->destination)) {
		memcpy(&ipv4.saddr, envelope->source.raw + 12, 4);
		memcpy(&ipv4.daddr, envelope->destination.raw + 12, 4);
		ipv4.check = anyv_checksum(&ipv4, sizeof(ipv4));
		return mempcpy(cursor, &ipv4, sizeof(ipv4));
	}
	ipv6.ip6_flow = htonl(6U << 28 | (uint32_t)path->traffic_class << 20 |
			      (path->flow_label & 0xfffff));
	ipv6.ip6_plen = htons((uint16_t)size);
	ipv6.ip6_nxt = IPPROTO_UDP;
	ipv6.ip6_hlim = hops;
	memcpy(&ipv6.ip6_src, &envelope->source, sizeof(ipv6.ip6_src));
	memcpy(&ipv6.ip6_dst, &envelope->destination, sizeof(ipv6.ip6_dst));
	return mempcpy(cursor, &ipv6, sizeof(ipv6));
}

/* Up to the BTH, for a UDP payload of `size`. RoCE leaves the UDP checksum out. */
static uint8_t *put_envelope(uint8_t *cursor, const struct anyv_envelope *envelope,
			     const struct anyv_path *path, size_t size)
{
	struct ether_header ethernet = {
		.ether_type = htons(anyv_gid_is_ipv4(&envelope->destination) ? ETHERTYPE_IP
									     : ETHERTYPE_IPV6)
	};
	struct udphdr udp = { .source = htons(envelope->source_port),
			      .dest = htons(ANYV_ROCE_PORT),
			      .len = htons((uint16_t)(sizeof(udp) + size)) };

	make_up_mac(&envelope->source, ethernet.ether_shost);
	make_up_mac(&envelope->destination, ethernet.ether_dhost);
	cursor = mempcpy(cursor, &ethernet, sizeof(ethernet));
	cursor = put_ip(cursor, envelope, path, sizeof(udp) + size);
	return mempcpy(cursor, &udp, sizeof(udp));
}

void anyv_record(const struct anyv_path *path, const struct anyv_packet *packet,
		 const void *payload)
{
	uint8_t frame[ETH_HLEN + sizeof(struct ip6_hdr) + sizeof(struct udphdr) + ANYV_MAX_PACKET];
	struct anyv_envelope envelope = { address_of(path, &path->sgid, path->slid),
					  address_of(path, &path->dgid, path->dlid), ANYV_ROCE_PORT,
					  0 };
	unsigned padding = anyv_padding(packet->length);
	size_t size = anyv_packet_size(packet);
	uint8_t *bth, *end;
	uint32_t crc;
	int saved_errno = errno, error;

	if (anyv_load(&failed) || packet->length > ANYV_MAX_PAYLOAD)
		return;
	bth = put_envelope(frame, &envelope, path, size);
	end = mempcpy(bth + anyv_packet_encode(packet, bth), payload, packet->length);
	memset(end, 0, padding);
	crc = anyv_icrc_begin(&envelope, bth, end + padding, size);
	anyv_icrc_store(packet->flags & ANYV_CORRUPT ? ~crc : crc, end + padding);
	error = anyv_capture_append(file, frame, (size_t)(bth - frame) + size);
	if (error && !atomic_exchange(&failed, true))
		anyv_explain("cannot write to %s: %s; the capture ends here", anyv_settings()->pcap,
			     strerror(-error));
	errno = saved_errno;
}
