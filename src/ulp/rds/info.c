#include "ulp/rds/info.h"

#include "base/settings.h"
#include "base/timer.h"
#include "observe/log.h"
#include "ulp/rds/rows.h"
#include "ulp/rds/spool.h"
#include "ulp/reactor/kept.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <linux/rds.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/un.h>
#include <unistd.h>

#define PATIENCE ANYV_SECOND /* with a process that may be stopped */
#define SOCKET_NAME "info-"
#define SPOOL_NAME "spool-"

/* It is the option, with a file for the answer. That is the rows' length and then the rows, and the
 * length is written last. */
struct question {
	int option;
	struct iovec data;
	struct msghdr message;
	union {
		struct cmsghdr header;
		char room[CMSG_SPACE(sizeof(int))];
	} rights;
};

static struct anyv_source desk = { .fd = -1 };
static struct sockaddr_un desk_name;

static void prepare(struct question *question)
{
	memset(question, 0, sizeof(*question));
	question->data = (struct iovec){ &question->option, sizeof(question->option) };
	question->message = (struct msghdr){ .msg_iov = &question->data,
					     .msg_iovlen = 1,
					     .msg_control = &question->rights,
					     .msg_controllen = sizeof(question->rights) };
}

static void answer(struct anyv_source *source, uint32_t events)
{
	struct question question;
	FILE *rows;
	long end;
	int file;

	(void)events;
	prepare(&question);
	if (recvmsg(source->fd, &question.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) < 0 ||
	    question.rights.header.cmsg_len != CMSG_LEN(sizeof(file)))
		return;
	memcpy(&file, CMSG_DATA(&question.rights.header), sizeof(file));
	if (!(rows = fdopen(file, "w"))) {
		close(file);
		return;
	}
	fseek(rows, sizeof(end), SEEK_SET);
	anyv_rds_rows_of_process(rows, question.option);
	end = ftell(rows);
	if (!fseek(rows, 0, SEEK_SET) && !ferror(rows))
		fwrite(&end, sizeof(end), 1, rows);
	fclose(rows);
}

/* The fabric's own path may not fit an address. */
static struct sockaddr_un name_in(int directory, anyv_rds_member member)
{
	struct sockaddr_un name = { .sun_family = AF_UNIX };

	snprintf(name.sun_path, sizeof(name.sun_path), "/proc/thread-self/fd/%d/" SOCKET_NAME "%u",
		 directory, member);
	return name;
}

void anyv_rds_info_forked(void)
{
	anyv_kept_close(&desk.fd);
	desk = (struct anyv_source){ .fd = -1 };
}

void anyv_rds_info_serve(const struct anyv_rds_registry *registry)
{
	if (desk.fd >= 0)
		return;
	desk_name = name_in(registry->directory, registry->self);
	desk.fd = anyv_kept_open(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
	desk.ready = answer;
	if (desk.fd < 0 || bind(desk.fd, (struct sockaddr *)&desk_name, sizeof(desk_name)) ||
	    anyv_reactor_watch(anyv_sockets_reactor(), &desk, EPOLLIN)) {
		anyv_detail("RDS: other processes' RDS_INFO leaves this one out: %s",
			    strerror(errno));
		anyv_rds_info_forked();
	}
}

void anyv_rds_info_forget(const struct anyv_rds_registry *registry, anyv_rds_member dead)
{
	unlink(name_in(registry->directory, dead).sun_path);
}

/* While the registries are still open. */
__attribute__((destructor(ANYV_SOCKETS_END + 1))) static void remove_desk(void)
{
	if (desk.fd >= 0)
		unlink(desk_name.sun_path);
}

static int put_question(int option, int directory, anyv_rds_member member, int file)
{
	struct sockaddr_un name = name_in(directory, member);
	int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), error;
	struct question question;

	if (fd < 0)
		return -errno;
	prepare(&question);
	question.option = option;
	question.message.msg_name = &name;
	question.message.msg_namelen = sizeof(name);
	question.rights.header = (struct cmsghdr){ CMSG_LEN(sizeof(file)), SOL_SOCKET, SCM_RIGHTS };
	memcpy(CMSG_DATA(&question.rights.header), &file, sizeof(file));
	error = sendmsg(fd, &question.message, MSG_DONTWAIT) < 0 ? -errno : 0;
	close(fd);
	return error;
}

static int copy_answer(struct anyv_rds_socket *asker, FILE *rows, int file)
{
	uint64_t deadline = anyv_now() + PATIENCE;
	char bytes[1024];
	long end = 0;
	ssize_t got;

	while (pread(file, &end, sizeof(end), 0) <= 0 || !end) {
		if (anyv_now() > deadline)
			return -EAGAIN;
		anyv_socket_block(&asker->base, NULL, ANYV_MS / 4, NULL);
	}
	for (long at = sizeof(end); (got = pread(file, bytes, sizeof(bytes), at)) > 0; at += got)
		fwrite(bytes, (size_t)got, 1, rows);
	return got ? -errno : 0;
}

static int add_process(struct anyv_rds_socket *asker, FILE *rows, int option, int directory,
		       anyv_rds_member member)
{
	int file = memfd_create("rds-info", MFD_CLOEXEC), error;

	if (file < 0)
		return -errno;
	if (!(error = put_question(option, directory, member, file)))
		error = copy_answer(asker, rows, file);
	close(file);
	if (error == -ECONNREFUSED)
		unlink(name_in(directory, member).sun_path);
	if (error == -EAGAIN)
		anyv_explain("RDS: RDS_INFO leaves out a process that does not answer");
	return error == -EAGAIN || error == -ECONNREFUSED || error == -ENOENT ? 0 : error;
}

static int add_file(struct anyv_rds_socket *asker, FILE *rows, int option, char *path)
{
	char *name = strrchr(path, '/');
	unsigned long number = strtoul(strrchr(path, '-') + 1, NULL, 10);
	struct anyv_rds_spool *spool;
	int directory, error;

	*name++ = 0;
	if ((directory = open(path, O_PATH | O_CLOEXEC)) < 0)
		return errno == ENOENT ? 0 : -errno;
	if (*name == *SOCKET_NAME) {
		error = add_process(asker, rows, option, directory, (anyv_rds_member)number);
	} else if (!(error = anyv_rds_spool_open(directory, (uint16_t)number, &spool))) {
		anyv_rds_rows_of_spool(rows, option, spool);
		anyv_rds_spool_close(spool);
	}
	close(directory);
	return error == -ESRCH ? 0 : error;
}

static int add_host(struct anyv_rds_socket *asker, FILE *rows, int option)
{
	int fabric = open(anyv_settings()->fabric, O_PATH | O_CLOEXEC), error = 0;
	char pattern[160];
	glob_t found;

	if (fabric < 0)
		return errno == ENOENT ? 0 : -errno;
	snprintf(pattern, sizeof(pattern),
		 "/proc/thread-self/fd/%d/*.%s*/{" SOCKET_NAME "," SPOOL_NAME "}*", fabric,
		 anyv_rds_commons_name(NULL).text);
	if (!glob(pattern, GLOB_BRACE, NULL, &found)) {
		for (size_t i = 0; i < found.gl_pathc && !error; i++)
			error = add_file(asker, rows, option, found.gl_pathv[i]);
		globfree(&found);
	}
	close(fabric);
	return error;
}

/* Each process has given a row for each counter. Returns the size of the sums. */
static size_t add_up(struct rds_info_counter *rows, size_t size)
{
	for (size_t i = ANYV_RDS_METERS; i < size / sizeof(*rows); i++)
		rows[i % ANYV_RDS_METERS].value += rows[i].value;
	return ANYV_RDS_METERS * sizeof(*rows);
}

int anyv_rds_info_get(struct anyv_rds_socket *asker, int option, void *value, socklen_t *length)
{
	char *bytes = NULL;
	size_t size = 0;
	FILE *rows;
	int error;

	if ((int)*length < 0)
		return -EINVAL;
	if (!value && *length)
		return -EFAULT;
	if (!(rows = open_memstream(&bytes, &size)))
		return -ENOMEM;
	if (desk.fd < 0)
		anyv_rds_rows_of_process(rows, option);
	if (!asker->registry)
		anyv_rds_rows_of_socket(rows, option, asker);
	error = add_host(asker, rows, option);
	if (ferror(rows) | fclose(rows))
		error = -ENOMEM;
	if (!error) {
		if (option == RDS_INFO_COUNTERS && size)
			size = add_up((struct rds_info_counter *)bytes, size);
		if (size > *length)
			error = -ENOSPC;
		else if (size)
			memcpy(value, bytes, size);
		*length = (socklen_t)size;
	}
	free(bytes);
	return error ? error : (int)anyv_rds_row_size(option);
}
