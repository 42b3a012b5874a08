/* rsockets are not supported. No descriptor is therefore an rsocket, and the two calls that wait on
 * any descriptor are the ordinary ones. */
#include "abi/rdmacm/rdmacm.h"

#include <poll.h>
#include <sys/select.h>
#include <sys/types.h>

int rpoll(struct pollfd *fds, nfds_t nfds, int timeout)
{
	return poll(fds, nfds, timeout);
}

int rselect(int nfds, fd_set *readfds, fd_set *writefds, fd_set *exceptfds, struct timeval *timeout)
{
	return select(nfds, readfds, writefds, exceptfds, timeout);
}

/* The arguments are never read, so they are not declared. */
#define UNSUPPORTED(type, name) \
	type name(void) \
	{ \
		return (type)anyv_rdma_result( \
			anyv_rdma_fail(EOPNOTSUPP, #name, "rsockets are not supported")); \
	}

UNSUPPORTED(int, rsocket)
UNSUPPORTED(int, rbind)
UNSUPPORTED(int, rlisten)
UNSUPPORTED(int, raccept)
UNSUPPORTED(int, rconnect)
UNSUPPORTED(int, rshutdown)
UNSUPPORTED(int, rclose)
UNSUPPORTED(int, rgetpeername)
UNSUPPORTED(int, rgetsockname)
UNSUPPORTED(int, rsetsockopt)
UNSUPPORTED(int, rgetsockopt)
UNSUPPORTED(int, rfcntl)
UNSUPPORTED(int, riounmap)
UNSUPPORTED(int, repoll_create)
UNSUPPORTED(int, repoll_ctl)
UNSUPPORTED(int, repoll_wait)
UNSUPPORTED(ssize_t, rrecv)
UNSUPPORTED(ssize_t, rrecvfrom)
UNSUPPORTED(ssize_t, rrecvmsg)
UNSUPPORTED(ssize_t, rsend)
UNSUPPORTED(ssize_t, rsendto)
UNSUPPORTED(ssize_t, rsendmsg)
UNSUPPORTED(ssize_t, rread)
UNSUPPORTED(ssize_t, rreadv)
UNSUPPORTED(ssize_t, rwrite)
UNSUPPORTED(ssize_t, rwritev)
UNSUPPORTED(off_t, riomap)
UNSUPPORTED(size_t, riowrite)
