function(ipoib name)
	add_test(NAME ipoib.${name} COMMAND ${harness}/sandbox
		${PROJECT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/cases.sh ${ARGN})
	set_tests_properties(ipoib.${name} PROPERTIES PROCESSORS 2)
endfunction()

ipoib(datagram carries datagram 4092)
ipoib(connected carries connected 65520)
ipoib(infiniband carries connected 65520 --link-layer ib --send-cq shared)
foreach(case mixed wire offloads groups routes restarts pauses passes_a_stopped_peer refuses)
	ipoib(${case} ${case})
endforeach()

add_executable(ipoib_offload offload.c)
target_link_libraries(ipoib_offload anyv_core check)
add_test(NAME ipoib.segments COMMAND ipoib_offload)

quick("segments|datagram")
