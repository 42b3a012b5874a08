/* The files that members make. They lie in a subdirectory that is open to all, as they are: the
 * private directory around it keeps strangers out, and a member that has since changed its user or
 * its root directory still reaches them through its descriptor. */
#pragma once

#include "fabric/member.h"

#include <sys/stat.h>

#define ANYV_PRIVATE_DIRECTORY "anyverbs-members"
#define ANYV_OPEN_DIRECTORY "files"
#define ANYV_MEMBERS_DIRECTORY ANYV_PRIVATE_DIRECTORY "/" ANYV_OPEN_DIRECTORY
#define ANYV_MEMBER_FILE_MODE DEFFILEMODE
/* Unmistakable, since a fabric may be a directory where the user keeps files too. */
#define ANYV_MEMBER_FILE_PREFIX "anyverbs-member"

/* Opens the directories and maps the table, unless that is done. Hold the loop lock. 0 or -errno.
 */
int anyv_fabric_open(void);

/* The subdirectory. Borrowed. */
static inline int anyv_fabric_fd(void)
{
	return anyv_process.fabric->members_fd;
}

/* Opens a file there for reading and writing, and makes it if need be. -1 with errno set. */
int anyv_fabric_file_open(const char *name);

/* Maps it too, with all its blocks allocated. NULL with errno set. */
void *anyv_fabric_file_map(const char *name, size_t size);

/* Names a file there that goes when `member` does. The suffix is short. */
#define ANYV_MEMBER_FILE_SIZE 64
void anyv_member_file(anyv_member member, const char *suffix, char name[ANYV_MEMBER_FILE_SIZE]);

/* Names a file that is not yet whole as a dead member's. So it is swept up if its maker is killed,
 * and may be at any time. */
void anyv_draft_file(char name[ANYV_MEMBER_FILE_SIZE]);

/* Connects a Unix socket to the member's; or, for this process, binds it there. 0 or -errno. */
int anyv_member_socket_attach(int fd, anyv_member member);

/* Removes the files of dead members, and with `own_too` this process's. */
void anyv_member_files_sweep(bool own_too);

/* False once it has ended in good order, or another member has swept up after it. */
bool anyv_member_left_files(anyv_member member);
