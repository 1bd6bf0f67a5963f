# The peers' builds of span.c are made by bench_spans.py, which finds their libraries.
foreach(kind static shared floor nothing)
    add_executable(bench-span-${kind} span.c)
    string(TOUPPER USE_${kind} switch)
    target_compile_definitions(bench-span-${kind} PRIVATE ${switch})
    target_link_libraries(bench-span-${kind} PRIVATE
                          $<IF:$<STREQUAL:${kind},shared>,kymo::shared,kymo::kymo>)
endforeach()

add_executable(bench-span-scenes ${PROJECT_SOURCE_DIR}/tests/programs/spans/scenes.c)
target_link_libraries(bench-span-scenes PRIVATE kymo::kymo ${CMAKE_DL_LIBS})
