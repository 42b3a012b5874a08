#include "ulp/rsocket/options.h"

#include "observe/log.h"
#include "ulp/rsocket/wire.h"
#include "ulp/socket/socket.h"

#include <errno.h>
#include <rdma/rsocket.h>
#include <stdio.h>
#include <stdlib.h>

#define DEFAULTS_DIRECTORY "/etc/rdma/rsocket/"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define FIELD(name) offsetof(struct anyv_rs_sizes, name)

/* With its spare receives, a queue of this depth fits every common adapter. */
enum { DEEPEST_QUEUE = 16000, LARGEST_BUFFER = 256 << 20 };

static const struct size {
	int level, name;
	const char *file;
	size_t field;
	uint32_t least, usual, most;
} all[] = {
	{ SOL_RDMA, RDMA_SQSIZE, "sqsize_default", FIELD(send_queue), 16, 384, DEEPEST_QUEUE },
	{ SOL_RDMA, RDMA_RQSIZE, "rqsize_default", FIELD(receive_queue), 16, 384, DEEPEST_QUEUE },
	{ SOL_RDMA, RDMA_INLINE, "inline_default", FIELD(inline_size), 0, 64, 1024 },
	{ SOL_RDMA, RDMA_IOMAPSIZE, "iomap_size", FIELD(mappings), 0, 0, ANYV_RS_MAX_MAPPINGS },
	{ SOL_SOCKET, SO_SNDBUF, "wmem_default", FIELD(send_buffer), 4096, 256 << 10,
	  LARGEST_BUFFER },
	{ SOL_SOCKET, SO_RCVBUF, "mem_default", FIELD(receive_buffer), 4096, 256 << 10,
	  LARGEST_BUFFER },
};

static const struct size *find(int level, int name)
{
	for (size_t i = 0; i < ANYV_COUNT(all); i++)
		if (all[i].level == level && all[i].name == name)
			return &all[i];
	return NULL;
}

static void store(struct anyv_rs_sizes *sizes, const struct size *size, uint64_t wanted)
{
	uint32_t value = (uint32_t)ANYV_MAX(ANYV_MIN(wanted, size->most), size->least);

	memcpy((char *)sizes + size->field, &value, sizeof(value));
	sizes->mappings = anyv_rs_round_mappings(sizes->mappings);
}

static uint64_t read_default(const struct size *size)
{
	char path[64], text[64] = "", *digits, *end;
	uint64_t value;
	FILE *file;

	(void)snprintf(path, sizeof(path), DEFAULTS_DIRECTORY "%s", size->file);
	file = fopen(path, "re");
	if (!file)
		return size->usual;
	text[fread(text, 1, sizeof(text) - 1, file)] = 0;
	(void)fclose(file);
	digits = text + strspn(text, BYTE_ORDER_MARK " \t\r\n");
	value = strtoull(digits, &end, 10);
	if (end != digits && *digits != '-' && !end[strspn(end, " \t\r\n")])
		return value;
	anyv_explain_cause(size, "rsocket: %s does not hold one whole number; using %u", path,
			   size->usual);
	return size->usual;
}

struct anyv_rs_sizes anyv_rs_default_sizes(void)
{
	static struct anyv_rs_sizes defaults;

	if (!defaults.receive_buffer)
		for (size_t i = 0; i < ANYV_COUNT(all); i++)
			store(&defaults, &all[i], read_default(&all[i]));
	return defaults;
}

int anyv_rs_set_size(struct anyv_rs_sizes *sizes, bool in_use, int level, int name,
		     const void *value, socklen_t length)
{
	const struct size *size = find(level, name);
	int number, error = size ? anyv_option_read(value, length, &number) : -ENOPROTOOPT;

	if (error)
		return error;
	if (in_use)
		return level == SOL_SOCKET ? 0 : -EINVAL;
	/* As in the kernel, a buffer gets twice what was asked for. */
	store(sizes, size, (uint64_t)(uint32_t)number * (level == SOL_SOCKET ? 2 : 1));
	return 0;
}

int anyv_rs_get_size(const struct anyv_rs_sizes *sizes, int level, int name, void *value,
		     socklen_t *length)
{
	const struct size *size = find(level, name);
	int number;

	if (!size)
		return -ENOPROTOOPT;
	memcpy(&number, (const char *)sizes + size->field, sizeof(number));
	return anyv_option_write(value, length, number);
}
