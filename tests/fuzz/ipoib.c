/* IPoIB's frames, in both directions. */
/* Links: anyv_ipoib_wire */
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
	return 0;
}
