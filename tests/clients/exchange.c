/* exchange server|client ADDRESS
 *
 * A correct program, for memory checkers to watch. Data arrives by SEND, WRITE and READ in memory
 * that malloc left undefined, and the program then branches on every byte of it. */
#include "harness/check.h"

#include <err.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define SIZE 100000
#define PORT "7471"

struct offer {
	uint64_t address, rkey;
};

struct memory {
	struct offer offer;
	uint8_t source[SIZE], received[SIZE], written[SIZE], read[SIZE];
};

static void complete(struct rdma_cm_id *id, int (*wait)(struct rdma_cm_id *, struct ibv_wc *))
{
	struct ibv_wc completion;

	if (wait(id, &completion) != 1)
		err(1, "waiting for a completion");
	if (completion.status != IBV_WC_SUCCESS)
		errx(1, "%s", ibv_wc_status_str(completion.status));
}

static struct rdma_cm_id *create_endpoint(const char *address, bool passive)
{
	struct rdma_addrinfo *info,
		hints = { .ai_flags = passive ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP };
	struct ibv_qp_init_attr attributes = { .cap = { 4, 4, 1, 1, sizeof(struct offer) },
					       .sq_sig_all = 1 };
	struct rdma_cm_id *id;

	CHECK_NOT(rdma_getaddrinfo(address, PORT, &hints, &info));
	CHECK_NOT(rdma_create_ep(&id, info, NULL, &attributes));
	rdma_freeaddrinfo(info);
	return id;
}

/* Both sides do the same. The second SEND tells the peer that the READ and the WRITE are done. */
static void transfer(struct rdma_cm_id *id, struct memory *memory, struct ibv_mr *mr)
{
	struct offer mine = { (uintptr_t)memory, mr->rkey }, *theirs = &memory->offer;

	CHECK_NOT(rdma_post_send(id, NULL, &mine, sizeof(mine), NULL, IBV_SEND_INLINE));
	complete(id, rdma_get_send_comp);
	complete(id, rdma_get_recv_comp);
	CHECK_NOT(rdma_post_read(id, NULL, memory->read, SIZE, mr, 0,
				 theirs->address + offsetof(struct memory, source), theirs->rkey));
	complete(id, rdma_get_send_comp);
	CHECK_NOT(rdma_post_write(id, NULL, memory->source, SIZE, mr, 0,
				  theirs->address + offsetof(struct memory, written),
				  theirs->rkey));
	complete(id, rdma_get_send_comp);
	CHECK_NOT(rdma_post_send(id, NULL, memory->source, SIZE, mr, 0));
	complete(id, rdma_get_send_comp);
	complete(id, rdma_get_recv_comp);
}

/* A leak check must come to an end in a child too, which has not inherited the queues. */
static void fork_briefly(void)
{
	pid_t child = fork();
	int status;

	if (!child)
		_exit(0);
	CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status));
}

int main(int argc, char **argv)
{
	struct rdma_cm_id *id, *listener = NULL;
	struct memory *memory;
	struct ibv_mr *mr;

	if (argc != 3)
		errx(2, "usage: exchange server|client ADDRESS");
	if (strcmp(argv[1], "server") == 0) {
		listener = create_endpoint(argv[2], true);
		CHECK_NOT(rdma_listen(listener, 1));
		CHECK_NOT(rdma_get_request(listener, &id));
	} else {
		id = create_endpoint(argv[2], false);
	}
	memory = malloc(sizeof(*memory));
	if (!memory)
		err(1, "malloc");
	for (size_t i = 0; i < SIZE; i++)
		memory->source[i] = (uint8_t)(i % 251);
	mr = ibv_reg_mr(id->pd, memory, sizeof(*memory),
			IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
	if (!mr)
		err(1, "ibv_reg_mr");
	CHECK_NOT(rdma_post_recv(id, NULL, &memory->offer, sizeof(memory->offer), mr));
	CHECK_NOT(rdma_post_recv(id, NULL, memory->received, SIZE, mr));
	CHECK_NOT(listener ? rdma_accept(id, NULL) : rdma_connect(id, NULL));
	transfer(id, memory, mr);

	if (memcmp(memory->received, memory->source, SIZE) != 0 ||
	    memcmp(memory->written, memory->source, SIZE) != 0 ||
	    memcmp(memory->read, memory->source, SIZE) != 0)
		errx(1, "wrong data");
	fork_briefly();
	puts("verified");

	CHECK_NOT(rdma_disconnect(id));
	CHECK_NOT(rdma_dereg_mr(mr));
	rdma_destroy_ep(id);
	if (listener)
		rdma_destroy_ep(listener);
	free(memory);
	return 0;
}
