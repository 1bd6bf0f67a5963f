add_executable(kymo-example example.c)
target_link_libraries(kymo-example PRIVATE kymo::kymo)
