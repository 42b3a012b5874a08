#include "ulp/reactor/connection.h"

#include <errno.h>
#include <sys/socket.h>

enum { RESOLVE_MS = 5000, MOST_RETRIES = 7, RNR_TIMER_320_US = 10 };

static void tear_down(struct anyv_task *task)
{
	struct anyv_conn *conn = ANYV_CONTAINER(task, struct anyv_conn, teardown);
	struct ibv_pd *own_pd = conn->shares_pd ? NULL : conn->pd;
	struct rdma_cm_id *id = conn->id;

	/* One that is not connected yet refuses, and is abandoned by destroying its id. */
	if (conn->answered)
		rdma_disconnect(id);
	else if (conn->passive)
		rdma_reject(id, NULL, 0);
	if (conn->queue)
		anyv_queue_close(conn->queue, NULL);
	conn->queue = NULL;
	conn->ops->closed(conn, conn->error);
	if (id)
		rdma_destroy_id(id);
	if (own_pd)
		ibv_dealloc_pd(own_pd);
}

void anyv_conn_close(struct anyv_conn *conn, int error)
{
	if (conn->state == ANYV_CONN_CLOSING)
		return;
	conn->state = ANYV_CONN_CLOSING;
	conn->error = error;
	anyv_alarm_stop(conn->reactor, &conn->keepalive);
	conn->teardown.run = tear_down;
	anyv_task_defer(conn->reactor, &conn->teardown);
}

void anyv_conn_hasten_retries(struct anyv_conn *conn)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTS, .min_rnr_timer = RNR_TIMER_320_US };

	ibv_modify_qp(anyv_queue_qp(conn->queue), &attr, IBV_QP_STATE | IBV_QP_MIN_RNR_TIMER);
}

static void on_probed(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_conn *conn = ANYV_CONTAINER(request, struct anyv_conn, probe);

	conn->probing = false;
	if (wc->status != IBV_WC_SUCCESS)
		anyv_conn_close(conn, -ECONNRESET);
	/* A flushed receive may have closed it already, for a reason that says less. */
	if (wc->status == IBV_WC_RETRY_EXC_ERR && conn->keepalive_ns)
		conn->error = -ETIMEDOUT;
}

/* An empty RDMA write needs no key and no receive. */
static void probe(struct anyv_conn *conn)
{
	struct ibv_send_wr write = { .wr_id = (uintptr_t)&conn->probe,
				     .opcode = IBV_WR_RDMA_WRITE,
				     .send_flags = IBV_SEND_SIGNALED };

	if (conn->probing || conn->state == ANYV_CONN_CLOSING)
		return;
	conn->probing = true;
	conn->probe.done = on_probed;
	if (anyv_queue_send(conn->queue, &write))
		anyv_conn_close(conn, -ECONNRESET);
}

static void ring_keepalive(struct anyv_alarm *alarm)
{
	struct anyv_conn *conn = ANYV_CONTAINER(alarm, struct anyv_conn, keepalive);

	if (conn->keepalives)
		anyv_meter_add(conn->keepalives, 1);
	probe(conn);
	anyv_conn_keep_alive(conn, conn->keepalive_ns);
}

void anyv_conn_keep_alive(struct anyv_conn *conn, uint64_t interval_ns)
{
	conn->keepalive_ns = interval_ns;
	conn->keepalive.ring = ring_keepalive;
	if (interval_ns && conn->state != ANYV_CONN_CLOSING)
		anyv_alarm_start(conn->reactor, &conn->keepalive, interval_ns);
	else
		anyv_alarm_stop(conn->reactor, &conn->keepalive);
}

static int make_queue(struct anyv_conn *conn)
{
	struct ibv_qp_init_attr attr = { .cap = conn->cap,
					 .srq = conn->srq,
					 .qp_type = IBV_QPT_RC };
	const struct anyv_reactor_device *device;
	int error = anyv_reactor_device_for(conn->reactor, conn->id->verbs, &device);

	if (error)
		return error;
	conn->pd = conn->shares_pd ? device->pd : ibv_alloc_pd(conn->id->verbs);
	if (!conn->pd)
		return -errno;
	error = anyv_queue_create(device->engine, conn->pd, conn->id, &attr, 0, &conn->queue);
	conn->cap = attr.cap;
	return error;
}

/* Sends the REQ, or the REP that answers `request`. */
static int offer(struct anyv_conn *conn, const struct rdma_conn_param *request)
{
	struct rdma_conn_param param = { .retry_count = MOST_RETRIES,
					 .rnr_retry_count = MOST_RETRIES };
	struct ibv_device_attr limits;
	int error = -ibv_query_device(conn->id->verbs, &limits);

	if (!error)
		error = make_queue(conn);
	if (error)
		return error;
	/* A request's depths come already turned to our point of view. */
	param.responder_resources = (uint8_t)ANYV_MIN(
		limits.max_qp_rd_atom, request ? request->responder_resources : UINT8_MAX - 1);
	param.initiator_depth = (uint8_t)ANYV_MIN(
		limits.max_qp_init_rd_atom, request ? request->initiator_depth : UINT8_MAX - 1);
	error = conn->ops->prepare(conn, &param);
	if (error || conn->state == ANYV_CONN_CLOSING)
		return error;
	if (request ? rdma_accept(conn->id, &param) : rdma_connect(conn->id, &param))
		return -errno;
	conn->answered = true;
	return 0;
}

static int find_route(struct anyv_conn *conn)
{
	if (conn->path)
		return rdma_set_option(conn->id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, conn->path,
				       conn->path_size);
	return rdma_resolve_route(conn->id, RESOLVE_MS);
}

static int advance(struct anyv_conn *conn, const struct rdma_cm_event *event)
{
	switch (event->event) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		return find_route(conn) ? -errno : 0;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		return offer(conn, NULL);
	case RDMA_CM_EVENT_ESTABLISHED:
		conn->state = ANYV_CONN_ESTABLISHED;
		if (conn->ops->established)
			conn->ops->established(conn, &event->param.conn);
		return 0;
	case RDMA_CM_EVENT_DISCONNECTED:
		anyv_conn_close(conn, 0);
		return 0;
	case RDMA_CM_EVENT_REJECTED:
		return -ECONNREFUSED;
	case RDMA_CM_EVENT_ADDR_ERROR:
	case RDMA_CM_EVENT_ROUTE_ERROR:
		return -EHOSTUNREACH;
	case RDMA_CM_EVENT_UNREACHABLE:
		return -ETIMEDOUT;
	case RDMA_CM_EVENT_CONNECT_ERROR:
		if (event->status ==
		    -EINVAL) /* a REJ has followed the REP before we could answer */
			return -ECONNREFUSED;
		return event->status < 0 ? event->status : -ECONNABORTED;
	case RDMA_CM_EVENT_DEVICE_REMOVAL:
		return -ENODEV;
	default:
		return 0;
	}
}

static void take_event(struct anyv_id_handler *handler, const struct rdma_cm_event *event)
{
	struct anyv_conn *conn = ANYV_CONTAINER(handler, struct anyv_conn, handler);
	int error = conn->state == ANYV_CONN_CLOSING ? 0 : advance(conn, event);

	if (error)
		anyv_conn_close(conn, error);
}

void anyv_conn_dial(struct anyv_conn *conn, enum rdma_port_space space,
		    const struct sockaddr *source, const struct sockaddr *destination)
{
	int error = 0;

	conn->handler.event = take_event;
	if (conn->id)
		conn->id->context = &conn->handler;
	else
		error = anyv_reactor_create_id(conn->reactor, &conn->handler, space, &conn->id);
	if (!error && rdma_resolve_addr(conn->id, (struct sockaddr *)source,
					(struct sockaddr *)destination, RESOLVE_MS))
		error = -errno;
	if (error)
		anyv_conn_close(conn, error);
}

void anyv_conn_accept(struct anyv_conn *conn, const struct rdma_cm_event *request)
{
	int error;

	conn->handler.event = take_event;
	conn->passive = true;
	conn->id = request->id;
	conn->id->context = &conn->handler;
	error = offer(conn, &request->param.conn);
	if (error)
		anyv_conn_close(conn, error);
}

static void take_request(struct anyv_id_handler *handler, const struct rdma_cm_event *event)
{
	struct anyv_listener *listener = ANYV_CONTAINER(handler, struct anyv_listener, handler);

	if (event->event != RDMA_CM_EVENT_CONNECT_REQUEST || listener->request(listener, event))
		return;
	rdma_reject(event->id, NULL, 0);
	rdma_destroy_id(event->id);
}

int anyv_listener_open(struct anyv_listener *listener, enum rdma_port_space space,
		       const struct sockaddr *address)
{
	int error;

	listener->handler.event = take_request;
	error = anyv_reactor_create_id(listener->reactor, &listener->handler, space, &listener->id);
	if (!error && (rdma_bind_addr(listener->id, (struct sockaddr *)address) ||
		       rdma_listen(listener->id, SOMAXCONN))) {
		error = -errno;
		anyv_listener_close(listener);
	}
	return error;
}

void anyv_listener_close(struct anyv_listener *listener)
{
	if (listener->id)
		rdma_destroy_id(listener->id);
	listener->id = NULL;
}
