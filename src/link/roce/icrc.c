#include "link/roce/icrc.h"

#include "base/util.h"
#include "fabric/identity.h"
#include "link/roce/codec.h"
#include "link/roce/crc.h"

#include <endian.h>
#include <netinet/in.h>
#include <pthread.h>
#include <string.h>

#define LRH_SIZE 8 /* InfiniBand's local route header, which RoCE replaces with ones */
#define IPV4_SIZE 20
#define IPV4_ID_OFFSET 4
#define IPV4_DONT_FRAGMENT 0x4000
#define IPV6_SIZE 40
#define UDP_SIZE 8

/* Up to here, copying a packet next to its envelope costs less than summing the two apart. */
#define SHORT_PACKET 128

/* Polynomials are reflected: the top bit is the constant term. */
#define POLYNOMIAL 0xedb88320U
#define ONE 0x80000000U

static void put16(uint8_t *field, size_t value)
{
	field[0] = (uint8_t)(value >> 8);
	field[1] = (uint8_t)value;
}

uint32_t anyv_icrc_begin(const struct anyv_envelope *envelope, const uint8_t *bth,
			 const uint8_t *end, size_t size)
{
	size_t present = (size_t)(end - bth);
	size_t copied = present <= SHORT_PACKET ? present : ANYV_BTH_SIZE;
	uint8_t masked[LRH_SIZE + IPV6_SIZE + UDP_SIZE + SHORT_PACKET];
	uint8_t *ip = masked + LRH_SIZE;
	uint8_t *udp;

	/* Fields that a router may change count as ones. */
	memset(masked, 0xff, sizeof(masked) - SHORT_PACKET);
	if (anyv_gid_is_ipv4(&envelope->destination)) {
		ip[0] = 0x45;
		put16(ip + 2, IPV4_SIZE + UDP_SIZE + size);
		put16(ip + IPV4_ID_OFFSET, envelope->id);
		put16(ip + 6, IPV4_DONT_FRAGMENT);
		ip[9] = IPPROTO_UDP;
		memcpy(ip + 12, envelope->source.raw + 12, 4);
		memcpy(ip + 16, envelope->destination.raw + 12, 4);
		udp = ip + IPV4_SIZE;
	} else {
		ip[0] = 0x6f;
		put16(ip + 4, UDP_SIZE + size);
		ip[6] = IPPROTO_UDP;
		memcpy(ip + 8, envelope->source.raw, 16);
		memcpy(ip + 24, envelope->destination.raw, 16);
		udp = ip + IPV6_SIZE;
	}
	put16(udp, envelope->source_port);
	put16(udp + 2, ANYV_ROCE_PORT);
	put16(udp + 4, UDP_SIZE + size);
	memcpy(udp + UDP_SIZE, bth, copied);
	udp[UDP_SIZE + ANYV_BTH_QPN_OFFSET] = 0xff; /* the congestion bits */
	return anyv_crc32(anyv_crc32(0, masked, (size_t)(udp - masked) + UDP_SIZE + copied),
			  bth + copied, present - copied);
}

void anyv_icrc_store(uint32_t crc, uint8_t *trailer)
{
	crc = htole32(crc);
	memcpy(trailer, &crc, sizeof(crc));
}

/* rewinds[n] is x^(-32n): multiplying by it runs the CRC register back over n words. */
static uint32_t rewinds[(IPV4_SIZE + UDP_SIZE + ANYV_MAX_PACKET) / 4];

static void fill_rewinds(void)
{
	uint32_t power = ONE;

	for (size_t words = 0; words < ANYV_COUNT(rewinds); words++) {
		rewinds[words] = power;
		for (int bit = 0; bit < 32; bit++)
			power = power & ONE ? (power ^ POLYNOMIAL) << 1 | 1 : power << 1;
	}
}

static uint32_t multiply(uint32_t a, uint32_t b)
{
	uint32_t product = 0;

	for (; a; a <<= 1) {
		product ^= b & -(a >> 31);
		b = b >> 1 ^ (POLYNOMIAL & -(b & 1));
	}
	return product;
}

/* A CRC is linear, so a wrong identification changes it by the error itself, run forward over the
 * rest of the packet. Run back, the difference must fit the field's two bytes. */
static bool solve_id(struct anyv_envelope *envelope, uint32_t difference, size_t size)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	size_t distance = IPV4_SIZE - IPV4_ID_OFFSET + UDP_SIZE + size - ANYV_ICRC_SIZE;

	pthread_once(&once, fill_rewinds);

	uint32_t error = multiply(difference, rewinds[distance / 4]);

	if (error > UINT16_MAX)
		return false;
	envelope->id ^= __builtin_bswap16((uint16_t)error);
	return true;
}

bool anyv_icrc_verify(struct anyv_envelope *envelope, const uint8_t *bytes, size_t size)
{
	uint32_t crc = anyv_icrc_begin(envelope, bytes, bytes + size - ANYV_ICRC_SIZE, size);
	uint32_t carried;

	memcpy(&carried, bytes + size - ANYV_ICRC_SIZE, sizeof(carried));

	uint32_t difference = crc ^ le32toh(carried);

	return !difference ||
	       (anyv_gid_is_ipv4(&envelope->destination) && solve_id(envelope, difference, size));
}
