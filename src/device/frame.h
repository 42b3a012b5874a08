/* Ethernet frames, as flow rules, RSS and checksum offload see them. No state. Any bytes are safe.
 */
#pragma once

#include "base/offload.h"

#include <infiniband/verbs.h>
#include <net/ethernet.h>
#include <stdbool.h>

/* The largest MTU of an interface that is served, with a header and a VLAN tag. */
#define ANYV_FRAME_OVERHEAD (ETH_HLEN + 4)
#define ANYV_MAX_FRAME (9216 + ANYV_FRAME_OVERHEAD)

#define ANYV_RSS_KEY_SIZE 40
#define ANYV_RSS_IPV4 (IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_DST_IPV4)
#define ANYV_RSS_IPV6 (IBV_RX_HASH_SRC_IPV6 | IBV_RX_HASH_DST_IPV6)
#define ANYV_RSS_TCP (IBV_RX_HASH_SRC_PORT_TCP | IBV_RX_HASH_DST_PORT_TCP)
#define ANYV_RSS_UDP (IBV_RX_HASH_SRC_PORT_UDP | IBV_RX_HASH_DST_PORT_UDP)
#define ANYV_RSS_FIELDS (ANYV_RSS_IPV4 | ANYV_RSS_IPV6 | ANYV_RSS_TCP | ANYV_RSS_UDP)

/* In network byte order, and with no padding. What the frame lacks is zero. */
struct anyv_frame_fields {
	uint8_t dst_mac[ETH_ALEN], src_mac[ETH_ALEN];
	__be16 ether_type, vlan_tag;
	uint8_t src_ip[16], dst_ip[16]; /* IPv4 has the first four */
	__be32 flow_label;
	__be16 src_port, dst_port;
	uint8_t has_vlan, ip_version, protocol, tos;
};

struct anyv_frame_headers {
	struct anyv_frame_fields fields;
	size_t ip;		/* the offset of that header, if there is an ip_version */
	size_t segment, length; /* of TCP or UDP; 0 for another protocol, or for a fragment */
	bool is_whole;		/* the frame holds all of that segment */
};

void anyv_frame_parse(const uint8_t *frame, size_t size, struct anyv_frame_headers *headers);

/* The Toeplitz hash of those of the `fields` that the frame has. */
uint32_t anyv_frame_hash(const struct anyv_frame_headers *headers, uint64_t fields,
			 const uint8_t key[ANYV_RSS_KEY_SIZE]);

/* Those of IPv4, TCP and UDP. The second is false unless it is TCP or UDP over IPv4, as is
 * IBV_WC_IP_CSUM_OK. */
void anyv_frame_set_checksums(uint8_t *frame, size_t size);
bool anyv_frame_checksums_are_right(const uint8_t *frame, const struct anyv_frame_headers *headers);

/* Writes frame `index` of those that a long TCP or UDP packet stands for, which may be in a tunnel.
 * Returns its length, or 0 if there is none. */
size_t anyv_frame_cut(struct virtio_net_hdr offload, const uint8_t *whole, size_t size,
		      unsigned index, uint8_t frame[ANYV_MAX_FRAME]);
