#include "fabric/port_counters.h"

#include "base/lock.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static uint64_t value_of(const uint64_t *counter)
{
	return __atomic_load_n(counter, __ATOMIC_RELAXED);
}

/* `out` is the direction of the requests, and `back` that of their responses. */
static void add_requests(const struct anyv_requests *kinds, struct anyv_direction *out,
			 struct anyv_direction *back)
{
	for (unsigned kind = 0; kind < ANYV_REQUEST_LOCAL; kind++) {
		struct anyv_direction *data = kind == ANYV_REQUEST_READ ? back : out;
		uint64_t count = value_of(&kinds[kind].count);

		out->packets += count;
		back->packets += kind >= ANYV_REQUEST_READ ? count : 0;
		data->packets += value_of(&kinds[kind].more_packets);
		data->bytes += value_of(&kinds[kind].bytes);
	}
}

static void add_served(struct anyv_port_counters *sum, const struct anyv_requests *kinds)
{
	add_requests(kinds, &sum->received, &sum->sent);
	for (unsigned kind = 0; kind < ANYV_REQUEST_LOCAL; kind++)
		sum->served[kind] += value_of(&kinds[kind].count);
}

static void add_block(struct anyv_port_counters *sum, unsigned port,
		      const struct anyv_counts *block)
{
	bool is_raw = block->far_end == ANYV_END_FRAMES;
	struct anyv_direction *received = is_raw ? &sum->frames_received : &sum->received;

	if (block->far_end == port)
		add_served(sum, block->posted);
	/* Where a datagram went is not kept. */
	if ((block->far_end < ANYV_END_WIRE ? block->far_end : block->port) == port)
		sum->incidents[ANYV_INCIDENT_NO_RECEIVE] += value_of(&block->dropped_at_peer);
	if (block->port != port)
		return;
	add_requests(block->posted, is_raw ? &sum->frames_sent : &sum->sent, received);
	if (block->far_end == ANYV_END_WIRE)
		add_served(sum, block->served);
	if (block->far_end == ANYV_END_DATAGRAMS || is_raw) {
		received->packets += value_of(&block->receives);
		received->bytes += value_of(&block->receive_bytes);
	}
	sum->outages += value_of(&block->outages);
	for (unsigned i = 0; i < ANYV_INCIDENT_COUNT; i++)
		sum->incidents[i] += value_of(&block->incidents[i]);
}

static int add_file(struct anyv_port_counters *sum, unsigned port, int fd)
{
	struct stat file;
	size_t size;
	char *start;

	if (fstat(fd, &file))
		return -errno;
	size = (size_t)file.st_size / ANYV_COUNTS_CHUNK_SIZE * ANYV_COUNTS_CHUNK_SIZE;
	if (!size)
		return 0;
	start = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0);
	if (start == MAP_FAILED)
		return -errno;
	for (size_t offset = 0; offset < size; offset += ANYV_COUNTS_CHUNK_SIZE) {
		const struct anyv_counts_chunk *chunk = (void *)(start + offset);
		unsigned used = anyv_acquire(&chunk->used);

		for (size_t i = 0; i < ANYV_MIN(used, ANYV_COUNT(chunk->blocks)); i++)
			add_block(sum, port, &chunk->blocks[i]);
	}
	munmap(start, size);
	return 0;
}

int anyv_port_counters_read(int members_fd, unsigned port, struct anyv_port_counters *sum)
{
	int fd = openat(members_fd, ANYV_COUNTS_FILE, O_RDONLY | O_NOFOLLOW | O_CLOEXEC), error;

	*sum = (struct anyv_port_counters){ 0 };
	if (fd < 0)
		return errno == ENOENT ? 0 : -errno;
	error = add_file(sum, port, fd);
	close(fd);
	return error;
}
