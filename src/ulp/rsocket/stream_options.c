#include "ulp/rsocket/stream.h"

#include <endian.h>
#include <errno.h>
#include <limits.h>
#include <netinet/tcp.h>
#include <rdma/rsocket.h>

#define FIELD(name) offsetof(struct anyv_rs_options, name)

enum { FLAG = -1, MTU_BITS = 0x3f, SELECT_EXACTLY = 2 << 6 };

static const struct option {
	int level, name;
	size_t field;
	int least, most; /* or FLAG */
} all[] = {
	{ SOL_SOCKET, SO_REUSEADDR, FIELD(reuse_address), FLAG, 0 },
	{ SOL_SOCKET, SO_KEEPALIVE, FIELD(keep_alive), FLAG, 0 },
	{ SOL_SOCKET, SO_OOBINLINE, FIELD(oob_inline), FLAG, 0 },
	{ IPPROTO_IP, IP_TOS, FIELD(tos), 0, UINT8_MAX },
	{ IPPROTO_IPV6, IPV6_V6ONLY, FIELD(v6_only), FLAG, 0 },
	{ IPPROTO_TCP, TCP_NODELAY, FIELD(no_delay), FLAG, 0 },
	{ IPPROTO_TCP, TCP_KEEPIDLE, FIELD(keep_idle), 1, INT_MAX },
	{ IPPROTO_TCP, TCP_KEEPINTVL, FIELD(keep_interval), 1, INT_MAX },
	{ IPPROTO_TCP, TCP_KEEPCNT, FIELD(keep_count), 1, INT_MAX },
};

struct anyv_rs_options anyv_rs_default_options(void)
{
	return (struct anyv_rs_options){ .sizes = anyv_rs_default_sizes(),
					 .keep_idle = 7200,
					 .keep_interval = 75,
					 .keep_count = 9 };
}

static const struct option *find(int level, int name)
{
	for (size_t i = 0; i < ANYV_COUNT(all); i++)
		if (all[i].level == level && all[i].name == name)
			return &all[i];
	return NULL;
}

static int *field(struct anyv_rs_stream *stream, const struct option *option)
{
	return (void *)((char *)&stream->options + option->field);
}

static int set_tos(const struct anyv_rs_stream *stream)
{
	uint8_t tos = (uint8_t)stream->options.tos;

	return rdma_set_option(stream->id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof(tos))
		       ? -errno
		       : 0;
}

int anyv_rs_configure_id(const struct anyv_rs_stream *stream)
{
	int reuse = stream->options.reuse_address, v6_only = stream->options.v6_only;

	if (rdma_set_option(stream->id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &reuse,
			    sizeof(reuse)) ||
	    (stream->socket.family == AF_INET6 &&
	     rdma_set_option(stream->id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &v6_only,
			     sizeof(v6_only))))
		return -errno;
	return stream->options.tos ? set_tos(stream) : 0;
}

static void apply_keepalive(struct anyv_rs_stream *stream)
{
	uint64_t seconds = stream->options.keep_alive ? (uint64_t)stream->options.keep_idle : 0;

	anyv_rs_keep_alive(&stream->channel, seconds * 1000000000);
}

static struct ibv_path_data pack_path(const struct ibv_sa_path_rec *path)
{
	return (struct ibv_path_data){
		.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
		.path = { .dgid = path->dgid,
			  .sgid = path->sgid,
			  .dlid = path->dlid,
			  .slid = path->slid,
			  .flowlabel_hoplimit =
				  htobe32(be32toh(path->flow_label) << 8 | path->hop_limit),
			  .tclass = path->traffic_class,
			  .reversible_numpath = IBV_PATH_RECORD_REVERSIBLE | 1,
			  .pkey = path->pkey,
			  .qosclass_sl = htobe16(path->sl),
			  .mtu = SELECT_EXACTLY | path->mtu,
			  .rate = SELECT_EXACTLY | path->rate,
			  .packetlifetime = SELECT_EXACTLY | path->packet_life_time },
	};
}

void anyv_rs_configure_connection(struct anyv_rs_stream *stream)
{
	const struct rdma_route *route = &stream->channel.conn.id->route;

	if (route->num_paths) {
		stream->path[0] = pack_path(route->path_rec);
		stream->path_size = sizeof(stream->path[0]);
	}
	apply_keepalive(stream);
}

static int set_route(struct anyv_rs_stream *stream, const void *value, socklen_t length)
{
	if (stream->state != ANYV_RS_IDLE || !value || length % sizeof(stream->path[0]) ||
	    length > sizeof(stream->path))
		return -EINVAL;
	memcpy(stream->path, value, length);
	stream->path_size = length;
	return 0;
}

int anyv_rs_stream_set_option(struct anyv_socket *socket, int level, int name, const void *value,
			      socklen_t length)
{
	struct anyv_rs_stream *stream = anyv_rs_stream_of(socket);
	const struct option *option = find(level, name);
	int number, error;

	if (level == SOL_RDMA && name == RDMA_ROUTE)
		return set_route(stream, value, length);
	/* The path decides the one, and the QP has its own of the other. */
	if (level == IPPROTO_TCP && (name == TCP_MAXSEG || name == TCP_CONGESTION))
		return 0;
	if (!option)
		return anyv_rs_set_size(&stream->options.sizes, stream->state >= ANYV_RS_OPENING,
					level, name, value, length);
	error = anyv_option_read(value, length, &number);
	if (error)
		return error;
	if (option->least != FLAG && (number < option->least || number > option->most))
		return -EINVAL;
	*field(stream, option) = option->least == FLAG ? number != 0 : number;
	if (stream->state == ANYV_RS_OPEN)
		apply_keepalive(stream);
	return level == IPPROTO_IP && stream->id ? set_tos(stream) : 0;
}

static int segment_size(const struct anyv_rs_stream *stream)
{
	unsigned mtu = stream->path[0].path.mtu & MTU_BITS;

	return 128 << (mtu >= IBV_MTU_256 && mtu <= IBV_MTU_4096 ? mtu : IBV_MTU_2048);
}

static int copy_out(void *value, socklen_t *length, const void *from, socklen_t size)
{
	*length = ANYV_MIN(*length, size);
	if (*length)
		memcpy(value, from, *length);
	return 0;
}

static int get_info(const struct anyv_rs_stream *stream, void *value, socklen_t *length)
{
	static const uint8_t states[] = { [ANYV_RS_IDLE] = TCP_CLOSE,
					  [ANYV_RS_LISTENING] = TCP_LISTEN,
					  [ANYV_RS_OPENING] = TCP_SYN_SENT,
					  [ANYV_RS_OPEN] = TCP_ESTABLISHED,
					  [ANYV_RS_ENDED] = TCP_CLOSE };
	struct tcp_info info = { .tcpi_state = states[stream->state],
				 .tcpi_snd_mss = (uint32_t)segment_size(stream),
				 .tcpi_snd_cwnd = stream->options.sizes.send_queue };

	return copy_out(value, length, &info, sizeof(info));
}

int anyv_rs_stream_get_option(struct anyv_socket *socket, int level, int name, void *value,
			      socklen_t *length)
{
	struct anyv_rs_stream *stream = anyv_rs_stream_of(socket);
	const struct option *option = find(level, name);

	if (option)
		return anyv_option_write(value, length, *field(stream, option));
	if (level == SOL_RDMA && name == RDMA_ROUTE)
		return *length < stream->path_size
			       ? -EINVAL
			       : copy_out(value, length, stream->path, stream->path_size);
	if (level == SOL_SOCKET && name == SO_ACCEPTCONN)
		return anyv_option_write(value, length, stream->state == ANYV_RS_LISTENING);
	if (level == IPPROTO_TCP && name == TCP_MAXSEG)
		return anyv_option_write(value, length, segment_size(stream));
	if (level == IPPROTO_TCP && name == TCP_CONGESTION)
		return copy_out(value, length, "rsocket", sizeof("rsocket"));
	if (level == IPPROTO_TCP && name == TCP_INFO)
		return get_info(stream, value, length);
	return anyv_rs_get_size(&stream->options.sizes, level, name, value, length);
}
