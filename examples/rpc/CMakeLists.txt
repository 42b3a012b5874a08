# On its own: PKG_CONFIG_PATH=BUILD/lib/pkgconfig cmake -S examples/rpc -B shout
cmake_minimum_required(VERSION 3.18)
project(shout C)

if(TARGET anyverbs-rpc)
	set(rpc_library anyverbs-rpc)
else()
	find_package(PkgConfig REQUIRED)
	pkg_check_modules(RPC REQUIRED IMPORTED_TARGET anyverbs-rpc)
	set(rpc_library PkgConfig::RPC)
endif()

# The stubs are made while configuring, so that tools which read the sources find the header.
set(stubs ${CMAKE_CURRENT_BINARY_DIR}/stubs)
find_program(RPCGEN rpcgen REQUIRED)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS shout.x)
function(rpcgen flag output)
	execute_process(COMMAND ${RPCGEN} ${flag} shout.x OUTPUT_VARIABLE code
		WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
	file(CONFIGURE OUTPUT ${stubs}/${output} CONTENT "@code@" @ONLY)
	set_source_files_properties(${stubs}/${output} PROPERTIES COMPILE_OPTIONS -w)
endfunction()
rpcgen(-h shout.h)
rpcgen(-c shout_xdr.c)
rpcgen(-l shout_clnt.c)
rpcgen(-m shout_svc.c)

include_directories(SYSTEM ${stubs})
link_libraries(${rpc_library})
add_executable(shout client.c ${stubs}/shout_clnt.c ${stubs}/shout_xdr.c)
add_executable(shout-server server.c ${stubs}/shout_svc.c ${stubs}/shout_xdr.c)
