add_executable(bench-mixed mixed.c)
target_link_libraries(bench-mixed PRIVATE kymo::kymo)
