/* Notes from a program to the `anyverbs run --check` or `anyverbs sweep` above it. Each is one
 * connection to a sequenced-packet socket, whose path is in the environment, so that the program
 * keeps no descriptor. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define ANYV_CHECK_SOCKET "ANYVERBS_CHECK_SOCKET"
#define ANYV_SWEEP_SOCKET "ANYVERBS_SWEEP_SOCKET"

/* X(name, what a report calls it) */
#define ANYV_OBJECT_KINDS(X) \
	X(QP, "QP") \
	X(AH, "AH") \
	X(MW, "MW") \
	X(MR, "MR") \
	X(DM, "device memory allocation") \
	X(SRQ, "SRQ") \
	X(CQ, "CQ") \
	X(CHANNEL, "completion channel") \
	X(XRCD, "XRC domain") \
	X(PD, "PD") \
	X(TD, "thread domain") \
	X(CONTEXT, "context") \
	X(DEVICE_LIST, "device list") \
	X(CM_EVENT, "CM event") \
	X(CM_ID, "CM id") \
	X(CM_CHANNEL, "CM event channel") \
	X(ADDRINFO, "rdma_addrinfo")

#define ANYV_OBJECT_ID(name, text) ANYV_OBJECT_##name,
enum anyv_object_kind { ANYV_OBJECT_KINDS(ANYV_OBJECT_ID) ANYV_OBJECT_KIND_COUNT };

extern const char *const anyv_object_names[ANYV_OBJECT_KIND_COUNT];

enum anyv_note_kind { ANYV_NOTE_WARNING, ANYV_NOTE_ERROR, ANYV_NOTE_CALL, ANYV_NOTE_LEAKS };

#define ANYV_NOTE_TEXT_SIZE 16384

struct anyv_note {
	enum anyv_note_kind kind;
	uint32_t process;
	uint32_t call, nth; /* a set-up call, before it is made */
	bool failed;	    /* by a rule */
	uint32_t leaks[ANYV_OBJECT_KIND_COUNT];
	/* Of a report, or NULL; it follows the rest on the socket. A frame is a line "    #N
	 * MODULE+0xOFFSET". */
	char *text;
};

bool anyv_is_swept(void);

/* Returns once the sweep has acted on the note. */
void anyv_tell_sweep(struct anyv_note *note);

/* False if no launcher listens. */
bool anyv_tell_launcher(const struct anyv_note *note);
