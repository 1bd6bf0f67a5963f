add_executable(bench-puppet ${PROJECT_SOURCE_DIR}/tests/programs/flight/puppet.c)
target_link_libraries(bench-puppet PRIVATE kymo::kymo Threads::Threads)
