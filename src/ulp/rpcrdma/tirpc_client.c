/* A CLIENT. It has one call in flight, and the calling thread serves its reactor. */
#include "base/timer.h"
#include "ulp/rpcrdma/tirpc.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/random.h>

enum { REFRESHES = 2, LONGEST_WAIT_SECONDS = 100000000 };

struct client {
	CLIENT handle;
	pthread_mutex_t lock;
	struct anyv_reactor *reactor;
	struct sockaddr_in6 storage;
	struct netbuf server;
	uint32_t program, version, xid, limit;
	struct timeval wait;
	bool wait_is_set;
	struct rpc_err status;

	struct anyv_conn conn;
	struct anyv_rpc rpc;
	bool open;  /* from dialling until closed() */
	int reason; /* for which it closed */

	/* Of the call in flight. */
	struct anyv_alarm deadline;
	bool awaiting, expired;
	xdrproc_t decode;
	void *results;
	struct rpc_msg reply;
};

static struct client *client_of(CLIENT *handle)
{
	return ANYV_CONTAINER(handle, struct client, handle);
}

static enum clnt_stat set_status(struct client *client, enum clnt_stat status, int error)
{
	client->status = (struct rpc_err){ .re_status = status };
	client->status.re_errno = -error;
	return status;
}

static void decode_reply(struct client *client, const struct anyv_buffer *message)
{
	struct opaque_auth *verifier = &client->reply.acpted_rply.ar_verf;
	AUTH *auth = client->handle.cl_auth;
	char verifier_bytes[MAX_AUTH_BYTES];
	XDR xdr;

	client->reply = (struct rpc_msg){ 0 };
	verifier->oa_base = verifier_bytes;
	client->reply.acpted_rply.ar_results.proc = ANYV_TIRPC_NOTHING;
	anyv_tirpc_stream(&xdr, message, message->length, XDR_DECODE);
	if (!xdr_replymsg(&xdr, &client->reply)) {
		set_status(client, RPC_CANTDECODERES, 0);
		return;
	}
	_seterr_reply(&client->reply, &client->status);
	if (client->status.re_status != RPC_SUCCESS)
		return;
	if (!AUTH_VALIDATE(auth, verifier)) {
		set_status(client, RPC_AUTHERROR, 0);
		client->status.re_why = AUTH_INVALIDRESP;
	} else if (!AUTH_UNWRAP(auth, &xdr, client->decode, client->results)) {
		set_status(client, RPC_CANTDECODERES, 0);
	}
}

/* It is decoded here, since the buffer goes with the connection, which may close in this turn. */
static void on_message(struct anyv_rpc *rpc, struct anyv_buffer *message, int error)
{
	struct client *client = ANYV_CONTAINER(rpc, struct client, rpc);

	if (client->awaiting && !anyv_rpc_is_call(message)) {
		client->awaiting = false;
		if (error)
			set_status(client, RPC_CANTRECV, error);
		else
			decode_reply(client, message);
	}
	anyv_rpc_release(rpc, message);
}

static void on_failure(struct anyv_rpc *rpc, const char *reason)
{
	(void)rpc;
	anyv_explain("RPC-over-RDMA: closing the connection to a server: %s", reason);
}

static int prepare(struct anyv_conn *conn, struct rdma_conn_param *param)
{
	return anyv_rpc_open(&ANYV_CONTAINER(conn, struct client, conn)->rpc, param);
}

static void on_established(struct anyv_conn *conn, const struct rdma_conn_param *peer)
{
	anyv_rpc_start(&ANYV_CONTAINER(conn, struct client, conn)->rpc, peer);
}

static void on_closed(struct anyv_conn *conn, int error)
{
	struct client *client = ANYV_CONTAINER(conn, struct client, conn);

	anyv_rpc_close(&client->rpc);
	client->open = false;
	client->reason = error ? error : -ECONNRESET;
}

static void on_deadline(struct anyv_alarm *alarm)
{
	ANYV_CONTAINER(alarm, struct client, deadline)->expired = true;
}

static void hang_up(struct client *client)
{
	if (client->open)
		anyv_conn_close(&client->conn, -ETIMEDOUT);
	while (client->open)
		anyv_reactor_poll(client->reactor);
}

static int connect_to_server(struct client *client)
{
	static const struct anyv_conn_ops conn_ops = { prepare, on_established, on_closed };
	static const struct anyv_rpc_ops rpc_ops = { .receive = on_message, .failed = on_failure };

	client->conn = (struct anyv_conn){ .reactor = client->reactor,
					   .ops = &conn_ops,
					   .cap = ANYV_RPC_CAP };
	client->rpc = (struct anyv_rpc){ .role = &anyv_rpc_client,
					 .ops = &rpc_ops,
					 .conn = &client->conn,
					 .credits = 1,
					 .limit = client->limit };
	client->open = true;
	anyv_conn_dial(&client->conn, RDMA_PS_TCP, NULL, client->server.buf);
	while (client->open && client->conn.state != ANYV_CONN_ESTABLISHED && !client->expired)
		anyv_reactor_turn(client->reactor);
	if (client->conn.state == ANYV_CONN_ESTABLISHED)
		return 0;
	hang_up(client);
	return client->reason;
}

static bool encode_call(struct client *client, struct anyv_buffer *message, rpcproc_t procedure,
			xdrproc_t encode, void *arguments)
{
	struct rpc_msg call = { .rm_xid = ++client->xid,
				.rm_call = { .cb_prog = client->program,
					     .cb_vers = client->version } };
	AUTH *auth = client->handle.cl_auth;
	XDR xdr;

	anyv_tirpc_stream(&xdr, message, client->limit, XDR_ENCODE);
	if (!xdr_callhdr(&xdr, &call) || !xdr_u_int32_t(&xdr, &procedure) ||
	    !AUTH_MARSHALL(auth, &xdr) || !AUTH_WRAP(auth, &xdr, encode, arguments))
		return false;
	message->length = XDR_GETPOS(&xdr);
	return true;
}

static enum clnt_stat exchange(struct client *client, rpcproc_t procedure, xdrproc_t encode,
			       void *arguments)
{
	struct anyv_buffer *message;
	int error;

	/* The server may have gone since the last call. */
	anyv_reactor_dispatch(client->reactor, 0);
	error = client->open ? 0 : connect_to_server(client);
	if (error)
		return set_status(client, client->expired ? RPC_TIMEDOUT : RPC_CANTSEND, error);
	message = anyv_rpc_take(&client->rpc);
	if (!encode_call(client, message, procedure, encode, arguments)) {
		anyv_rpc_release(&client->rpc, message);
		return set_status(client, RPC_CANTENCODEARGS, 0);
	}
	client->awaiting = true;
	anyv_rpc_send(&client->rpc, message);
	while (client->awaiting && client->open && !client->expired)
		anyv_reactor_turn(client->reactor);
	if (!client->awaiting)
		return client->status.re_status;
	/* Only a new connection brings back the credit, and keeps a late reply out of the buffer.
	 */
	client->awaiting = false;
	hang_up(client);
	return set_status(client, client->expired ? RPC_TIMEDOUT : RPC_CANTRECV, client->reason);
}

static bool is_valid(const struct timeval *wait)
{
	return wait->tv_sec >= 0 && wait->tv_usec >= 0 && wait->tv_usec <= 1000000;
}

/* RPCSEC_GSS refreshes its context by calls on this handle, so that happens without the lock. */
static enum clnt_stat call(CLIENT *handle, rpcproc_t procedure, xdrproc_t encode, void *arguments,
			   xdrproc_t decode, void *results, struct timeval wait)
{
	struct client *client = client_of(handle);
	enum clnt_stat status;
	struct rpc_msg reply;
	int refreshes = REFRESHES, cancellation;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
	do {
		pthread_mutex_lock(&client->lock);
		if (!client->wait_is_set && is_valid(&wait))
			client->wait = wait;
		client->decode = decode ? decode : ANYV_TIRPC_NOTHING;
		client->results = results;
		if (timerisset(&wait)) {
			uint64_t seconds =
				(uint64_t)ANYV_MIN(client->wait.tv_sec, LONGEST_WAIT_SECONDS);

			anyv_alarm_start(client->reactor, &client->deadline,
					 seconds * ANYV_SECOND +
						 (uint64_t)client->wait.tv_usec * 1000);
			status = exchange(client, procedure, encode ? encode : ANYV_TIRPC_NOTHING,
					  arguments);
			anyv_alarm_stop(client->reactor, &client->deadline);
			client->expired = false;
		} else {
			status = set_status(
				client, RPC_CANTSEND,
				anyv_fail(
					EOPNOTSUPP,
					"clnt_call: the time-out is 0; over RDMA every call needs its reply"));
		}
		reply = client->reply;
		pthread_mutex_unlock(&client->lock);
	} while (status == RPC_AUTHERROR && reply.rm_reply.rp_stat == MSG_DENIED && refreshes-- &&
		 AUTH_REFRESH(handle->cl_auth, &reply));
	pthread_setcancelstate(cancellation, NULL);
	return status;
}

static void abort_call(CLIENT *handle)
{
	(void)handle; /* as in libtirpc's own transports, a call cannot be aborted */
}

static void get_error(CLIENT *handle, struct rpc_err *status)
{
	struct client *client = client_of(handle);

	pthread_mutex_lock(&client->lock);
	*status = client->status;
	pthread_mutex_unlock(&client->lock);
}

static bool_t free_results(CLIENT *handle, xdrproc_t decode, void *results)
{
	(void)handle;
	return anyv_tirpc_free(decode, results);
}

static void destroy(CLIENT *handle)
{
	struct client *client = client_of(handle);

	hang_up(client);
	if (client->reactor)
		anyv_reactor_destroy(client->reactor);
	pthread_mutex_destroy(&client->lock);
	free(client);
}

static bool apply_control(struct client *client, u_int request, void *value)
{
	uint32_t *number = value;

	switch (request) {
	case CLSET_TIMEOUT:
		if (!is_valid(value))
			return false;
		client->wait = *(struct timeval *)value;
		client->wait_is_set = true;
		return true;
	case CLGET_TIMEOUT:
		*(struct timeval *)value = client->wait;
		return true;
	case CLGET_SERVER_ADDR:
		memcpy(value, client->server.buf, client->server.len);
		return true;
	case CLGET_SVC_ADDR:
		*(struct netbuf *)value = client->server;
		return true;
	case CLSET_XID: /* of the next call */
		client->xid = *number - 1;
		return true;
	case CLGET_XID: /* of the last */
		*number = client->xid;
		return true;
	case CLSET_PROG:
		client->program = *number;
		return true;
	case CLGET_PROG:
		*number = client->program;
		return true;
	case CLSET_VERS:
		client->version = *number;
		return true;
	case CLGET_VERS:
		*number = client->version;
		return true;
	default:
		return false;
	}
}

static bool_t control(CLIENT *handle, u_int request, void *value)
{
	struct client *client = client_of(handle);
	bool done;

	pthread_mutex_lock(&client->lock);
	done = value && apply_control(client, request, value);
	pthread_mutex_unlock(&client->lock);
	return done;
}

static CLIENT *creation_failed(int error)
{
	rpc_createerr.cf_stat = rpc_createerr.cf_error.re_status = RPC_SYSTEMERROR;
	rpc_createerr.cf_error.re_errno = errno = -error;
	return NULL;
}

CLIENT *anyv_clnt_create(const struct sockaddr *server, rpcprog_t program, rpcvers_t version,
			 size_t longest)
{
	static struct clnt_ops ops = {
		call, abort_call, get_error, free_results, destroy, control
	};
	struct client *client;
	uint32_t limit;
	int error = anyv_tirpc_check(__func__, server, longest, &limit);

	if (error)
		return creation_failed(error);
	client = malloc(sizeof(*client));
	if (!client)
		return creation_failed(-ENOMEM);
	*client = (struct client){ .handle = { .cl_auth = authnone_create(),
					       .cl_ops = &ops,
					       .cl_netid = anyv_tirpc_netid(server) },
				   .lock = PTHREAD_MUTEX_INITIALIZER,
				   .program = program,
				   .version = version,
				   .limit = limit,
				   .wait.tv_sec = 25, /* as rpcgen's stubs have it */
				   .deadline.ring = on_deadline };
	client->server = anyv_tirpc_address(&client->storage, server);
	/* A server's cache of replies must not take this client's calls for an earlier one's. */
	if (getrandom(&client->xid, sizeof(client->xid), GRND_NONBLOCK) < 0)
		client->xid = (uint32_t)anyv_now();
	error = client->handle.cl_auth ? anyv_reactor_create(&client->reactor) : -ENOMEM;
	if (!error)
		error = connect_to_server(client);
	if (!error)
		return &client->handle;
	destroy(&client->handle);
	return creation_failed(error);
}
