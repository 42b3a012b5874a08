add_link_options(${without_lto})
# The connection manager alone, in a fake world.
foreach(name codec ids protocol readers)
	add_executable(cm_${name} ${name}.c)
	target_link_libraries(cm_${name} anyv_core check)
	add_test(NAME cm.${name} COMMAND cm_${name})
endforeach()
target_link_libraries(cm_codec network_golden)

# Built as a user's program is, against the system's libraries.
foreach(name api rules misuse)
	add_executable(cm_${name} ${name}.c pair.c)
	target_link_libraries(cm_${name} check rdmacm ibverbs)
endforeach()
set(run $<TARGET_FILE:anyverbs> run --private)
add_test(NAME cm.api COMMAND ${run} -- $<TARGET_FILE:cm_api> 127.0.0.1)
add_test(NAME cm.api.ipv6
	COMMAND ${harness}/isolated ${run} -- $<TARGET_FILE:cm_api> ::1
	reconnect reject killed_connected killed_connecting synchronous xrc datagram own_qp ports
	channels forked)
add_test(NAME cm.api.ib
	COMMAND ${run} --link-layer ib --devices 2 -- $<TARGET_FILE:cm_api> 127.0.0.1)
add_test(NAME cm.rules COMMAND ${run} -- $<TARGET_FILE:cm_rules> 127.0.0.1)
add_test(NAME cm.misuse
	COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/misuse.sh $<TARGET_FILE:anyverbs> $<TARGET_FILE:cm_misuse>)

quick("codec|ids|protocol|readers|api$")
