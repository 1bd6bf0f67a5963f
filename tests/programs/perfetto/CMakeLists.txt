add_executable(perfetto-port port.c)
target_link_libraries(perfetto-port PRIVATE kymo_perfetto)
