/* What event faults do to this process's devices, all of which share one fate. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Any thread. */
bool anyv_port_is_down(void);
bool anyv_device_is_dead(void);

/* 0, or an explained -EIO if the device is dead. */
int anyv_device_check_alive(void);

/* These need the loop lock. Each raises its event if something changes. */
void anyv_port_set_down(bool down);
void anyv_device_kill(void);

/* Fails the connected QPs: all, or only the one with `qpn` or the `nth` oldest. False if none. */
bool anyv_qps_kill(uint32_t qpn, uint64_t nth);
