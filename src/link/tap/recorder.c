#include "link/tap/recorder.h"

#include "base/checksum.h"
#include "base/descriptor.h"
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

#define CLAIM_MEMORY ANYV_SECOND

static struct anyv_recorder *recorder(void)
{
	return &anyv_wire()->recorder;
}

int anyv_recorder_open(void)
{
	static char why[PATH_MAX + 128] = "no descriptor is free for the capture";
	struct stat status = { 0 };

	if (!anyv_settings()->pcap[0])
		return 0;
	if (recorder()->fd <= 0)
		recorder()->fd = anyv_fd_keep_across_fork(
			anyv_capture_open(anyv_settings()->pcap, false, why, sizeof(why)));
	if (recorder()->fd < 0)
		return anyv_fail(-recorder()->fd, "%s", why);
	fstat(recorder()->fd, &status);
	recorder()->file_id = ((uint64_t)status.st_dev << 40 ^ status.st_ino) << 1 | 1;
	anyv_for_each_interface (interface)
		for (unsigned i = 0; i < interface->address_count; i++)
			anyv_capture_claim(recorder()->fd, &interface->addresses[i],
					   sizeof(union ibv_gid));
	return 0;
}

uint64_t anyv_recorder_file(void)
{
	return recorder()->file_id;
}

bool anyv_sender_records(anyv_member sender, const struct anyv_path *path)
{
	if (sender)
		return anyv_fabric_table()->taps[anyv_member_slot(sender)].capture ==
		       recorder()->file_id;
	if (anyv_gid_equal(&recorder()->claimed, &path->sgid) &&
	    anyv_now() < recorder()->claimed_until)
		return true;
	if (!anyv_capture_is_claimed(recorder()->fd, &path->sgid, sizeof(path->sgid)))
		return false;
	recorder()->claimed = path->sgid;
	recorder()->claimed_until = anyv_now() + CLAIM_MEMORY;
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

static void append(const void *frame, size_t size)
{
	int saved_errno = errno, error;

	if (recorder()->failed)
		return;
	error = anyv_capture_append(recorder()->fd, frame, size);
	recorder()->failed = error;
	if (error)
		anyv_explain("cannot write to %s: %s; the capture ends here", anyv_settings()->pcap,
			     strerror(-error));
	errno = saved_errno;
}

static void record_packet(const struct anyv_path *path, const struct anyv_packet *packet,
			  const void *payload)
{
	static uint8_t
		frame[ETH_HLEN + sizeof(struct ip6_hdr) + sizeof(struct udphdr) + ANYV_MAX_PACKET];
	struct anyv_envelope envelope = { address_of(path, &path->sgid, path->slid),
					  address_of(path, &path->dgid, path->dlid), ANYV_ROCE_PORT,
					  0 };
	unsigned padding = anyv_padding(packet->length);
	size_t size = anyv_packet_size(packet);
	uint8_t *bth, *end;
	uint32_t crc;

	bth = put_envelope(frame, &envelope, path, size);
	end = mempcpy(bth + anyv_packet_encode(packet, bth), payload, packet->length);
	memset(end, 0, padding);
	crc = anyv_icrc_begin(&envelope, bth, end + padding, size);
	anyv_icrc_store(packet->flags & ANYV_CORRUPT ? ~crc : crc, end + padding);
	append(frame, (size_t)(bth - frame) + size);
}

void anyv_record(const struct anyv_path *path, const struct anyv_packet *packet,
		 const void *payload)
{
	if (packet->opcode == ANYV_OPCODE_FRAME)
		append(payload, packet->length);
	else if (packet->length <= ANYV_MAX_PAYLOAD)
		record_packet(path, packet, payload);
}
