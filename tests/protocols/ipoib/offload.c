/* Cutting and joining, against a checksum that is computed the slow way. */
#include "base/offload.h"

#include "base/checksum.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>

#include "harness/check.h"

enum { TCP_HEADER = 32, FLAGS = 13, CHECKSUM = 16, MSS = 1001, SEGMENTS = 5 };

static uint8_t whole[UINT16_MAX], segments[SEGMENTS][2 * MSS], joined[UINT16_MAX];
static uint32_t whole_length, lengths[SEGMENTS], tcp;
static struct virtio_net_hdr offload;

static uint64_t pseudo_header(const uint8_t *packet, uint32_t length)
{
	size_t addresses = tcp == 20 ? 8 : 32;

	return anyv_checksum_add((uint64_t)htons(IPPROTO_TCP) + htons((uint16_t)(length - tcp)),
				 packet + tcp - addresses, addresses);
}

static bool is_intact(const uint8_t *packet, uint32_t length)
{
	return !(tcp == 20 && anyv_checksum(packet, tcp)) &&
	       !anyv_checksum_finish(anyv_checksum_add(pseudo_header(packet, length), packet + tcp,
						       length - tcp));
}

static void put(uint8_t *at, uint16_t word)
{
	memcpy(at, &word, sizeof(word));
}

/* As the kernel hands it over. Its id and its sequence number are about to wrap. */
static void make_packet(int version, uint32_t size, uint8_t filler)
{
	static const uint8_t ipv4[20] = { 0x45, 0, 0,  0, 0xff, 0xfe, 0x40, 0, 64, IPPROTO_TCP,
					  0,	0, 10, 0, 0,	1,    10,   0, 0,  2 };
	static const uint8_t ipv6[40] = { 0x60, [6] = IPPROTO_TCP, 64, 0xfd, [23] = 1,
					  0xfd, [39] = 2 };
	static const uint8_t header[TCP_HEADER] = {
		0, 1, 0,	2, 0xff, 0xff, 0xfc, 0, [12] = 8 << 4, TH_ACK | TH_PUSH,
		9, 9, [20] = 1, 1, 8,	 10
	};

	tcp = version == 4 ? sizeof(ipv4) : sizeof(ipv6);
	whole_length = tcp + TCP_HEADER + size;
	memcpy(whole, version == 4 ? ipv4 : ipv6, tcp);
	memcpy(whole + tcp, header, sizeof(header));
	for (uint32_t i = 0; i < size; i++)
		whole[tcp + TCP_HEADER + i] = (uint8_t)(filler | (i * 7 + i / 251));
	put(whole + (version == 4 ? 2 : 4),
	    htons((uint16_t)(whole_length - (version == 4 ? 0 : tcp))));
	if (version == 4)
		put(whole + 10, anyv_checksum(whole, tcp));
	put(whole + tcp + CHECKSUM,
	    (uint16_t)~anyv_checksum_finish(pseudo_header(whole, whole_length)));
	offload = (struct virtio_net_hdr){ VIRTIO_NET_HDR_F_NEEDS_CSUM,
					   version == 4 ? VIRTIO_NET_HDR_GSO_TCPV4
							: VIRTIO_NET_HDR_GSO_TCPV6,
					   (uint16_t)(tcp + TCP_HEADER),
					   MSS,
					   (uint16_t)tcp,
					   CHECKSUM };
}

static void make_segments(int version)
{
	struct anyv_cutter cutter;

	make_packet(version, SEGMENTS * MSS - 100, 0);
	CHECK(anyv_cutter_start(&cutter, &offload, whole, whole_length));
	for (int i = 0; i < SEGMENTS; i++) {
		struct iovec rest = anyv_cut(&cutter, segments[i]);

		memcpy(segments[i] + cutter.payload, rest.iov_base, rest.iov_len);
		lengths[i] = cutter.payload + (uint32_t)rest.iov_len;
		CHECK(is_intact(segments[i], lengths[i]));
		CHECK_EQ(segments[i][tcp + FLAGS], i < SEGMENTS - 1 ? TH_ACK : TH_ACK | TH_PUSH);
	}
	CHECK_EQ(cutter.next, whole_length);
}

/* Returns how many the joiner takes. */
static int join(struct anyv_joiner *joiner)
{
	int count = 0;

	while (count < SEGMENTS && anyv_joiner_add(joiner, segments[count], lengths[count]))
		count++;
	return count;
}

static void checksums_are_completed_at_every_length(void)
{
	for (uint32_t size = 0; size < 200; size++) {
		make_packet(size % 2 ? 4 : 6, size, 0);
		CHECK(anyv_complete_checksum(&offload, whole, whole_length));
		CHECK(is_intact(whole, whole_length));
	}
	make_packet(4, UINT16_MAX - 20 - TCP_HEADER, 0xff);
	CHECK(anyv_complete_checksum(&offload, whole, whole_length));
	CHECK(is_intact(whole, whole_length));
	CHECK_NOT(anyv_complete_checksum(&offload, whole, tcp + CHECKSUM + 1));
}

static void joining_undoes_cutting(void)
{
	for (int version = 4; version <= 6; version += 2) {
		struct anyv_joiner joiner = { 0 };
		uint8_t *end = joined;

		make_segments(version);
		CHECK_EQ(join(&joiner), SEGMENTS);
		CHECK_NOT(joiner.open);
		CHECK_EQ(anyv_joiner_finish(&joiner), 1 + SEGMENTS);
		for (int i = 1; i <= SEGMENTS; i++)
			end = mempcpy(end, joiner.pieces[i].iov_base, joiner.pieces[i].iov_len);
		CHECK_EQ(end - joined, whole_length);
		CHECK_BYTES(joined, whole, whole_length);
		CHECK_BYTES(&joiner.offload, &offload, sizeof(offload));
	}
}

/* With its checksums mended, a changed header belongs to some other packet. */
static void a_changed_segment_is_not_joined(void)
{
	for (int version = 4; version <= 6; version += 2)
		for (uint32_t at = 0; at < 2 * (40 + TCP_HEADER); at++) {
			struct anyv_joiner joiner = { 0 };
			uint8_t *segment = segments[2];
			uint32_t place = at / 2;

			make_segments(version);
			segment[place] ^= 0x10;
			if (at % 2 && place < tcp + TCP_HEADER &&
			    place / 2 != (tcp + CHECKSUM) / 2 &&
			    !(version == 4 && place / 2 == 5)) {
				if (version == 4) {
					put(segment + 10, 0);
					put(segment + 10, anyv_checksum(segment, tcp));
				}
				put(segment + tcp + CHECKSUM,
				    (uint16_t)~anyv_checksum_finish(
					    pseudo_header(segment, lengths[2])));
				CHECK(anyv_complete_checksum(&offload, segment, lengths[2]));
			}
			CHECK_EQ(join(&joiner), 2);
		}
}

static void a_damaged_first_segment_goes_alone_and_unvouched(void)
{
	struct anyv_joiner joiner = { 0 };

	make_segments(4);
	segments[0][500] ^= 1;
	CHECK_EQ(join(&joiner), 1);
	CHECK_EQ(anyv_joiner_finish(&joiner), 2);
	CHECK_EQ(joiner.offload.flags, 0);
	CHECK_EQ(joiner.offload.gso_type, VIRTIO_NET_HDR_GSO_NONE);
}

int main(void)
{
	const struct test cases[] = {
		TEST(checksums_are_completed_at_every_length),
		TEST(joining_undoes_cutting),
		TEST(a_changed_segment_is_not_joined),
		TEST(a_damaged_first_segment_goes_alone_and_unvouched),
	};

	return RUN_TESTS(cases, NULL, NULL);
}
