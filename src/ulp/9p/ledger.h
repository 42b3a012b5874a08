/* Follows a 9P2000, .u or .L conversation: which tags await a reply, and the agreed msize. A
 * message is its size (4, little-endian), type (1), tag (2) and a body. Nothing else here reads
 * bodies. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
	ANYV_9P_HEADER = 7,
	ANYV_9P_MOST_MSIZE = 1 << 20, /* also the most that Linux's RDMA client asks for */
};

/* Zero it. */
struct anyv_9p_ledger {
	uint32_t msize; /* 0 until a Tversion */
	uint32_t outstanding;
	char problem[120]; /* what the last -EPROTO was about */
	struct {
		uint8_t state, type;
		uint16_t flushes;
	} tags[UINT16_MAX + 1];
};

/* The size that a header states, or -EPROTO if no message may have it. */
int anyv_9p_size(struct anyv_9p_ledger *ledger, const uint8_t *header);

/* Both take a whole message, and return 0 or -EPROTO. A Tversion's msize is lowered in place to
 * what our buffers hold. A reply that comes after its Rflush gives -ECANCELED: drop it. */
int anyv_9p_request(struct anyv_9p_ledger *ledger, uint8_t *message, uint32_t length);
int anyv_9p_reply(struct anyv_9p_ledger *ledger, const uint8_t *message, uint32_t length);
