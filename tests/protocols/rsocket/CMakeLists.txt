set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(run ${harness}/isolated $<TARGET_FILE:anyverbs> run --private)

# Against our libraries, since the system's may lack the newest calls.
foreach(name streams datagrams rogue defaults)
	add_executable(rsocket_${name} ${name}.c)
	target_link_libraries(rsocket_${name} anyv_rdmacm anyv_verbs check)
	add_test(NAME rsocket.${name} COMMAND ${run} -- $<TARGET_FILE:rsocket_${name}>)
endforeach()
add_executable(rsocket_abrupt ../sockets/abrupt.c)
target_compile_definitions(rsocket_abrupt PRIVATE RSOCKET)
target_link_libraries(rsocket_abrupt anyv_rdmacm anyv_verbs check)
add_test(NAME rsocket.abrupt COMMAND ${run} -- $<TARGET_FILE:rsocket_abrupt>)
target_compile_definitions(rsocket_streams PRIVATE LAUNCHER="$<TARGET_FILE:anyverbs>")
target_sources(rsocket_rogue PRIVATE ${PROJECT_SOURCE_DIR}/src/ulp/rsocket/wire.c)
foreach(name streams datagrams)
	add_test(NAME rsocket.${name}.ib
		COMMAND ${run} --link-layer ib --memory ring -- $<TARGET_FILE:rsocket_${name}>)
endforeach()

foreach(name rstream_modes riostream_modes rcopy_file udpong_modes)
	add_test(NAME rsocket.${name}
		COMMAND ${harness}/sandbox ${PROJECT_BINARY_DIR} ${here}/tools.sh ${name})
	set_tests_properties(rsocket.${name} PROPERTIES PROCESSORS 2)
endforeach()
# For fork, librspreload keeps a named semaphore, which another run could have left locked.
add_test(NAME rsocket.preloaded COMMAND ${harness}/isolated
	sh -c "mount -t tmpfs tmpfs /dev/shm && exec \"$@\"" -
	${harness}/sandbox ${PROJECT_BINARY_DIR} ${here}/tools.sh preloaded)

add_test(NAME interop.sockets COMMAND ${PROJECT_SOURCE_DIR}/tests/clients/interop/sockets.sh ${PROJECT_BINARY_DIR})
set_tests_properties(interop.sockets PROPERTIES LABELS interop TIMEOUT 600)

quick(streams$)
