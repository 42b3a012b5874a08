/* RDMA CM connections between two processes. They are made one after another, each with its QP,
 * and all stay up until the last is established. */
#include "rig.h"

#include <rdma/rdma_cma.h>

enum { TIMEOUT_MS = 2000 };

static unsigned size;
static struct sockaddr_in *address;

static void check(int result, const char *call)
{
	if (result)
		err(1, "%s", call);
}

static struct rdma_cm_id *expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	check(rdma_get_cm_event(channel, &event), "rdma_get_cm_event");
	if (event->event != type)
		errx(1, "got %s with status %d, not %s", rdma_event_str(event->event),
		     event->status, rdma_event_str(type));
	id = event->id;
	rdma_ack_cm_event(event);
	return id;
}

static void add_qp(struct rdma_cm_id *id)
{
	static struct ibv_cq *cq;

	if (!cq && !(cq = ibv_create_cq(id->verbs, 1, NULL, NULL, 0)))
		err(1, "ibv_create_cq");
	check(rdma_create_qp(id, NULL,
			     &(struct ibv_qp_init_attr){ .send_cq = cq,
							 .recv_cq = cq,
							 .cap = { 16, 16, 1, 1, 0 },
							 .qp_type = IBV_QPT_RC }),
	      "rdma_create_qp");
}

static void listen_on_loopback(struct rdma_event_channel *channel)
{
	struct rdma_cm_id *id;

	*address = (struct sockaddr_in){ .sin_family = AF_INET,
					 .sin_addr.s_addr = htobe32(INADDR_LOOPBACK) };
	check(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP), "rdma_create_id");
	check(rdma_bind_addr(id, (struct sockaddr *)address), "rdma_bind_addr");
	check(rdma_listen(id, 0), "rdma_listen");
	address->sin_port = rdma_get_src_port(id);
}

static struct rdma_cm_id *answer(struct rdma_event_channel *channel)
{
	struct rdma_cm_id *id = expect(channel, RDMA_CM_EVENT_CONNECT_REQUEST);

	add_qp(id);
	check(rdma_accept(id, NULL), "rdma_accept");
	return expect(channel, RDMA_CM_EVENT_ESTABLISHED);
}

static struct rdma_cm_id *dial(struct rdma_event_channel *channel)
{
	struct rdma_cm_id *id;

	check(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP), "rdma_create_id");
	check(rdma_resolve_addr(id, NULL, (struct sockaddr *)address, TIMEOUT_MS),
	      "rdma_resolve_addr");
	expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
	check(rdma_resolve_route(id, TIMEOUT_MS), "rdma_resolve_route");
	expect(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	add_qp(id);
	check(rdma_connect(id, NULL), "rdma_connect");
	return expect(channel, RDMA_CM_EVENT_ESTABLISHED);
}

static void hold_connections(unsigned rank)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id **ids = shared_memory(size * sizeof(void *));
	double before, start;

	check(!channel, "rdma_create_event_channel");
	if (rank)
		listen_on_loopback(channel);
	meet();
	before = resident_kib();
	start = now_us();
	for (unsigned i = 0; i < size; i++)
		ids[i] = rank ? answer(channel) : dial(channel);
	meet();
	if (!rank) {
		double each = (now_us() - start) / size;

		report("setup", each);
		report("rate", 1e6 / each);
		report("memory", (resident_kib() - before) / size);
		report("descriptors", open_descriptors());
	}
	start = now_us();
	for (unsigned i = 0; !rank && i < size; i++)
		check(rdma_disconnect(ids[i]), "rdma_disconnect");
	for (unsigned i = 0; i < size; i++) {
		struct rdma_cm_id *id = expect(channel, RDMA_CM_EVENT_DISCONNECTED);

		rdma_destroy_qp(id);
		check(rdma_destroy_id(id), "rdma_destroy_id");
	}
	meet();
	if (!rank)
		report("teardown", (now_us() - start) / size);
}

void run_connections(unsigned count)
{
	size = count;
	address = shared_memory(sizeof(*address));
	run_processes(2, hold_connections);
}
