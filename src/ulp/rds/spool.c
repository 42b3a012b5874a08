#include "ulp/rds/spool.h"

#include "base/directory.h"
#include "base/timer.h"
#include "observe/log.h"
#include "ulp/rds/session.h"
#include "ulp/reactor/kept.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum { FIRST_RECORD = 1 << 16, HOLE = 1 << 18 };

/* Longer than a copy takes, but the lock's holder may be stopped. */
#define LOCK_PATIENCE (10 * ANYV_MS)

_Static_assert(sizeof(struct anyv_rds_spool_header) <= FIRST_RECORD, "layout");

/* Its data follows. */
struct record {
	struct anyv_rds_envelope envelope;
	struct in6_addr sender;
	struct timeval arrival;
	uint64_t charged; /* up to and with it */
};

struct name {
	char text[sizeof("spool-65535")];
};

static struct name name_of(const char *kind, uint16_t port)
{
	struct name name;

	snprintf(name.text, sizeof(name.text), "%s-%u", kind, port);
	return name;
}

void anyv_rds_spool_close(struct anyv_rds_spool *spool)
{
	if (!spool)
		return;
	if (spool->registry)
		spool->registry->holds--;
	if (spool->header)
		munmap(spool->header, sizeof(*spool->header));
	anyv_kept_close(&spool->file);
	anyv_kept_close(&spool->bell);
	free(spool);
}

/* A hold is a lock of the open file, so it ends as the kernel's socket would: with the last process
 * that closes it, execs or dies. */
static bool is_held(const struct anyv_rds_spool *spool)
{
	struct flock hold = { .l_type = F_WRLCK };

	return fcntl(spool->file, F_GETLK, &hold) || hold.l_type != F_UNLCK;
}

/* NULL, with errno. */
static struct anyv_rds_spool *open_files(int directory, uint16_t port)
{
	struct anyv_rds_spool *spool = malloc(sizeof(*spool));
	void *header = MAP_FAILED;
	int error;

	if (!spool)
		return NULL;
	*spool = (struct anyv_rds_spool){ .bell = -1, .port = port };
	spool->file =
		anyv_kept_open(openat(directory, name_of("spool", port).text, O_RDWR | O_CLOEXEC));
	if (spool->file >= 0)
		spool->bell = anyv_kept_open(openat(directory, name_of("bell", port).text,
						    O_RDWR | O_NONBLOCK | O_CLOEXEC));
	if (spool->bell >= 0)
		header = mmap(NULL, sizeof(*spool->header), PROT_READ | PROT_WRITE, MAP_SHARED,
			      spool->file, 0);
	if (header == MAP_FAILED) {
		error = errno;
		anyv_rds_spool_close(spool);
		errno = error;
		return NULL;
	}
	spool->header = header;
	return spool;
}

int anyv_rds_spool_open(int directory, uint16_t port, struct anyv_rds_spool **spool)
{
	if (!(*spool = open_files(directory, port)))
		return errno == ENOENT ? -ESRCH : -errno;
	if (is_held(*spool))
		return 0;
	anyv_rds_spool_close(*spool);
	*spool = NULL;
	return -ESRCH;
}

int anyv_rds_spool_find(struct anyv_rds_registry *registry, uint16_t port,
			struct anyv_rds_spool **spool)
{
	int error = 0;

	if (!anyv_rds_is_spooled(registry, port))
		return -ESRCH;
	if (!registry->visited || registry->visited->port != port || !is_held(registry->visited)) {
		anyv_rds_spool_close(registry->visited);
		error = anyv_rds_spool_open(registry->directory, port, &registry->visited);
	}
	*spool = registry->visited;
	return error;
}

void anyv_rds_spool_remove(struct anyv_rds_registry *registry, uint16_t port)
{
	anyv_rds_map_set(registry->table->spooled, port, false);
	unlinkat(registry->directory, name_of("spool", port).text, 0);
	unlinkat(registry->directory, name_of("bell", port).text, 0);
}

static void describe(struct anyv_rds_spool_header *header, const struct anyv_rds_socket *socket)
{
	pthread_mutexattr_t attributes;

	header->address = socket->registry->address;
	header->bind_number = socket->bind_number;
	header->settings = *socket->settings;
	header->lender = socket->regions.first ? socket->registry->self : 0;
	header->head = header->tail = FIRST_RECORD;
	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	pthread_mutex_init(&header->lock, &attributes);
	pthread_mutexattr_destroy(&attributes);
}

int anyv_rds_spool_create(const struct anyv_rds_socket *socket, struct anyv_rds_spool **spool)
{
	struct anyv_rds_registry *registry = socket->registry;
	const mode_t mode = ANYV_FABRIC_FILE_MODE;
	int error;

	*spool = NULL;
	anyv_rds_spool_remove(registry, socket->port);
	if (mknodat(registry->directory, name_of("spool", socket->port).text, S_IFREG | mode, 0) ||
	    mkfifoat(registry->directory, name_of("bell", socket->port).text, mode))
		return -errno;
	if (!(*spool = open_files(registry->directory, socket->port)))
		return -errno;
	(*spool)->registry = registry;
	registry->holds++;
	/* Whoever finds it held may read the header, so that comes first. */
	if (!(error = -posix_fallocate((*spool)->file, 0, sizeof(*(*spool)->header)))) {
		describe((*spool)->header, socket);
		if (!fcntl((*spool)->file, F_OFD_SETLK, &(struct flock){ .l_type = F_RDLCK }))
			return 0;
		error = -errno;
	}
	anyv_rds_spool_close(*spool);
	*spool = NULL;
	return error;
}

void anyv_rds_spool_publish(struct anyv_rds_spool *spool)
{
	spool->registry->table->has_spools = true;
	anyv_rds_map_set(spool->registry->table->spooled, spool->port, true);
}

static bool is_from(const struct anyv_rds_mark *mark, const struct anyv_rds_origin *origin)
{
	return !memcmp(&mark->origin, origin, sizeof(*origin));
}

/* The origin's own mark, or else the oldest. */
static struct anyv_rds_mark *find_mark(struct anyv_rds_spool_header *header,
				       const struct anyv_rds_origin *origin)
{
	struct anyv_rds_mark *oldest = header->marks;

	for (size_t i = 0; i < ANYV_COUNT(header->marks) && oldest->end; i++) {
		if (is_from(&header->marks[i], origin))
			return &header->marks[i];
		if (header->marks[i].end < oldest->end)
			oldest = &header->marks[i];
	}
	return oldest;
}

void anyv_rds_spool_note(struct anyv_rds_spool *spool, const struct anyv_rds_origin *origin,
			 uint64_t sequence)
{
	struct anyv_rds_mark *mark = find_mark(spool->header, origin);

	mark->origin = *origin;
	mark->sequence = sequence;
	mark->end = spool->header->head;
}

/* Makes a committed record visible. If its writer dies first, the next one does. */
static void finish(struct anyv_rds_spool *spool)
{
	struct anyv_rds_spool_header *header = spool->header;

	if (header->pending.end <= header->head)
		return;
	if (header->pending.sequence)
		anyv_rds_spool_note(spool, &header->pending.origin, header->pending.sequence);
	header->charged = header->pending_charged;
	header->head = header->pending.end;
}

/* A host may start its numbers afresh, and its history in the table catches all but the last. */
static bool has_arrived(struct anyv_rds_spool_header *header,
			const struct anyv_rds_message *message)
{
	const struct anyv_rds_mark *mark = find_mark(header, &message->origin);
	const struct anyv_rds_envelope *envelope = &message->envelope;

	if (!envelope->sequence || !is_from(mark, &message->origin))
		return false;
	return message->origin.sender ? envelope->sequence <= mark->sequence
				      : envelope->flags & ANYV_RDS_RETRANSMITTED &&
						envelope->sequence == mark->sequence;
}

static int append(struct anyv_rds_spool *spool, const struct anyv_rds_message *message)
{
	struct anyv_rds_spool_header *header = spool->header;
	struct record record = { message->envelope, message->origin.address, message->arrival,
				 header->charged + anyv_rds_charge(message) };
	struct iovec parts[] = { { &record, sizeof(record) },
				 { message->data, record.envelope.length } };
	size_t size = sizeof(record) + record.envelope.length;
	ssize_t written = pwritev(spool->file, parts, 2, (off_t)header->head);

	if (written != (ssize_t)size)
		return written < 0 ? -errno : -ENOSPC;
	header->pending.origin = message->origin;
	header->pending.sequence = record.envelope.sequence;
	header->pending_charged = record.charged;
	header->pending.end = header->head + size;
	finish(spool);
	return 0;
}

int anyv_rds_spool_put(struct anyv_rds_spool *spool, const struct anyv_rds_message *message)
{
	uint64_t deadline = anyv_now() + LOCK_PATIENCE;
	struct timespec time = { (time_t)(deadline / ANYV_SECOND), (long)(deadline % ANYV_SECOND) };
	pthread_mutex_t *lock = &spool->header->lock;
	int error = pthread_mutex_clocklock(lock, CLOCK_MONOTONIC, &time);

	if (error == EOWNERDEAD)
		error = pthread_mutex_consistent(lock);
	if (error)
		return -EAGAIN;
	finish(spool);
	if (has_arrived(spool->header, message))
		anyv_rds_count(ANYV_RDS_DUPLICATES, 1);
	else
		error = append(spool, message);
	pthread_mutex_unlock(lock);
	/* For a repeat too: its first writer may have died before this. */
	anyv_rds_spool_ring(spool);
	return error;
}

/* If the holders emptied the FIFO, the first would silence it for the rest. */
void anyv_rds_spool_ring(const struct anyv_rds_spool *spool)
{
	char bytes[16] = { 0 };

	if (write(spool->bell, bytes, 1) < 0 ||
	    (read(spool->bell, bytes, sizeof(bytes)) < 0 && errno != EAGAIN))
		anyv_explain("RDS: cannot wake the holders of port %u: %s", spool->port,
			     strerror(errno));
}

/* It reads rubbish if another holder takes the record meanwhile. */
static int read_at(const struct anyv_rds_spool *spool, uint64_t position, uint64_t *charged,
		   struct anyv_rds_message **message)
{
	struct record record;

	*message = NULL;
	if (position >= spool->header->head)
		return -EAGAIN;
	if (pread(spool->file, &record, sizeof(record), (off_t)position) != sizeof(record) ||
	    record.envelope.length > ANYV_RDS_MAX_MESSAGE)
		return -EIO;
	if (!(*message = anyv_rds_message_new(&record.envelope)))
		return -ENOMEM;
	(*message)->origin.address = record.sender;
	(*message)->arrival = record.arrival;
	*charged = record.charged;
	if (pread(spool->file, (*message)->data, record.envelope.length,
		  (off_t)(position + sizeof(record))) == record.envelope.length)
		return 0;
	free(*message);
	*message = NULL;
	return -EIO;
}

static int read_next(const struct anyv_rds_spool *spool, uint64_t *position, uint64_t *charged,
		     struct anyv_rds_message **message)
{
	for (;;) {
		uint64_t tail = spool->header->tail;
		int error;

		*position = ANYV_MAX(*position, tail);
		error = read_at(spool, *position, charged, message);
		if (spool->header->tail <= *position)
			return error;
		free(*message);
	}
}

static uint64_t size_of(const struct anyv_rds_message *message)
{
	return sizeof(struct record) + message->envelope.length;
}

int anyv_rds_spool_next(const struct anyv_rds_spool *spool, uint64_t *position,
			struct anyv_rds_message **message)
{
	int error = read_next(spool, position, &(uint64_t){ 0 }, message);

	if (!error)
		*position += size_of(*message);
	return error;
}

int anyv_rds_spool_get(struct anyv_rds_spool *spool, bool takes, struct anyv_rds_message **message)
{
	uint64_t start = 0, end, charged = 0;
	int error;

	for (;; free(*message)) {
		if ((error = read_next(spool, &start, &charged, message)) || !takes)
			return error;
		end = start + size_of(*message);
		if (atomic_compare_exchange_strong(&spool->header->tail, &start, end))
			break;
	}
	/* A late store, or none, overstates what waits only until the next. */
	spool->header->discharged = charged;
	if (end / HOLE != start / HOLE)
		fallocate(spool->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, FIRST_RECORD,
			  (off_t)(end / HOLE * HOLE - FIRST_RECORD));
	return 0;
}
