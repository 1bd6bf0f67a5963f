kymo_folder()
target_link_libraries(kymo_base PUBLIC Threads::Threads)
