#include "fabric/table.h"

#include "base/directory.h"
#include "base/file_size.h"
#include "base/proc.h"
#include "base/settings.h"
#include "fabric/files.h"
#include "observe/log.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAGIC "anyverbs fabric"

static int map_table(int fd)
{
	int error = anyv_file_allocate(fd, 0, sizeof(*anyv_fabric_table()));
	void *mapping;

	if (error)
		return -error;
	mapping =
		mmap(NULL, sizeof(*anyv_fabric_table()), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (mapping == MAP_FAILED)
		return -errno;
	anyv_process.fabric->table = mapping;
	return 0;
}

void anyv_table_close(void)
{
	if (anyv_fabric_table())
		munmap(anyv_fabric_table(), sizeof(*anyv_fabric_table()));
	anyv_process.fabric->table = NULL;
}

static void format_table(void)
{
	pthread_mutexattr_t robust;

	pthread_mutexattr_init(&robust);
	pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
	for (unsigned slot = 0; slot < ANYV_SLOTS; slot++)
		pthread_mutex_init(&anyv_fabric_table()->presence[slot].life, &robust);
	memcpy(anyv_fabric_table()->magic, MAGIC, sizeof(MAGIC));
}

/* The table gets its name only when it is whole. Losing the race to name it is no failure. */
static int create_table(int directory_fd, const char *name)
{
	char draft[ANYV_MEMBER_FILE_SIZE];
	int fd, error;

	anyv_draft_file(draft);
	fd = openat(directory_fd, draft, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC,
		    anyv_directory_entry_mode(directory_fd, ANYV_FABRIC_FILE_MODE));
	if (fd < 0)
		return -errno;
	error = map_table(fd);
	if (!error) {
		format_table();
		anyv_table_close();
		if (linkat(directory_fd, draft, directory_fd, name, 0) && errno != EEXIST &&
		    errno != ENOENT)
			error = -errno;
	}
	unlinkat(directory_fd, draft, 0);
	close(fd);
	return error;
}

int anyv_table_open(int directory_fd)
{
	const char *fabric = anyv_settings()->fabric;
	char name[ANYV_TABLE_NAME_SIZE], magic[sizeof(MAGIC)] = "";
	int fd, error = anyv_table_name(anyv_proc_open(ANYV_BOOT_ID, O_RDONLY), name);

	if (error)
		return anyv_fail(-error, "cannot join the fabric %s: %s", fabric, strerror(-error));
	if (faccessat(directory_fd, name, F_OK, 0))
		error = create_table(directory_fd, name);
	if (error)
		return anyv_fail(-error, "cannot create %s/%s: %s", fabric, name, strerror(-error));
	fd = openat(directory_fd, name, O_RDWR | O_CLOEXEC);
	if (fd < 0)
		return anyv_fail(errno, "cannot open %s/%s: %s", fabric, name, strerror(errno));
	if (read(fd, magic, sizeof(magic)) < 0 || memcmp(magic, MAGIC, sizeof(MAGIC)) != 0)
		error = anyv_fail(
			EPROTO,
			"%s/%s is not a fabric's table; remove it, or pick another --fabric",
			fabric, name);
	else if ((error = map_table(fd)))
		anyv_explain("cannot map %s/%s: %s", fabric, name, strerror(-error));
	close(fd);
	return error;
}
