/* rds_calls HOST                   serves
 * rds_calls HOST PEER [GROUP...]   runs groups of cases against a server; PEER "thread" is its own
 *
 * Linux passes the groups "messages", "rdma", "options", "forks" and "info" too. Over Soft-RoCE it
 * has neither RDS_GET_MR nor atomics, and the other groups depend on anyverbs. */
#include "calls.h"

#include "base/thread.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <time.h>

const char *host, *peer;
struct name server;
int fd;
char sent[MiB + 1], got[MiB];

static void bad_calls_are_refused(void)
{
	struct timeval brief = { .tv_usec = 10000 };
	struct name any = name_of("0.0.0.0", 5), own = { .size = sizeof(own.six) };
	struct name reserved = name_of(host, 1), free_port = name_of(host, 0);
	int other = socket(AF_RDS, SOCK_SEQPACKET, 0);

	FAILS(socket(AF_RDS, SOCK_DGRAM, 0), ESOCKTNOSUPPORT);
	CHECK_EQ(number_of(other, SOL_RDS, SO_RDS_TRANSPORT), RDS_TRANS_NONE);
	FAILS(sendto(other, "x", 1, 0, &server.any, server.size), ENOTCONN);
	FAILS(bind(other, &any.any, any.size), EINVAL);
	FAILS(bind(other, &reserved.any, reserved.size), EINVAL);
	CHECK_EQ(getsockname(fd, &own.any, &own.size), 0);
	set_number(other, SOL_RDS, SO_RDS_TRANSPORT, RDS_TRANS_IB);
	FAILS(bind(other, &own.any, own.size), EADDRINUSE);
	FAILS(bind(fd, &free_port.any, free_port.size), EINVAL);
	FAILS(connect(fd, &any.any, any.size), EDESTADDRREQ);
	FAILS(listen(fd, 1), EOPNOTSUPP);
	FAILS(send(fd, "x", 1, 0), ENOTCONN);
	FAILS(sendto(fd, "x", 1, MSG_OOB, &server.any, server.size), EOPNOTSUPP);
	FAILS(sendto(fd, sent, MiB + 1, 0, &server.any, server.size), EMSGSIZE);
	FAILS(send_with(fd, &server, "x", 99, "", 1, 0), EINVAL);
	FAILS(recv(fd, got, 1, MSG_DONTWAIT), EAGAIN);
	CHECK_EQ(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &brief, sizeof(brief)), 0);
	FAILS(recv(fd, got, 1, 0), ETIMEDOUT);
	CHECK_EQ(number_of(fd, SOL_SOCKET, SO_SNDBUF), 2 * MiB);
	close(other);
}

static void messages_keep_their_bounds(void)
{
	static const size_t sizes[] = { 0, 1, 4096, 4097, 65536, MiB };

	CHECK_EQ(connect(fd, &server.any, server.size), 0);
	for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) {
		struct name from = { .size = sizeof(from.six) };
		ssize_t length;

		fill(sent, sizes[i], i);
		CHECK_EQ(send(fd, sent, sizes[i], 0), sizes[i]);
		CHECK((length = recvfrom(fd, got, MiB, 0, &from.any, &from.size)) >= 0);
		CHECK_EQ(length, sizes[i]);
		CHECK_BYTES(got, sent, sizes[i]);
		CHECK_EQ(from.size, server.size);
		CHECK_BYTES(&from.any, &server.any, server.size);
	}
}

static void a_message_can_be_peeked_at_and_cut(void)
{
	struct msghdr message = { .msg_iov = &(struct iovec){ got, 3 }, .msg_iovlen = 1 };

	say("a long one");
	say("next");
	CHECK_EQ(recv(fd, got, 1, MSG_PEEK | MSG_TRUNC), 10);
	CHECK_EQ(events_now(POLLIN | POLLOUT), POLLIN | POLLOUT);
	CHECK_EQ(recvmsg(fd, &message, 0), 3);
	CHECK_EQ(message.msg_flags, MSG_TRUNC);
	hear("next");
}

static void port_0_answers_and_an_unbound_one_drops(void)
{
	struct name ping = name_of(peer, 0), nobody = name_of(peer, 3999);
	struct name from = { .size = sizeof(from.six) };

	CHECK_EQ(sendto(fd, "lost", 4, 0, &nobody.any, nobody.size), 4);
	CHECK_EQ(sendto(fd, "", 0, 0, &ping.any, ping.size), 0);
	CHECK_EQ(recvfrom(fd, got, MiB, 0, &from.any, &from.size), 0);
	CHECK_BYTES(&from.any, &ping.any, ping.size);
}

/* Fills the sink until it is congested, and has the server empty it. */
static void congest_and_drain(void)
{
	struct name sink = name_of(peer, SINK_PORT);
	unsigned count = 0;
	char command[32];
	int other;

	for (;; count++) {
		memcpy(sent, &count, sizeof(count));
		if (sendto(fd, sent, 4000, MSG_DONTWAIT, &sink.any, sink.size) < 0)
			break;
		say("still served");
		hear("still served");
		CHECK_RANGE(count, 0, 1000);
	}
	CHECK_EQ(errno, ENOBUFS);
	CHECK_RANGE(count, SINK_BUFFER / 4000 + 1, 1000);
	snprintf(command, sizeof(command), DRAIN "%u", count);
	other = bound_socket(host, 0, MiB);
	CHECK_GE(sendto(other, command, strlen(command), 0, &server.any, server.size), 0);
	CHECK_EQ(recv(other, got, sizeof(got), 0), strlen(command));
	close(other);
}

static void the_end_of_congestion_is_notified(void)
{
	uint64_t ports;

	set_number(fd, SOL_RDS, RDS_CONG_MONITOR, 1);
	congest_and_drain();
	CHECK_EQ(hear_control(SOL_RDS, RDS_CMSG_CONG_UPDATE, &ports, sizeof(ports)), 0);
	CHECK(ports & RDS_CONG_MONITOR_MASK(SINK_PORT));
}

static void the_end_of_congestion_wakes_poll(void)
{
	struct pollfd wait = { fd, POLLIN, 0 };

	congest_and_drain();
	CHECK_EQ(poll(&wait, 1, PATIENCE_MS), 1);
	FAILS(recv(fd, got, 1, MSG_DONTWAIT), EAGAIN);
}

static uint64_t borrow(const char *command)
{
	uint64_t cookie;

	say(command);
	CHECK_EQ(hear_control(SOL_RDS, RDS_CMSG_RDMA_DEST, &cookie, sizeof(cookie)), strlen(LEND));
	return cookie;
}

/* Moves `size` bytes of `sent`, in two pieces. The token is the size. */
static ssize_t transfer(uint64_t cookie, size_t offset, size_t size, uint64_t flags,
			const char *text)
{
	struct rds_iovec pieces[] = { { (uintptr_t)sent, size / 3 },
				      { (uintptr_t)sent + size / 3, size - size / 3 } };
	struct rds_rdma_args args = { cookie, { offset, size }, (uintptr_t)pieces, 2, flags, size };

	return send_with(fd, &server, text, RDS_CMSG_RDMA_ARGS, &args, sizeof(args), 0);
}

static void hear_status(uint64_t token, int status)
{
	struct pollfd wait = { fd, POLLIN, 0 };
	struct rds_rdma_notify notice;

	CHECK_EQ(poll(&wait, 1, PATIENCE_MS), 1);
	CHECK_EQ(hear_control(SOL_RDS, RDS_CMSG_RDMA_STATUS, &notice, sizeof(notice)), 0);
	CHECK_EQ(notice.user_token, token);
	CHECK_EQ(notice.status, status);
}

static void a_write_lands_before_its_message(void)
{
	static char expected[LENT_SIZE];
	uint64_t cookie = borrow(LEND);

	fill(expected, LENT_SIZE, 1);
	fill(expected + 77, 200000, 2);
	fill(sent, 200000, 2);
	CHECK_EQ(transfer(cookie, 77, 200000, RDS_RDMA_READWRITE, SHOW), strlen(SHOW));
	CHECK_EQ(recv(fd, got, sizeof(got), 0), LENT_SIZE);
	CHECK_BYTES(got, expected, LENT_SIZE);
}

static void a_read_is_notified(void)
{
	uint64_t cookie = borrow(LEND);

	memset(sent, 0, LENT_SIZE);
	CHECK_EQ(transfer(cookie, 0, LENT_SIZE, RDS_RDMA_NOTIFY_ME, IGNORE), strlen(IGNORE));
	hear_status(LENT_SIZE, RDS_RDMA_SUCCESS);
	fill(got, LENT_SIZE, 1);
	CHECK_BYTES(sent, got, LENT_SIZE);
}

static void bad_rdma_arguments_are_refused(void)
{
	struct rds_iovec local = { (uintptr_t)sent, 100 };
	struct rds_rdma_args args = { 1, { 0, 99 }, (uintptr_t)&local, 1, 0, 0 };
	struct rds_free_mr_args unknown = { .cookie = 12345 };

	FAILS(send_with(fd, &server, "", RDS_CMSG_RDMA_ARGS, &args, sizeof(args), 0), EINVAL);
	FAILS(send_with(fd, &server, "", RDS_CMSG_RDMA_ARGS, &args, 8, 0), EINVAL);
	FAILS(send_with(fd, &server, "", RDS_CMSG_RDMA_DEST, &unknown.cookie, 8, 0), EINVAL);
	FAILS(setsockopt(fd, SOL_RDS, RDS_FREE_MR, &unknown, sizeof(unknown)), EINVAL);
}

static void a_failed_operation_takes_only_its_message(void)
{
	uint64_t cookie = borrow(LEND_ONCE);

	set_number(fd, SOL_RDS, RDS_RECVERR, 1);
	CHECK_EQ(transfer(cookie, LENT_SIZE - 50, 51, 0, "too far"), 7);
	hear_status(51, RDS_RDMA_REMOTE_ERROR);
	CHECK_EQ(transfer(cookie, 0, 52, 0, "once"), 4);
	hear("once");
	CHECK_EQ(transfer(cookie, 0, 53, RDS_RDMA_READWRITE, "twice"), 5);
	say("after");
	hear_status(53, RDS_RDMA_REMOTE_ERROR);
	hear("after");
}

static void atomics_return_the_old_value(void)
{
	uint64_t old, first;
	struct rds_atomic_args args = { .cookie = borrow(LEND),
					.local_addr = (uintptr_t)&old,
					.fadd.add = 5,
					.flags = RDS_RDMA_NOTIFY_ME | RDS_RDMA_SILENT };

	fill(&first, sizeof(first), 1);
	CHECK_EQ(send_with(fd, &server, "", RDS_CMSG_ATOMIC_FADD, &args, sizeof(args), 0), 0);
	hear_status(0, RDS_RDMA_SUCCESS);
	CHECK_EQ(old, first);
	args.cswp.compare = first + 5;
	args.cswp.swap = 0x0707070707070707;
	CHECK_EQ(send_with(fd, &server, "", RDS_CMSG_ATOMIC_CSWP, &args, sizeof(args), 0), 0);
	hear_status(0, RDS_RDMA_SUCCESS);
	CHECK_EQ(old, first + 5);
	say(SHOW);
	CHECK_EQ(recv(fd, got, 8, 0), 8);
	CHECK_BYTES(got, &args.cswp.swap, 8);
	FAILS(send_with(fd, &server, "", RDS_CMSG_MASKED_ATOMIC_FADD, &args, sizeof(args), 0),
	      EOPNOTSUPP);
}

static void a_region_is_offered_until_it_is_freed(void)
{
	struct rds_free_mr_args region = { 0 };
	struct rds_get_mr_args args = { { (uintptr_t)sent, 100 }, (uintptr_t)&region.cookie, 0 };

	CHECK_EQ(setsockopt(fd, SOL_RDS, RDS_GET_MR, &args, sizeof(args)), 0);
	CHECK_EQ(send_with(fd, &server, "mine", RDS_CMSG_RDMA_DEST, &region, 8, 0), 4);
	hear("mine");
	CHECK_EQ(setsockopt(fd, SOL_RDS, RDS_FREE_MR, &region, sizeof(region)), 0);
	FAILS(send_with(fd, &server, "mine", RDS_CMSG_RDMA_DEST, &region, 8, 0), EINVAL);
}

static void rdma_through_a_gateway_is_refused(void)
{
	FAILS(transfer(1, 0, 100, 0, "x"), EOPNOTSUPP);
}

/* The server's address has no RDS yet. */
static void cancelling_makes_room(void)
{
	struct name other = name_of(peer, SINK_PORT);

	CHECK_EQ(sendto(fd, sent, MiB, 0, &server.any, server.size), MiB);
	FAILS(sendto(fd, "x", 1, MSG_DONTWAIT, &server.any, server.size), EAGAIN);
	CHECK_EQ(setsockopt(fd, SOL_RDS, RDS_CANCEL_SENT_TO, &other, other.size), 0);
	CHECK_EQ(events_now(POLLOUT), 0);
	CHECK_EQ(setsockopt(fd, SOL_RDS, RDS_CANCEL_SENT_TO, &server, server.size), 0);
	CHECK_EQ(events_now(POLLOUT), POLLOUT);
	if (transfer(1, 0, 100, RDS_RDMA_NOTIFY_ME, QUIT) < 0) {
		CHECK_EQ(errno, EOPNOTSUPP);
		return;
	}
	CHECK_EQ(setsockopt(fd, SOL_RDS, RDS_CANCEL_SENT_TO, &server, server.size), 0);
	hear_status(100, RDS_RDMA_CANCELED);
}

static void arrivals_are_stamped(void)
{
	struct timeval stamp;

	set_number(fd, SOL_SOCKET, SO_TIMESTAMP, 1);
	say("when");
	CHECK_EQ(hear_control(SOL_SOCKET, SCM_TIMESTAMP, &stamp, sizeof(stamp)), 4);
	CHECK_RANGE(time(NULL) - stamp.tv_sec + 1, 0, 60);
}

static void names_and_options_read_back(void)
{
	struct name seen = { .size = sizeof(seen.six) };
	int other = socket(AF_RDS, SOCK_SEQPACKET, 0);
	rds_tos_t tos = 1;

	CHECK_EQ(getsockname(other, &seen.any, &seen.size), 0);
	CHECK_EQ(seen.any.sa_family, AF_UNSPEC);
	FAILS(getpeername(other, &seen.any, &seen.size), ENOTCONN);
	CHECK_EQ(connect(other, &server.any, server.size), 0);
	CHECK_EQ(own_name(other).any.sa_family, server.any.sa_family);
	CHECK_EQ(getpeername(other, &seen.any, &seen.size), 0);
	CHECK_BYTES(&seen, &server, server.size);
	CHECK_EQ(number_of(other, SOL_SOCKET, SO_RCVBUF), 212992);
	set_number(other, SOL_RDS, RDS_RECVERR, 5);
	CHECK_EQ(number_of(other, SOL_RDS, RDS_RECVERR), 1);
	CHECK_EQ(ioctl(other, SIOCRDSGETTOS, &tos), 0);
	CHECK_EQ(tos, 0);
	close(other);
}

static void common_options_are_kept(void)
{
	static const int switches[] = { SO_KEEPALIVE, SO_REUSEADDR, SO_BROADCAST, SO_PRIORITY };
	int value;

	for (size_t i = 0; i < sizeof(switches) / sizeof(*switches); i++) {
		CHECK_EQ(number_of(fd, SOL_SOCKET, switches[i]), 0);
		set_number(fd, SOL_SOCKET, switches[i], 1);
		CHECK_EQ(number_of(fd, SOL_SOCKET, switches[i]), 1);
	}
	CHECK_EQ(number_of(fd, SOL_SOCKET, SO_RCVLOWAT), 1);
	CHECK_EQ(number_of(fd, SOL_SOCKET, SO_ACCEPTCONN), 0);
	CHECK_EQ(number_of(fd, SOL_SOCKET, SO_TYPE), SOCK_SEQPACKET);
	CHECK_EQ(number_of(fd, SOL_SOCKET, SO_DOMAIN), AF_RDS);
	FAILS(getsockopt(fd, SOL_SOCKET, 9999, &value, &(socklen_t){ 4 }), ENOPROTOOPT);
	FAILS(getsockopt(fd, SOL_RDS, RDS_CONG_MONITOR, &value, &(socklen_t){ 4 }), ENOPROTOOPT);
	FAILS(getsockopt(fd, SOL_RDS, RDS_RECVERR, &value, &(socklen_t){ 1 }), EINVAL);
	FAILS(getsockopt(fd, SOL_RDS, RDS_RECVERR, NULL, &(socklen_t){ 4 }), EFAULT);
}

static void flags_are_those_of_linux(void)
{
	FAILS(sendto(fd, "x", 1, MSG_NOSIGNAL, &server.any, server.size), EOPNOTSUPP);
	FAILS(sendto(fd, "x", 1, MSG_MORE, &server.any, server.size), EOPNOTSUPP);
	say("waiting");
	CHECK_EQ(recv(fd, got, 1, MSG_PEEK), 1);
	FAILS(recv(fd, got, 1, MSG_ERRQUEUE), EAGAIN);
	CHECK_EQ(recv(fd, got, 1, MSG_OOB), 0);
	hear("waiting");
}

/* From a loopback address, where the machine has no other. */
static void the_unsupported_is_refused(void)
{
	struct name six = name_of("::1", 5), link_local = name_of("fe80::1", 5),
		    far = name_of("192.0.2.9", 5);
	int other = socket(AF_RDS, SOCK_SEQPACKET, 0);

	FAILS(setsockopt(other, SOL_RDS, SO_RDS_TRANSPORT, &(int){ RDS_TRANS_TCP }, sizeof(int)),
	      ENOPROTOOPT);
	FAILS(ioctl(other, SIOCRDSSETTOS, &(rds_tos_t){ 1 }), EOPNOTSUPP);
	FAILS(bind(other, &link_local.any, link_local.size), EOPNOTSUPP);
	FAILS(bind(other, &far.any, far.size), EADDRNOTAVAIL);
	FAILS(sendto(fd, "x", 1, 0, &six.any, six.size), EOPNOTSUPP);
	FAILS(sendto(fd, "x", 1, 0, &far.any, far.size), EOPNOTSUPP);
	close(other);
}

/* The script then kills the peer. */
static void congestion_ends_with_its_host(void)
{
	struct name sink = name_of(peer, SINK_PORT);

	while (sendto(fd, sent, 4000, MSG_DONTWAIT, &sink.any, sink.size) == 4000) {
		say("still served");
		hear("still served");
	}
	CHECK_EQ(errno, ENOBUFS);
	usleep(50000); /* an acknowledgement in flight would only make the case slower */
	announce("congested");
	CHECK_EQ(sendto(fd, "late", 4, 0, &sink.any, sink.size), 4);
	CHECK_GE(setsockopt(fd, SOL_RDS, RDS_CANCEL_SENT_TO, &sink.any, sink.size), 0);
}

static int run_group(const char *wanted)
{
	int failures;

	GROUP("messages", CASE(bad_calls_are_refused), CASE(messages_keep_their_bounds),
	      CASE(a_message_can_be_peeked_at_and_cut),
	      CASE(port_0_answers_and_an_unbound_one_drops), CASE(arrivals_are_stamped),
	      CASE(the_end_of_congestion_is_notified), CASE(the_end_of_congestion_wakes_poll))
	GROUP("rdma", CASE(a_write_lands_before_its_message), CASE(a_read_is_notified),
	      CASE(bad_rdma_arguments_are_refused))
	GROUP("regions", CASE(a_region_is_offered_until_it_is_freed))
	GROUP("atomics", CASE(atomics_return_the_old_value))
	GROUP("errors", CASE(a_failed_operation_takes_only_its_message))
	GROUP("abandoned", CASE(congestion_ends_with_its_host))
	GROUP("options", CASE(names_and_options_read_back), CASE(common_options_are_kept),
	      CASE(flags_are_those_of_linux))
	GROUP("unsupported", CASE(the_unsupported_is_refused))
	GROUP("relayed", CASE(rdma_through_a_gateway_is_refused))
	GROUP("absent", CASE(cancelling_makes_room))
	if ((failures = run_process_group(wanted)) < 0 && (failures = run_info_group(wanted)) < 0)
		errx(2, "no group is called %s", wanted);
	return failures;
}

int main(int argc, char **argv)
{
	bool threaded = argc > 2 && !strcmp(argv[2], "thread");
	int sockets[2], failures = 0;
	pthread_t thread;

	if (argc < 2)
		return 2;
	host = argv[1];
	peer = threaded ? host : argv[2];
	if (threaded || !peer) {
		sockets[0] = bound_socket(host, SERVER_PORT, MiB);
		sockets[1] = bound_socket(host, SINK_PORT, SINK_BUFFER);
		announce("bound");
		if (!peer)
			return serve(sockets) != NULL;
		if (anyv_thread_start(&thread, serve, sockets))
			errx(1, "cannot start the server's thread");
	}
	server = name_of(peer, SERVER_PORT);
	for (int i = 3; i < argc; i++)
		failures += run_group(argv[i]);
	if (threaded) {
		open_socket();
		say(QUIT);
		pthread_join(thread, NULL);
	}
	return failures != 0;
}
