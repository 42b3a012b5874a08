#include "base/offload.h"

#include "base/checksum.h"
#include "base/util.h"

#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>

#define IP(field) offsetof(struct ip, field)
#define IP6(field) offsetof(struct ip6_hdr, field)
#define TCP(field) offsetof(struct tcphdr, field)
#define UDP(field) offsetof(struct udphdr, field)
#define TH_CWR 0x80

static uint16_t get16(const uint8_t *at)
{
	return (uint16_t)(at[0] << 8 | at[1]);
}

static uint32_t get32(const uint8_t *at)
{
	return (uint32_t)get16(at) << 16 | get16(at + 2);
}

static void put16(uint8_t *at, uint32_t value)
{
	at[0] = (uint8_t)(value >> 8);
	at[1] = (uint8_t)value;
}

static void put_checksum(uint8_t *at, uint16_t checksum)
{
	memcpy(at, &checksum, sizeof(checksum));
}

/* anyv_checksum_add() in vectors, for up to 64 KiB. Each lane sums its upper halves, and its whole
 * words with overflow: the difference is its lower halves. */
static ANYV_ALWAYS_INLINE uint64_t add_vectors(uint64_t sum, const uint8_t *bytes, size_t length)
{
	enum { LANES = 8 };
	uint32_t __attribute__((vector_size(4 * LANES))) words = { 0 }, upper = { 0 }, a, b;
	size_t at = 0;

	for (; at + 2 * sizeof(a) <= length; at += 2 * sizeof(a)) {
		memcpy(&a, bytes + at, sizeof(a));
		memcpy(&b, bytes + at + sizeof(a), sizeof(b));
		words += a + b;
		upper += (a >> 16) + (b >> 16);
	}
	words += upper - (upper << 16);
	for (int i = 0; i < LANES; i++)
		sum += words[i];
	for (uint32_t word; at + sizeof(word) <= length; at += sizeof(word)) {
		memcpy(&word, bytes + at, sizeof(word));
		sum += word;
	}
	return anyv_checksum_add(sum, bytes + at, length - at);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static uint64_t add_wide(uint64_t sum, const uint8_t *bytes,
							 size_t length)
{
	return add_vectors(sum, bytes, length);
}
#endif

static uint64_t add(uint64_t sum, const uint8_t *bytes, size_t length)
{
#ifdef __x86_64__
	if (__builtin_cpu_supports("avx2"))
		return add_wide(sum, bytes, length);
#endif
	return add_vectors(sum, bytes, length);
}

bool anyv_complete_checksum(const struct virtio_net_hdr *offload, uint8_t *packet, uint32_t length)
{
	uint32_t start = offload->csum_start, field = start + offload->csum_offset;
	uint16_t checksum;

	if (!(offload->flags & VIRTIO_NET_HDR_F_NEEDS_CSUM))
		return true;
	if (field + sizeof(checksum) > length)
		return false;
	/* The field has the sum of the pseudo-header. To UDP, 0 would mean no checksum. */
	checksum = anyv_checksum_finish(add(0, packet + start, length - start));
	put_checksum(packet + field, checksum ? checksum : UINT16_MAX);
	return true;
}

static bool is_ipv4(const uint8_t *packet)
{
	return packet[0] >> 4 == 4;
}

/* Where the payload starts, or 0 if there is none. */
static uint32_t find_payload(const uint8_t *packet, uint32_t length, uint32_t tcp)
{
	uint32_t payload;

	if (tcp + sizeof(struct tcphdr) > length)
		return 0;
	payload = tcp + 4U * (packet[tcp + TCP(th_flags) - 1] >> 4);
	return payload >= tcp + sizeof(struct tcphdr) && payload < length ? payload : 0;
}

static uint32_t ip_header_size(const uint8_t *packet)
{
	return is_ipv4(packet) ? 4U * (packet[0] & 0xf) : sizeof(struct ip6_hdr);
}

static void set_ip_length(uint8_t *packet, uint32_t length)
{
	if (!is_ipv4(packet)) {
		put16(packet + IP6(ip6_plen), length - (uint32_t)sizeof(struct ip6_hdr));
		return;
	}
	put16(packet + IP(ip_len), length);
	put_checksum(packet + IP(ip_sum), 0);
	put_checksum(packet + IP(ip_sum),
		     anyv_checksum_finish(add(0, packet, ip_header_size(packet))));
}

void anyv_cut_ip_header(uint8_t *packet, uint32_t length, uint32_t index)
{
	if (is_ipv4(packet))
		put16(packet + IP(ip_id), get16(packet + IP(ip_id)) + index);
	set_ip_length(packet, length);
}

bool anyv_cutter_start(struct anyv_cutter *cutter, const struct virtio_net_hdr *offload,
		       const uint8_t *packet, uint32_t length)
{
	uint32_t transport = offload->csum_start,
		 type = offload->gso_type & ~(uint32_t)VIRTIO_NET_HDR_GSO_ECN;
	bool is_udp = type == VIRTIO_NET_HDR_GSO_UDP_L4;
	uint32_t payload = is_udp ? transport + (uint32_t)sizeof(struct udphdr)
				  : find_payload(packet, length, transport);

	*cutter = (struct anyv_cutter){ packet,	 length, offload->gso_size, transport, payload,
					payload, is_udp };
	return payload && payload < length && length <= UINT16_MAX && offload->gso_size &&
	       offload->flags & VIRTIO_NET_HDR_F_NEEDS_CSUM &&
	       (is_udp ||
		type == (is_ipv4(packet) ? VIRTIO_NET_HDR_GSO_TCPV4 : VIRTIO_NET_HDR_GSO_TCPV6)) &&
	       transport >= ANYV_MAX(ip_header_size(packet), sizeof(struct ip));
}

static void cut_tcp_header(uint8_t *tcp, uint32_t done, bool is_last)
{
	uint32_t sequence = get32(tcp + TCP(th_seq)) + done;

	put16(tcp + TCP(th_seq), sequence >> 16);
	put16(tcp + TCP(th_seq) + 2, sequence);
	tcp[TCP(th_flags)] &= (uint8_t) ~((done ? TH_CWR : 0) | (is_last ? 0 : TH_FIN | TH_PUSH));
}

struct iovec anyv_cut(struct anyv_cutter *cutter, uint8_t *segment)
{
	uint32_t done = cutter->next - cutter->payload;
	uint32_t size = ANYV_MIN(cutter->segment_size, cutter->length - cutter->next);
	uint32_t length = cutter->payload + size;
	const uint8_t *payload = cutter->packet + cutter->next;
	uint8_t *header = segment + cutter->transport;
	/* The checksum field has the sum of the pseudo-header, with the whole packet's length. */
	uint64_t sum = htons((uint16_t) ~(cutter->length - length));
	uint16_t checksum;

	memcpy(segment, cutter->packet, cutter->payload);
	sum = add(sum, payload, size);
	cutter->next += size;
	anyv_cut_ip_header(segment, length, done / cutter->segment_size);
	if (cutter->is_udp)
		put16(header + UDP(uh_ulen), length - cutter->transport);
	else
		cut_tcp_header(header, done, cutter->next == cutter->length);
	checksum = anyv_checksum_finish(add(sum, header, cutter->payload - cutter->transport));
	if (cutter->is_udp)
		put_checksum(header + UDP(uh_sum), checksum ? checksum : UINT16_MAX);
	else
		put_checksum(header + TCP(th_sum), checksum);
	return (struct iovec){ (void *)payload, size };
}

/* The offset of TCP's header in a whole packet with no IP options, or 0. */
static uint32_t find_tcp(const uint8_t *packet, uint32_t length)
{
	if (length < sizeof(struct ip6_hdr))
		return 0;
	if (packet[0] == (4 << 4 | sizeof(struct ip) / 4))
		return packet[IP(ip_p)] == IPPROTO_TCP && get16(packet + IP(ip_len)) == length &&
				       !(get16(packet + IP(ip_off)) & ~IP_DF)
			       ? sizeof(struct ip)
			       : 0;
	return packet[0] >> 4 == 6 && packet[IP6(ip6_nxt)] == IPPROTO_TCP &&
			       get16(packet + IP6(ip6_plen)) + sizeof(struct ip6_hdr) == length
		       ? sizeof(struct ip6_hdr)
		       : 0;
}

/* The addresses end the IP header. */
static uint64_t sum_pseudo_header(const uint8_t *packet, uint32_t length, uint32_t tcp)
{
	size_t source = is_ipv4(packet) ? IP(ip_src) : IP6(ip6_src);

	return add((uint64_t)htons(IPPROTO_TCP) + htons((uint16_t)(length - tcp)), packet + source,
		   tcp - source);
}

/* The kernel checks nothing of a joined packet. It gets a damaged segment by itself. */
static bool is_intact(const uint8_t *packet, uint32_t length, uint32_t tcp)
{
	return !(is_ipv4(packet) && anyv_checksum_finish(add(0, packet, tcp))) &&
	       !anyv_checksum_finish(
		       add(sum_pseudo_header(packet, length, tcp), packet + tcp, length - tcp));
}

static bool is_same(const uint8_t *a, const uint8_t *b, size_t from, size_t to)
{
	return !memcmp(a + from, b + from, to - from);
}

/* Whether cutting the joined packet would give these headers next. */
static bool follows(const struct anyv_joiner *joiner, const uint8_t *packet)
{
	const uint8_t *first = joiner->pieces[1].iov_base;
	const uint8_t *first_tcp = first + joiner->tcp, *tcp = packet + joiner->tcp;
	bool same_ip =
		is_ipv4(first)
			? is_same(first, packet, 0, IP(ip_len)) &&
				  get16(packet + IP(ip_id)) ==
					  (uint16_t)(get16(first + IP(ip_id)) + joiner->count) &&
				  is_same(first, packet, IP(ip_off), IP(ip_sum)) &&
				  is_same(first, packet, IP(ip_src), joiner->tcp)
			: is_same(first, packet, 0, IP6(ip6_plen)) &&
				  is_same(first, packet, IP6(ip6_nxt), joiner->tcp);

	return same_ip && is_same(first_tcp, tcp, 0, TCP(th_seq)) &&
	       get32(tcp + TCP(th_seq)) ==
		       get32(first_tcp + TCP(th_seq)) + joiner->length - joiner->payload &&
	       is_same(first_tcp, tcp, TCP(th_ack), TCP(th_flags)) &&
	       (tcp[TCP(th_flags)] & ~TH_PUSH) == TH_ACK &&
	       is_same(first_tcp, tcp, TCP(th_win), TCP(th_sum)) &&
	       is_same(first_tcp, tcp, TCP(th_urp), joiner->payload - joiner->tcp);
}

static void begin_with(struct anyv_joiner *joiner, uint8_t *packet, uint32_t length)
{
	joiner->pieces[1] = (struct iovec){ packet, length };
	joiner->length = length;
	joiner->tcp = find_tcp(packet, length);
	joiner->payload = joiner->tcp ? find_payload(packet, length, joiner->tcp) : 0;
	joiner->segment_size = length - joiner->payload;
	joiner->open = joiner->payload && packet[joiner->tcp + TCP(th_flags)] == TH_ACK;
}

static bool extend(struct anyv_joiner *joiner, uint8_t *packet, uint32_t length)
{
	uint8_t *first = joiner->pieces[1].iov_base;
	uint32_t size = length - joiner->payload, flags = joiner->tcp + (uint32_t)TCP(th_flags);

	if (!joiner->open || length <= joiner->payload || size > joiner->segment_size ||
	    joiner->length + size > UINT16_MAX || find_tcp(packet, length) != joiner->tcp ||
	    !follows(joiner, packet) || !is_intact(packet, length, joiner->tcp) ||
	    (joiner->count == 1 && !is_intact(first, joiner->length, joiner->tcp)))
		return false;
	joiner->pieces[1 + joiner->count] = (struct iovec){ packet + joiner->payload, size };
	joiner->length += size;
	first[flags] = packet[flags];
	joiner->open = size == joiner->segment_size && packet[flags] == TH_ACK;
	return true;
}

bool anyv_joiner_add(struct anyv_joiner *joiner, uint8_t *packet, uint32_t length)
{
	if (!joiner->count)
		begin_with(joiner, packet, length);
	else if (!extend(joiner, packet, length))
		return false;
	joiner->open &= ++joiner->count < ANYV_MOST_JOINED &&
			joiner->length + joiner->segment_size / 2 <= UINT16_MAX;
	return true;
}

int anyv_joiner_finish(struct anyv_joiner *joiner)
{
	uint8_t *first = joiner->pieces[1].iov_base;
	int count = (int)joiner->count;

	/* The kernel puts the rest in pages, which are easier to find than one long buffer. */
	joiner->offload = (struct virtio_net_hdr){ .hdr_len = (uint16_t)joiner->payload };
	joiner->pieces[0] = (struct iovec){ &joiner->offload, sizeof(joiner->offload) };
	joiner->count = 0;
	joiner->open = false;
	if (count < 2)
		return 1 + count;
	joiner->offload.flags = VIRTIO_NET_HDR_F_NEEDS_CSUM;
	joiner->offload.gso_type =
		is_ipv4(first) ? VIRTIO_NET_HDR_GSO_TCPV4 : VIRTIO_NET_HDR_GSO_TCPV6;
	joiner->offload.gso_size = (uint16_t)joiner->segment_size;
	joiner->offload.csum_start = (uint16_t)joiner->tcp;
	joiner->offload.csum_offset = TCP(th_sum);
	set_ip_length(first, joiner->length);
	put_checksum(first + joiner->tcp + TCP(th_sum),
		     (uint16_t)~anyv_checksum_finish(
			     sum_pseudo_header(first, joiner->length, joiner->tcp)));
	return 1 + count;
}
