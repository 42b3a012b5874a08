#include "device/frame.h"

#include "base/checksum.h"

#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>

/* The frame's first `size` bytes end somewhere after `start`, and the IP packet at `end`. */
static void parse_segment(const uint8_t *frame, size_t size, size_t start, size_t end,
			  struct anyv_frame_headers *headers)
{
	struct anyv_frame_fields *fields = &headers->fields;
	size_t least =
		fields->protocol == IPPROTO_TCP ? sizeof(struct tcphdr) : sizeof(struct udphdr);

	if ((fields->protocol != IPPROTO_TCP && fields->protocol != IPPROTO_UDP) ||
	    start + least > size || start + least > end)
		return;
	memcpy(&fields->src_port, frame + start, sizeof(fields->src_port));
	memcpy(&fields->dst_port, frame + start + 2, sizeof(fields->dst_port));
	headers->segment = start;
	headers->length = end - start;
	headers->is_whole = end <= size;
}

static void parse_ipv4(const uint8_t *frame, size_t size, struct anyv_frame_headers *headers)
{
	struct anyv_frame_fields *fields = &headers->fields;
	struct iphdr ip;
	size_t end;

	if (headers->ip + sizeof(ip) > size)
		return;
	memcpy(&ip, frame + headers->ip, sizeof(ip));
	end = headers->ip + (size_t)ip.ihl * 4;
	if (ip.version != 4 || end < headers->ip + sizeof(ip) || end > size)
		return;
	fields->ip_version = 4;
	fields->protocol = ip.protocol;
	fields->tos = ip.tos;
	memcpy(fields->src_ip, &ip.saddr, sizeof(ip.saddr));
	memcpy(fields->dst_ip, &ip.daddr, sizeof(ip.daddr));
	if (!(ntohs(ip.frag_off) & (IP_MF | IP_OFFMASK)))
		parse_segment(frame, size, end, headers->ip + ntohs(ip.tot_len), headers);
}

static void parse_ipv6(const uint8_t *frame, size_t size, struct anyv_frame_headers *headers)
{
	struct anyv_frame_fields *fields = &headers->fields;
	struct ip6_hdr ip;
	size_t end = headers->ip + sizeof(ip);

	if (end > size || frame[headers->ip] >> 4 != 6)
		return;
	memcpy(&ip, frame + headers->ip, sizeof(ip));
	fields->ip_version = 6;
	fields->protocol = ip.ip6_nxt;
	fields->tos = (uint8_t)(ntohl(ip.ip6_flow) >> 20);
	fields->flow_label = ip.ip6_flow & htonl(0xfffff);
	memcpy(fields->src_ip, &ip.ip6_src, sizeof(ip.ip6_src));
	memcpy(fields->dst_ip, &ip.ip6_dst, sizeof(ip.ip6_dst));
	parse_segment(frame, size, end, end + ntohs(ip.ip6_plen), headers);
}

void anyv_frame_parse(const uint8_t *frame, size_t size, struct anyv_frame_headers *headers)
{
	struct anyv_frame_fields *fields = &headers->fields;

	*headers = (struct anyv_frame_headers){ .ip = ETH_HLEN };
	if (size < ETH_HLEN)
		return;
	memcpy(fields, frame, ETH_HLEN);
	if (fields->ether_type == htons(ETHERTYPE_VLAN) && size >= ANYV_FRAME_OVERHEAD) {
		fields->has_vlan = true;
		memcpy(&fields->vlan_tag, frame + ETH_HLEN, sizeof(fields->vlan_tag));
		memcpy(&fields->ether_type, frame + ETH_HLEN + 2, sizeof(fields->ether_type));
		headers->ip = ANYV_FRAME_OVERHEAD;
	}
	if (fields->ether_type == htons(ETHERTYPE_IP))
		parse_ipv4(frame, size, headers);
	else if (fields->ether_type == htons(ETHERTYPE_IPV6))
		parse_ipv6(frame, size, headers);
}

static uint8_t *add_if(uint64_t wanted, uint8_t *end, const void *field, size_t size)
{
	return wanted ? mempcpy(end, field, size) : end;
}

uint32_t anyv_frame_hash(const struct anyv_frame_headers *headers, uint64_t fields,
			 const uint8_t key[ANYV_RSS_KEY_SIZE])
{
	const struct anyv_frame_fields *has = &headers->fields;
	size_t address_size = has->ip_version == 4 ? 4 : 16;
	uint8_t input[ANYV_RSS_KEY_SIZE - 4], *end = input;
	uint64_t window = 0;
	uint32_t hash = 0;

	fields &= (has->ip_version == 4 ? ANYV_RSS_IPV4 : 0U) |
		  (has->ip_version == 6 ? ANYV_RSS_IPV6 : 0U) |
		  (!headers->segment		  ? 0U
		   : has->protocol == IPPROTO_TCP ? ANYV_RSS_TCP
						  : ANYV_RSS_UDP);
	end = add_if(fields & (IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_SRC_IPV6), end, has->src_ip,
		     address_size);
	end = add_if(fields & (IBV_RX_HASH_DST_IPV4 | IBV_RX_HASH_DST_IPV6), end, has->dst_ip,
		     address_size);
	end = add_if(fields & (IBV_RX_HASH_SRC_PORT_TCP | IBV_RX_HASH_SRC_PORT_UDP), end,
		     &has->src_port, 2);
	end = add_if(fields & (IBV_RX_HASH_DST_PORT_TCP | IBV_RX_HASH_DST_PORT_UDP), end,
		     &has->dst_port, 2);
	for (size_t i = 0; i < 4; i++)
		window = window << 8 | *key++;
	/* Each bit that is set adds the 32 bits of the key that start at its place. */
	for (const uint8_t *byte = input; byte < end; byte++) {
		window = window << 8 | *key++;
		for (unsigned bit = 0; bit < 8; bit++)
			hash ^= *byte >> bit & 1 ? (uint32_t)(window >> (bit + 1)) : 0;
	}
	return hash;
}

static size_t ipv4_header_size(const uint8_t *frame, const struct anyv_frame_headers *headers)
{
	return (size_t)(frame[headers->ip] & 0xf) * 4;
}

static size_t checksum_offset(const struct anyv_frame_headers *headers)
{
	return headers->segment + (headers->fields.protocol == IPPROTO_TCP
					   ? offsetof(struct tcphdr, check)
					   : offsetof(struct udphdr, check));
}

static bool has_checksum(const uint8_t *frame, const struct anyv_frame_headers *headers)
{
	return headers->fields.protocol != IPPROTO_UDP ||
	       memcmp(frame + checksum_offset(headers), "\0", sizeof(uint16_t)) != 0;
}

static uint16_t sum_segment(const uint8_t *frame, const struct anyv_frame_headers *headers)
{
	const struct anyv_frame_fields *fields = &headers->fields;
	uint64_t sum = (uint64_t)htons(fields->protocol) + htons((uint16_t)headers->length);

	sum = anyv_checksum_add(sum, fields->src_ip, sizeof(fields->src_ip));
	sum = anyv_checksum_add(sum, fields->dst_ip, sizeof(fields->dst_ip));
	return anyv_checksum_finish(
		anyv_checksum_add(sum, frame + headers->segment, headers->length));
}

void anyv_frame_set_checksums(uint8_t *frame, size_t size)
{
	struct anyv_frame_headers headers;
	uint16_t sum;

	anyv_frame_parse(frame, size, &headers);
	if (headers.fields.ip_version == 4) {
		uint8_t *place =
			memset(frame + headers.ip + offsetof(struct iphdr, check), 0, sizeof(sum));

		sum = anyv_checksum(frame + headers.ip, ipv4_header_size(frame, &headers));
		memcpy(place, &sum, sizeof(sum));
	}
	if (!headers.is_whole)
		return;
	memset(frame + checksum_offset(&headers), 0, sizeof(sum));
	sum = sum_segment(frame, &headers);
	/* To UDP, zero means that there is none. */
	if (!sum && headers.fields.protocol == IPPROTO_UDP)
		sum = UINT16_MAX;
	memcpy(frame + checksum_offset(&headers), &sum, sizeof(sum));
}

bool anyv_frame_checksums_are_right(const uint8_t *frame, const struct anyv_frame_headers *headers)
{
	if (headers->fields.ip_version != 4 || !headers->is_whole ||
	    anyv_checksum(frame + headers->ip, ipv4_header_size(frame, headers)))
		return false;
	return !has_checksum(frame, headers) || !sum_segment(frame, headers);
}

/* The packet whose TCP or UDP header is at `segment`: the frame's own, or one in a tunnel. Gives
 * its offset, or 0. */
static size_t find_ip(const uint8_t *frame, size_t size, size_t from, size_t segment)
{
	for (size_t ip = from; ip < segment; ip++) {
		struct anyv_frame_headers inner = { .ip = ip };

		parse_ipv4(frame, size, &inner);
		parse_ipv6(frame, size, &inner);
		if (inner.segment == segment && segment + inner.length == size)
			return ip;
	}
	return 0;
}

size_t anyv_frame_cut(struct virtio_net_hdr offload, const uint8_t *whole, size_t size,
		      unsigned index, uint8_t frame[ANYV_MAX_FRAME])
{
	/* The cutter needs the sum of a pseudo-header, which LRO does not leave. */
	bool sums_anew = !(offload.flags & VIRTIO_NET_HDR_F_NEEDS_CSUM);
	struct anyv_frame_headers outer;
	struct anyv_cutter cutter;
	size_t segment, ip, length;
	struct iovec rest;

	anyv_frame_parse(whole, size, &outer);
	segment = sums_anew ? outer.segment : offload.csum_start;
	ip = outer.fields.ip_version ? find_ip(whole, size, outer.ip, segment) : 0;
	offload.flags = VIRTIO_NET_HDR_F_NEEDS_CSUM;
	offload.csum_start = (uint16_t)(segment - ip);
	if (!ip || !anyv_cutter_start(&cutter, &offload, whole + ip, (uint32_t)(size - ip)) ||
	    ip + cutter.payload + cutter.segment_size > ANYV_MAX_FRAME ||
	    (cutter.next += index * cutter.segment_size) >= cutter.length)
		return 0;
	rest = anyv_cut(&cutter, mempcpy(frame, whole, ip));
	memcpy(frame + ip + cutter.payload, rest.iov_base, rest.iov_len);
	length = ip + cutter.payload + rest.iov_len;
	if (ip != outer.ip)
		anyv_cut_ip_header(frame + outer.ip, (uint32_t)(length - outer.ip), index);
	if (ip != outer.ip && outer.segment && outer.fields.protocol == IPPROTO_UDP) {
		memcpy(frame + outer.segment + offsetof(struct udphdr, len),
		       &(__be16){ htons((uint16_t)(length - outer.segment)) }, sizeof(__be16));
		sums_anew = has_checksum(whole, &outer);
	}
	if (sums_anew)
		anyv_frame_set_checksums(frame, length);
	return length;
}
