#include "base/lock.h"
#include "base/settings.h"
#include "observe/calls.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static atomic_uint number;

/* Appending is atomic, so the offset after it is this process's alone. */
static unsigned take_number(void)
{
	char path[PATH_MAX + 16];
	off_t place = 0;
	int fd;

	mkdir(anyv_settings()->fabric, S_IRWXU);
	snprintf(path, sizeof(path), "%s/arrivals", anyv_settings()->fabric);
	fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);
	if (fd < 0)
		return 0;
	if (write(fd, "", 1) == 1)
		place = lseek(fd, 0, SEEK_CUR);
	close(fd);
	return place > 0 ? (unsigned)place : 0;
}

static void forget(void)
{
	pthread_mutex_init(&lock, NULL);
	anyv_store(&number, 0);
}

static void register_handler(void)
{
	pthread_atfork(NULL, NULL, forget);
}

unsigned anyv_process_number(void)
{
	int cancel_state, saved_errno = errno;

	if (anyv_load(&number))
		return anyv_load(&number);
	pthread_once(&once, register_handler);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	pthread_mutex_lock(&lock);
	if (!anyv_load(&number))
		anyv_store(&number, take_number());
	pthread_mutex_unlock(&lock);
	pthread_setcancelstate(cancel_state, NULL);
	errno = saved_errno;
	return anyv_load(&number);
}
