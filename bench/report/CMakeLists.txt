add_executable(bench-report-spans spans.c)
target_link_libraries(bench-report-spans PRIVATE kymo::kymo)
