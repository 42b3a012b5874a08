/* memory_server ADDRESS: lends 1 MiB to one client, such as async_client. It posts nothing:
 * READs and WRITEs need no help from their target.
 *
 *	cc memory_server.c -o memory_server -lrdmacm -libverbs
 */
#include "memory_offer.h"

#include <endian.h>
#include <err.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

static char memory[1 << 20];

static int serve(struct rdma_cm_id *id)
{
	struct ibv_mr *mr = ibv_reg_mr(id->pd, memory, sizeof(memory),
				       IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
					       IBV_ACCESS_REMOTE_WRITE);
	struct memory_offer offer = { htobe64((uintptr_t)memory), htobe32(mr ? mr->rkey : 0),
				      htobe32(sizeof(memory)) };
	/* responder_resources is how many READs the client may have in flight. */
	struct rdma_conn_param answer = { &offer, sizeof(offer), .responder_resources = 4 };
	struct rdma_cm_event *parting;
	int failed = !mr || rdma_accept(id, &answer) || rdma_get_cm_event(id->channel, &parting);

	if (failed)
		warn("cannot serve the client");
	else
		rdma_ack_cm_event(parting);
	rdma_destroy_ep(id);
	if (mr)
		ibv_dereg_mr(mr);
	return failed;
}

int main(int argc, char **argv)
{
	struct rdma_addrinfo hints = { .ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP },
			     *address;
	struct ibv_qp_init_attr shape = { .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC };
	struct rdma_cm_id *listener, *id;
	int failed;

	if (argc != 2)
		errx(2, "usage: memory_server ADDRESS");
	if (rdma_getaddrinfo(argv[1], MEMORY_PORT, &hints, &address))
		errx(1, "cannot look up %s", argv[1]);
	failed = rdma_create_ep(&listener, address, NULL, &shape);
	rdma_freeaddrinfo(address);
	if (failed)
		err(1, "cannot bind");
	failed = rdma_listen(listener, 1);
	if (!failed) {
		puts("listening");
		fflush(stdout);
		failed = rdma_get_request(listener, &id);
	}
	if (failed)
		warn("cannot get a client");
	else
		failed = serve(id);
	rdma_destroy_ep(listener);
	return failed != 0;
}
