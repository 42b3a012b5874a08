/* Runs under the launcher. Each test is the first to use anyverbs in its process, and does so on a
 * thread with the smallest stack, some of which the program has taken for itself. */
#include "harness/check.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <linux/netlink.h>
#include <pthread.h>
#include <rdma/ib_user_mad.h>
#include <rdma/rdma_netlink.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/wait.h>
#include <unistd.h>

#define DEVICE "/sys/class/infiniband/anyv0"
#define STATE DEVICE "/ports/1/state"
#define TAKEN 1024

static void expect_active(int fd)
{
	char text[16] = "";

	CHECK_EQ(pread(fd, text, sizeof(text) - 1, 0), 10);
	CHECK_TEXT(text, "4: ACTIVE\n");
}

static void live_file(void)
{
	int fd = open(STATE, O_RDONLY);
	struct stat status;

	expect_active(fd);
	OK(fstat(fd, &status));
	CHECK(S_ISREG(status.st_mode));
	FAILS(open(STATE, O_WRONLY), EACCES);
}

static void stream(void)
{
	FILE *file = fopen(STATE, "r");

	CHECK(file);
	rewind(file);
	CHECK_EQ(fgetc(file), '4');
	OK(fclose(file));
}

static void relative_path(void)
{
	struct statfs status;

	OK(chdir("/sys/class"));
	OK(statfs("infiniband", &status));
	OK(chdir("infiniband/anyv0"));
	expect_active(open("../anyv0/ports/1/state", O_RDONLY));
}

static int read_state(const char *path, const struct stat *status, int type)
{
	(void)status;
	(void)type;
	if (strcmp(path, STATE) != 0)
		return 0;
	expect_active(open(path, O_RDONLY));
	return 1;
}

static void walk(void)
{
	CHECK_EQ(ftw(DEVICE "/ports/1", read_state, 4), 1);
}

static void pattern(void)
{
	glob_t found;

	OK(glob("/sys/class/infiniband/*/ports/*", 0, NULL, &found));
	CHECK_TEXT(found.gl_pathv[0], DEVICE "/ports/1");
	globfree(&found);
}

static void netlink(void)
{
	int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA);
	const int type = RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET);
	struct nlmsghdr header = { sizeof(header), type, NLM_F_REQUEST | NLM_F_DUMP, 1, 0 };

	CHECK_EQ(send(fd, &header, sizeof(header), 0), sizeof(header));
	CHECK_EQ(recv(fd, &header, sizeof(header), 0), sizeof(header));
	CHECK_EQ(header.nlmsg_type, type);
}

static void umad(void)
{
	enum { NODE_DESCRIPTION = 0x10, DATA = 64 };
	static struct {
		struct ib_user_mad_hdr header;
		char mad[256];
	} packet = { { .timeout_ms = 100 }, { 1, (char)0x81, 1, 1, [17] = NODE_DESCRIPTION } };
	int fd = open("/dev/infiniband/umad0", O_RDWR);

	CHECK_EQ(write(fd, &packet, sizeof(packet)), sizeof(packet));
	CHECK_EQ(read(fd, &packet, sizeof(packet)), sizeof(packet));
	CHECK_TEXT(packet.mad + DATA, "anyverbs anyv0");
}

static void refusal(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;

	CHECK(devices && (context = ibv_open_device(*devices)));
	REFUSED(ibv_create_cq(context, -1, NULL, NULL, 0), EINVAL);
	OK(ibv_close_device(context));
	ibv_free_device_list(devices);
}

/* A sniffer hears its own QP. It leaks, so that --check has something to report. */
static void frame(void)
{
	static char bytes[2][1500] = { "hello" };
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_qp_init_attr init = { .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RAW_PACKET };
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	struct ibv_sge from = { (uintptr_t)bytes[0], sizeof(*bytes), 0 },
		       to = { (uintptr_t)bytes[1], sizeof(*bytes), 0 };
	struct ibv_send_wr send = { .sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND },
			   *bad_send;
	struct ibv_recv_wr receive = { .sg_list = &to, .num_sge = 1 }, *bad_receive;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_qp *qp;
	struct ibv_wc wc;

	CHECK(devices && (context = ibv_open_device(*devices)) && (pd = ibv_alloc_pd(context)));
	CHECK((mr = ibv_reg_mr(pd, bytes, sizeof(bytes), IBV_ACCESS_LOCAL_WRITE)));
	from.lkey = to.lkey = mr->lkey;
	CHECK((init.send_cq = init.recv_cq = ibv_create_cq(context, 2, NULL, NULL, 0)));
	CHECK((qp = ibv_create_qp(pd, &init)));
	OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PORT));
	for (attr.qp_state = IBV_QPS_RTR; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	CHECK(ibv_create_flow(qp,
			      &(struct ibv_flow_attr){ .type = IBV_FLOW_ATTR_SNIFFER, .port = 1 }));
	OK(ibv_post_recv(qp, &receive, &bad_receive));
	OK(ibv_post_send(qp, &send, &bad_send));
	while (!ibv_poll_cq(init.recv_cq, 1, &wc))
		continue;
	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
	CHECK_TEXT(bytes[1], "hello");
	OK(ibv_close_device(context));
}

static struct rdma_cm_id *await(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	OK(rdma_get_cm_event(channel, &event));
	CHECK_EQ(event->event, type);
	id = event->id;
	OK(rdma_ack_cm_event(event));
	return id;
}

static void create_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr attr = { .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC };

	OK(rdma_create_qp(id, NULL, &attr));
}

static void connection(void)
{
	static char bytes[2][8192] = { "hello" };
	struct sockaddr_in address = { AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	struct rdma_event_channel *near = rdma_create_event_channel(),
				  *far = rdma_create_event_channel();
	struct rdma_cm_id *listener, *client, *server;
	struct ibv_mr *from, *to;
	struct ibv_wc wc;

	CHECK(near && far);
	OK(rdma_create_id(far, &listener, NULL, RDMA_PS_TCP));
	OK(rdma_bind_addr(listener, (struct sockaddr *)&address));
	OK(rdma_listen(listener, 1));
	OK(rdma_create_id(near, &client, NULL, RDMA_PS_TCP));
	OK(rdma_resolve_addr(client, NULL, rdma_get_local_addr(listener), 1000));
	await(near, RDMA_CM_EVENT_ADDR_RESOLVED);
	OK(rdma_resolve_route(client, 1000));
	await(near, RDMA_CM_EVENT_ROUTE_RESOLVED);
	create_qp(client);
	OK(rdma_connect(client, NULL));
	server = await(far, RDMA_CM_EVENT_CONNECT_REQUEST);
	create_qp(server);
	CHECK((from = rdma_reg_msgs(client, bytes[0], sizeof(*bytes))));
	CHECK((to = rdma_reg_msgs(server, bytes[1], sizeof(*bytes))));
	OK(rdma_post_recv(server, NULL, bytes[1], sizeof(*bytes), to));
	OK(rdma_accept(server, NULL));
	await(near, RDMA_CM_EVENT_ESTABLISHED);
	await(far, RDMA_CM_EVENT_ESTABLISHED);

	OK(rdma_post_send(client, NULL, bytes[0], sizeof(*bytes), from, IBV_SEND_SIGNALED));
	CHECK(rdma_get_recv_comp(server, &wc) == 1 && !wc.status);
	CHECK(rdma_get_send_comp(client, &wc) == 1 && !wc.status);
	CHECK_TEXT(bytes[1], "hello");

	OK(rdma_disconnect(client));
	await(far, RDMA_CM_EVENT_DISCONNECTED);
	OK(rdma_dereg_mr(from));
	OK(rdma_dereg_mr(to));
	rdma_destroy_ep(client);
	rdma_destroy_ep(server);
	rdma_destroy_ep(listener);
	rdma_destroy_event_channel(near);
	rdma_destroy_event_channel(far);
}

static void *take_and_run(void *test)
{
	volatile char taken[TAKEN];

	taken[0] = 0;
	((const struct test *)test)->run();
	return taken[0] ? test : NULL;
}

static void run_in_child(const struct test *test)
{
	pid_t child = fork();
	pthread_attr_t attr;
	pthread_t thread;
	int status;

	if (child) {
		note("%s", test->name);
		CHECK_EQ(waitpid(child, &status, 0), child);
		CHECK_EQ(status, 0);
		return;
	}
	OK(pthread_attr_init(&attr));
	OK(pthread_attr_setstacksize(&attr, PTHREAD_STACK_MIN));
	/* Or a large frame could step over it. */
	OK(pthread_attr_setguardsize(&attr, 1 << 20));
	OK(pthread_create(&thread, &attr, take_and_run, (void *)test));
	OK(pthread_join(thread, NULL));
	_exit(0);
}

int main(int argc, char **argv)
{
	const struct test tests[] = {
		TEST(live_file), TEST(stream),	TEST(relative_path), TEST(walk),
		TEST(pattern),	 TEST(netlink), TEST(refusal),	     TEST(connection),
	};

	if (argc > 1)
		run_in_child(!strcmp(argv[1], "umad") ? &TEST(umad) : &TEST(frame));
	for (size_t i = 0; i < sizeof(tests) / sizeof(*tests); i++)
		run_in_child(&tests[i]);
	return 0;
}
