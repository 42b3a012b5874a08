add_link_options(${without_lto})
set(here ${CMAKE_CURRENT_SOURCE_DIR})

add_library(network_frame STATIC frame.c)
target_link_libraries(network_frame anyv_core)

add_library(network_golden STATIC golden.c)
target_compile_definitions(network_golden PRIVATE
	GOLDEN_PCAP="${PROJECT_SOURCE_DIR}/tests/protocols/network/rxe-packets.pcap")
target_link_libraries(network_golden network_frame check pcap)

add_executable(network_codec codec.c)
target_link_libraries(network_codec network_golden)
add_test(NAME network.codec COMMAND network_codec)

function(two_host_test name)
	add_test(NAME network.${name} COMMAND ${harness}/two-hosts ${ARGN})
	set_tests_properties(network.${name} PROPERTIES TIMEOUT 200 PROCESSORS 2)
endfunction()

# The wire by itself.
add_library(network_pair OBJECT pair.c puppet.c)
foreach(name carrier outlet sharing)
	add_executable(network_${name} ${name}.c)
	target_link_libraries(network_${name} network_pair network_frame check)
	two_host_test(${name} $<TARGET_FILE:network_${name}>)
endforeach()

# The whole product, through programs that are built against the system's libraries.
if(TARGET anyverbs AND TARGET anyv_verbs)
	add_executable(network_strays strays.c)
	target_link_libraries(network_strays network_frame check ibverbs)
	add_executable(network_interfaces interfaces.c)
	target_link_libraries(network_interfaces check rdmacm ibverbs)
	foreach(name crash gather transfer)
		add_executable(network_${name} ${name}.c)
		target_link_libraries(network_${name} check rdmacm ibverbs)
	endforeach()
	foreach(case strays loss farewell crash ipv6 casualty incast narrow_port closed new_address
			interfaces interface_faults multi_rail lost_rail unlike_mtus)
		two_host_test(${case} ${here}/cases.sh ${PROJECT_BINARY_DIR} ${case})
	endforeach()
	if(TARGET collectives)
		two_host_test(mpi ${here}/cases.sh ${PROJECT_BINARY_DIR} mpi)
	endif()
endif()

quick("codec|carrier|strays")
