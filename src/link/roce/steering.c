/* A reuseport filter picks a socket by its position in the kernel's array, which cannot be read.
 * So the members keep a model of it: a new socket goes last, and the last one fills a hole. Deaths
 * and simultaneous joins can leave the model in the wrong order. A member that gets a packet meant
 * for position n then knows that it is itself at n, and each such lesson puts one member right. */
#include "link/roce/steering.h"

#include "fabric/files.h"
#include "link/roce/codec.h"
#include "observe/log.h"

#include <errno.h>
#include <inttypes.h>
#include <linux/filter.h>
#include <stdio.h>
#include <sys/mman.h>

/* A file in the fabric's directory. */
struct anyv_steering_record {
	_Atomic anyv_member enrolled[ANYV_SLOTS]; /* each is written by its member alone */
	_Atomic uint32_t version;
	_Atomic anyv_member editor; /* a lock on the rest that is never waited for */
	uint32_t count;
	anyv_member order[ANYV_SLOTS];
};

int anyv_steering_open(struct anyv_wire_interface *interface, const union ibv_gid *address)
{
	char name[128];

	snprintf(name, sizeof(name), "wire.%" PRIu64 ".%u.%s",
		 anyv_member_netns(anyv_member_self()), interface->ifindex,
		 anyv_gid_text(address).text);
	interface->steering = anyv_fabric_file_map(name, sizeof(*interface->steering));
	return interface->steering ? 0 : -errno;
}

void anyv_steering_close(struct anyv_wire_interface *interface)
{
	if (interface->steering)
		munmap(interface->steering, sizeof(*interface->steering));
	interface->steering = NULL;
}

static anyv_member living_at(const struct anyv_steering_record *record, unsigned slot)
{
	anyv_member member = atomic_load(&record->enrolled[slot]);

	return member && anyv_member_alive(member) ? member : 0;
}

bool anyv_steering_has_members(const struct anyv_wire_interface *interface)
{
	for (unsigned slot = 0; slot < ANYV_SLOTS; slot++)
		if (living_at(interface->steering, slot))
			return true;
	return false;
}

uint32_t anyv_steering_version(const struct anyv_wire_interface *interface)
{
	return atomic_load_explicit(&interface->steering->version, memory_order_acquire);
}

static bool begin_edit(struct anyv_steering_record *record)
{
	anyv_member editor = atomic_load(&record->editor);

	return (!editor || !anyv_member_alive(editor)) &&
	       atomic_compare_exchange_strong(&record->editor, &editor, anyv_member_self());
}

/* Drops the dead and adds the new. Returns whether anything changed. It also repairs whatever an
 * editor left when it died. */
static bool reconcile(struct anyv_steering_record *record)
{
	bool listed[ANYV_SLOTS] = { false };
	bool changed = false;
	unsigned count = record->count;

	count = ANYV_MIN(count, ANYV_SLOTS);
	for (unsigned i = 0; i < count;) {
		anyv_member member = record->order[i];
		unsigned slot = anyv_member_slot(member);

		if (member && member == living_at(record, slot) && !listed[slot]) {
			listed[slot] = true;
			i++;
		} else {
			record->order[i] = record->order[--count];
			changed = true;
		}
	}
	for (unsigned slot = 0; slot < ANYV_SLOTS; slot++) {
		anyv_member member = listed[slot] ? 0 : living_at(record, slot);

		if (member) {
			record->order[count++] = member;
			changed = true;
		}
	}
	record->count = count;
	return changed;
}

static void take_position_of(struct anyv_steering_record *record, unsigned slot)
{
	anyv_member *mine = NULL;
	anyv_member *theirs = NULL;

	for (unsigned i = 0; i < record->count && i < ANYV_SLOTS; i++) {
		if (record->order[i] == anyv_member_self())
			mine = &record->order[i];
		else if (anyv_member_slot(record->order[i]) == slot)
			theirs = &record->order[i];
	}
	if (mine && theirs) {
		*mine = *theirs;
		*theirs = anyv_member_self();
	}
}

#define STATEMENT(code, operand) ((struct sock_filter)BPF_STMT((code), (operand)))
#define SKIP_UNLESS(value, count) ((struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, value, 0, count))

/* Where a CM message has its receiver's communication id, whose top bits are a slot: after the BTH,
 * the DETH, the MAD header and the sender's id. A request has 0 there. */
#define CM_RECEIVER_OFFSET (ANYV_BTH_SIZE + 8 + 24 + 4)

static void install_filter(const struct anyv_steering_record *record, int fd)
{
	static struct sock_filter code[2 * ANYV_SLOTS + 16]; /* under the loop lock */
	struct sock_filter *next = code;
	unsigned count = record->count;

	count = ANYV_MIN(count, ANYV_SLOTS);
	/* A lone socket gets everything, and may not have been given a reuseport group yet. */
	if (count < 2)
		return;

	*next++ = STATEMENT(BPF_LD | BPF_W | BPF_ABS, ANYV_BTH_QPN_OFFSET);
	*next++ = STATEMENT(BPF_ALU | BPF_AND, 0xffffff);
	*next++ = SKIP_UNLESS(ANYV_GSI_QPN, 2);
	*next++ = STATEMENT(BPF_LD | BPF_W | BPF_ABS, CM_RECEIVER_OFFSET);
	*next++ = STATEMENT(BPF_ALU | BPF_RSH, 32 - 24);
	*next++ = STATEMENT(BPF_ALU | BPF_RSH, ANYV_QPN_INDEX_BITS);
	for (unsigned i = 0; i < count; i++) {
		*next++ = SKIP_UNLESS(anyv_member_slot(record->order[i]), 1);
		*next++ = STATEMENT(BPF_RET | BPF_K, i);
	}
	/* The rest goes to anyone, so that a retry gets past a member that is stopped. */
	*next++ = STATEMENT(BPF_LD | BPF_W | BPF_ABS, (uint32_t)(SKF_AD_OFF + SKF_AD_RANDOM));
	*next++ = STATEMENT(BPF_ALU | BPF_MOD, count);
	*next++ = STATEMENT(BPF_RET | BPF_A, 0);

	struct sock_fprog program;

	memset(&program, 0, sizeof(program));
	program.len = (unsigned short)(next - code);
	program.filter = code;
	if (setsockopt(fd, SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &program, sizeof(program)))
		anyv_detail("cannot steer packets to their processes: %s", strerror(errno));
}

static void end_edit(const struct anyv_wire_interface *interface, bool changed)
{
	struct anyv_steering_record *record = interface->steering;

	if (changed) {
		install_filter(record, interface->watch.fd);
		atomic_fetch_add(&record->version, 1);
	}
	atomic_store(&record->editor, 0);
}

void anyv_steering_enrol(const struct anyv_wire_interface *interface)
{
	struct anyv_steering_record *record = interface->steering;
	anyv_member self = anyv_member_self();

	atomic_store(&record->enrolled[anyv_member_slot(self)], self);
	/* If another is editing, the first packet that misses us has us added. */
	if (begin_edit(record))
		end_edit(interface, reconcile(record));
}

void anyv_steering_missed(const struct anyv_wire_interface *interface, unsigned slot)
{
	struct anyv_steering_record *record = interface->steering;

	if (!living_at(record, slot) || !begin_edit(record))
		return;

	bool changed = reconcile(record);

	/* A packet that an earlier filter steered teaches nothing about this one. */
	if (!changed && interface->steering_version == anyv_steering_version(interface)) {
		take_position_of(record, slot);
		changed = true;
	}
	end_edit(interface, changed);
}
