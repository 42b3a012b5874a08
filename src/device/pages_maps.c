#include "device/pages_maps.h"

#include "base/proc.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>
#include <unistd.h>
#include <valgrind/valgrind.h>

/* Reads a number and the separator after it. Unlike strtoull it takes no sign, space or prefix. */
static bool take_number(const char **cursor, unsigned base, char separator, uint64_t *value)
{
	const char *at = *cursor;

	for (*value = 0;; at++) {
		unsigned digit = base;

		if (*at >= '0' && *at <= '9')
			digit = (unsigned)(*at - '0');
		else if (*at >= 'a' && *at <= 'f')
			digit = (unsigned)(*at - 'a') + 10;
		if (digit >= base)
			break;
		if (__builtin_mul_overflow(*value, base, value) ||
		    __builtin_add_overflow(*value, digit, value))
			return false;
	}
	if (at == *cursor || (*at && *at != separator))
		return false;
	*cursor = *at ? at + 1 : at;
	return true;
}

static bool take_permissions(const char **cursor, struct anyv_mapping *mapping)
{
	const char *at = *cursor;

	if (strnlen(at, 5) < 5 || at[4] != ' ' || (at[3] != 's' && at[3] != 'p'))
		return false;
	mapping->protection = (at[0] == 'r' ? PROT_READ : 0) | (at[1] == 'w' ? PROT_WRITE : 0) |
			      (at[2] == 'x' ? PROT_EXEC : 0);
	mapping->shared = at[3] == 's';
	*cursor = at + 5;
	return true;
}

static bool begins(const char *text, const char *prefix)
{
	return strncmp(text, prefix, strlen(prefix)) == 0;
}

static enum anyv_backing backing_of(uint64_t inode, const char *name)
{
	if (begins(name, "/SYSV") || begins(name, "/dev/zero") || begins(name, "/anon_hugepage"))
		return ANYV_BACKING_OTHER;
	if (inode && *name == '/')
		return begins(name, "/memfd:") ? ANYV_BACKING_MEMFD : ANYV_BACKING_FILE;
	if (!inode && (!*name || strcmp(name, "[heap]") == 0 || begins(name, "[anon:")))
		return ANYV_BACKING_ANONYMOUS;
	return ANYV_BACKING_OTHER;
}

/* start-end perms offset major:minor inode name */
static bool parse_line(const char *at, struct anyv_mapping *mapping)
{
	uint64_t start, end, major, minor;

	if (!take_number(&at, 16, '-', &start) || !take_number(&at, 16, ' ', &end) ||
	    !take_permissions(&at, mapping) || !take_number(&at, 16, ' ', &mapping->offset) ||
	    !take_number(&at, 16, ':', &major) || !take_number(&at, 16, ' ', &minor) ||
	    !take_number(&at, 10, ' ', &mapping->inode))
		return false;
	mapping->start = (uintptr_t)start;
	mapping->end = (uintptr_t)end;
	mapping->device = makedev((unsigned)major, (unsigned)minor);
	mapping->backing = backing_of(mapping->inode, at + strspn(at, " "));
	return mapping->start < mapping->end;
}

/* As anyv_maps_feed(). */
static int take_line(struct anyv_maps_reader *reader)
{
	if (reader->is_smaps && *reader->line >= 'A' && *reader->line <= 'Z') {
		if (!begins(reader->line, "VmFlags:") || !anyv_mapping_length(&reader->mapping))
			return 0;
		reader->mapping.is_advised =
			strstr(reader->line, " rr") || strstr(reader->line, " sr");
	} else if (!parse_line(reader->line, &reader->mapping)) {
		return -EPROTO;
	} else if (reader->is_smaps) {
		return 0;
	}
	return !reader->visit(&reader->mapping, reader->context);
}

int anyv_maps_feed(struct anyv_maps_reader *reader, const char *text, size_t length)
{
	while (length) {
		const char *newline = memchr(text, '\n', length);
		size_t part = newline ? (size_t)(newline - text) : length;
		size_t kept = ANYV_MIN(part, sizeof(reader->line) - 1 - reader->used);
		int result;

		memcpy(reader->line + reader->used, text, kept);
		reader->used += kept;
		if (!newline)
			break;
		reader->line[reader->used] = '\0';
		reader->used = 0;
		if ((result = take_line(reader)))
			return result;
		text += part + 1;
		length -= part + 1;
	}
	return 0;
}

struct walk {
	uintptr_t start, end;
	bool (*visit)(const struct anyv_mapping *mapping, void *context);
	void *context;
};

static bool visit_if_within(const struct anyv_mapping *mapping, void *context)
{
	const struct walk *walk = context;

	return mapping->end <= walk->start ||
	       (mapping->start < walk->end && walk->visit(mapping, walk->context) &&
		mapping->end < walk->end);
}

static int read_text(int fd, struct walk *walk, bool is_smaps)
{
	struct anyv_maps_reader reader = { .visit = visit_if_within,
					   .context = walk,
					   .is_smaps = is_smaps };
	int result = 0;

	while (!result) {
		char text[4096];
		ssize_t length = read(fd, text, sizeof(text));

		if (length > 0)
			result = anyv_maps_feed(&reader, text, (size_t)length);
		else if (length == 0)
			break;
		else if (errno != EINTR)
			result = -errno;
	}
	return ANYV_MIN(result, 0);
}

/* PROCMAP_QUERY, of Linux 6.11. It finds one mapping without listing those below it. */
struct query {
	uint64_t size, flags, address;
	uint64_t start, end, permissions, page_size, offset, inode;
	uint32_t major, minor, name_size, build_id_size;
	uint64_t name, build_id;
};

#define QUERY _IOWR('f', 17, struct query)
enum {
	QUERY_PROTECTION = PROT_READ | PROT_WRITE | PROT_EXEC,
	QUERY_SHARED = 0x08,
	QUERY_OR_NEXT = 0x10
};

/* Moves the walk on. False if the rest must come from the text. */
static bool query_each(int fd, struct walk *walk)
{
	/* Valgrind does not know the query, and would say so. */
	if (RUNNING_ON_VALGRIND)
		return false;
	for (;;) {
		char name[256] = "";
		struct query query = { .size = sizeof(query),
				       .flags = QUERY_OR_NEXT,
				       .address = walk->start,
				       .name_size = sizeof(name),
				       .name = (uintptr_t)name };
		struct anyv_mapping mapping;

		if (ioctl(fd, QUERY, &query))
			return errno == ENOENT;
		mapping = (struct anyv_mapping){ query.start,
						 query.end,
						 query.offset,
						 query.inode,
						 makedev(query.major, query.minor),
						 (int)(query.permissions & QUERY_PROTECTION),
						 query.permissions & QUERY_SHARED,
						 backing_of(query.inode, name),
						 false };
		if (!visit_if_within(&mapping, walk))
			return true;
		walk->start = mapping.end;
	}
}

int anyv_maps_each(uintptr_t start, uintptr_t end,
		   bool (*visit)(const struct anyv_mapping *, void *), void *context)
{
	struct walk walk = { start, end, visit, context };
	/* /proc/self has no memory once the main thread has exited. */
	int fd = anyv_proc_open("thread-self/maps", O_RDONLY), error;

	if (fd < 0)
		return -errno;
	error = query_each(fd, &walk) ? 0 : read_text(fd, &walk, false);
	close(fd);
	return error;
}

bool anyv_maps_query(int fd, uintptr_t start, uintptr_t end,
		     bool (*visit)(const struct anyv_mapping *, void *), void *context)
{
	return query_each(fd, &(struct walk){ start, end, visit, context });
}

static bool extend_segment(const struct anyv_mapping *mapping, void *context)
{
	struct anyv_mapping *segment = context;

	if (!mapping->shared || mapping->start != segment->end ||
	    mapping->offset != anyv_mapping_length(segment) ||
	    (mapping->offset && mapping->inode != segment->inode))
		return false;
	segment->end = mapping->end;
	segment->inode = mapping->inode;
	return true;
}

size_t anyv_maps_segment_length(uintptr_t start)
{
	struct anyv_mapping segment = { .start = start, .end = start };
	int cancel_state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	anyv_maps_each(start, UINTPTR_MAX, extend_segment, &segment);
	pthread_setcancelstate(cancel_state, NULL);
	return anyv_mapping_length(&segment);
}

static bool note_privacy(const struct anyv_mapping *mapping, void *is_private)
{
	return *(bool *)is_private = !mapping->shared;
}

bool anyv_maps_is_private(uintptr_t start, size_t length)
{
	bool is_private = false;
	int cancel_state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	anyv_maps_each(start, start + length, note_privacy, &is_private);
	pthread_setcancelstate(cancel_state, NULL);
	return is_private;
}

static bool note_advice(const struct anyv_mapping *mapping, void *is_advised)
{
	*(bool *)is_advised = mapping->is_advised;
	return false;
}

bool anyv_maps_is_advised(uintptr_t address)
{
	int fd = anyv_proc_open("thread-self/smaps", O_RDONLY), cancel_state;
	bool is_advised = true;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	if (fd >= 0) {
		read_text(fd, &(struct walk){ address, address + 1, note_advice, &is_advised },
			  true);
		close(fd);
	}
	pthread_setcancelstate(cancel_state, NULL);
	return is_advised;
}

struct anyv_mapping anyv_mapping_clip(const struct anyv_mapping *mapping, uintptr_t start,
				      uintptr_t end)
{
	struct anyv_mapping part = *mapping;

	part.start = ANYV_MAX(mapping->start, start);
	part.end = ANYV_MAX(part.start, ANYV_MIN(mapping->end, end));
	part.offset += part.start - mapping->start;
	return part;
}
