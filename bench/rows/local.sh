# shellcheck shell=bash disable=SC2154,SC2034 # bench/run has the variables
# Verbs between two processes of one machine. Core placement scatters these most.
rounds_of["local"]=7
rows+=(
	"local.copy.send-latency|<= 0.8|perftest copy ib_send_lat us 8 100000|ucx local tag_lat us 8 100000"
	"local.copy.send-rate|>= 1.2|perftest copy ib_send_bw M/s 8 1500000|ucx local tag_bw M/s 8 1500000"
	"local.copy.send-bandwidth|>= 1.1|perftest copy ib_send_bw MiB/s $MiB 2000|ucx local tag_bw MiB/s $MiB 2000"
	"local.copy.write-bandwidth|>= 1.1|perftest copy ib_write_bw MiB/s $MiB 2000|ucx local tag_bw MiB/s $MiB 2000"
	"local.copy.read-bandwidth||perftest copy ib_read_bw MiB/s $MiB 2000|ucx local tag_bw MiB/s $MiB 2000"
	"local.ring.write-bandwidth||perftest ring ib_write_bw MiB/s $MiB 2000|ucx local tag_bw MiB/s $MiB 2000"
	"local.copy.event-latency|<= 1.5|perftest copy ib_send_lat us 8 10000 -e|scale 10000 futex us latency"
	"local.copy.idle-qps|<= 1.1|scale 10001 latency us latency|scale 1 latency us latency"

	"local.small.write-latency|<= 1.3|perftest copy ib_write_lat us 8 20000|machine local writev-small us"
	"local.small.read-latency||perftest copy ib_read_lat us 8 20000|machine local writev-small us"
	"local.small.write-rate||perftest copy ib_write_bw M/s 8 400000|machine local writev-rate M/s"
	"local.small.write-chained||perftest copy ib_write_bw M/s 8 1600000 -l 16|machine local writev-rate M/s"
	"local.small.read-chained||perftest copy ib_read_bw M/s 8 1600000 -l 16|machine local writev-rate M/s"

	"local.mapped.write-latency|<= 1.5|perftest mapped ib_write_lat us 8 100000|ucx local ucp_put_lat us 8 100000"
	"local.mapped.write-vs-cache-line||perftest mapped ib_write_lat us 8 100000|machine local cache-line us"
	"local.mapped.write-bandwidth|>= 0.9|perftest mapped ib_write_bw MiB/s $MiB 5000|ucx local ucp_put_bw MiB/s $MiB 5000"

	"poll.extended||poll local extended ns|poll local standard ns"
	"poll.packed||poll local packed ns|poll local standard ns"
)

# poll local standard|extended|packed ns
poll() {
	value=$(taskset -c "${cpus[0]}" "$build/bin/anyverbs" run --private -- "$build/bench/poll" "$2")
}
