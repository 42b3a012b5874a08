#include "link/roce/depot.h"

#include "base/lock.h"
#include "fabric/identity.h"
#include "transport/packet.h"

#include <sys/mman.h>

#define SLOTS 64 /* two huge pages; a QP's largest window fills 35 */
#define DEPOT_SIZE (SLOTS * ANYV_DEPOT_SLOT_SIZE)

/* New pages cost more than several loans save, so a slot gets them at most once in so many trains.
 */
#define RENEWAL_AGE 1024

struct slot {
	bool writable; /* for `destination` */
	union ibv_gid destination;
	struct anyv_loan loan;
	uint64_t renewable_at;
};

static struct {
	uint8_t *bytes;
	atomic_uint loans;
	uint64_t trains; /* its clock */
	struct slot slots[SLOTS];
} depot;

static bool map_depot(void)
{
	void *bytes =
		mmap(NULL, DEPOT_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (bytes == MAP_FAILED)
		return false;
	madvise(bytes, DEPOT_SIZE, MADV_HUGEPAGE); /* quicker for the kernel to look up */
	depot.bytes = bytes;
	return true;
}

void anyv_depot_forget(void)
{
	if (depot.bytes)
		munmap(depot.bytes, DEPOT_SIZE);
	memset(&depot, 0, sizeof(depot));
}

static uint8_t *bytes_of(const struct slot *slot)
{
	return depot.bytes + (size_t)(slot - depot.slots) * ANYV_DEPOT_SLOT_SIZE;
}

static void set_loan(struct slot *slot, struct anyv_loan loan)
{
	anyv_store(&depot.loans, anyv_load(&depot.loans) + !!loan.qpn - !!slot->loan.qpn);
	slot->loan = loan;
}

static struct slot *find_slot(const union ibv_gid *destination)
{
	struct slot *old = NULL;

	for (struct slot *slot = depot.slots; slot < depot.slots + SLOTS; slot++) {
		if (slot->writable && anyv_gid_equal(&slot->destination, destination))
			return slot;
		if (!old && slot->renewable_at <= depot.trains)
			old = slot;
	}
	if (!old || !old->renewable_at)
		return old;
	/* Whoever still holds the old pages keeps them as they are. Locked memory refuses. */
	old->renewable_at = depot.trains + RENEWAL_AGE;
	return madvise(bytes_of(old), ANYV_DEPOT_SLOT_SIZE, MADV_DONTNEED) ? NULL : old;
}

uint8_t *anyv_depot_lend(const union ibv_gid *destination, struct anyv_loan loan)
{
	struct slot *slot = depot.bytes || map_depot() ? find_slot(destination) : NULL;

	depot.trains++;
	if (!slot)
		return NULL;
	set_loan(slot, loan);
	slot->writable = false;
	slot->destination = *destination;
	slot->renewable_at = depot.trains + RENEWAL_AGE;
	return bytes_of(slot);
}

static bool precedes(uint32_t psn, uint32_t other)
{
	return ((psn - other) & ANYV_PSN_MASK) > ANYV_PSN_MASK / 2;
}

void anyv_depot_settle(uint32_t qpn, uint32_t psn)
{
	for (struct slot *slot = depot.slots; slot < depot.slots + SLOTS; slot++) {
		if (slot->loan.qpn == qpn && precedes(slot->loan.last_psn, psn)) {
			set_loan(slot, (struct anyv_loan){ 0 });
			slot->writable = true;
		}
	}
}

void anyv_depot_write_off(uint32_t qpn, uint32_t psn)
{
	for (struct slot *slot = depot.slots; slot < depot.slots + SLOTS; slot++) {
		const struct anyv_loan *loan = &slot->loan;

		if (loan->qpn == qpn && (psn == ANYV_ANY_PSN || !(precedes(psn, loan->first_psn) ||
								  precedes(loan->last_psn, psn))))
			set_loan(slot, (struct anyv_loan){ 0 });
	}
}

bool anyv_depot_has_loans(void)
{
	return anyv_load(&depot.loans);
}
