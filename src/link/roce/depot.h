/* Pages that trains are copied to, to be lent to the kernel. Call these one at a time.
 *
 * For an ordinary send the kernel allocates pages, clears them and copies into them, which takes
 * half of a bulk sender's time. Lent pages it passes on as they are, but it never says when it has
 * done with them: beyond a virtual link they lie in the receiver's socket. So a slot is written
 * again only when its train has been acknowledged without a resend, and only for the same
 * destination, which may have lied. Otherwise its pages are given up for new ones. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

#define ANYV_DEPOT_SLOT_SIZE ((size_t)64 * 1024)

/* In a forked child. */
void anyv_depot_forget(void);

/* The packets in a slot; `qpn` is 0 for none. */
struct anyv_loan {
	uint32_t qpn, first_psn, last_psn;
};

/* A slot to write them to, or NULL. */
uint8_t *anyv_depot_lend(const union ibv_gid *destination, struct anyv_loan loan);

/* All that the QP sent before `psn` has been acknowledged. */
void anyv_depot_settle(uint32_t qpn, uint32_t psn);

/* An acknowledgement no longer proves that this packet has arrived; or any of the QP's. */
#define ANYV_ANY_PSN UINT32_MAX
void anyv_depot_write_off(uint32_t qpn, uint32_t psn);

/* False if those two have nothing to do. Any thread, at any time. */
bool anyv_depot_has_loans(void);
