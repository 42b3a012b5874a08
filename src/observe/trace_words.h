/* The names of constants, for the trace. Each list ends with a NULL name. */
#pragma once

#include <stdint.h>

struct anyv_word {
	uint64_t value;
	const char *name;
};

extern const struct anyv_word anyv_access_words[], anyv_qp_mask_words[], anyv_qp_state_words[],
	anyv_qp_type_words[], anyv_mtu_words[], anyv_opcode_words[], anyv_send_flag_words[],
	anyv_status_words[], anyv_completion_words[], anyv_wc_flag_words[], anyv_event_words[],
	anyv_port_state_words[], anyv_link_layer_words[], anyv_cm_event_words[],
	anyv_port_space_words[];
