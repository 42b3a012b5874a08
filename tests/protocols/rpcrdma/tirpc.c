/* The CLIENT against the SVCXPRT, which svc_run() serves in a child process. */
#include <anyverbs/rpc.h>
#include <arpa/inet.h>
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness/check.h"

enum { PROGRAM = 0x20000002, VERSION = 1, SERVER_LONGEST = 4 << 20 };
enum { ECHO = 1, WHO, IGNORE, DIE, QUIT, GROW };

struct bytes {
	u_int length;
	char *data;
};

static struct sockaddr_in address = { .sin_family = AF_INET };
static const struct timeval patience = { .tv_sec = 60 };
static pid_t server;

static bool_t xdr_blob(XDR *xdr, struct bytes *bytes)
{
	return xdr_bytes(xdr, &bytes->data, &bytes->length, ~0U);
}

static void dispatch(struct svc_req *request, SVCXPRT *transport)
{
	const struct sockaddr_in *caller = svc_getrpccaller(transport)->buf;
	struct bytes bytes = { 0 };
	u_int number = 0;

	switch (request->rq_proc) {
	case ECHO:
		if (svc_getargs(transport, (xdrproc_t)xdr_blob, &bytes))
			svc_sendreply(transport, (xdrproc_t)xdr_blob, &bytes);
		else
			svcerr_decode(transport);
		svc_freeargs(transport, (xdrproc_t)xdr_blob, &bytes);
		break;
	case GROW:
		svc_getargs(transport, (xdrproc_t)xdr_u_int, &bytes.length);
		bytes.data = calloc(1, bytes.length + 1);
		if (!svc_sendreply(transport, (xdrproc_t)xdr_blob, &bytes))
			svcerr_systemerr(transport);
		free(bytes.data);
		break;
	case WHO:
		if (request->rq_cred.oa_flavor != AUTH_SYS) {
			svcerr_weakauth(transport);
			break;
		}
		if (caller->sin_addr.s_addr == htonl(INADDR_LOOPBACK))
			number = ((struct authunix_parms *)request->rq_clntcred)->aup_uid;
		svc_sendreply(transport, (xdrproc_t)xdr_u_int, &number);
		break;
	case QUIT:
		svc_sendreply(transport, (xdrproc_t)xdr_u_int, &number);
		svc_destroy(transport);
		exit(0);
	case DIE:
		_exit(0);
	case IGNORE:
		break;
	default:
		svcerr_noproc(transport);
	}
}

static pthread_t start_on_small_stack(void *(*run)(void *), void *argument)
{
	pthread_attr_t attributes;
	pthread_t thread;

	pthread_attr_init(&attributes);
#ifndef ANYV_SANITIZED /* whose own frames would not fit */
	CHECK_EQ(pthread_attr_setstacksize(&attributes, 2 * PTHREAD_STACK_MIN), 0);
#endif
	CHECK_EQ(pthread_create(&thread, &attributes, run, argument), 0);
	pthread_attr_destroy(&attributes);
	return thread;
}

static void *serve(void *unused)
{
	svc_run();
	return unused;
}

/* It takes any port the first time, and the same one after that. */
static int start_server(void)
{
	int ends[2];

	address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	CHECK_EQ(pipe(ends), 0);
	server = fork();
	if (!server) {
		SVCXPRT *transport = anyv_svc_create((struct sockaddr *)&address, SERVER_LONGEST);

		prctl(PR_SET_PDEATHSIG, SIGKILL);
		if (transport && svc_reg(transport, PROGRAM, VERSION, dispatch, NULL) &&
		    write(ends[1], &(uint16_t){ htons(transport->xp_port) }, 2) == 2)
			pthread_join(start_on_small_stack(serve, NULL), NULL);
		_exit(1);
	}
	close(ends[1]);
	CHECK_EQ(read(ends[0], &address.sin_port, 2), 2);
	return close(ends[0]);
}

static int stop_server(void)
{
	kill(server, SIGKILL);
	return waitpid(server, NULL, 0) != server;
}

static CLIENT *dial(size_t longest)
{
	CLIENT *client = anyv_clnt_create((struct sockaddr *)&address, PROGRAM, VERSION, longest);

	CHECK(client);
	return client;
}

/* RPC_FAILED if other bytes come back. */
static enum clnt_stat echo(CLIENT *client, u_int length)
{
	struct bytes sent = { length, malloc(length + 1) }, got = { 0 };
	enum clnt_stat status;

	for (u_int i = 0; i < length; i++)
		sent.data[i] = (char)((i + length) * 2654435761U >> 24);
	status = clnt_call(client, ECHO, (xdrproc_t)xdr_blob, &sent, (xdrproc_t)xdr_blob, &got,
			   patience);
	if (!status &&
	    (got.length != length || (length && memcmp(got.data, sent.data, length) != 0)))
		status = RPC_FAILED;
	clnt_freeres(client, (xdrproc_t)xdr_blob, &got);
	free(sent.data);
	return status;
}

static enum clnt_stat ask(CLIENT *client, rpcproc_t procedure, u_int *number, struct timeval wait)
{
	return clnt_call(client, procedure, (xdrproc_t)xdr_u_int, number, (xdrproc_t)xdr_u_int,
			 number, wait);
}

static int errno_of(CLIENT *client)
{
	struct rpc_err error;

	clnt_geterr(client, &error);
	return error.re_errno;
}

static void each_side_has_a_limit(void)
{
	CLIENT *small = dial(0), *large = dial(2 * SERVER_LONGEST);

	CHECK_EQ(echo(small, 0), RPC_SUCCESS);
	CHECK_EQ(echo(small, 1 << 20), RPC_SUCCESS);
	CHECK_EQ(echo(small, 2 << 20), RPC_CANTENCODEARGS);
	CHECK_EQ(ask(small, GROW, &(u_int){ 2 << 20 }, patience), RPC_CANTRECV);
	CHECK_EQ(errno_of(small), EMSGSIZE);
	CHECK_EQ(echo(small, 4001), RPC_SUCCESS);

	CHECK_EQ(echo(large, SERVER_LONGEST), RPC_CANTRECV);
	CHECK_EQ(errno_of(large), EMSGSIZE);
	CHECK_EQ(ask(large, GROW, &(u_int){ SERVER_LONGEST }, patience), RPC_SYSTEMERROR);
	CHECK_EQ(echo(large, (3 << 20) + 1), RPC_SUCCESS);
	clnt_destroy(small);
	clnt_destroy(large);
}

static void rpc_errors_and_credentials_pass(void)
{
	CLIENT *client = dial(0);
	u_int number = 77;

	CHECK_EQ(ask(client, 99, &number, patience), RPC_PROCUNAVAIL);
	CHECK_EQ(ask(client, ECHO, &number, patience), RPC_CANTDECODEARGS);
	CHECK_EQ(ask(client, WHO, &number, patience), RPC_AUTHERROR);
	client->cl_auth = authunix_create("host", 1234, 1, 0, NULL);
	CHECK(clnt_control(client, CLSET_XID, &(uint32_t){ 500 }));
	CHECK_EQ(ask(client, WHO, &number, patience), RPC_SUCCESS);
	CHECK_EQ(number, 1234);
	CHECK(clnt_control(client, CLGET_XID, &number));
	CHECK_EQ(number, 500);
	CHECK(clnt_control(client, CLSET_VERS, &(uint32_t){ 2 }));
	CHECK_EQ(echo(client, 1), RPC_PROGVERSMISMATCH);
	CHECK_NOT(clnt_control(client, CLGET_FD, &number));
	auth_destroy(client->cl_auth);
	clnt_destroy(client);
}

static void controls_read_and_set(void)
{
	const struct timeval brief = { 0, 20000 };
	CLIENT *client = dial(0);
	struct sockaddr_in seen;
	struct timeval wait;
	struct netbuf name;
	u_int number;

	CHECK(clnt_control(client, CLGET_SERVER_ADDR, &seen));
	CHECK(clnt_control(client, CLGET_SVC_ADDR, &name));
	CHECK_BYTES(&seen, &address, sizeof(address));
	CHECK_BYTES(name.buf, &address, name.len);
	CHECK(clnt_control(client, CLGET_VERS, &number) && number == VERSION);
	CHECK(clnt_control(client, CLSET_PROG, &(uint32_t){ PROGRAM + 1 }));
	CHECK(clnt_control(client, CLGET_PROG, &number) && number == PROGRAM + 1);
	CHECK_EQ(echo(client, 1), RPC_PROGUNAVAIL);
	CHECK(clnt_control(client, CLSET_PROG, &(uint32_t){ PROGRAM }));
	/* No bytes follow the length that the server echoes. */
	CHECK_EQ(clnt_call(client, ECHO, (xdrproc_t)xdr_u_int, &(u_int){ 0 },
			   (xdrproc_t)xdr_u_int64_t, &(uint64_t){ 0 }, patience),
		 RPC_CANTDECODERES);

	CHECK_NOT(clnt_control(client, CLSET_TIMEOUT, &((struct timeval){ -1, 0 })));
	CHECK(clnt_control(client, CLSET_TIMEOUT, (void *)&brief));
	CHECK_EQ(ask(client, IGNORE, &number, (struct timeval){ 1000, 0 }), RPC_TIMEDOUT);
	CHECK(clnt_control(client, CLGET_TIMEOUT, &wait));
	CHECK_BYTES(&wait, &brief, sizeof(brief));
	clnt_destroy(client);
}

static void a_client_outlives_time_outs_and_servers(void)
{
	CLIENT *client = dial(0);
	u_int number = 0;

	CHECK_EQ(ask(client, IGNORE, &number, (struct timeval){ 0, 20000 }), RPC_TIMEDOUT);
	CHECK_EQ(ask(client, IGNORE, &number, (struct timeval){ 0 }), RPC_CANTSEND);
	CHECK_EQ(errno_of(client), EOPNOTSUPP);
	CHECK_EQ(echo(client, 5000), RPC_SUCCESS);
	CHECK_EQ(ask(client, DIE, &number, patience), RPC_CANTRECV);
	stop_server();
	CHECK_EQ(echo(client, 1), RPC_CANTSEND);
	CHECK_NOT(anyv_clnt_create((struct sockaddr *)&address, PROGRAM, VERSION, 0));
	CHECK_EQ(rpc_createerr.cf_error.re_errno, ECONNREFUSED);
	start_server();
	CHECK_EQ(echo(client, 5000), RPC_SUCCESS);
	CHECK_EQ(ask(client, QUIT, &number, patience), RPC_SUCCESS);
	clnt_destroy(client);
}

static void *echo_often(void *client)
{
	for (u_int i = 0; i < 200; i++)
		if (echo(client, i * 41))
			return client;
	return NULL;
}

static void threads_share_clients_and_a_server(void)
{
	CLIENT *clients[] = { dial(0), dial(0), dial(0) };
	pthread_t threads[6];
	void *failed;

	for (int i = 0; i < 6; i++)
		threads[i] = start_on_small_stack(echo_often, clients[i % 3]);
	for (int i = 0; i < 6; i++) {
		pthread_join(threads[i], &failed);
		CHECK_NOT(failed);
	}
	for (int i = 0; i < 3; i++)
		clnt_destroy(clients[i]);
}

static void constructors_say_why_they_fail(void)
{
	CHECK_NOT(anyv_svc_create((struct sockaddr *)&address, 0));
	CHECK_EQ(errno, EADDRINUSE);
	CHECK_NOT(anyv_svc_create(&(struct sockaddr){ .sa_family = AF_UNIX }, 0));
	CHECK_EQ(errno, EAFNOSUPPORT);
	CHECK_NOT(anyv_clnt_create((struct sockaddr *)&address, PROGRAM, VERSION, SIZE_MAX));
	CHECK_EQ(rpc_createerr.cf_error.re_errno, EINVAL);
}

#define CASE(name) TEST_WITH(name, start_server, stop_server)

int main(void)
{
	const struct test tests[] = {
		CASE(each_side_has_a_limit),
		CASE(rpc_errors_and_credentials_pass),
		CASE(controls_read_and_set),
		CASE(a_client_outlives_time_outs_and_servers),
		CASE(threads_share_clients_and_a_server),
		CASE(constructors_say_why_they_fail),
	};

	return RUN_TESTS(tests, NULL, NULL);
}
