add_executable(bench-ftrace-load ${PROJECT_SOURCE_DIR}/tests/programs/ftrace/load.c)
target_link_libraries(bench-ftrace-load PRIVATE kymo::kymo Threads::Threads)
