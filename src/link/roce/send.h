#pragma once

/* Starts with an empty batch, whatever a forked parent left. Call before the endpoint is open. */
void anyv_sender_open(void);
