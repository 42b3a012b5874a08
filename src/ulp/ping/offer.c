#include "ulp/ping/offer.h"

#include <endian.h>
#include <string.h>

_Static_assert(sizeof(struct anyv_offer) == ANYV_OFFER_SIZE, "it is the wire's layout");

void anyv_offer_encode(const struct anyv_offer *offer, uint8_t *message)
{
	struct anyv_offer wire = { htobe64(offer->address), htobe32(offer->rkey),
				   htobe32(offer->length) };

	memcpy(message, &wire, sizeof(wire));
}

const char *anyv_offer_decode(const uint8_t *message, size_t length, struct anyv_offer *offer)
{
	struct anyv_offer wire;

	if (length != sizeof(wire))
		return "a message must have 16 bytes";
	memcpy(&wire, message, sizeof(wire));
	*offer = (struct anyv_offer){ be64toh(wire.address), be32toh(wire.rkey),
				      be32toh(wire.length) };
	if (!offer->length || offer->length > ANYV_PING_MOST_BYTES)
		return "an offer must be of 1 byte to 1 GiB";
	return NULL;
}
