#!/bin/bash
# The programs in examples/. The argument names the case.
# shellcheck source=tests/clients/checks.sh
source ./checks.sh
export LD_LIBRARY_PATH=$scratch/lib ANYVERBS_CHECK=1

periodic_sender() {
	local layer
	for layer in roce ib; do
		ANYVERBS_LINK_LAYER=$layer run periodic_sender
		equal "$(<client)" "$(seq -f 'reading %g' 20)"
	done
}

engine_reader() {
	serve memory_server "$host"
	connect engine_reader "$host"
	expect client '^read 256 blocks$'
}

recipe() {
	ANYVERBS_CHECK='' run_client ci.sh
	equal "$(grep -c '^verified 64 blocks$' client)" 2
	expect client 'block [0-9]+: transport retry counter exceeded'
	expect client '^([0-9]{2}) runs: 0 crashed, 0 hung, 0 leaked, 0 misused verbs, \1 fine$'
}

"$@"
