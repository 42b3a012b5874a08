#include "ulp/ipoib/wire.h"

#include "base/checksum.h"
#include "base/util.h"

#include <net/ethernet.h>
#include <net/if_arp.h>
#include <netinet/icmp6.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/ip_icmp.h>

enum { HANDSHAKE_TYPE = 0x88b5 }; /* IEEE 802's first EtherType for local experiments */
enum { RC_FLAG = 0x80, QPN_MASK = 0xffffff, HOP_LIMIT = 255, QUOTED_BYTES = 64 };

struct link_address {
	uint32_t flags_and_qpn;
	uint8_t gid[16];
};

struct arp {
	struct arphdr header;
	struct link_address sender;
	uint32_t source;
	struct link_address recipient;
	uint32_t target;
};

struct link_option {
	uint8_t type, eights;
	uint16_t reserved;
	struct link_address address;
};

/* Solicitations and advertisements have one layout. */
struct discovery {
	struct ip6_hdr ip;
	struct nd_neighbor_advert message;
	struct link_option option;
};

struct handshake {
	uint32_t step; /* from 0 for CONNECT */
	struct link_address sender;
	uint32_t active_qpn, passive_qpn, psn, receive_size, mtu;
};

bool anyv_ipoib_is_multicast(const struct in6_addr *address)
{
	if (!IN6_IS_ADDR_V4MAPPED(address))
		return IN6_IS_ADDR_MULTICAST(address);
	return IN_MULTICAST(ntohl(address->s6_addr32[3])) ||
	       address->s6_addr32[3] == INADDR_BROADCAST;
}

struct in6_addr anyv_ipoib_all_hosts(const struct in6_addr *family)
{
	if (IN6_IS_ADDR_V4MAPPED(family))
		return anyv_ipv4_mapped(&(in_addr_t){ INADDR_BROADCAST });
	return (struct in6_addr){ .s6_addr = { 0xff, 0x02, [15] = 1 } };
}

struct in6_addr anyv_ipoib_solicited_group(const struct in6_addr *address)
{
	struct in6_addr group = { .s6_addr = { 0xff, 0x02, [11] = 1, 0xff } };

	if (IN6_IS_ADDR_V4MAPPED(address))
		return anyv_ipoib_all_hosts(address);
	memcpy(group.s6_addr + 13, address->s6_addr + 13, 3);
	return group;
}

union ibv_gid anyv_ipoib_mgid(const struct in6_addr *group)
{
	union ibv_gid mgid = { .raw = { 0xff, 0x12, 0x60, 0x1b, 0xff, 0xff } };

	if (!IN6_IS_ADDR_V4MAPPED(group)) {
		memcpy(mgid.raw + 6, group->s6_addr + 6, 10);
		return mgid;
	}
	mgid.raw[2] = 0x40;
	memcpy(mgid.raw + 12, group->s6_addr + 12, 4);
	if (group->s6_addr32[3] != INADDR_BROADCAST)
		mgid.raw[12] &= 0x0f;
	return mgid;
}

static struct link_address pack_address(const struct anyv_ipoib_address *address)
{
	struct link_address packed = {
		.flags_and_qpn = htonl(address->qpn | (address->connects ? RC_FLAG : 0U) << 24)
	};

	memcpy(packed.gid, address->gid.raw, sizeof(packed.gid));
	return packed;
}

static struct anyv_ipoib_address unpack_address(const struct link_address *packed)
{
	uint32_t word = ntohl(packed->flags_and_qpn);
	struct anyv_ipoib_address address = { .qpn = word & QPN_MASK,
					      .connects = word >> 24 & RC_FLAG };

	memcpy(address.gid.raw, packed->gid, sizeof(packed->gid));
	return address;
}

static uint16_t icmp6_checksum(const struct ip6_hdr *ip, const void *message)
{
	uint32_t rest[] = { htonl(ntohs(ip->ip6_plen)), htonl(IPPROTO_ICMPV6) };
	uint64_t sum = anyv_checksum_add(0, &ip->ip6_src, sizeof(ip->ip6_src));

	sum = anyv_checksum_add(sum, &ip->ip6_dst, sizeof(ip->ip6_dst));
	sum = anyv_checksum_add(sum, rest, sizeof(rest));
	return anyv_checksum_finish(anyv_checksum_add(sum, message, ntohs(ip->ip6_plen)));
}

static struct ip6_hdr icmp6_header(struct in6_addr from, struct in6_addr to, size_t length)
{
	struct ip6_hdr ip = { .ip6_src = from, .ip6_dst = to };

	ip.ip6_flow = htonl(6U << 28);
	ip.ip6_plen = htons((uint16_t)length);
	ip.ip6_nxt = IPPROTO_ICMPV6;
	ip.ip6_hlim = HOP_LIMIT;
	return ip;
}

static struct arphdr arp_header(bool request)
{
	return (struct arphdr){ htons(ARPHRD_INFINIBAND), htons(ETHERTYPE_IP),
				sizeof(struct link_address), sizeof(in_addr_t),
				htons(request ? ARPOP_REQUEST : ARPOP_REPLY) };
}

static enum anyv_ipoib_kind decode_arp(const uint8_t *body, size_t length,
				       struct anyv_ipoib_frame *frame)
{
	struct arphdr expected;
	struct arp arp;
	bool request;

	if (length < sizeof(arp))
		return ANYV_IPOIB_INVALID;
	memcpy(&arp, body, sizeof(arp));
	request = arp.header.ar_op == htons(ARPOP_REQUEST);
	expected = arp_header(request);
	if (memcmp(&arp.header, &expected, sizeof(expected)) != 0)
		return ANYV_IPOIB_INVALID;
	frame->sender = unpack_address(&arp.sender);
	frame->source = anyv_ipv4_mapped(&arp.source);
	frame->target = anyv_ipv4_mapped(&arp.target);
	return request ? ANYV_IPOIB_SOLICIT : ANYV_IPOIB_ADVERTISE;
}

static enum anyv_ipoib_kind decode_ipv6(const uint8_t *body, size_t length,
					struct anyv_ipoib_frame *frame)
{
	size_t at = offsetof(struct discovery, option);
	struct discovery packet;
	bool solicits;

	if (length < at)
		return ANYV_IPOIB_IP;
	memcpy(&packet, body, at);
	solicits = packet.message.nd_na_type == ND_NEIGHBOR_SOLICIT;
	if (packet.ip.ip6_nxt != IPPROTO_ICMPV6 ||
	    (!solicits && packet.message.nd_na_type != ND_NEIGHBOR_ADVERT))
		return ANYV_IPOIB_IP;
	if (packet.ip.ip6_hlim != HOP_LIMIT ||
	    sizeof(packet.ip) + ntohs(packet.ip.ip6_plen) != length ||
	    icmp6_checksum(&packet.ip, body + sizeof(packet.ip)))
		return ANYV_IPOIB_INVALID;
	frame->source = solicits ? packet.ip.ip6_src : packet.message.nd_na_target;
	frame->target = solicits ? packet.message.nd_na_target : packet.ip.ip6_dst;
	if (IN6_IS_ADDR_V4MAPPED(&frame->source) || IN6_IS_ADDR_V4MAPPED(&frame->target))
		return ANYV_IPOIB_INVALID;
	for (; at + sizeof(packet.option) <= length && body[at + 1];
	     at += 8 * (size_t)body[at + 1]) {
		memcpy(&packet.option, body + at, sizeof(packet.option));
		if (packet.option.eights == sizeof(packet.option) / 8 &&
		    packet.option.type ==
			    (solicits ? ND_OPT_SOURCE_LINKADDR : ND_OPT_TARGET_LINKADDR)) {
			frame->sender = unpack_address(&packet.option.address);
			return solicits ? ANYV_IPOIB_SOLICIT : ANYV_IPOIB_ADVERTISE;
		}
	}
	return ANYV_IPOIB_INVALID;
}

static enum anyv_ipoib_kind decode_handshake(const uint8_t *body, size_t length,
					     struct anyv_ipoib_frame *frame)
{
	struct handshake message;

	if (length < sizeof(message))
		return ANYV_IPOIB_INVALID;
	memcpy(&message, body, sizeof(message));
	frame->sender = unpack_address(&message.sender);
	frame->active_qpn = ntohl(message.active_qpn) & QPN_MASK;
	frame->passive_qpn = ntohl(message.passive_qpn) & QPN_MASK;
	frame->psn = ntohl(message.psn) & QPN_MASK;
	frame->receive_size = ntohl(message.receive_size);
	frame->mtu = ntohl(message.mtu);
	if (ntohl(message.step) > ANYV_IPOIB_DISCONNECT - ANYV_IPOIB_CONNECT ||
	    frame->mtu < IBV_MTU_256 || frame->mtu > IBV_MTU_4096 || frame->receive_size < 256)
		return ANYV_IPOIB_INVALID;
	return ANYV_IPOIB_CONNECT + ntohl(message.step);
}

void anyv_ipoib_decode(const uint8_t *bytes, size_t length, struct anyv_ipoib_frame *frame)
{
	const uint8_t *body;

	*frame = (struct anyv_ipoib_frame){ .kind = ANYV_IPOIB_INVALID };
	if (length <= ANYV_IPOIB_HEADER)
		return;
	body = bytes + ANYV_IPOIB_HEADER;
	length -= ANYV_IPOIB_HEADER;
	switch (bytes[0] << 8 | bytes[1]) {
	case ETHERTYPE_IP:
		frame->kind = ANYV_IPOIB_IP;
		break;
	case ETHERTYPE_IPV6:
		frame->kind = decode_ipv6(body, length, frame);
		break;
	case ETHERTYPE_ARP:
		frame->kind = decode_arp(body, length, frame);
		break;
	case HANDSHAKE_TYPE:
		frame->kind = decode_handshake(body, length, frame);
		break;
	}
}

static void put_header(uint8_t *bytes, uint16_t type)
{
	memcpy(bytes, (uint16_t[]){ htons(type), 0 }, ANYV_IPOIB_HEADER);
}

static uint32_t put_frame(uint8_t *bytes, uint16_t type, const void *body, uint32_t length)
{
	put_header(bytes, type);
	memcpy(bytes + ANYV_IPOIB_HEADER, body, length);
	return ANYV_IPOIB_HEADER + length;
}

static uint32_t encode_discovery(const struct anyv_ipoib_frame *frame, uint8_t *bytes)
{
	struct discovery packet = { .option = { .eights = sizeof(packet.option) / 8,
						.address = pack_address(&frame->sender) } };
	struct in6_addr destination = frame->target;

	if (frame->kind == ANYV_IPOIB_SOLICIT) {
		destination = anyv_ipoib_solicited_group(&frame->target);
		packet.message.nd_na_type = ND_NEIGHBOR_SOLICIT;
		packet.message.nd_na_target = frame->target;
		packet.option.type = ND_OPT_SOURCE_LINKADDR;
	} else {
		packet.message.nd_na_type = ND_NEIGHBOR_ADVERT;
		packet.message.nd_na_target = frame->source;
		packet.message.nd_na_flags_reserved = ND_NA_FLAG_OVERRIDE;
		packet.option.type = ND_OPT_TARGET_LINKADDR;
		if (IN6_ARE_ADDR_EQUAL(&frame->source, &frame->target))
			destination = anyv_ipoib_all_hosts(&frame->source);
		else
			packet.message.nd_na_flags_reserved |= ND_NA_FLAG_SOLICITED;
	}
	packet.ip = icmp6_header(frame->source, destination, sizeof(packet) - sizeof(packet.ip));
	packet.message.nd_na_cksum =
		icmp6_checksum(&packet.ip, (char *)&packet + sizeof(packet.ip));
	return put_frame(bytes, ETHERTYPE_IPV6, &packet, sizeof(packet));
}

uint32_t anyv_ipoib_encode(const struct anyv_ipoib_frame *frame, uint8_t *bytes)
{
	if (frame->kind >= ANYV_IPOIB_CONNECT) {
		struct handshake message = { htonl(frame->kind - ANYV_IPOIB_CONNECT),
					     pack_address(&frame->sender),
					     htonl(frame->active_qpn),
					     htonl(frame->passive_qpn),
					     htonl(frame->psn),
					     htonl(frame->receive_size),
					     htonl(frame->mtu) };

		return put_frame(bytes, HANDSHAKE_TYPE, &message, sizeof(message));
	}
	if (IN6_IS_ADDR_V4MAPPED(&frame->source)) {
		struct arp arp = { arp_header(frame->kind == ANYV_IPOIB_SOLICIT),
				   pack_address(&frame->sender), frame->source.s6_addr32[3],
				   pack_address(&frame->recipient), frame->target.s6_addr32[3] };

		return put_frame(bytes, ETHERTYPE_ARP, &arp, sizeof(arp));
	}
	return encode_discovery(frame, bytes);
}

bool anyv_ipoib_wrap(uint8_t *bytes, size_t length, struct anyv_ipoib_packet *packet)
{
	const uint8_t *ip = bytes + ANYV_IPOIB_HEADER;

	if (length >= ANYV_IPOIB_HEADER + sizeof(struct ip) && ip[0] >> 4 == 4) {
		put_header(bytes, ETHERTYPE_IP);
		packet->destination = anyv_ipv4_mapped(ip + offsetof(struct ip, ip_dst));
		packet->reports_membership = ip[offsetof(struct ip, ip_p)] == IPPROTO_IGMP;
		return true;
	}
	if (length < ANYV_IPOIB_HEADER + sizeof(struct ip6_hdr) || ip[0] >> 4 != 6)
		return false;
	put_header(bytes, ETHERTYPE_IPV6);
	memcpy(&packet->destination, ip + offsetof(struct ip6_hdr, ip6_dst),
	       sizeof(struct in6_addr));
	/* MLD is what carries a router alert to a group. */
	packet->reports_membership = ip[offsetof(struct ip6_hdr, ip6_nxt)] == IPPROTO_HOPOPTS &&
				     IN6_IS_ADDR_MULTICAST(&packet->destination);
	return !IN6_IS_ADDR_V4MAPPED(&packet->destination);
}

static uint32_t too_big_for_ipv4(const uint8_t *quote, size_t quoted, uint32_t mtu, uint8_t *reply)
{
	struct {
		struct ip ip;
		struct icmphdr icmp;
		uint8_t quote[QUOTED_BYTES];
	} packet = { .ip = { .ip_v = 4, .ip_hl = 5, .ip_ttl = HOP_LIMIT, .ip_p = IPPROTO_ICMP },
		     .icmp = { .type = ICMP_DEST_UNREACH, .code = ICMP_FRAG_NEEDED } };

	memcpy(packet.quote, quote, quoted);
	memcpy(&packet.ip.ip_src, quote + offsetof(struct ip, ip_dst), sizeof(in_addr_t));
	memcpy(&packet.ip.ip_dst, quote + offsetof(struct ip, ip_src), sizeof(in_addr_t));
	packet.ip.ip_len = htons(sizeof(packet));
	packet.ip.ip_sum = anyv_checksum(&packet.ip, sizeof(packet.ip));
	packet.icmp.un.frag.mtu = htons((uint16_t)mtu);
	packet.icmp.checksum = anyv_checksum((char *)&packet + sizeof(packet.ip),
					     sizeof(packet) - sizeof(packet.ip));
	memcpy(reply, &packet, sizeof(packet));
	return sizeof(packet);
}

uint32_t anyv_ipoib_too_big(const uint8_t *bytes, size_t length, uint32_t mtu, uint8_t *reply)
{
	const uint8_t *quote = bytes + ANYV_IPOIB_HEADER;
	size_t quoted = ANYV_MIN(length - ANYV_IPOIB_HEADER, QUOTED_BYTES);
	struct {
		struct ip6_hdr ip;
		struct icmp6_hdr icmp;
		uint8_t quote[QUOTED_BYTES];
	} packet = { .icmp.icmp6_type = ICMP6_PACKET_TOO_BIG };

	if (quote[0] >> 4 == 4)
		return too_big_for_ipv4(quote, quoted, mtu, reply);
	memcpy(packet.quote, quote, quoted);
	memcpy(&packet.ip, quote, sizeof(packet.ip));
	packet.ip = icmp6_header(packet.ip.ip6_dst, packet.ip.ip6_src,
				 sizeof(packet) - sizeof(packet.ip));
	packet.icmp.icmp6_mtu = htonl(mtu);
	packet.icmp.icmp6_cksum = icmp6_checksum(&packet.ip, (char *)&packet + sizeof(packet.ip));
	memcpy(reply, &packet, sizeof(packet));
	return sizeof(packet);
}
