/* MPI collectives from one word to a megabyte, with every element checked on every rank. */
#include <mpi.h>
#include <stdio.h>

#define MAX_RANKS 8
#define MAX_COUNT 262144

static int sent[MAX_RANKS * MAX_COUNT], received[MAX_RANKS * MAX_COUNT];
static int rank, ranks;

static int element(int from, int index)
{
	return from * 10000019 + index;
}

static void expect(const char *collective, int count, int index, int value)
{
	if (received[index] != value) {
		fprintf(stderr, "rank %d, %s of %d: element %d is %d, not %d\n", rank, collective,
			count, index, received[index], value);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
	received[index] = -1;
}

static void verify_collectives(int count)
{
	for (int i = 0; i < count; i++)
		received[i] = element(rank, i);
	MPI_Bcast(received, count, MPI_INT, ranks - 1, MPI_COMM_WORLD);
	for (int i = 0; i < count; i++)
		expect("broadcast", count, i, element(ranks - 1, i));

	MPI_Allreduce(sent, received, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	for (int i = 0; i < count; i++)
		expect("allreduce", count, i, element(ranks * (ranks - 1) / 2, ranks * i));

	MPI_Allgather(sent, count, MPI_INT, received, count, MPI_INT, MPI_COMM_WORLD);
	for (int i = 0; i < ranks * count; i++)
		expect("allgather", count, i, element(i / count, i % count));

	MPI_Alltoall(sent, count, MPI_INT, received, count, MPI_INT, MPI_COMM_WORLD);
	for (int i = 0; i < ranks * count; i++)
		expect("alltoall", count, i, element(i / count, rank * count + i % count));
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	if (ranks > MAX_RANKS)
		MPI_Abort(MPI_COMM_WORLD, 2);
	for (int i = 0; i < ranks * MAX_COUNT; i++)
		sent[i] = element(rank, i);
	for (int count = 1; count <= MAX_COUNT; count *= 8)
		verify_collectives(count);
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0)
		printf("%d ranks verified\n", ranks);
	MPI_Finalize();
	return 0;
}
