/* The processes of a fabric. A member holds a slot for as long as its library thread lives. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <sys/socket.h>
#include <sys/un.h>

/* Covers every layout that members share: the table, arenas, lanes and control messages. */
#define ANYV_FABRIC_VERSION 2

/* The first and last slots stay empty, which keeps QP numbers 0, 1 and 0xffffff free. */
#define ANYV_SLOT_BITS 9
#define ANYV_SLOTS (1U << ANYV_SLOT_BITS)

/* A QP or SRQ number is its owner's slot, then a random index. */
#define ANYV_QPN_INDEX_BITS (24 - ANYV_SLOT_BITS)

/* A slot in the low bits, under a count of that slot's holders. Never 0. */
typedef uint32_t anyv_member;

static inline unsigned anyv_member_slot(anyv_member member)
{
	return member & (ANYV_SLOTS - 1);
}

static inline unsigned anyv_qpn_slot(uint32_t qpn)
{
	return (qpn >> ANYV_QPN_INDEX_BITS) & (ANYV_SLOTS - 1);
}

/* Takes a slot. Called on the library thread; others use anyv_device_join(). */
int anyv_member_join(void);

/* Undoes a join whose later steps failed, on the same thread. */
void anyv_member_leave(void);

/* The rest needs a joined process, takes no lock and works on any thread. */
anyv_member anyv_member_self(void);
bool anyv_member_alive(anyv_member member);

/* The living holder of a slot, or 0. */
anyv_member anyv_member_at(unsigned slot);

bool anyv_member_has_gid(anyv_member member, const union ibv_gid *gid);

/* Identifies the member's network namespace. */
uint64_t anyv_member_netns(anyv_member member);

/* The fabric directory. Borrowed. */
int anyv_fabric_fd(void);

/* Names a file in the fabric directory that goes when `member` does. The suffix is short. */
#define ANYV_MEMBER_FILE_SIZE 64
void anyv_member_file(anyv_member member, const char *suffix, char name[ANYV_MEMBER_FILE_SIZE]);

/* Through the directory's descriptor, since the fabric's own path may not fit a socket address. */
struct sockaddr_un anyv_member_socket(int fabric_fd, anyv_member member);

/* Identifies the namespace of a link in /proc; 0 if that cannot be read. */
uint64_t anyv_namespace(const char *link);

/* By a signal or a debugger. False if /proc does not show it. */
bool anyv_thread_is_stopped(pid_t pid, pid_t thread);

/* Removes the files of dead members. */
void anyv_member_sweep(void);

/* False once it has ended in good order, or another member has swept up after it. */
bool anyv_member_left_files(anyv_member member);
