# Built as a user would: against the system's libraries.
foreach(name async_client memory_server periodic_sender)
	add_executable(${name} ${name}.c)
	target_link_libraries(${name} -lrdmacm -libverbs)
endforeach()
add_executable(engine_reader engine_reader.c)
target_link_libraries(engine_reader anyverbs-engine -lrdmacm -libverbs)
