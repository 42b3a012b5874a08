set(two_hosts ${CMAKE_CURRENT_SOURCE_DIR}/two-hosts)

add_library(network_frame STATIC frame.c)
target_link_libraries(network_frame anyv_core)

add_executable(network_codec codec.c)
target_compile_definitions(network_codec PRIVATE
	GOLDEN_PCAP="${PROJECT_SOURCE_DIR}/tests/data/rxe-packets.pcap")
target_link_libraries(network_codec network_frame cmocka pcap)
add_test(NAME network.codec COMMAND network_codec)

add_executable(network_carrier carrier.c puppet.c)
target_link_libraries(network_carrier network_frame cmocka)
add_test(NAME network.carrier COMMAND ${two_hosts} $<TARGET_FILE:network_carrier>)
set_tests_properties(network.carrier PROPERTIES TIMEOUT 120)
