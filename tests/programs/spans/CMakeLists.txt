add_executable(spans-scenes scenes.c)
target_link_libraries(spans-scenes PRIVATE kymo::kymo ${CMAKE_DL_LIBS})

add_executable(spans-static scenes.c)
target_compile_definitions(spans-static PRIVATE NO_PLUGINS)
target_link_options(spans-static PRIVATE -static)
kymo_make_plain(spans-static kymo::kymo)

add_executable(spans-shared scenes.c)
target_link_libraries(spans-shared PRIVATE kymo::shared ${CMAKE_DL_LIBS})

add_library(spans-plugin MODULE plugin.c)
target_link_libraries(spans-plugin PRIVATE kymo::kymo)
set_target_properties(spans-plugin PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

add_executable(spans-sites sites.c)
target_link_libraries(spans-sites PRIVATE kymo::kymo)
