/* Datagram rsockets. A kernel UDP socket plays the peer where the bytes on that path matter. */
#include "helpers.h"

#include <stdio.h>
#include <sys/wait.h>

enum { LARGEST = 2032 };

static void send_to(int fd, const void *data, size_t length, const struct sockaddr_in *to)
{
	CHECK_EQ(rsendto(fd, data, length, 0, (const struct sockaddr *)to, sizeof(*to)), length);
}

static void echo(int client, int server, const struct sockaddr_in *address, size_t length)
{
	uint8_t sent[LARGEST], got[LARGEST + 1];
	struct sockaddr_in source;

	for (size_t i = 0; i < length; i++)
		sent[i] = (uint8_t)(i + length);
	send_to(client, sent, length, address);
	CHECK_EQ(rrecvfrom(server, got, sizeof(got), 0, (struct sockaddr *)&source,
			   &(socklen_t){ sizeof(source) }),
		 length);
	send_to(server, got, length, &source);
	CHECK_EQ(rrecvfrom(client, got, sizeof(got), 0, (struct sockaddr *)&source,
			   &(socklen_t){ sizeof(source) }),
		 length);
	CHECK_BYTES(&source, address, sizeof(source));
	CHECK_BYTES(got, sent, length);
}

/* Of this network namespace, which is the test's own. */
static long udp_datagrams_sent(void)
{
	FILE *file = fopen("/proc/net/snmp", "re");
	char line[1024], *field = NULL;
	long value = -1;

	while (!field && fgets(line, sizeof(line), file))
		if (strncmp(line, "Udp: ", 5) == 0 && line[5] <= '9')
			field = line + 5;
	for (int column = 0; field && column < 4; column++)
		value = strtol(field, &field, 10);
	OK(fclose(file));
	return value;
}

static void every_size_arrives_and_nearly_all_by_rdma(void)
{
	struct sockaddr_in address;
	int server = bound(SOCK_DGRAM, &address), client = rsocket(AF_INET, SOCK_DGRAM, 0);
	long before = udp_datagrams_sent();
	static char large[LARGEST + 1];

	for (size_t length = 0; length <= LARGEST; length++)
		echo(client, server, &address, length);
	CHECK_RANGE(udp_datagrams_sent() - before, 2, LARGEST / 2);
	FAILS(rsendto(client, large, sizeof(large), 0, (struct sockaddr *)&address,
		      sizeof(address)),
	      EMSGSIZE);
	FAILS(rsend(client, large, 1, 0), EDESTADDRREQ);
	FAILS(rlisten(server, 1), EOPNOTSUPP);
	close_pair((struct pair){ client, server });
}

static void a_short_buffer_truncates_and_peeking_keeps(void)
{
	struct sockaddr_in address;
	int server = bound(SOCK_DGRAM, &address), client = rsocket(AF_INET, SOCK_DGRAM, 0);
	char part[3];
	struct msghdr message = { .msg_iov = &(struct iovec){ part, 3 }, .msg_iovlen = 1 };

	OK(rconnect(client, (struct sockaddr *)&address, sizeof(address)));
	say(client, "truncated");
	CHECK_EQ(rrecv(server, part, 1, MSG_PEEK | MSG_TRUNC), 9);
	CHECK_EQ(rrecvmsg(server, &message, 0), 3);
	CHECK_EQ(message.msg_flags, MSG_TRUNC);
	CHECK_BYTES(part, "tru", 3);
	FAILS(rrecv(server, part, 1, MSG_DONTWAIT), EAGAIN);
	close_pair((struct pair){ client, server });
}

static void a_connected_socket_hears_one_peer(void)
{
	struct sockaddr_in address, friend_address;
	int server = bound(SOCK_DGRAM, &address), friend = bound(SOCK_DGRAM, &friend_address);
	int stranger = rsocket(AF_INET, SOCK_DGRAM, 0);

	for (size_t i = 0; i < 200; i++)
		echo(stranger, server, &address, i);
	OK(rconnect(server, (struct sockaddr *)&friend_address, sizeof(friend_address)));
	send_to(stranger, "strange", 7, &address);
	send_to(friend, "welcome", 7, &address);
	hear(server, "welcome");
	close_pair((struct pair){ friend, server });
	OK(rclose(stranger));
}

static void shutting_down_ends_both_directions(void)
{
	struct sockaddr_in address;
	int server = bound(SOCK_DGRAM, &address), client = rsocket(AF_INET, SOCK_DGRAM, 0);

	CHECK_EQ(get(client, SOL_SOCKET, SO_BROADCAST), 0);
	FAILS(rshutdown(server, SHUT_WR), ENOTCONN);
	OK(rconnect(client, (struct sockaddr *)&address, sizeof(address)));
	FAILS(rsend(client, "x", 1, MSG_OOB), EOPNOTSUPP);
	OK(rshutdown(client, SHUT_RDWR));
	FAILS(rsend(client, "x", 1, 0), EPIPE);
	CHECK_EQ(rrecv(client, &(char){ 0 }, 1, 0), 0);
	close_pair((struct pair){ client, server });
}

/* Returns the new server. */
static int use_and_restart(int client, int server, struct sockaddr_in *address)
{
	for (size_t i = 0; i < 200; i++)
		echo(client, server, address, i);
	OK(rclose(server));
	server = rsocket(AF_INET, SOCK_DGRAM, 0);
	OK(rbind(server, (struct sockaddr *)address, sizeof(*address)));
	return server;
}

static void a_restarted_peer_is_found_again(void)
{
	struct sockaddr_in address;
	int server = bound(SOCK_DGRAM, &address), client = rsocket(AF_INET, SOCK_DGRAM, 0);

	server = use_and_restart(client, server, &address);
	OK(rpoll(&(struct pollfd){ server, POLLIN, 0 }, 1, 1010));
	echo(client, server, &address, 10);
	close_pair((struct pair){ client, server });
}

static void a_steady_sender_finds_a_restarted_peer(void)
{
	struct sockaddr_in address;
	int server = bound(SOCK_DGRAM, &address), client = rsocket(AF_INET, SOCK_DGRAM, 0);

	server = use_and_restart(client, server, &address);
	for (int ms = 0; !rpoll(&(struct pollfd){ server, POLLIN, 0 }, 1, 10); ms += 10) {
		CHECK(ms < PATIENCE_MS);
		send_to(client, "again", 5, &address);
	}
	hear(server, "again");
	close_pair((struct pair){ client, server });
}

static void udp_headers_are_checked_and_answered(void)
{
	static const uint8_t sound[] = { 0x55, 0x55, 0x55, 0x55, 4, 0, 16, 0,	0,
					 0,    0,    0,	   127,	 0, 0, 1,  'h', 'i' };
	static const size_t damaged[] = { 0, 4, 5, 6 };
	struct sockaddr_in address;
	int server = bound(SOCK_DGRAM, &address), kernel = socket(AF_INET, SOCK_DGRAM, 0);
	uint8_t packet[sizeof(sound)];

	OK(connect(kernel, (struct sockaddr *)&address, sizeof(address)));
	for (size_t i = 0; i < ANYV_COUNT(damaged); i++) {
		memcpy(packet, sound, sizeof(sound));
		packet[damaged[i]]++;
		packet[16] = 'X';
		CHECK_EQ(send(kernel, packet, sizeof(packet), 0), sizeof(packet));
	}
	CHECK_EQ(send(kernel, sound, 15, 0), 15);
	CHECK_EQ(send(kernel, sound, sizeof(sound), 0), sizeof(sound));
	hear(server, "hi");
	CHECK_EQ(recv(kernel, packet, sizeof(packet), 0), 16);
	CHECK_BYTES(packet, "UUUU\4\7\20\0", 8);
	CHECK_BYTES(packet + 12, sound + 12, 4);
	OK(close(kernel) || rclose(server));
}

static void an_ipv6_socket_serves_ipv4_after_a_fork(void)
{
	struct sockaddr_in6 name = { .sin6_family = AF_INET6 };
	int server = rsocket(AF_INET6, SOCK_DGRAM, 0), client = rsocket(AF_INET, SOCK_DGRAM, 0);
	socklen_t length = sizeof(name);
	struct sockaddr_in address;
	int status;
	pid_t child;

	OK(rbind(server, (struct sockaddr *)&name, length));
	OK(rgetsockname(server, (struct sockaddr *)&name, &length));
	address = loopback(name.sin6_port);
	child = fork();
	for (int i = 0; !child; i++) {
		char text[4];

		if (rrecvfrom(server, text, 4, 0, (struct sockaddr *)&name, &length) != 4 ||
		    rsendto(server, text, 4, 0, (struct sockaddr *)&name, length) != 4 || i == 199)
			_exit(i != 199 || !IN6_IS_ADDR_V4MAPPED(&name.sin6_addr));
	}
	OK(rconnect(client, (struct sockaddr *)&address, sizeof(address)));
	for (int i = 0; i < 200; i++) {
		say(client, "ping");
		hear(client, "ping");
	}
	CHECK(waitpid(child, &status, 0) == child && status == 0);
	close_pair((struct pair){ client, server });
}

static void only_the_programs_datagrams_are_refused(void)
{
	struct sockaddr_in here, there;
	int reader = bound(SOCK_DGRAM, &here), writer = bound(SOCK_DGRAM, &there);

	OK(rconnect(reader, (struct sockaddr *)&there, sizeof(there)));
	send_to(writer, "last", 4, &here);
	OK(rclose(writer));
	CHECK_EQ(await(reader, POLLIN), POLLIN);
	hear(reader, "last");
	/* Only UDP is refused, and a datagram takes it after a second's pause. */
	OK(rpoll(&(struct pollfd){ reader, POLLIN, 0 }, 1, 1010));
	say(reader, "late");
	CHECK_EQ(await(reader, POLLIN), POLLERR);
	FAILS(rrecv(reader, &(char){ 0 }, 1, 0), ECONNREFUSED);
	OK(rclose(reader));
}

int main(void)
{
	const struct test tests[] = {
		TEST(every_size_arrives_and_nearly_all_by_rdma),
		TEST(a_short_buffer_truncates_and_peeking_keeps),
		TEST(a_connected_socket_hears_one_peer),
		TEST(only_the_programs_datagrams_are_refused),
		TEST(shutting_down_ends_both_directions),
		TEST(a_restarted_peer_is_found_again),
		TEST(a_steady_sender_finds_a_restarted_peer),
		TEST(udp_headers_are_checked_and_answered),
		TEST(an_ipv6_socket_serves_ipv4_after_a_fork),
	};

	return RUN_TESTS(tests, NULL, NULL);
}
