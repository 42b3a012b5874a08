#!/bin/bash
# UCX, libfabric and MPI. The first argument names the case.
# shellcheck source=tests/harness/checks.sh
source ./checks.sh

# ucx TRANSPORTS TEST SIZE
ucx() {
	# With no other transport and no other device, success means that the data went through ours.
	export UCX_TLS=$1 UCX_NET_DEVICES=anyv0:1
	serve ucx_perftest -p "$port"
	connect ucx_perftest -p "$port" "$host" -t "$2" -s "$3" -n 100 -w 10
	expect client '^Final: +100 '
	reject client 'UCX +ERROR'
	reject server 'UCX +ERROR'
}

# libfabric PROVIDER msg|rdm|dgram SIZE
libfabric() {
	local command=(fi_pingpong -p "$1" -e "$2" -S "$3" -I 50 -c)
	# If rxm sees the disconnect before its last completions, it destroys their QP and then waits
	# for them. So it is told to drain its CQ, and to look for disconnects so seldom that the run
	# is over before it does.
	export FI_OFI_RXM_COMP_PER_PROGRESS=64 FI_OFI_RXM_CM_PROGRESS_INTERVAL=2000000
	serve "${command[@]}" -B "$port"
	connect "${command[@]}" -P "$port" "$host"
	expect client '^[0-9.]+[km]? +50 +=50 '
}

open_mpi() {
	run mpirun.openmpi --oversubscribe --bind-to none --mca oob_tcp_if_include lo \
		--mca mpi_yield_when_idle 1 "$@"
	reject client 'UCX +(ERROR|WARN)'
}

collectives() {
	moves $((30 << 20)) open_mpi -n 4 collectives
	expect client '^4 ranks verified'
}

one_sided() {
	moves $((6 << 20)) open_mpi --mca osc ucx -n 2 one_sided
	expect client '^2 ranks verified'
}

# netpipe open_mpi|mpich PROGRAM
netpipe() {
	moves $((10 << 20)) "$1" -n 2 "$2" -i -n 5 -u 1048576
	# Its stdout may come between a size and its verdict, which are on stderr.
	expect client ' 35: +786433 bytes'
	equal "$(grep -c 'Integrity check passed' "$scratch/client")" 36
	reject client 'failed'
}

mpich() {
	run mpirun.mpich "$@"
	reject client 'UCX +(ERROR|WARN)'
}

# The launcher's defaults yield to the user's settings.
own_settings() {
	local status=0
	mkdir .openmpi
	printf '# pml = cm\n pml = ob1\n' >.openmpi/mca-params.conf
	ANYVERBS_EXPECT_TRAFFIC=1 anyverbs run -- mpirun.openmpi --oversubscribe \
		--mca oob_tcp_if_include lo -n 2 collectives >client 2>&1 || status=$?
	expect client '^2 ranks verified'
	equal $status 67
	equal "$(UCX_TLS=tcp anyverbs run printenv UCX_TLS OMPI_MCA_pml_ucx_tls)" $'tcp\nany'
	echo UCX_TLS=tcp >ucx.conf
	equal "$(anyverbs env | grep -c UCX_TLS)" 0
}

"$@"
