kymo_folder(PACKAGES json-c)

find_library(UNISTRING_LIBRARY unistring REQUIRED)
target_link_libraries(kymo_base PUBLIC Threads::Threads ${UNISTRING_LIBRARY})
