# The protocols call only the public verbs and CM API, so they run on an adapter too.
file(GLOB engine_sources CONFIGURE_DEPENDS completion/*.c)
file(GLOB reactor_sources CONFIGURE_DEPENDS reactor/*.c)
file(GLOB tool_sources CONFIGURE_DEPENDS tool/*.c)

# Whoever links this also links anyv_system_rdma, or is librdmacm.
add_library(anyv_ulp STATIC ${engine_sources} ${reactor_sources})
target_link_libraries(anyv_ulp PUBLIC anyv_core)

# The system's libraries, which the launcher replaces with ours.
add_library(anyv_system_rdma INTERFACE)
target_link_libraries(anyv_system_rdma INTERFACE -lrdmacm -libverbs)

add_library(anyv_tool STATIC ${tool_sources})
target_link_libraries(anyv_tool PUBLIC anyv_ulp anyv_system_rdma)

# The program behind `anyverbs NAME`.
function(add_tool name)
	add_executable(anyverbs-${name} ${ARGN})
	target_link_libraries(anyverbs-${name} anyv_tool)
	set_target_properties(anyverbs-${name} PROPERTIES
		RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
endfunction()

# lib/libanyverbs-NAME.so with the symbols of NAME.map, and its pkg-config file. It stands outside
# lib/anyverbs because it is for use with the system's libraries too.
function(add_public_library name description requires)
	set(version_script ${CMAKE_CURRENT_SOURCE_DIR}/${name}.map)
	add_library(anyverbs-${name} SHARED ${ARGN})
	target_link_libraries(anyverbs-${name} PRIVATE anyv_ulp anyv_system_rdma)
	target_link_options(anyverbs-${name} PRIVATE LINKER:--version-script=${version_script})
	set_target_properties(anyverbs-${name} PROPERTIES SOVERSION 1 LINK_DEPENDS ${version_script}
		LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
	configure_file(${PROJECT_SOURCE_DIR}/src/ulp/library.pc.in
		${PROJECT_BINARY_DIR}/lib/pkgconfig/anyverbs-${name}.pc @ONLY)
endfunction()

file(GLOB parts CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(part ${parts})
	get_filename_component(directory ${part} DIRECTORY)
	add_subdirectory(${directory})
endforeach()
