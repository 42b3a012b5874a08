#include "ulp/9p/ledger.h"

#include "base/util.h"

#include <endian.h>
#include <errno.h>
#include <stdio.h>

/* A request's type is even, and its reply's is the next. */
enum { RLERROR = 7, TVERSION = 100, RVERSION = 101, RERROR = 107, TFLUSH = 108, RFLUSH = 109 };
enum { TYPE = 4, TAG = 5, VERSION_LENGTH = ANYV_9P_HEADER + 6, FLUSH_LENGTH = ANYV_9P_HEADER + 2 };
enum { FREE, OUTSTANDING, FLUSHED };

#define malformed(ledger, ...) \
	(snprintf((ledger)->problem, sizeof((ledger)->problem), __VA_ARGS__), -EPROTO)

static uint16_t get16(const uint8_t *at)
{
	return (uint16_t)(at[0] | at[1] << 8);
}

static uint32_t get32(const uint8_t *at)
{
	return get16(at) | (uint32_t)get16(at + 2) << 16;
}

int anyv_9p_size(struct anyv_9p_ledger *ledger, const uint8_t *header)
{
	uint32_t size = get32(header);
	uint32_t most = ledger->msize ? ledger->msize : ANYV_9P_MOST_MSIZE;

	if (size < ANYV_9P_HEADER || size > most)
		return malformed(ledger, "its size is %u; msize allows %d to %u", size,
				 ANYV_9P_HEADER, most);
	return (int)size;
}

static int check_length(struct anyv_9p_ledger *ledger, const uint8_t *message, uint32_t length)
{
	uint32_t least = ANYV_9P_HEADER;

	if (length >= least && (message[TYPE] == TVERSION || message[TYPE] == RVERSION))
		least = VERSION_LENGTH;
	else if (length >= least && message[TYPE] == TFLUSH)
		least = FLUSH_LENGTH;
	if (length < least)
		return malformed(ledger, "it has %u bytes, and needs %u", length, least);
	if (get32(message) != length)
		return malformed(ledger, "its size is %u, but it has %u bytes", get32(message),
				 length);
	return anyv_9p_size(ledger, message) < 0 ? -EPROTO : 0;
}

static int set_msize(struct anyv_9p_ledger *ledger, uint32_t msize, uint32_t most)
{
	if (msize < VERSION_LENGTH || msize > most)
		return malformed(ledger, "msize is %u; expected %d to %u", msize, VERSION_LENGTH,
				 most);
	ledger->msize = msize;
	return 0;
}

int anyv_9p_request(struct anyv_9p_ledger *ledger, uint8_t *message, uint32_t length)
{
	uint8_t *body = message + ANYV_9P_HEADER;
	uint16_t tag;

	if (check_length(ledger, message, length))
		return -EPROTO;
	tag = get16(message + TAG);
	if (message[TYPE] & 1)
		return malformed(ledger, "type %u is a reply", message[TYPE]);
	if (ledger->tags[tag].state == OUTSTANDING)
		return malformed(ledger, "tag %u is already in flight", tag);
	if (message[TYPE] == TVERSION) {
		if (set_msize(ledger, ANYV_MIN(get32(body), ANYV_9P_MOST_MSIZE), UINT32_MAX))
			return -EPROTO;
		memcpy(body, &(uint32_t){ htole32(ledger->msize) }, sizeof(uint32_t));
	} else if (!ledger->msize) {
		return malformed(ledger, "type %u comes before a Tversion", message[TYPE]);
	}
	ledger->tags[tag].state = OUTSTANDING;
	ledger->tags[tag].type = message[TYPE];
	if (message[TYPE] == TFLUSH)
		ledger->tags[tag].flushes = get16(body);
	ledger->outstanding++;
	return 0;
}

static void retire(struct anyv_9p_ledger *ledger, uint32_t tag, uint8_t state)
{
	if (ledger->tags[tag].state != OUTSTANDING)
		return;
	ledger->tags[tag].state = state;
	ledger->outstanding--;
}

int anyv_9p_reply(struct anyv_9p_ledger *ledger, const uint8_t *message, uint32_t length)
{
	uint16_t tag;
	uint8_t type;

	if (check_length(ledger, message, length))
		return -EPROTO;
	tag = get16(message + TAG);
	type = message[TYPE];
	if (ledger->tags[tag].state == FLUSHED)
		return -ECANCELED;
	if (ledger->tags[tag].state == FREE)
		return malformed(ledger, "tag %u is not in flight", tag);
	if (type != ledger->tags[tag].type + 1 && type != RERROR && type != RLERROR)
		return malformed(ledger, "type %u does not answer type %u, which has tag %u", type,
				 ledger->tags[tag].type, tag);
	if (type == RVERSION && set_msize(ledger, get32(message + ANYV_9P_HEADER), ledger->msize))
		return -EPROTO;
	retire(ledger, tag, FREE);
	if (type == RFLUSH)
		retire(ledger, ledger->tags[tag].flushes, FLUSHED);
	/* A new version aborts all that was in flight. */
	for (uint32_t i = 0; type == RVERSION && ledger->outstanding && i <= UINT16_MAX; i++)
		retire(ledger, i, FLUSHED);
	return 0;
}
