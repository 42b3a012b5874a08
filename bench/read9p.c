/* read9p tcp|rdma PORT DIRECTORY FILE: reads the file over and over for two seconds, with several
 * requests in flight as Linux's client has, and prints MiB/s. diod's own clients have no RDMA. */
#include <err.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { TLOPEN = 12, TVERSION = 100, TATTACH = 104, TWALK = 110, TREAD = 116 };
enum { DEPTH = 8, HEADER = 7, IO_HEADER = 24, MSIZE = 256 * 1024 + IO_HEADER, SPAN = 128 << 20 };

static struct {
	uint8_t requests[DEPTH][512], replies[DEPTH][MSIZE];
} memory;

static uint8_t request[sizeof(memory.requests[0])], *end = request + HEADER;
static struct rdma_cm_id *id;
static struct ibv_mr *region;
static int server;

static void dial(bool rdma, const char *port)
{
	struct ibv_qp_init_attr attr = { .cap = { DEPTH, DEPTH, 1, 1, 0 }, .sq_sig_all = 1 };
	struct rdma_addrinfo hints = { .ai_port_space = RDMA_PS_TCP }, *place;
	struct addrinfo *address;

	if (!rdma) {
		server = socket(AF_INET, SOCK_STREAM, 0);
		if (getaddrinfo("127.0.0.1", port, NULL, &address) ||
		    connect(server, address->ai_addr, address->ai_addrlen) ||
		    setsockopt(server, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)))
			err(1, "connect");
	} else if (rdma_getaddrinfo("127.0.0.1", port, &hints, &place) ||
		   rdma_create_ep(&id, place, NULL, &attr) ||
		   !(region = rdma_reg_msgs(id, &memory, sizeof(memory))) ||
		   rdma_connect(id, NULL)) {
		err(1, "rdma_connect");
	}
}

static void put(uint64_t value, size_t size)
{
	end = mempcpy(end, &value, size);
}

static void put_text(const char *text)
{
	put(strnlen(text, 255), 2);
	end = mempcpy(end, text, strnlen(text, 255));
}

static uint32_t get(const uint8_t *at, size_t size)
{
	uint32_t value = 0;

	memcpy(&value, at, size);
	return value;
}

static void ask(uint8_t type, uint32_t tag)
{
	static unsigned count;
	size_t size = (size_t)(end - request);
	uint8_t *copy = memory.requests[count % DEPTH], *reply = memory.replies[count++ % DEPTH];

	end = request;
	put(size, 4);
	put(type, 1);
	put(tag, 2);
	memcpy(copy, request, size);
	if (id ? rdma_post_recv(id, NULL, reply, MSIZE, region) ||
			    rdma_post_send(id, NULL, copy, size, region, 0)
	       : send(server, copy, size, 0) < 0)
		err(1, "send");
}

static const uint8_t *hear(uint8_t type)
{
	static unsigned count;
	uint8_t *reply = memory.replies[count++ % DEPTH];
	struct ibv_wc wc;

	if (id ? rdma_get_send_comp(id, &wc) != 1 || rdma_get_recv_comp(id, &wc) != 1 || wc.status
	       : recv(server, reply, HEADER, MSG_WAITALL) != HEADER || get(reply, 4) > MSIZE ||
			    (get(reply, 4) > HEADER &&
			     recv(server, reply + HEADER, get(reply, 4) - HEADER, MSG_WAITALL) <=
				     0))
		errx(1, "the connection was lost");
	if (reply[4] != type + 1)
		errx(1, "type %u answers type %u", reply[4], type);
	return reply;
}

/* Opens it as fid 1. Returns the longest read. */
static uint32_t open_file(const char *directory, const char *name)
{
	uint32_t msize;

	put(MSIZE, 4);
	put_text("9P2000.L");
	ask(TVERSION, UINT16_MAX);
	msize = get(hear(TVERSION) + HEADER, 4);
	put(0, 4);
	put(UINT32_MAX, 4);
	put_text("");
	put_text(directory);
	put(getuid(), 4);
	ask(TATTACH, 0);
	hear(TATTACH);
	put(0, 4);
	put(1, 4);
	put(1, 2);
	put_text(name);
	ask(TWALK, 0);
	hear(TWALK);
	put(1, 4);
	put(0, 4);
	ask(TLOPEN, 0);
	hear(TLOPEN);
	return msize - IO_HEADER;
}

static double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
	uint64_t bytes = 0;
	uint32_t length;
	double start;

	if (argc != 5)
		errx(2, "usage: read9p tcp|rdma PORT DIRECTORY FILE");
	dial(!strcmp(argv[1], "rdma"), argv[2]);
	length = open_file(argv[3], argv[4]);
	start = seconds();
	for (uint32_t i = 0, tag = 0; seconds() < start + 2; tag = ++i) {
		if (i >= DEPTH) {
			const uint8_t *reply = hear(TREAD);

			tag = get(reply + 5, 2);
			bytes += get(reply + HEADER, 4);
		}
		put(1, 4);
		put((uint64_t)i * length % (SPAN - length), 8);
		put(length, 4);
		ask(TREAD, tag);
	}
	printf("%.0f\n", (double)bytes / (1 << 20) / (seconds() - start));
	return 0;
}
