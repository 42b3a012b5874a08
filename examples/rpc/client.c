/* shout ADDRESS PORT: an rpcgen client over RDMA, which has the server shout each line of its
 * input. Only anyv_clnt_create() is not libtirpc's. */
#include "shout.h"

#include <anyverbs/rpc.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	struct addrinfo *address;
	CLIENT *client;
	char *line = NULL;
	size_t size;
	ssize_t length;

	if (argc != 3 || getaddrinfo(argv[1], argv[2], NULL, &address)) {
		fputs("usage: shout ADDRESS PORT <TEXT\n", stderr);
		return 2;
	}
	client = anyv_clnt_create(address->ai_addr, SHOUT_PROGRAM, SHOUT_VERSION, 0);
	freeaddrinfo(address);
	if (!client) {
		clnt_pcreateerror("shout");
		return 1;
	}
	while ((length = getline(&line, &size, stdin)) >= 0) {
		text *answer = shout_1(&(text){ (u_int)length, line }, client);

		if (!answer) {
			clnt_perror(client, "shout");
			break;
		}
		fwrite(answer->text_val, 1, answer->text_len, stdout);
		clnt_freeres(client, (xdrproc_t)xdr_text, answer);
	}
	free(line);
	clnt_destroy(client);
	return length >= 0;
}
