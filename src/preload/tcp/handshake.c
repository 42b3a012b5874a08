#include "preload/tcp/handshake.h"

#include "base/directory.h"
#include "base/seccomp.h"
#include "base/siphash.h"
#include "base/sockaddr.h"
#include "observe/log.h"
#include "preload/tcp/kernel.h"

#include <fcntl.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

/* A link, since that gets its name and its text in one step. */
#define KEY_NAME "sockets-key"

/* Raise it with any change to the messages or to struct anyv_tcp_shared: the ends then never meet.
 */
enum { VERSION = 1 };
enum side { LISTENER, DIALLER };

static struct {
	atomic_bool is_claimed, is_ready;
	uint8_t bytes[ANYV_SIPHASH_KEY_SIZE];
} key;

static bool read_key(void)
{
	static char why[PATH_MAX + 128]; /* the thread may have a small stack */
	char text[2 * sizeof(key.bytes) + 1];
	int directory = anyv_directory_open(anyv_settings(), why, sizeof(why));
	uint64_t words[2];
	bool found;

	if (directory < 0) {
		anyv_explain("TCP connections stay on the kernel: %s", why);
		return false;
	}
	if (getrandom(words, sizeof(words), 0) == sizeof(words)) {
		snprintf(text, sizeof(text), "%016" PRIx64 "%016" PRIx64, words[0], words[1]);
		(void)!symlinkat(text, directory, KEY_NAME);
	}
	found = readlinkat(directory, KEY_NAME, text, sizeof(text)) == sizeof(text) - 1;
	close(directory);
	for (size_t i = 0; found && i < sizeof(key.bytes); i++)
		key.bytes[i] = (uint8_t)(text[2 * i] * 23 + text[2 * i + 1]);
	return found;
}

static ANYV_OUT_OF_LINE bool has_inherited_filter(void)
{
	const char *launchers = getenv(ANYV_SECCOMP_VARIABLE);

	return launchers && anyv_seccomp_filters() > strtol(launchers, NULL, 10);
}

bool anyv_handshake_prepare(void)
{
	if (!atomic_exchange(&key.is_claimed, true))
		atomic_store(&key.is_ready, !has_inherited_filter() && read_key());
	return atomic_load(&key.is_ready);
}

struct end {
	struct in6_addr host;
	uint32_t port;
};

static bool find_end(int socket, bool peer, struct end *end)
{
	union anyv_sockaddr address = { .v6 = { 0 } };
	long words[6] = { socket, (long)&address, (long)&(socklen_t){ sizeof(address) } };

	if (anyv_kernel_call(peer ? SYS_getpeername : SYS_getsockname, words))
		return false;
	address = anyv_sockaddr_export(&address, AF_INET6);
	*end = (struct end){ address.v6.sin6_addr, address.v6.sin6_port };
	return true;
}

/* The same at both ends; 0 if it is no longer connected, or connected to itself. */
static uint64_t name_of(int socket)
{
	struct {
		uint32_t version;
		struct end ends[2];
	} named = { .version = VERSION };
	struct end own, peer;
	int order;

	if (!find_end(socket, false, &own) || !find_end(socket, true, &peer))
		return 0;
	order = memcmp(&own, &peer, sizeof(own));
	named.ends[order < 0] = own;
	named.ends[order >= 0] = peer;
	return order ? anyv_siphash(key.bytes, &named, sizeof(named)) : 0;
}

/* It holds only for that user, so a stranger who is shown it cannot use it. */
static uint64_t proof_of(const struct anyv_tcp_kept *kept, enum side side, uid_t user)
{
	const uint64_t claim[] = { kept->name, side, user };

	return anyv_siphash(key.bytes, claim, sizeof(claim));
}

static int send_proof(const struct anyv_tcp_kept *kept, const int *rights, size_t count)
{
	uint64_t proof = proof_of(kept, kept->side, geteuid());

	return anyv_kernel_send(kept->link, NULL, 0, &proof, sizeof(proof), rights, count);
}

static bool is_proved(const struct anyv_tcp_kept *kept, uint64_t proof)
{
	struct ucred peer;

	return !ANYV_KERNEL(getsockopt, kept->link, SOL_SOCKET, SO_PEERCRED, (long)&peer,
			    (long)&(socklen_t){ sizeof(peer) }) &&
	       proof == proof_of(kept, !kept->side, peer.uid);
}

/* Each of these changes what a read gives, or when it may be made. */
static bool has_plain_options(int socket)
{
	enum { TCP_INQ_OPTION = 36 };
	static const int zero[][2] = {
		{ SOL_SOCKET, SO_TIMESTAMP },	 { SOL_SOCKET, SO_TIMESTAMPNS },
		{ SOL_SOCKET, SO_TIMESTAMPING }, { IPPROTO_TCP, TCP_CORK },
		{ IPPROTO_TCP, TCP_ULP },	 { IPPROTO_TCP, TCP_REPAIR },
		{ IPPROTO_TCP, TCP_INQ_OPTION }
	};
	int peek_offset = -1;
	socklen_t filter_length = 0;

	for (size_t i = 0; i < ANYV_COUNT(zero); i++)
		if (anyv_kernel_option(socket, zero[i][0], zero[i][1]))
			return false;
	ANYV_KERNEL(getsockopt, socket, SOL_SOCKET, SO_PEEK_OFF, (long)&peek_offset,
		    (long)&(socklen_t){ sizeof(peek_offset) });
	return peek_offset < 0 && anyv_kernel_option(socket, SOL_SOCKET, SO_RCVLOWAT) == 1 &&
	       anyv_kernel_option(socket, SOL_SOCKET, SO_MAX_PACING_RATE) == -1 &&
	       !ANYV_KERNEL(getsockopt, socket, SOL_SOCKET, SO_GET_FILTER, 0,
			    (long)&filter_length) &&
	       !filter_length && !(ANYV_KERNEL(fcntl, socket, F_GETFL) & O_ASYNC);
}

bool anyv_handshake_begin(struct anyv_tcp_move *move)
{
	struct anyv_tcp_kept *kept = &move->kept;
	struct sockaddr_un address;
	long length;

	move->cookie = anyv_kernel_cookie(kept->socket);
	kept->name = name_of(kept->socket);
	if (kept->name && !has_plain_options(kept->socket))
		anyv_store(&anyv_load(&move->file)->is_refused, true);
	if (!kept->name || anyv_load(&anyv_load(&move->file)->is_refused))
		return false;
	/* The kernel counts its own overhead against the buffer. */
	move->capacity =
		ANYV_MIN((size_t)anyv_kernel_option(kept->socket, SOL_SOCKET, SO_SNDBUF) / 2,
			 ANYV_TCP_RING_SIZE);
	length = anyv_kernel_address(&address, &kept->name, 1);
	kept->link = (int)ANYV_KERNEL(socket, AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0);
	if (!ANYV_KERNEL(bind, kept->link, (long)&address, length)) {
		kept->side = LISTENER;
		atomic_store(&move->phase, ANYV_MOVE_LISTENING);
		return !ANYV_KERNEL(listen, kept->link, 1);
	}
	kept->side = DIALLER;
	atomic_store(&move->phase, ANYV_MOVE_DIALLED);
	return !ANYV_KERNEL(connect, kept->link, (long)&address, length) &&
	       !send_proof(kept, NULL, 0);
}

/* A socket in a queue stays open, yet either process can close it while the other is stopped. */
static int deposit(const struct anyv_tcp_kept *kept)
{
	return anyv_kernel_send(kept->escrow[!kept->side], NULL, 0, "", 1, &kept->socket, 1);
}

/* Linux limits the descriptors that one user has in queues, and other programs need some. */
static bool leaves_room_in_queues(const struct anyv_tcp_kept *kept)
{
	int copies[ANYV_MOST_RIGHTS], error;

	for (size_t i = 0; i < ANYV_COUNT(copies); i++)
		copies[i] = kept->socket;
	error = anyv_kernel_send(kept->escrow[0], NULL, 0, "", 1, copies, ANYV_COUNT(copies));
	if (!error)
		error = anyv_kernel_send(kept->escrow[0], NULL, 0, "", 1, copies, 1);
	anyv_escrow_empty(kept);
	return !error;
}

int anyv_escrow_borrow(const struct anyv_tcp_kept *kept, unsigned side)
{
	int socket = STDIN_FILENO, error;

	anyv_kernel_close(&socket);
	error = anyv_kernel_receive(kept->escrow[side], &(char){ 0 }, 1, &socket, 1, MSG_PEEK);
	/* A message that comes without its descriptor has met RLIMIT_NOFILE. */
	return error == -EPROTO ? -EMFILE : error ? error : socket;
}

void anyv_escrow_return(void)
{
	if (ANYV_KERNEL(dup3, STDOUT_FILENO, STDIN_FILENO, 0))
		anyv_kernel_close(&(int){ STDIN_FILENO });
}

void anyv_escrow_empty(const struct anyv_tcp_kept *kept)
{
	for (size_t i = 0; i < ANYV_COUNT(kept->escrow); i++)
		while (!anyv_kernel_receive(kept->escrow[i], &(char){ 0 }, 1, NULL, 0, 0))
			continue;
}

static bool map_rings(struct anyv_tcp_move *move, int memory)
{
	struct anyv_tcp_kept *kept = &move->kept;
	long address = ANYV_KERNEL(mmap, 0, sizeof(*kept->shared), PROT_READ | PROT_WRITE,
				   MAP_SHARED, memory, 0);

	if (address < 0)
		return false;
	ANYV_KERNEL(madvise, address, sizeof(*kept->shared), MADV_DONTFORK);
	kept->shared = anyv_pointer((uint64_t)address);
	move->output = &kept->shared->rings[kept->side];
	move->input = &kept->shared->rings[!kept->side];
	return true;
}

static bool answer(struct anyv_tcp_move *move)
{
	struct anyv_tcp_kept *kept = &move->kept;
	uint64_t proof;
	bool answered;
	int memory;

	if (anyv_kernel_receive(kept->link, &proof, sizeof(proof), NULL, 0, 0) ||
	    !is_proved(kept, proof) ||
	    ANYV_KERNEL(socketpair, AF_UNIX, SOCK_DGRAM, 0, (long)kept->escrow))
		return false;
	memory = (int)ANYV_KERNEL(memfd_create, (long)"anyverbs-tcp", 0);
	answered = leaves_room_in_queues(kept) &&
		   !ANYV_KERNEL(ftruncate, memory, sizeof(*kept->shared)) &&
		   map_rings(move, memory) && !deposit(kept) &&
		   !send_proof(kept, (int[]){ memory, kept->escrow[0], kept->escrow[1] }, 3);
	anyv_kernel_close(&memory);
	return answered;
}

static bool take_answer(struct anyv_tcp_move *move)
{
	struct anyv_tcp_kept *kept = &move->kept;
	int rights[3], theirs;
	uint64_t proof;
	bool taken;

	if (anyv_kernel_receive(kept->link, &proof, sizeof(proof), rights, 3, 0))
		return false;
	memcpy(kept->escrow, rights + 1, sizeof(kept->escrow));
	theirs = anyv_escrow_borrow(kept, LISTENER);
	/* Its socket may be left from an earlier connection between the same ports. */
	taken = is_proved(kept, proof) && name_of(theirs) == kept->name &&
		name_of(kept->socket) == kept->name && map_rings(move, rights[0]) && !deposit(kept);
	anyv_escrow_return();
	anyv_kernel_close(&rights[0]);
	return taken;
}

bool anyv_handshake_continue(struct anyv_tcp_move *move)
{
	struct anyv_tcp_kept *kept = &move->kept;

	if (anyv_load(&move->phase) == ANYV_MOVE_LISTENING) {
		int link = (int)ANYV_KERNEL(accept4, kept->link, 0, 0, SOCK_NONBLOCK);

		anyv_kernel_close(&kept->link);
		kept->link = link;
		atomic_store(&move->phase, ANYV_MOVE_ACCEPTED);
		if (link < 0 || ANYV_KERNEL(recvfrom, link, 0, 0, MSG_PEEK) == -EAGAIN)
			return link >= 0;
	}
	if (!(kept->side == LISTENER ? answer(move) : take_answer(move)))
		return false;
	anyv_kernel_close(&kept->socket);
	atomic_store(&move->phase, ANYV_MOVE_DONE);
	return true;
}
