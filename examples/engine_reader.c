/* engine_reader ADDRESS: reads all of a memory_server through the completion engine, which does the
 * polling, arming, signalling and draining that async_client does by hand.
 *
 *	cc engine_reader.c -o engine_reader $(pkg-config --cflags --libs anyverbs-engine) -lrdmacm
 */
#include "memory_offer.h"

#include <anyverbs/engine.h>
#include <endian.h>
#include <err.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <string.h>

enum { BLOCK = 4096, BLOCKS = 256, DEPTH = 16 };

static char copy[BLOCKS][BLOCK];
static int finished;

static void block_read(struct anyv_request *request, const struct ibv_wc *wc)
{
	(void)request;
	if (wc->status)
		errx(1, "block %d: %s", finished, ibv_wc_status_str(wc->status));
	finished++;
}

static void read_all(struct anyv_engine *engine, struct anyv_queue *queue, const struct ibv_mr *mr,
		     const struct memory_offer *offer)
{
	/* A real program would embed a request in each of its own structures. */
	static struct anyv_request request = { block_read };

	/* More than the queue holds: the engine posts the rest as room appears. */
	for (uint64_t i = 0; i < BLOCKS; i++) {
		struct ibv_sge span = { (uintptr_t)copy[i], BLOCK, mr->lkey };
		struct ibv_send_wr wr = { .wr_id = (uintptr_t)&request,
					  .sg_list = &span,
					  .num_sge = 1,
					  .opcode = IBV_WR_RDMA_READ,
					  /* Only the last one is waited for. */
					  .send_flags = i == BLOCKS - 1 ? IBV_SEND_SIGNALED : 0,
					  .wr.rdma = { be64toh(offer->address) + i * BLOCK,
						       be32toh(offer->rkey) } };

		if (anyv_queue_send(queue, &wr))
			errx(1, "cannot post");
	}
	while (finished < BLOCKS)
		if (anyv_engine_wait(engine, 64, 10000) <= 0)
			errx(1, "nothing completes");
}

int main(int argc, char **argv)
{
	struct rdma_addrinfo hints = { .ai_port_space = RDMA_PS_TCP }, *address;
	struct ibv_qp_init_attr shape = { .cap = { DEPTH, 1, 1, 1 }, .qp_type = IBV_QPT_RC };
	struct rdma_conn_param request = { .initiator_depth = 4, .retry_count = 7 };
	struct anyv_engine *engine;
	struct anyv_queue *queue;
	struct memory_offer offer;
	struct rdma_cm_id *id;
	struct ibv_mr *mr;

	if (argc != 2 || rdma_getaddrinfo(argv[1], MEMORY_PORT, &hints, &address))
		errx(2, "usage: engine_reader ADDRESS");
	if (rdma_create_ep(&id, address, NULL, NULL) ||
	    anyv_engine_create(id->verbs, ANYV_ENGINE_ADAPTIVE, &engine) ||
	    anyv_queue_create(engine, id->pd, id, &shape, 0, &queue))
		errx(1, "cannot make a queue");
	mr = ibv_reg_mr(id->pd, copy, sizeof(copy), IBV_ACCESS_LOCAL_WRITE);
	if (!mr || rdma_connect(id, &request))
		err(1, "cannot connect");
	memcpy(&offer, id->event->param.conn.private_data, sizeof(offer));
	read_all(engine, queue, mr, &offer);
	printf("read %d blocks\n", finished);

	rdma_disconnect(id);
	anyv_engine_destroy(engine);
	ibv_dereg_mr(mr);
	rdma_destroy_ep(id);
	rdma_freeaddrinfo(address);
	return 0;
}
