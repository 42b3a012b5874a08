#include "fabric/member.h"

#include "base/directory.h"
#include "base/loop.h"
#include "base/random.h"
#include "base/settings.h"
#include "fabric/commons.h"
#include "fabric/table.h"
#include "observe/log.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* Unmistakable, since a fabric may be a directory where the user keeps files too. */
#define FILE_PREFIX "anyverbs-member"

static anyv_member self;
static pid_t self_pid;
static int directory_fd = -1;

/* Reads the mutex's futex word, which the kernel clears at its holder's death. Trying the lock
 * instead would make a stopped onlooker seem to be the holder. */
static bool is_held(const struct anyv_presence *presence)
{
	return __atomic_load_n(&presence->life.__data.__lock, __ATOMIC_ACQUIRE) & FUTEX_TID_MASK;
}

anyv_member anyv_member_self(void)
{
	return self;
}

anyv_member anyv_member_at(unsigned slot)
{
	struct anyv_presence *presence = &anyv_table->presence[slot % ANYV_SLOTS];

	return is_held(presence) ? anyv_acquire(&presence->member) : 0;
}

bool anyv_member_alive(anyv_member member)
{
	return member && anyv_member_at(anyv_member_slot(member)) == member;
}

bool anyv_member_has_gid(anyv_member member, const union ibv_gid *gid)
{
	struct anyv_addresses *addresses = &anyv_table->addresses[anyv_member_slot(member)];
	unsigned count = anyv_acquire(&addresses->gid_count);

	for (unsigned i = 0; i < ANYV_MIN(count, ANYV_MAX_GIDS); i++)
		if (anyv_gid_equal(&addresses->gids[i], gid))
			return true;
	return false;
}

static void add_gids(const struct anyv_identity *identity)
{
	struct anyv_addresses *addresses = &anyv_table->addresses[anyv_member_slot(self)];

	for (unsigned i = 0; i < identity->gid_count; i++) {
		unsigned count = anyv_load(&addresses->gid_count);

		if (count >= ANYV_MAX_GIDS || anyv_member_has_gid(self, &identity->gids[i].gid))
			continue;
		addresses->gids[count] = identity->gids[i].gid;
		anyv_release(&addresses->gid_count, count + 1);
	}
}

uint64_t anyv_member_netns(anyv_member member)
{
	return anyv_table->addresses[anyv_member_slot(member)].netns;
}

int anyv_fabric_fd(void)
{
	return directory_fd;
}

void anyv_member_file(anyv_member member, const char *suffix, char name[ANYV_MEMBER_FILE_SIZE])
{
	(void)snprintf(name, ANYV_MEMBER_FILE_SIZE, FILE_PREFIX "%u.%s", member, suffix);
}

struct sockaddr_un anyv_member_socket(int fabric_fd, anyv_member member)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	char name[ANYV_MEMBER_FILE_SIZE];

	anyv_member_file(member, "socket", name);
	(void)snprintf(address.sun_path, sizeof(address.sun_path), "/proc/thread-self/fd/%d/%s",
		       fabric_fd, name);
	return address;
}

static void remove_files(bool own_too)
{
	int fd = openat(directory_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	DIR *directory = fd < 0 ? NULL : fdopendir(fd);

	if (!directory) {
		if (fd >= 0)
			close(fd);
		return;
	}
	for (struct dirent *entry; (entry = readdir(directory));) {
		char *end;
		anyv_member owner;

		anyv_commons_sweep(directory_fd, entry->d_name);
		if (strncmp(entry->d_name, FILE_PREFIX, strlen(FILE_PREFIX)) != 0)
			continue;
		owner = (anyv_member)strtoul(entry->d_name + strlen(FILE_PREFIX), &end, 10);
		if (*end != '.')
			continue;
		if (owner == self ? own_too : !anyv_member_alive(owner))
			unlinkat(directory_fd, entry->d_name, 0);
	}
	closedir(directory);
}

void anyv_member_sweep(void)
{
	remove_files(false);
}

bool anyv_member_left_files(anyv_member member)
{
	char name[ANYV_MEMBER_FILE_SIZE];

	anyv_member_file(member, "socket", name);
	return !faccessat(directory_fd, name, F_OK, 0);
}

/* The pid tells a child of vfork() or of a raw clone, in which no fork handler ran. */
__attribute__((destructor)) static void remove_own_files(void)
{
	if (self && self_pid == getpid())
		remove_files(true);
}

static bool take_slot(struct anyv_presence *presence)
{
	anyv_member previous = anyv_acquire(&presence->member);
	int error;

	/* The last holder's name goes first, or locking would seem to revive it. */
	if (is_held(presence) || !atomic_compare_exchange_strong(&presence->member, &previous, 0))
		return false;
	error = pthread_mutex_trylock(&presence->life);
	if (error == EOWNERDEAD)
		error = pthread_mutex_consistent(&presence->life);
	return !error;
}

uint64_t anyv_namespace(const char *link)
{
	struct stat status;

	return stat(link, &status) ? 0 : status.st_ino;
}

bool anyv_thread_is_stopped(pid_t pid, pid_t thread)
{
	char path[64], text[128] = "";
	const char *name_end;
	int fd;

	(void)snprintf(path, sizeof(path), "/proc/%d/task/%d/stat", pid, thread);
	fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return false;
	(void)!read(fd, text, sizeof(text) - 1);
	close(fd);
	name_end = strrchr(text, ')');
	return name_end && name_end[1] && (name_end[2] == 'T' || name_end[2] == 't');
}

static int occupy(unsigned slot)
{
	struct anyv_presence *presence = &anyv_table->presence[slot];
	struct anyv_addresses *addresses = &anyv_table->addresses[slot];
	struct anyv_identity identity;

	anyv_store(&presence->member, 0);
	presence->holders = presence->holders % (UINT32_MAX >> ANYV_SLOT_BITS) + 1;
	presence->version = ANYV_FABRIC_VERSION;
	self = presence->holders << ANYV_SLOT_BITS | slot;
	self_pid = getpid();
	anyv_store(&anyv_table->group_count[slot], 0);
	memset(&anyv_table->taps[slot], 0, sizeof(anyv_table->taps[slot]));
	memset(addresses, 0, sizeof(*addresses));
	addresses->netns = anyv_namespace("/proc/thread-self/ns/net");
	addresses->pidns = anyv_namespace("/proc/thread-self/ns/pid");
	addresses->pid = self_pid;
	(void)snprintf(addresses->name, sizeof(addresses->name), "%s",
		       program_invocation_short_name);
	for (unsigned device = 0; device < anyv_settings()->devices; device++) {
		int error = anyv_identity_read(device, &identity);

		if (!error)
			add_gids(&identity);
		if (anyv_is_shortage(-error)) {
			pthread_mutex_unlock(&presence->life);
			return anyv_fail(-error, "%s", identity.error);
		}
	}
	anyv_release(&presence->member, self);
	return 0;
}

static int check_versions(void)
{
	for (unsigned slot = 0; slot < ANYV_SLOTS; slot++) {
		uint32_t version = anyv_member_at(slot) ? anyv_table->presence[slot].version
							: ANYV_FABRIC_VERSION;

		if (version != ANYV_FABRIC_VERSION)
			return anyv_fail(
				EPROTO,
				"the fabric %s is in use with format %u, and this anyverbs has format %u; end those programs, or pick another --fabric",
				anyv_settings()->fabric, version, ANYV_FABRIC_VERSION);
	}
	return 0;
}

static int take_any_slot(void)
{
	const unsigned usable = ANYV_SLOTS - 2;
	unsigned first = anyv_random() % usable;

	for (unsigned i = 0; i < usable; i++) {
		unsigned slot = 1 + (first + i) % usable;

		if (take_slot(&anyv_table->presence[slot]))
			return occupy(slot);
	}
	return anyv_fail(EUSERS, "the fabric %s is full: it holds %u processes",
			 anyv_settings()->fabric, usable);
}

static void forget_fabric(void)
{
	anyv_table_close();
	if (directory_fd >= 0)
		close(directory_fd);
	directory_fd = -1;
	self = 0;
}

void anyv_member_leave(void)
{
	struct anyv_presence *presence = &anyv_table->presence[anyv_member_slot(self)];

	remove_files(true);
	anyv_store(&presence->member, 0);
	pthread_mutex_unlock(&presence->life);
	forget_fabric();
}

int anyv_member_join(void)
{
	static struct anyv_fork_hook hook = { .child = forget_fabric };
	char why[PATH_MAX + 256];
	int error;

	anyv_loop_on_fork(&hook);
	error = anyv_directory_open(anyv_settings()->fabric, why, sizeof(why));
	if (error < 0)
		return anyv_fail(-error, "%s", why);
	directory_fd = error;
	/* systemd-tmpfiles, which deletes old files from /tmp, passes over a locked directory. */
	flock(directory_fd, LOCK_SH | LOCK_NB);
	error = anyv_table_open(directory_fd);
	if (!error)
		error = check_versions();
	if (!error)
		error = take_any_slot();
	if (error)
		forget_fabric();
	else
		anyv_member_sweep();
	return error;
}
