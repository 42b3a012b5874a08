/* poll standard|extended|packed: nanoseconds to take one completion from a full CQ and read its
 * wr_id, status and qp_num, in batches of 16. Prints the median of many refills. */
#include "anyverbs/poll.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { DEPTH = 256, BATCH = 16, REFILLS = 20001, FIELDS = ANYV_FIELD_QP_NUM };

/* Each takes one batch, and returns the sum of what it read. */
static uint64_t poll_standard(struct ibv_cq_ex *cq)
{
	struct ibv_wc wc[BATCH];
	int count = ibv_poll_cq(ibv_cq_ex_to_cq(cq), BATCH, wc);
	uint64_t sum = 0;

	for (int i = 0; i < count; i++)
		sum += wc[i].wr_id + wc[i].status + wc[i].qp_num;
	return sum;
}

static uint64_t poll_extended(struct ibv_cq_ex *cq)
{
	uint64_t sum = 0;
	int count = 0;

	if (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }))
		return 0;
	do
		sum += cq->wr_id + cq->status + ibv_wc_read_qp_num(cq);
	while (++count < BATCH && !ibv_next_poll(cq));
	ibv_end_poll(cq);
	return sum;
}

static uint64_t poll_packed(struct ibv_cq_ex *cq)
{
	uint64_t buffer[BATCH * 4], sum = 0;
	size_t size = anyv_completion_size(FIELDS);
	int count = anyv_poll_packed(ibv_cq_ex_to_cq(cq), FIELDS, buffer, BATCH * size);

	for (int i = 0; i < count; i++) {
		const struct anyv_completion *completion = (void *)((char *)buffer + i * size);

		sum += completion->wr_id + completion->status +
		       anyv_completion_read(completion, FIELDS, ANYV_FIELD_QP_NUM);
	}
	return sum;
}

/* A QP in ERR completes each receive as it is posted. */
static struct ibv_qp *make_failed_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp *qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){ .send_cq = cq,
									  .recv_cq = cq,
									  .cap.max_recv_wr = 1,
									  .qp_type = IBV_QPT_UD });

	if (!qp ||
	    ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT, .port_num = 1 },
			  IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) ||
	    ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE))
		err(1, "cannot make a QP");
	return qp;
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

static double time_one_refill(uint64_t (*poll)(struct ibv_cq_ex *), struct ibv_cq_ex *cq,
			      struct ibv_qp *qp)
{
	struct ibv_recv_wr wr = { .wr_id = 1 }, *bad_wr;
	uint64_t sum = 0;
	double elapsed;

	for (int i = 0; i < DEPTH; i++)
		ibv_post_recv(qp, &wr, &bad_wr);
	elapsed = -now();
	for (int i = 0; i < DEPTH / BATCH; i++)
		sum += poll(cq);
	elapsed += now();
	if (sum != DEPTH * (wr.wr_id + IBV_WC_WR_FLUSH_ERR + qp->qp_num))
		errx(1, "the completions are wrong");
	return elapsed / DEPTH;
}

static int compare(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv)
{
	static double times[REFILLS];
	const char *way = argc == 2 ? argv[1] : "";
	uint64_t (*poll)(struct ibv_cq_ex *) = !strcmp(way, "standard")	  ? poll_standard
					       : !strcmp(way, "extended") ? poll_extended
					       : !strcmp(way, "packed")	  ? poll_packed
									  : NULL;
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;
	struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;
	struct ibv_cq_init_attr_ex attr = { .cqe = DEPTH, .wc_flags = IBV_WC_EX_WITH_QP_NUM };
	struct ibv_cq_ex *cq = pd ? ibv_create_cq_ex(context, &attr) : NULL;
	struct ibv_qp *qp;

	if (!poll)
		errx(2, "usage: poll standard|extended|packed");
	if (!cq)
		err(1, "cannot make a CQ");
	qp = make_failed_qp(pd, ibv_cq_ex_to_cq(cq));
	for (int i = 0; i < REFILLS; i++)
		times[i] = time_one_refill(poll, cq, qp);
	qsort(times, REFILLS, sizeof(*times), compare);
	printf("%f\n", times[REFILLS / 2]);
	return 0;
}
