#include "observe/rules.h"
#include "base/timer.h"
#include "observe/calls.h"

#include <stdlib.h>

#include <stddef.h>
#include <stdint.h>

#include "harness/check.h"

static struct anyv_rule_list list;

static const struct anyv_rule *parsed(const char *text)
{
	list.count = 0;
	if (!anyv_rule_list_parse(&list, text))
		FAIL("%s", list.error);
	return list.at;
}

static void values_as_people_type_them(void)
{
	const struct anyv_rule *rule =
		parsed(" Status = ibv_wc_retry_exc_err ,COMPLETION=Send,\tnth=05, qp=0x1F,\r\n");

	CHECK_EQ(rule->fault, ANYV_FAULT_SEND);
	CHECK_EQ(rule->status, IBV_WC_RETRY_EXC_ERR);
	CHECK_EQ(rule->nth, 5);
	CHECK_EQ(rule->count, 1);
	CHECK_EQ(rule->qpn, 31);
	rule = parsed("event=PORT_DOWN,after=1.5 S,for=250us");
	CHECK_EQ(rule->after, 1500 * ANYV_MS);
	CHECK_EQ(rule->duration, 250 * ANYV_US);
	CHECK_EQ(parsed("packet=drop,rate=25 %")->rate, ANYV_RATE_ALWAYS / 4);
	CHECK_EQ(parsed("packet=drop,rate=.25")->rate, ANYV_RATE_ALWAYS / 4);
	CHECK_EQ(parsed("call=ibv_alloc_pd,errno=enomem")->error, ENOMEM);
	CHECK_EQ(parsed("call=rdma_connect,errno=111")->error, ECONNREFUSED);
	CHECK_EQ(parsed("completion=send,status=12")->status, IBV_WC_RETRY_EXC_ERR);
	parsed("packet=drop;; packet=delay # a comment; packet=corrupt\revent=port-up");
	CHECK_EQ(list.count, 3);
}

static void refusals_name_the_cause(void)
{
	static const char *const cases[][2] = {
		{ "packet=dup", "nearest is \"packet=duplicate\"" },
		{ "event=drop", "nearest is \"packet=drop\"" },
		{ "completion=receive", "nearest is \"completion=recv\"" },
		{ "evnet=port-up", "nearest is \"event\"" },
		{ "call=create_qp", "nearest is \"ibv_create_qp\"" },
		{ "call=rdma_destroy_qp", "cannot fail" },
		{ "call=ibv_reg_mr,errno=ENOMEN", "nearest is \"ENOMEM\"" },
		{ "completion=send,status=RNR_RETRY", "nearest is \"RNR_RETRY_EXC_ERR\"" },
		{ "completion=recv,status=RETRY_EXC_ERR", "only a send" },
		{ "completion=recv,status=12", "only a send can fail with RETRY_EXC_ERR" },
		{ "completion=send,status=0", "from 1" },
		{ "completion=send,status=3", "that a rule can give" },
		{ "packet=drop,rate=2", "0.02 or 2%" },
		{ "packet=drop,rate=nan", "0.02 or 2%" },
		{ "packet=drop,rate=0,02", "not KEY=VALUE" },
		{ "packet=drop,nth=0", "from 1" },
		{ "packet=drop,nth=-1", "from 1" },
		{ "packet=drop,nth=1,nth=2", "twice" },
		{ "packet=drop,errno=EIO", "does not go with" },
		{ "packet=drop,event=port-up", "two rules" },
		{ "event=port-up,after=2", "us, ms, s or min" },
		{ "event=port-up,process=12", "pid=" },
		{ "event=qp-fatal,nth=2+", "picks one QP" },
		{ "rate=1", "needs one of" },
	};

	for (size_t i = 0; i < ANYV_COUNT(cases); i++)
		if (anyv_rule_list_parse(&list, cases[i][0]) || !strstr(list.error, cases[i][1]))
			FAIL("%s: %s", cases[i][0], list.error);
}

/* A bit for each of 64 calls. */
static uint64_t failures(const char *rules)
{
	uint64_t failed = 0;

	parsed(rules);
	anyv_rules_clear();
	anyv_rules_inject(&list);
	for (int i = 0; i < 64; i++) {
		anyv_rules_fail_call(ANYV_CALL_ibv_reg_mr, EIO);
		failed |= (uint64_t)(anyv_rules_fail_call(ANYV_CALL_ibv_alloc_pd, EIO) == EIO) << i;
	}
	return failed;
}

static void selectors_pick_the_occasions(void)
{
	uint64_t by_chance = failures("call=ibv_alloc_pd,rate=0.5");

	CHECK_EQ(failures("call=ibv_alloc_pd"), ~0ULL);
	CHECK_EQ(failures("call=ibv_alloc_pd,nth=3"), 4);
	CHECK_EQ(failures("call=ibv_alloc_pd,nth=3+"), ~3ULL);
	CHECK_EQ(failures("call=ibv_alloc_pd,nth=3,count=2"), 12);
	CHECK_EQ(failures("call=ibv_alloc_pd,nth=1;call=ibv_alloc_pd,nth=2"), 3);
	CHECK_EQ(failures("call=ibv_alloc_pd,rate=0"), 0);
	CHECK_EQ(failures("call=ibv_alloc_pd,after=60min"), 0);
	CHECK_EQ(failures("call=ibv_alloc_pd,process=another"), 0);
	CHECK_EQ(failures("call=ibv_alloc_pd,process=unit_rules,for=60min"), ~0ULL);
	CHECK_RANGE(__builtin_popcountll(by_chance), 20, 44);
	CHECK_EQ(failures("call=ibv_reg_mr,rate=0.5; rate=50%, call=IBV_ALLOC_PD"), by_chance);
}

static void rates_are_kept_and_independent(void)
{
	unsigned drops = 0, both = 0;

	parsed("packet=drop,rate=0.02;packet=corrupt,rate=0.02");
	anyv_rules_clear();
	anyv_rules_inject(&list);
	for (int i = 0; i < 200000; i++) {
		struct anyv_verdict verdict = anyv_rules_judge_packet(1, 2, 3, NULL);

		drops += verdict.drop;
		both += verdict.drop && verdict.corrupt;
	}
	CHECK_RANGE(drops, 3750, 4250);
	CHECK_RANGE(both, 45, 115);
}

static void the_limit_loses_nothing(void)
{
	anyv_rules_clear();
	parsed("packet=drop");
	for (int i = 0; i < ANYV_MAX_RULES; i++)
		CHECK_EQ(anyv_rules_inject(&list), 1);
	CHECK_EQ(anyv_rules_inject(&list), -ENOSPC);
	for (int i = 1; i < ANYV_MAX_RULES; i++)
		CHECK(anyv_rule_list_parse(&list, "packet=drop"));
	CHECK_NOT(anyv_rule_list_parse(&list, "packet=drop"));
}

int main(void)
{
	const struct test tests[] = {
		TEST(values_as_people_type_them),   TEST(refusals_name_the_cause),
		TEST(selectors_pick_the_occasions), TEST(rates_are_kept_and_independent),
		TEST(the_limit_loses_nothing),
	};

	setenv("ANYVERBS_QUIET", "1", 1);
	return RUN_TESTS(tests, NULL, NULL);
}
