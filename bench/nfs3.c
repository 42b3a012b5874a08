/* An NFSv3 client that is the same on TCP and on RDMA, for a server on loopback.
 *
 *	nfs3 tcp|rdma PORT FILE read BYTES   reads FILE round and round, and prints MiB/s
 *	nfs3 tcp|rdma PORT FILE write        writes its input to FILE, each piece to stable storage,
 *	                                     and prints the bytes acknowledged so far after each
 *
 * FILE exists in /export, whose MOUNT service is on TCP port 20048. */
#include <anyverbs/rpc.h>
#include <arpa/inet.h>
#include <err.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { NFS = 100003, MOUNT = 100005, VERSION = 3, MOUNT_PORT = 20048 };
enum { MNT = 1, LOOKUP = 3, READ = 6, WRITE = 7, FILE_SYNC = 2 };
enum { MIB = 1 << 20, READERS = 4, WRITE_SIZE = 100001, ATTRIBUTES = 84, WCC_ATTRIBUTES = 24 };

/* The arguments and the results of every procedure. */
struct operation {
	uint32_t procedure, handle_length, count, status, end_of_file;
	char handle[64];
	uint64_t offset;
	char *data; /* or the name */
};

static struct operation file;
static bool over_rdma;
static uint16_t port;
static uint64_t bytes_each;

static bool_t xdr_handle(XDR *xdr, struct operation *op)
{
	return xdr_bytes(xdr, &(char *){ op->handle }, &op->handle_length, sizeof(op->handle));
}

static bool_t skip_optional(XDR *xdr, u_int size)
{
	char bytes[ATTRIBUTES];
	bool_t present;

	return xdr_bool(xdr, &present) && (!present || xdr_opaque(xdr, bytes, size));
}

static bool_t encode(XDR *xdr, struct operation *op)
{
	if (op->procedure != MNT && !xdr_handle(xdr, op))
		return FALSE;
	if (op->procedure == MNT || op->procedure == LOOKUP)
		return xdr_wrapstring(xdr, &op->data);
	return xdr_uint64_t(xdr, &op->offset) && xdr_u_int(xdr, &op->count) &&
	       (op->procedure == READ || (xdr_u_int(xdr, &(u_int){ FILE_SYNC }) &&
					  xdr_bytes(xdr, &op->data, &op->count, MIB)));
}

static bool_t decode(XDR *xdr, struct operation *op)
{
	if (!xdr_u_int(xdr, &op->status))
		return FALSE;
	if (op->status)
		return TRUE;
	if (op->procedure == MNT || op->procedure == LOOKUP)
		return xdr_handle(xdr, op);
	if (op->procedure == WRITE && !skip_optional(xdr, WCC_ATTRIBUTES))
		return FALSE;
	return skip_optional(xdr, ATTRIBUTES) && xdr_u_int(xdr, &op->count) &&
	       (op->procedure == WRITE ||
		(xdr_u_int(xdr, &op->end_of_file) && xdr_bytes(xdr, &op->data, &op->count, MIB)));
}

static void call(CLIENT *client, uint32_t procedure, struct operation *op)
{
	op->procedure = procedure;
	if (clnt_call(client, procedure, (xdrproc_t)encode, op, (xdrproc_t)decode, op,
		      ((struct timeval){ .tv_sec = 60 })))
		errx(1, "%s", clnt_sperror(client, "call"));
	if (op->status)
		errx(1, "procedure %u has status %u", procedure, op->status);
}

static CLIENT *dial(bool rdma, uint16_t number, rpcprog_t program)
{
	struct sockaddr_in address = { .sin_family = AF_INET,
				       .sin_port = htons(number),
				       .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	int fd = RPC_ANYSOCK;
	CLIENT *client = rdma ? anyv_clnt_create((struct sockaddr *)&address, program, VERSION, 0)
			      : clnttcp_create(&address, program, VERSION, &fd, MIB, MIB);

	if (!client)
		errx(1, "%s", clnt_spcreateerror("connect"));
	if (!rdma)
		setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	client->cl_auth = authunix_create("localhost", 0, 0, 0, NULL);
	return client;
}

static void *read_share(void *client)
{
	struct operation op = file;

	op.data = malloc(MIB);
	for (uint64_t done = 0; done < bytes_each; done += op.count) {
		op.count = MIB;
		call(client, READ, &op);
		if (!op.count)
			errx(1, "the file is empty");
		op.offset = op.end_of_file ? 0 : op.offset + op.count;
	}
	free(op.data);
	return NULL;
}

static double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* A CLIENT has one call in flight, where a kernel's read-ahead has several. */
static void measure(void)
{
	pthread_t threads[READERS];
	CLIENT *clients[READERS];
	double start;

	for (int i = 0; i < READERS; i++)
		clients[i] = dial(over_rdma, port, NFS);
	start = seconds();
	for (int i = 0; i < READERS; i++)
		if (pthread_create(&threads[i], NULL, read_share, clients[i]))
			errx(1, "cannot start a thread");
	for (int i = 0; i < READERS; i++)
		pthread_join(threads[i], NULL);
	printf("%.0f\n", (double)bytes_each * READERS / MIB / (seconds() - start));
}

static void write_input(CLIENT *client)
{
	static char data[WRITE_SIZE];
	size_t length;

	file.data = data;
	while ((length = fread(data, 1, sizeof(data), stdin))) {
		file.count = (uint32_t)length;
		call(client, WRITE, &file);
		if (file.count != length)
			errx(1, "a write was short");
		file.offset += length;
		printf("%" PRIu64 "\n", file.offset);
		fflush(stdout);
	}
}

int main(int argc, char **argv)
{
	bool reading = argc == 6 && !strcmp(argv[4], "read");
	CLIENT *client;

	if (!reading && (argc != 5 || strcmp(argv[4], "write") != 0))
		errx(2, "usage: nfs3 tcp|rdma PORT FILE read BYTES, or the same with write");
	over_rdma = !strcmp(argv[1], "rdma");
	port = (uint16_t)strtoul(argv[2], NULL, 10);
	file.data = "/export";
	call(dial(false, MOUNT_PORT, MOUNT), MNT, &file);
	client = dial(over_rdma, port, NFS);
	file.data = argv[3];
	call(client, LOOKUP, &file);
	if (reading) {
		bytes_each = strtoull(argv[5], NULL, 10) / READERS;
		measure();
	} else {
		write_input(client);
	}
	return 0;
}
