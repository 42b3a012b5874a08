/* What a case is, and what each of its sides may call.
 * A paired case is one function that runs in two processes: the active side and the passive side.
 * A failed check ends its process, so cases have no error paths. */
#pragma once

#include "check.h"

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define KIB ((size_t)1024)
#define MIB (KIB * KIB)
#define PORT 1
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* In a FATAL case the passive side must die of SIGKILL. */
enum cast { SOLO, PAIR, FATAL };

struct test_case {
	const char *name;
	enum cast cast;
	void (*run)(void);
	int variant;
};

void add_cases(const struct test_case *cases, size_t count);

#define CASES(...) \
	__attribute__((constructor)) static void add_this_file(void) \
	{ \
		static const struct test_case cases[] = { __VA_ARGS__ }; \
		add_cases(cases, COUNT(cases)); \
	}

struct side {
	bool active;
	int variant;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_device_attr_ex device;
	struct ibv_port_attr port;
	union ibv_gid gid;
	int gid_index;
};

extern struct side side;

/* Opens the device and fills `side`. Done before every case; a forked child may do it again. */
void open_device(void);

/* Skips the case unless the device has that feature. */
void require(bool advertised, const char *feature);

/* Payloads. No byte of a pattern is zero, so a blank byte is one that nobody wrote. */
void fill(void *bytes, size_t length, uint64_t seed);
bool is_filled(const void *bytes, size_t length, uint64_t seed);
void check_filled(const void *bytes, size_t length, uint64_t seed);
void check_blank(const void *bytes, size_t length);

#define CHECK_FILLED(...) AT(check_filled(__VA_ARGS__))
#define CHECK_BLANK(...) AT(check_blank(__VA_ARGS__))

/* The socket between the sides. Both sides make each of these calls. */
void meet(void);
void trade(const void *mine, void *theirs, size_t size);
uint64_t trade_number(uint64_t mine);

/* Has the other side called meet? Does not block. */
bool peer_is_waiting(void);

/* Time. keep_waiting spins, then yields, then sleeps; it fails the case at the time limit. */
struct wait {
	unsigned rounds;
	uint64_t deadline;
};

uint64_t now_us(void);
void sleep_ms(unsigned milliseconds);
void keep_waiting(struct wait *wait, const char *what);
bool is_readable(int fd, int milliseconds);
void await_readable(int fd);
void set_nonblocking(int fd);
void await_child(pid_t child); /* it must exit with 0 */

/* Long enough for something that must not happen to have shown itself. */
#define SETTLE_MS 20

#define WAIT_UNTIL(condition) \
	for (struct wait wait_ = { 0 }; !(condition);) \
	AT(keep_waiting(&wait_, #condition))

/* Ownership. OWN checks that an object was made. Owned objects are destroyed after the case, newest
 * first, or earlier by RELEASE; either way that must succeed. Main thread only. */
enum kind {
	KIND_AH,
	KIND_CHANNEL,
	KIND_CONTEXT,
	KIND_CQ,
	KIND_DM,
	KIND_HEAP,
	KIND_MR,
	KIND_MW,
	KIND_PD,
	KIND_QP,
	KIND_SRQ,
	KIND_TD,
	KIND_XRCD,
};

void *own(void *object, enum kind kind, const char *origin) __attribute__((returns_nonnull));
void release(void *object);
void release_all(void);

/* clang-format off */
#define KIND_OF(object) _Generic((object), \
	struct ibv_ah *: KIND_AH, struct ibv_comp_channel *: KIND_CHANNEL, \
	struct ibv_context *: KIND_CONTEXT, struct ibv_cq *: KIND_CQ, struct ibv_cq_ex *: KIND_CQ, \
	struct ibv_dm *: KIND_DM, void *: KIND_HEAP, struct ibv_mr *: KIND_MR, \
	struct ibv_mw *: KIND_MW, struct ibv_pd *: KIND_PD, struct ibv_qp *: KIND_QP, \
	struct ibv_srq *: KIND_SRQ, struct ibv_td *: KIND_TD, struct ibv_xrcd *: KIND_XRCD)
/* clang-format on */
#define OWN(call) ((__typeof__(call))AT(own(call, KIND_OF(call), #call)))
#define RELEASE(object) AT(release(object))

/* OWN for a verb that has no capability bit: EOPNOTSUPP is how a device says that it lacks it. */
void *unless_unsupported(void *object, const char *feature);

#define OWN_OPTIONAL(call, feature) \
	((__typeof__(call))AT(own(unless_unsupported(call, feature), KIND_OF(call), #call)))

/* Blank private pages, which last as long as the process. */
uint8_t *map_pages(size_t length);
/* A memfd that peers may map. */
int sealed_file(size_t length);
