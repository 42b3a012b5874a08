/* An RC connection's life through the RDMA CM, on a reactor. */
#pragma once

#include "observe/meters.h"
#include "ulp/reactor/reactor.h"

struct anyv_conn;

struct anyv_conn_ops {
	/* The QP exists: post receives and set the private data, which must outlive the call.
	 * `param` comes with 7 for both retry counts and the deepest reads that both ends allow.
	 * An error closes the connection. */
	int (*prepare)(struct anyv_conn *conn, struct rdma_conn_param *param);
	/* `peer` has the REP's private data on the dialling side. On the accepting side, receives
	 * may complete before this, and may be answered. May be NULL. */
	void (*established)(struct anyv_conn *conn, const struct rdma_conn_param *peer);
	/* The last call, made exactly once, from a deferred task: every request has been called
	 * back. Deregister memory here, and free `conn` if you like. `error` is what was given to
	 * anyv_conn_close(); or 0 if the peer disconnected, -ECONNREFUSED if it rejected,
	 * -EHOSTUNREACH, -ETIMEDOUT or -ENODEV. */
	void (*closed)(struct anyv_conn *conn, int error);
};

enum anyv_conn_state { ANYV_CONN_OPENING, ANYV_CONN_ESTABLISHED, ANYV_CONN_CLOSING };

/* Zero it and set the first group. The second is yours to read. */
struct anyv_conn {
	struct anyv_reactor *reactor;
	const struct anyv_conn_ops *ops;
	struct ibv_qp_cap cap; /* updated with what the device gave */
	struct ibv_srq *srq;   /* optional */
	void *path;	       /* optional: RDMA_OPTION_IB_PATH, in place of resolving a route */
	size_t path_size;
	bool shares_pd; /* the reactor's, for regions that outlive it; else it has its own */
	anyv_meter *keepalives; /* optional: counts them */

	enum anyv_conn_state state;
	struct rdma_cm_id *id;	  /* NULL if none could be made */
	struct ibv_pd *pd;	  /* from prepare() on */
	struct anyv_queue *queue; /* from prepare() until closed() */

	struct anyv_id_handler handler;
	struct anyv_task teardown;
	struct anyv_alarm keepalive;
	uint64_t keepalive_ns;
	struct anyv_request probe;
	int error;
	bool passive, answered, probing;
};

/* Both report every failure through closed(). `source` may be NULL. Dialling takes over
 * conn->id if you have made one on the reactor, to bind it or to set its options. */
void anyv_conn_dial(struct anyv_conn *conn, enum rdma_port_space space,
		    const struct sockaddr *source, const struct sockaddr *destination);
void anyv_conn_accept(struct anyv_conn *conn, const struct rdma_cm_event *request);

/* For an established connection on which running out of receives is routine: the peer then tries
 * again after 0.32 ms, in place of the CM's 655 ms. */
void anyv_conn_hasten_retries(struct anyv_conn *conn);

/* RDMA has no keepalive, so a host that has vanished shows only when something is sent to it. This
 * probes at an interval, or with 0 no more. No answer closes the connection with -ETIMEDOUT. */
void anyv_conn_keep_alive(struct anyv_conn *conn, uint64_t interval_ns);

/* Disconnects at once, so wait first for sends that matter. Receives that have arrived are still
 * called back. From anywhere, any number of times before closed(); the first error is kept. */
void anyv_conn_close(struct anyv_conn *conn, int error);

/* Zero it and set the first two. */
struct anyv_listener {
	struct anyv_reactor *reactor;
	/* Calls anyv_conn_accept() and returns true, or returns false to reject. */
	bool (*request)(struct anyv_listener *listener, const struct rdma_cm_event *request);

	struct rdma_cm_id *id;
	struct anyv_id_handler handler;
};

int anyv_listener_open(struct anyv_listener *listener, enum rdma_port_space space,
		       const struct sockaddr *address);
/* Does nothing if it is not open. */
void anyv_listener_close(struct anyv_listener *listener);
