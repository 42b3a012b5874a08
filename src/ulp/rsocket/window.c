#include "ulp/rsocket/window.h"

void anyv_rs_window_open(struct anyv_rs_window *window, uint32_t segment_size, uint16_t credits,
			 uint32_t mappings)
{
	*window = (struct anyv_rs_window){ .segment_size = segment_size,
					   .mappings = mappings,
					   .granted = 1,
					   .credits = credits,
					   .announced = credits };
}

void anyv_rs_window_greet(struct anyv_rs_window *window, const struct anyv_rs_hello *peer)
{
	window->peer = *peer;
	window->limit = peer->credits;
}

static const char *hear_data(struct anyv_rs_window *window, uint32_t length)
{
	if (window->ended)
		return "data follows its shutdown";
	if (window->arrived + length > window->granted * window->segment_size)
		return "data exceeds the buffers that were granted";
	window->arrived += length;
	window->received++;
	return NULL;
}

const char *anyv_rs_window_hear(struct anyv_rs_window *window, uint32_t message)
{
	uint32_t value = message & ((1U << ANYV_RS_VALUE_BITS) - 1);

	switch (message >> ANYV_RS_VALUE_BITS) {
	case ANYV_RS_DATA:
		return hear_data(window, value);
	case ANYV_RS_CREDIT:
		if (window->peer.credits && (uint16_t)(value - window->sent) > window->peer.credits)
			return "it grants more credits than its hello stated";
		window->limit = (uint16_t)value;
		return NULL;
	case ANYV_RS_MAPPED:
		return value < window->mappings ? NULL : "a mapping's index is beyond the table";
	case ANYV_RS_CONTROL:
		if (value > ANYV_RS_SHUTDOWN)
			return "its control message is unknown";
		window->ended |= value != ANYV_RS_KEEPALIVE;
		window->gone |= value == ANYV_RS_DISCONNECT;
		return NULL;
	default:
		return "its kind is reserved";
	}
}

/* The segment must have been read, and the peer must have filled what its slot described before. */
static bool can_grant(const struct anyv_rs_window *window)
{
	uint64_t end = (window->granted + 1) * window->segment_size;

	return end - window->read <= (uint64_t)ANYV_RS_SEGMENTS * window->segment_size &&
	       end - window->arrived <= (uint64_t)window->peer.table.length * window->segment_size;
}

bool anyv_rs_window_update(struct anyv_rs_window *window, struct anyv_rs_update *update)
{
	uint16_t limit = (uint16_t)(window->received + window->credits);
	bool grants = can_grant(window);

	if (window->ended || !window->peer.credits ||
	    (!grants && (uint16_t)(limit - window->announced) < (window->credits + 1) / 2))
		return false;
	*update = (struct anyv_rs_update){
		.message = anyv_rs_message(ANYV_RS_CREDIT, limit),
		.grants = grants,
		.segment = (uint32_t)(window->granted % ANYV_RS_SEGMENTS),
		.slot = (uint32_t)(window->granted % window->peer.table.length),
	};
	window->announced = limit;
	window->granted += grants;
	return true;
}
