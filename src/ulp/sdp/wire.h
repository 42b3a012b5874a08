/* SDP's messages as bytes. No state and no I/O. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
	ANYV_SDP_HEADER_SIZE = 16,
	ANYV_SDP_LONGEST_HEADERS = 36,
	ANYV_SDP_HELLO_ROOM = 92,
	ANYV_SDP_SMALLEST_BUFFER = ANYV_SDP_LONGEST_HEADERS + 1,
};

/* The credits that a sender must have for each kind of message. */
enum { ANYV_SDP_UPDATE_CREDITS = 1, ANYV_SDP_CONTROL_CREDITS, ANYV_SDP_DATA_CREDITS };

enum anyv_sdp_type {
	ANYV_SDP_HELLO,
	ANYV_SDP_HELLO_ACK,
	ANYV_SDP_DISCONN,
	ANYV_SDP_ABORT,
	ANYV_SDP_SEND_SM,
	ANYV_SDP_RDMA_RD_COMPL = 6,
	ANYV_SDP_MODE_CHANGE,
	ANYV_SDP_SRC_AVAIL_CANCEL,
	ANYV_SDP_SINK_AVAIL_CANCEL,
	ANYV_SDP_SINK_CANCEL_ACK,
	ANYV_SDP_CH_RCV_BUF,
	ANYV_SDP_CH_RCV_BUF_ACK,
	ANYV_SDP_SINK_AVAIL = 0xfd,
	ANYV_SDP_SRC_AVAIL,
	ANYV_SDP_DATA,
};

enum anyv_sdp_flag {
	ANYV_SDP_URGENT_PRESENT = 1 << 0, /* it is the payload's last byte */
	ANYV_SDP_URGENT_PENDING = 1 << 1,
	/* Ours, in a reserved bit: if the connection ends before more data, that is its finish. */
	ANYV_SDP_MAY_VANISH = 1 << 7,
};

struct anyv_sdp_message {
	uint8_t type, flags;
	uint16_t buffers; /* posted by the sender, and not known to be used */
	uint32_t sequence, acknowledged;
	uint32_t size; /* of an advertised buffer, a finished read or a receive buffer */
	uint32_t key;
	uint64_t address;
	uint32_t payload; /* bytes of the stream, which end the message */
};

/* Each parser returns NULL, or the rule that was broken. */
const char *anyv_sdp_parse(const uint8_t *bytes, uint32_t length, struct anyv_sdp_message *message);

/* Writes what precedes the payload, and returns its length. */
uint32_t anyv_sdp_write(const struct anyv_sdp_message *message, uint8_t *bytes);

/* In the TCP port space, the CM's own header has the addresses and leaves room for no more than the
 * short form. */
enum anyv_sdp_greeting { ANYV_SDP_FULL_HELLO, ANYV_SDP_SHORT_HELLO, ANYV_SDP_ANSWER };

struct anyv_sdp_hello {
	uint16_t buffers;
	uint32_t buffer_size; /* the sender's, with the header */
	bool ipv6;	      /* only written */
};

const char *anyv_sdp_parse_hello(enum anyv_sdp_greeting form, const uint8_t *bytes, size_t length,
				 struct anyv_sdp_hello *hello);

/* The CM adds the port and the addresses. */
uint8_t anyv_sdp_write_hello(enum anyv_sdp_greeting form, const struct anyv_sdp_hello *hello,
			     uint8_t bytes[ANYV_SDP_HELLO_ROOM]);
