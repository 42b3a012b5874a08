/* Polls a CQ into packed completions that hold only the fields that you choose.
 * The function is in anyverbs' libibverbs.so.1, so link with that one. */
#ifndef ANYVERBS_POLL_H
#define ANYVERBS_POLL_H

#include <infiniband/verbs.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The chosen fields follow the header in this order, each meaning what it does in ibv_wc. */
enum anyv_field {
	ANYV_FIELD_BYTE_LEN = 1 << 0,	    /* uint32_t */
	ANYV_FIELD_IMM = 1 << 1,	    /* __be32; or the invalidated rkey, as wc_flags says */
	ANYV_FIELD_QP_NUM = 1 << 2,	    /* uint32_t */
	ANYV_FIELD_SRC_QP = 1 << 3,	    /* uint32_t */
	ANYV_FIELD_PKEY_INDEX = 1 << 4,	    /* uint16_t */
	ANYV_FIELD_SLID = 1 << 5,	    /* uint16_t */
	ANYV_FIELD_SL = 1 << 6,		    /* uint8_t */
	ANYV_FIELD_DLID_PATH_BITS = 1 << 7, /* uint8_t */
};

struct anyv_completion {
	uint64_t wr_id;
	uint8_t status; /* enum ibv_wc_status */
	uint8_t opcode; /* enum ibv_wc_opcode */
	uint16_t wc_flags;
	uint16_t vendor_err;
	uint16_t valid; /* the chosen fields that mean something here; the others still take room */
};

/* Where `field` lies in a completion that holds `fields`. */
static inline size_t anyv_completion_offset(unsigned fields, unsigned field)
{
	unsigned before = fields & (field - 1);

	return sizeof(struct anyv_completion) + 4 * (size_t)__builtin_popcount(before & 0x0f) +
	       2 * (size_t)__builtin_popcount(before & 0x30) +
	       (size_t)__builtin_popcount(before & 0xc0);
}

/* The distance from one completion to the next: a multiple of 8. */
static inline size_t anyv_completion_size(unsigned fields)
{
	return (anyv_completion_offset(fields, ANYV_FIELD_DLID_PATH_BITS << 1) + 7) & ~(size_t)7;
}

/* Reads one of `fields`. With constant arguments this is a single load. */
static inline uint32_t anyv_completion_read(const struct anyv_completion *completion,
					    unsigned fields, enum anyv_field field)
{
	const unsigned char *place =
		(const unsigned char *)completion + anyv_completion_offset(fields, field);
	uint32_t word;
	uint16_t half;

	if (field >= ANYV_FIELD_SL)
		return *place;
	if (field >= ANYV_FIELD_PKEY_INDEX) {
		memcpy(&half, place, sizeof(half));
		return half;
	}
	memcpy(&word, place, sizeof(word));
	return word;
}

/* Fills `buffer`, which is 8-byte aligned and `size` bytes long, with as many completions as wait
 * and fit. Returns how many; or -EINVAL, having taken none, for an unknown field or a buffer that
 * is misaligned or too small for one. It may be mixed with the other ways to poll, from any thread.
 */
int anyv_poll_packed(struct ibv_cq *cq, unsigned fields, void *buffer, size_t size);

#ifdef __cplusplus
}
#endif

#endif
