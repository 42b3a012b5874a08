/* Programs give and get addresses of their socket's family. Inside, an IPv4 one is always AF_INET.
 */
#pragma once

#include "ulp/rsocket/wire.h"

/* Orders by family, port and host. */
int anyv_rs_address_compare(const union anyv_sockaddr *a, const union anyv_sockaddr *b);
bool anyv_rs_address_is_any(const union anyv_sockaddr *address);
