kymo_folder(PACKAGES json-c)
target_link_libraries(kymo_base PUBLIC Threads::Threads)
