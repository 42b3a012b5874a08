/* Ethernet frames, and the flow rules that they meet. */
#include "device/flow_spec.h"

#include <stdlib.h>
#include <string.h>

static void try_rule(const uint8_t *data, size_t size, const struct anyv_frame_fields *fields)
{
	/* Room for the most specifications, each of the largest size. */
	static struct {
		struct ibv_flow_attr attr;
		char specs[11 * UINT16_MAX];
	} rule;
	struct anyv_flow_spec spec;

	size = size < sizeof(rule) ? size : sizeof(rule);
	memcpy(&rule, data, size);
	if (!anyv_flow_spec_read(&rule.attr, &spec)) {
		if (!anyv_flow_spec_matches(&spec, &spec.match.value) ||
		    spec.table > ANYV_FLOW_LEFTOVERS)
			abort();
		anyv_flow_spec_matches(&spec, fields);
	}
	memset(&rule, 0, size);
}

/* The input is a virtio header and a frame. */
static void cut(const uint8_t *data, size_t size)
{
	const uint8_t *whole = data + sizeof(struct virtio_net_hdr);
	struct anyv_frame_headers headers;
	struct virtio_net_hdr offload;
	uint8_t frame[ANYV_MAX_FRAME];
	size_t length;

	memcpy(&offload, data, sizeof(offload));
	size -= sizeof(offload);
	for (unsigned i = 0; (length = anyv_frame_cut(offload, whole, size, i, frame)); i++) {
		anyv_frame_parse(frame, length, &headers);
		if (length > size ||
		    (headers.segment &&
		     (!headers.is_whole || headers.segment + headers.length != length)))
			abort();
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const uint8_t key[ANYV_RSS_KEY_SIZE] = { 0x6d, 0x5a };
	struct anyv_frame_headers headers;
	uint8_t *frame = malloc(size + !size);

	if (!frame)
		abort();
	setenv("ANYVERBS_QUIET", "yes", 0);
	memcpy(frame, data, size);
	anyv_frame_set_checksums(frame, size);
	anyv_frame_parse(frame, size, &headers);
	anyv_frame_hash(&headers, ANYV_RSS_FIELDS, key);
	if (anyv_frame_checksums_are_right(frame, &headers) !=
	    (headers.is_whole && headers.fields.ip_version == 4))
		abort();
	if (size > sizeof(struct virtio_net_hdr))
		cut(data, size);
	try_rule(data, size, &headers.fields);
	free(frame);
	return 0;
}
