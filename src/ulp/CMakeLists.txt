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

file(GLOB parts CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(part ${parts})
	get_filename_component(directory ${part} DIRECTORY)
	add_subdirectory(${directory})
endforeach()
