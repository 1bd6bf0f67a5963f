kymo_folder(USES base shm trace recorder)
target_include_directories(kymo_spans PUBLIC ${PROJECT_SOURCE_DIR}/include)
