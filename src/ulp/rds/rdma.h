/* A socket's RDMA operations, and their notices. */
#pragma once

#include "ulp/rds/state.h"

#include <linux/rds.h>

/* Applies a send's control messages to `message`, or on failure changes nothing else. */
int anyv_rds_read_controls(struct anyv_rds_socket *socket, struct anyv_rds_session *session,
			   struct anyv_rds_message *message, struct msghdr *controls);

/* Returns the IBV_SEND_* flags that the message behind it needs. If the operation fails, it
 * cancels that message. It is never repeated. */
unsigned anyv_rds_operation_post(struct anyv_rds_operation *operation, struct anyv_conn *conn);
bool anyv_rds_operation_is_posted(const struct anyv_rds_operation *operation);
/* Carries it out on a socket of this process, which may be NULL. Returns whether it succeeded. */
bool anyv_rds_operation_perform(struct anyv_rds_operation *operation,
				struct anyv_rds_socket *target);
/* Its message is about to be freed. */
void anyv_rds_operation_orphan(struct anyv_rds_operation *operation);
/* Ends it with an RDS_RDMA_* status. The program's memory is not touched after this. */
void anyv_rds_operation_abort(struct anyv_rds_operation *operation, int status);
/* Aborts those for one port, or all if `peer` is NULL. */
void anyv_rds_operations_cancel(struct anyv_rds_socket *socket, const struct in6_addr *peer,
				uint16_t port);

/* Moves as many notices as fit into the control data. */
void anyv_rds_notices_take(struct anyv_rds_socket *socket, struct anyv_io *io);

/* For a socket that closes: drops its regions, its notices, and operations with their messages. */
void anyv_rds_rdma_close(struct anyv_rds_socket *socket);
