#include "base/directory.h"
#include "base/lock.h"
#include "base/settings.h"
#include "observe/calls.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static atomic_uint number;

/* Appending is atomic, so the offset after it is this process's alone. */
static unsigned take_number(void)
{
	/* A directory that is refused is explained when the process joins it. */
	int fabric = anyv_directory_open(anyv_settings()->fabric, NULL, 0), fd;
	off_t place = 0;

	if (fabric < 0)
		return 0;
	fd = openat(fabric, "arrivals",
		    O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);
	close(fabric);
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
