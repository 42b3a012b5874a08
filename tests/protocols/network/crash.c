/* crash serve|connect ADDRESS PORT send|write|exit
 *
 * The two trade messages of that kind without sleeping, and the server kills itself the moment that
 * it has the last. It got every one, so every one must succeed. With `exit` it calls _exit(),
 * and the client must hear of that. */
#include "harness/check.h"

#include <err.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdbool.h>
#include <unistd.h>

enum { MESSAGES = 300 };

static struct {
	struct {
		uint64_t address;
		uint32_t rkey;
	} own, peer;
	volatile uint64_t arrived;
	uint64_t sent;
} memory;

static struct rdma_cm_id *id;
static struct ibv_mr *mr;

static void await(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(cq, 1, &wc)))
		continue;
	CHECK_EQ(count, 1);
	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
}

static void give(bool writes)
{
	memory.sent++;
	if (writes)
		OK(rdma_post_write(id, NULL, &memory.sent, sizeof(memory.sent), mr, 0,
				   memory.peer.address, memory.peer.rkey));
	else
		OK(rdma_post_send(id, NULL, &memory.sent, sizeof(memory.sent), mr, 0));
	await(id->send_cq);
}

/* The poll serves the wire, whatever it finds. */
static void take(bool writes, uint64_t number)
{
	struct ibv_wc wc;

	if (!writes)
		await(id->recv_cq);
	while (memory.arrived < number)
		OK(ibv_poll_cq(id->recv_cq, 1, &wc));
}

int main(int argc, char **argv)
{
	if (argc != 5)
		errx(2, "usage: crash serve|connect ADDRESS PORT send|write|exit");

	bool serving = strcmp(argv[1], "serve") == 0, writes = strcmp(argv[4], "write") == 0;
	bool exits = strcmp(argv[4], "exit") == 0;
	struct rdma_addrinfo hints = { .ai_flags = serving ? RAI_PASSIVE : 0,
				       .ai_port_space = RDMA_PS_TCP };
	struct ibv_qp_init_attr attributes = { .cap = { 1, MESSAGES + 1, 1, 1, 0 },
					       .sq_sig_all = 1 };
	struct rdma_addrinfo *address;
	struct rdma_cm_event *event;

	OK(rdma_getaddrinfo(argv[2], argv[3], &hints, &address));
	OK(rdma_create_ep(&id, address, NULL, &attributes));
	rdma_freeaddrinfo(address);
	if (serving) {
		OK(rdma_listen(id, 1));
		OK(rdma_get_request(id, &id));
	}
	CHECK(mr = rdma_reg_write(id, &memory, sizeof(memory)));
	memory.own.address = (uintptr_t)&memory.arrived;
	memory.own.rkey = mr->rkey;
	OK(rdma_post_recv(id, NULL, &memory.peer, sizeof(memory.peer), mr));
	for (int i = 0; i < MESSAGES; i++)
		OK(rdma_post_recv(id, NULL, (void *)&memory.arrived, sizeof(memory.arrived), mr));
	OK((serving ? rdma_accept : rdma_connect)(id, NULL));
	OK(rdma_post_send(id, NULL, &memory.own, sizeof(memory.own), mr, 0));
	await(id->send_cq);
	await(id->recv_cq);
	for (uint64_t number = 1; number <= MESSAGES; number++) {
		if (serving)
			take(writes, number);
		if (serving && number == MESSAGES && exits)
			_exit(0);
		if (serving && number == MESSAGES)
			OK(raise(SIGKILL));
		give(writes);
		if (!serving && number < MESSAGES)
			take(writes, number);
	}
	if (exits) {
		OK(rdma_get_cm_event(id->channel, &event));
		CHECK_EQ(event->event, RDMA_CM_EVENT_DISCONNECTED);
	}
	return 0;
}
