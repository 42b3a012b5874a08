/* The offloads that an adapter gives its driver, in the terms of the virtio header: checksums,
 * cutting a long packet into segments, and joining segments that arrive. Packets start at their
 * IP header, and none is trusted. */
#pragma once

#include <linux/virtio_net.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

#ifndef VIRTIO_NET_HDR_GSO_UDP_L4 /* Linux 6.2 */
#define VIRTIO_NET_HDR_GSO_UDP_L4 5
#endif

#define ANYV_MOST_JOINED 64

/* For a packet that needs no cutting, which may also be a frame. False if the header points outside
 * it. */
bool anyv_complete_checksum(const struct virtio_net_hdr *offload, uint8_t *packet, uint32_t length);

struct anyv_cutter {
	const uint8_t *packet;
	uint32_t length, segment_size;
	uint32_t transport, payload, next; /* offsets */
	bool is_udp;
};

/* False unless it is TCP or UDP. */
bool anyv_cutter_start(struct anyv_cutter *cutter, const struct virtio_net_hdr *offload,
		       const uint8_t *packet, uint32_t length);
/* Writes the next segment's headers, `payload` bytes, and returns what follows them. For as long as
 * `next` is below `length`. */
struct iovec anyv_cut(struct anyv_cutter *cutter, uint8_t *segment);
/* Makes a long packet's IP header into that of segment `index`, as a tunnel's outer one needs. */
void anyv_cut_ip_header(uint8_t *packet, uint32_t length, uint32_t index);

/* One packet for the interface, or consecutive segments of a connection. Zeroed, it is empty. */
struct anyv_joiner {
	struct virtio_net_hdr offload;
	struct iovec pieces[1 + ANYV_MOST_JOINED]; /* the first is `offload` */
	unsigned count;				   /* of packets */
	uint32_t length, segment_size;
	uint32_t tcp, payload; /* offsets */
	bool open;	       /* a segment could follow */
};

/* Borrows the packet, and may change it. An empty joiner takes any; false leaves it for the next.
 */
bool anyv_joiner_add(struct anyv_joiner *joiner, uint8_t *packet, uint32_t length);
/* Empties it, and returns how many of `pieces` to write. */
int anyv_joiner_finish(struct anyv_joiner *joiner);
