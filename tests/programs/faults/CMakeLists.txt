add_library(faults-inject MODULE inject.c)
set_target_properties(faults-inject PROPERTIES PREFIX "" SUFFIX ".so"
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
kymo_make_plain(faults-inject ${CMAKE_DL_LIBS})
