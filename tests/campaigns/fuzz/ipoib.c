/* IPoIB's frames, in both directions, and the offloads. */
/* Links: anyv_ipoib_wire */
#include "base/offload.h"
#include "ulp/ipoib/wire.h"

#include <stdlib.h>
#include <string.h>

static void survives_encoding(const struct anyv_ipoib_frame *frame)
{
	uint8_t bytes[ANYV_IPOIB_LONGEST_CONTROL];
	struct anyv_ipoib_frame again;

	anyv_ipoib_decode(bytes, anyv_ipoib_encode(frame, bytes), &again);
	if (again.kind != frame->kind || again.sender.qpn != frame->sender.qpn ||
	    again.psn != frame->psn || !IN6_ARE_ADDR_EQUAL(&again.source, &frame->source))
		abort();
}

/* The input is a virtio header and a packet. Its segments are joined, each in memory of its own
 * size. */
static void cut_and_join(const uint8_t *data, uint32_t size)
{
	uint8_t *segments[ANYV_MOST_JOINED], *packet = malloc(size);
	struct anyv_joiner joiner = { 0 };
	struct anyv_cutter cutter;
	struct virtio_net_hdr offload;
	unsigned count = 0;

	memcpy(&offload, data - sizeof(offload), sizeof(offload));
	memcpy(packet, data, size);
	if (anyv_cutter_start(&cutter, &offload, packet, size))
		for (; cutter.next < size && count < ANYV_MOST_JOINED; count++) {
			uint32_t left = size - cutter.next;
			uint32_t length = cutter.payload +
					  (left < offload.gso_size ? left : offload.gso_size);
			struct iovec rest = anyv_cut(&cutter, segments[count] = malloc(length));

			memcpy(segments[count] + cutter.payload, rest.iov_base, rest.iov_len);
			while (!anyv_joiner_add(&joiner, segments[count], length))
				anyv_joiner_finish(&joiner);
		}
	anyv_complete_checksum(&offload, packet, size);
	while (!anyv_joiner_add(&joiner, packet, size))
		anyv_joiner_finish(&joiner);
	anyv_joiner_finish(&joiner);
	while (count)
		free(segments[--count]);
	free(packet);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	uint8_t *copy = malloc(size + 1), reply[ANYV_IPOIB_LONGEST_CONTROL];
	struct anyv_ipoib_packet packet;
	struct anyv_ipoib_frame frame;

	anyv_ipoib_decode(data, size, &frame);
	if (frame.kind > ANYV_IPOIB_IP)
		survives_encoding(&frame);
	memcpy(copy + 1, data, size);
	if (anyv_ipoib_wrap(copy + 1, size, &packet))
		anyv_ipoib_too_big(copy + 1, size, 2044, reply);
	free(copy);
	if (size > sizeof(struct virtio_net_hdr))
		cut_and_join(data + sizeof(struct virtio_net_hdr),
			     (uint32_t)(size - sizeof(struct virtio_net_hdr)));
	return 0;
}
