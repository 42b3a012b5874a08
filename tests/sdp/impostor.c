/* impostor CLIENT SERVER: a TCP client under --sockets, against a server whose SDP side is played
 * by hand. The arguments are two IPv4 addresses of this machine, neither on the loopback network.
 */
#include "program.h"

#include <arpa/inet.h>
#include <sys/syscall.h>

#define TEXT(literal) literal, sizeof(literal) - 1

static union anyv_sockaddr client_host, client_name, server_name;
static int client;	/* the product's */
static int kernel, sdp; /* the server's; the library sees neither */

static int connect_client(void **state)
{
	struct timeval patience = { .tv_sec = PATIENCE_SECONDS };
	int listener = (int)syscall(SYS_socket, AF_INET, SOCK_STREAM, 0);
	socklen_t size = sizeof(host.v4);

	(void)state;
	assert_return_code(bind(listener, &host.any, size), errno);
	assert_return_code(listen(listener, 1), errno);
	assert_return_code(getsockname(listener, &server_name.any, &size), errno);
	client = socket(AF_INET, SOCK_STREAM, 0);
	setsockopt(client, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
	assert_return_code(bind(client, &client_host.any, size), errno);
	assert_return_code(connect(client, &server_name.any, size), errno);
	kernel = (int)syscall(SYS_accept4, listener, &client_name, &size, 0);
	assert_return_code(kernel, errno);
	return close(listener);
}

static int hang_up(void **state)
{
	(void)state;
	anyv_fd_close(sdp);
	return close(kernel) || close(client);
}

/* The tag is the server's address as IPv6, its port, and a mark. */
static int dial(const union anyv_sockaddr *from, in_port_t port)
{
	uint8_t tag[ANYV_SDP_TAG_SIZE] = { [10] = 0xff, 0xff, [18] = 't', 'c', 'p', '/', '1' };

	memcpy(tag + 12, &host.v4.sin_addr, 4);
	memcpy(tag + 16, &port, 2);
	sdp = new_socket();
	set_option(sdp, IPPROTO_TCP, TCP_NODELAY, 1);
	anyv_sdp_set_tag(&stream_behind(sdp)->socket, tag);
	assert_int_equal(anyv_fd_bind(sdp, &from->any, sizeof(*from)), 0);
	return anyv_fd_connect(sdp, &client_name.any, sizeof(client_name));
}

static void say(const void *bytes, size_t size)
{
	assert_int_equal(put(sdp, bytes, size, 0), size);
}

static void meet(void)
{
	assert_int_equal(dial(&host, server_name.v4.sin_port), 0);
	expect_text(sdp, "S", 0);
}

static void client_reads(const char *text)
{
	char got[16] = "";

	assert_int_equal(recv(client, got, strlen(text), MSG_WAITALL), strlen(text));
	assert_string_equal(got, text);
}

static void client_is_reset(void)
{
	assert_int_equal(read(client, &(char){ 0 }, 1), -1);
	assert_int_equal(errno, ECONNRESET);
}

static void only_the_server_may_dial(void **state)
{
	(void)state;
	assert_int_equal(dial(&host, server_name.v4.sin_port ^ 1), -ECONNREFUSED);
	anyv_fd_close(sdp);
	assert_int_equal(dial(&client_host, server_name.v4.sin_port), 0);
	put(sdp, TEXT("S\0\0\0\0\0\0\0\0stolen"), 0);
	assert_true(get(sdp, &(char){ 0 }, 1, 0) <= 0 && events_now(sdp) & POLLRDHUP);
	anyv_fd_close(sdp);
	meet();
	say(TEXT("S\0\0\0\0\0\0\0\0honest"));
	client_reads("honest");
}

static void a_greeting_may_come_in_pieces(void **state)
{
	static const char stream[] = "S\0\0\0\0\0\0\0\3two";

	(void)state;
	meet();
	for (size_t i = 0; i + 1 < sizeof(stream); i++) {
		say(stream + i, 1);
		assert_int_equal(recv(client, &(char){ 0 }, 1, MSG_DONTWAIT), -1);
		assert_int_equal(errno, EAGAIN);
	}
	assert_int_equal(write(kernel, "one", 3), 3);
	client_reads("onetwo");
}

static void a_stream_without_a_greeting_resets(void **state)
{
	(void)state;
	meet();
	say(TEXT("HTTP/1.0 200"));
	client_is_reset();
}

static void half_a_greeting_leaves_the_rest_to_the_kernel(void **state)
{
	(void)state;
	meet();
	say(TEXT("S\0\0"));
	assert_int_equal(anyv_fd_shutdown(sdp, SHUT_WR), 0);
	assert_int_equal(write(kernel, "plain", 5), 5);
	client_reads("plain");
}

static void promised_bytes_must_come(void **state)
{
	char theirs[8];

	(void)state;
	meet();
	say(TEXT("S\xff\xff\xff\xff\xff\xff\xff\xfflater"));
	assert_int_equal(get(sdp, theirs, sizeof(theirs), MSG_WAITALL), sizeof(theirs));
	assert_return_code(shutdown(kernel, SHUT_WR), errno);
	client_is_reset();
}

static void recall(void)
{
	struct anyv_socket *socket;

	assert_int_equal(anyv_fd_enter(sdp, &socket), 0);
	anyv_sdp_recall(socket);
	anyv_fd_leave(socket);
}

static void a_recall_keeps_three_unread_stretches_in_order(void **state)
{
	char theirs[8];

	(void)state;
	meet();
	say(TEXT("S\0\0\0\0\0\0\0\3two"));
	assert_int_equal(get(sdp, theirs, sizeof(theirs), MSG_WAITALL), sizeof(theirs));
	recall();
	assert_int_equal(anyv_fd_shutdown(sdp, SHUT_WR), 0);
	expect_text(sdp, "", 0);
	assert_int_equal(write(kernel, "onethree", 8), 8);
	/* Polling leaves the bytes for the library to put aside. */
	assert_int_equal(poll(&(struct pollfd){ client, POLLIN, 0 }, 1, PATIENCE_SECONDS * 1000),
			 1);
	client_reads("onetwothree");
}

/* What comes after a recall is kept in memory, whether or not the program reads. */
static void writing_on_after_a_recall_resets(void **state)
{
	enum { MiB = 1 << 20 };

	(void)state;
	meet();
	say(TEXT("S\0\0\0\0\0\0\0\0"));
	recall();
	set_option(sdp, IPPROTO_TCP, ANYV_SDP_ZCOPY_THRESH, 0);
	for (int sent = 0; put(sdp, pattern(), MiB, 0) == MiB; sent++)
		assert_in_range(sent, 0, 32);
	assert_int_equal(read(kernel, &(char){ 0 }, 1), -1);
	assert_int_equal(errno, ECONNRESET);
}

#define CASE(function) cmocka_unit_test_setup_teardown(function, connect_client, hang_up)

int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {
		CASE(only_the_server_may_dial),
		CASE(a_greeting_may_come_in_pieces),
		CASE(a_stream_without_a_greeting_resets),
		CASE(half_a_greeting_leaves_the_rest_to_the_kernel),
		CASE(promised_bytes_must_come),
		CASE(a_recall_keeps_three_unread_stretches_in_order),
		CASE(writing_on_after_a_recall_resets),
	};

	read_arguments(argc - 1, argv + 1);
	client_host = host;
	if (inet_pton(AF_INET, argv[1], &client_host.v4.sin_addr) != 1)
		return 2;
	return cmocka_run_group_tests(tests, NULL, NULL);
}
