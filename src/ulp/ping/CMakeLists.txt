add_library(anyv_ping_offer STATIC offer.c)
add_tool(ping main.c client.c server.c session.c report.c)
target_link_libraries(anyverbs-ping anyv_ping_offer jansson)
