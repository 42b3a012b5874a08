#include "ulp/ping/ping.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

const char *const anyv_ping_test_names[ANYV_PING_TESTS] = { "ping", "read-latency", "write-latency",
							    "bandwidth" };

/* The latest, if there are more. */
static uint64_t samples[1 << 22];
static uint64_t rounds;

void anyv_ping_record(uint64_t nanoseconds)
{
	samples[rounds++ % ANYV_COUNT(samples)] = nanoseconds;
}

static int compare(const void *left, const void *right)
{
	uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;

	return (a > b) - (a < b);
}

void anyv_ping_report(const struct anyv_ping_options *options, const char *device,
		      uint64_t nanoseconds)
{
	static const struct {
		const char *name;
		size_t per_mille;
	} ranks[] = { { "min", 0 },   { "p50", 500 },  { "p90", 900 },
		      { "p99", 990 }, { "p999", 999 }, { "max", 1000 } };
	size_t count = ANYV_MIN(rounds, ANYV_COUNT(samples));
	double seconds = (double)ANYV_MAX(nanoseconds, 1) / 1e9;
	double rate = (double)rounds * options->size / seconds / (1 << 20);
	const char *test = anyv_ping_test_names[options->test], *name;
	json_t *latency = json_object(), *report, *value;

	qsort(samples, count, sizeof(samples[0]), compare);
	for (size_t i = 0; i < ANYV_COUNT(ranks); i++) {
		size_t rank = (ranks[i].per_mille * count + 999) / 1000;

		json_object_set_new(latency, ranks[i].name,
				    json_real((double)samples[rank ? rank - 1 : 0] / 1e3));
	}
	report = json_pack("{ss ss si sI sf sf so}", "test", test, "device", device, "size",
			   (int)options->size, "count", (json_int_t)rounds, "seconds", seconds,
			   "mib_per_second", rate, "latency_us", latency);
	if (options->json) {
		json_dumpf(report, stdout, JSON_REAL_PRECISION(7));
	} else {
		printf("%s on %s: %" PRIu64
		       " rounds of %u bytes in %.3f s, %.1f MiB/s\nlatency, us:",
		       test, device, rounds, options->size, seconds, rate);
		json_object_foreach (latency, name, value)
			printf("  %s %.2f", name, json_real_value(value));
	}
	putchar('\n');
	json_decref(report);
}
