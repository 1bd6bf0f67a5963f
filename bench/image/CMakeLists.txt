find_library(IPT_LIBRARY ipt)
if(IPT_LIBRARY)
    add_executable(bench-image-cache cache.c)
    target_link_libraries(bench-image-cache PRIVATE kymo_image ${IPT_LIBRARY})
endif()

add_executable(bench-image-symbols symbols.c)
target_link_libraries(bench-image-symbols PRIVATE kymo_image)
