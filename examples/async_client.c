/* async_client ADDRESS: writes blocks to a memory_server and reads each back, several at a time. It
 * blocks only in poll(), where a real program would watch its other descriptors too. On any failure
 * it frees what it has made, which `anyverbs sweep` can confirm.
 *
 *	cc async_client.c -o async_client -lrdmacm -libverbs
 *	anyverbs run -- ./memory_server 127.0.0.1 &
 *	anyverbs run -- ./async_client 127.0.0.1
 */
#include "memory_offer.h"

#include <endian.h>
#include <err.h>
#include <errno.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

enum { BLOCK = 16384, IN_FLIGHT = 4, TIMEOUT_MS = 2000 };

static struct transfer {
	uint32_t block;
	char written[BLOCK], read[BLOCK];
} transfers[IN_FLIGHT];

static struct rdma_event_channel *events;
static struct rdma_cm_id *id;
static struct ibv_comp_channel *completions;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static struct memory_offer offer;
static uint32_t blocks, started, verified;

/* Every step returns false if it failed, with errno set. */
static bool succeeds(int error)
{
	errno = error;
	return !error;
}

static bool post(struct transfer *transfer, enum ibv_wr_opcode opcode, const char *local)
{
	struct ibv_sge span = { (uintptr_t)local, BLOCK, mr->lkey };
	struct ibv_send_wr wr = { .wr_id = (uint64_t)(transfer - transfers),
				  .sg_list = &span,
				  .num_sge = 1,
				  .opcode = opcode,
				  .send_flags = IBV_SEND_SIGNALED,
				  .wr.rdma = { be64toh(offer.address) +
						       (uint64_t)transfer->block * BLOCK,
					       be32toh(offer.rkey) } };
	struct ibv_send_wr *bad;

	return succeeds(ibv_post_send(id->qp, &wr, &bad));
}

static bool start(struct transfer *transfer)
{
	if (started == blocks)
		return true;
	transfer->block = started++;
	memset(transfer->written, (int)started, BLOCK);
	return post(transfer, IBV_WR_RDMA_WRITE, transfer->written);
}

static bool complete(const struct ibv_wc *wc)
{
	struct transfer *transfer = &transfers[wc->wr_id];

	/* The status comes first: after an error, the opcode means nothing. */
	if (wc->status) {
		warnx("block %u: %s", transfer->block, ibv_wc_status_str(wc->status));
		return succeeds(EIO);
	}
	if (wc->opcode == IBV_WC_RDMA_WRITE)
		return post(transfer, IBV_WR_RDMA_READ, transfer->read);
	if (memcmp(transfer->written, transfer->read, BLOCK) != 0)
		return succeeds(EBADMSG);
	verified++;
	return start(transfer);
}

static bool take_completions(void)
{
	struct ibv_cq *notified;
	struct ibv_wc wc;
	void *unused;
	int count;

	if (ibv_get_cq_event(completions, &notified, &unused))
		return false;
	ibv_ack_cq_events(notified, 1);
	/* Arm, then drain. The other way round, a completion between the two would wake nobody. */
	if (!succeeds(ibv_req_notify_cq(cq, 0)))
		return false;
	while ((count = ibv_poll_cq(cq, 1, &wc)) > 0)
		if (!complete(&wc))
			return false;
	return succeeds(count < 0 ? EIO : 0);
}

/* The device is known only once the address is resolved. */
static bool connect_qp(void)
{
	struct ibv_qp_init_attr shape = { .cap = { IN_FLIGHT, 1, 1, 1 }, .qp_type = IBV_QPT_RC };
	struct rdma_conn_param request = { .initiator_depth = IN_FLIGHT, .retry_count = 7 };

	completions = ibv_create_comp_channel(id->verbs);
	if (completions)
		cq = ibv_create_cq(id->verbs, 2 * IN_FLIGHT, NULL, completions, 0);
	shape.send_cq = shape.recv_cq = cq;
	if (!cq || !succeeds(ibv_req_notify_cq(cq, 0)) || rdma_create_qp(id, NULL, &shape))
		return false;
	mr = ibv_reg_mr(id->pd, transfers, sizeof(transfers), IBV_ACCESS_LOCAL_WRITE);
	return mr && !rdma_connect(id, &request);
}

static bool advance(const struct rdma_cm_event *event)
{
	switch (event->event) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		return !rdma_resolve_route(id, TIMEOUT_MS);
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		return connect_qp();
	case RDMA_CM_EVENT_ESTABLISHED:
		memcpy(&offer, event->param.conn.private_data, sizeof(offer));
		blocks = be32toh(offer.length) / BLOCK;
		for (int i = 0; i < IN_FLIGHT; i++)
			if (!start(&transfers[i]))
				return false;
		return succeeds(blocks ? 0 : ENOSPC);
	default:
		warnx("%s", rdma_event_str(event->event));
		return succeeds(ECONNABORTED);
	}
}

static bool run(void)
{
	bool well = true;

	while (well && (!blocks || verified < blocks)) {
		struct pollfd ready[] = { { events->fd, POLLIN, 0 },
					  { completions ? completions->fd : -1, POLLIN, 0 } };
		struct rdma_cm_event *event;

		if (poll(ready, 2, -1) < 0) {
			well = errno == EINTR;
		} else if (ready[1].revents) {
			well = take_completions();
		} else if ((well = !rdma_get_cm_event(events, &event))) {
			well = advance(event);
			rdma_ack_cm_event(event);
		}
	}
	return well;
}

int main(int argc, char **argv)
{
	struct rdma_addrinfo hints = { .ai_port_space = RDMA_PS_TCP }, *address;
	bool well;

	if (argc != 2)
		errx(2, "usage: async_client ADDRESS");
	if (rdma_getaddrinfo(argv[1], MEMORY_PORT, &hints, &address))
		errx(1, "cannot look up %s", argv[1]);
	events = rdma_create_event_channel();
	well = events && !rdma_create_id(events, &id, NULL, RDMA_PS_TCP) &&
	       !rdma_resolve_addr(id, NULL, address->ai_dst_addr, TIMEOUT_MS) && run();
	if (well)
		printf("verified %u blocks\n", verified);
	else
		warn("stopped after %u blocks", verified);

	/* The QP goes first, so that no request still uses the memory or the CQ. */
	if (blocks)
		rdma_disconnect(id);
	if (id && id->qp)
		rdma_destroy_qp(id);
	if (mr)
		ibv_dereg_mr(mr);
	if (cq)
		ibv_destroy_cq(cq);
	if (completions)
		ibv_destroy_comp_channel(completions);
	if (id)
		rdma_destroy_id(id);
	if (events)
		rdma_destroy_event_channel(events);
	rdma_freeaddrinfo(address);
	return !well;
}
