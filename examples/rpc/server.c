/* shout-server ADDRESS PORT: an rpcgen server over RDMA. Only anyv_svc_create() is not libtirpc's.
 */
#include "shout.h"

#include <anyverbs/rpc.h>
#include <ctype.h>
#include <netdb.h>
#include <stdio.h>

void shout_program_1(struct svc_req *request, SVCXPRT *transport);

/* The stub sends the result before it frees the argument. */
text *shout_1_svc(text *words, struct svc_req *request)
{
	(void)request;
	for (u_int i = 0; i < words->text_len; i++)
		words->text_val[i] = (char)toupper((unsigned char)words->text_val[i]);
	return words;
}

int main(int argc, char **argv)
{
	struct addrinfo *address;
	SVCXPRT *transport;

	if (argc != 3 || getaddrinfo(argv[1], argv[2], NULL, &address)) {
		fputs("usage: shout-server ADDRESS PORT\n", stderr);
		return 2;
	}
	transport = anyv_svc_create(address->ai_addr, 0);
	freeaddrinfo(address);
	/* With no netconfig, it does not tell rpcbind. */
	if (!transport ||
	    !svc_reg(transport, SHOUT_PROGRAM, SHOUT_VERSION, shout_program_1, NULL)) {
		perror("shout-server");
		return 1;
	}
	printf("listening on port %u\n", transport->xp_port);
	fflush(stdout);
	svc_run();
	return 1;
}
