# Unlike the shared library, the archive has a name for every function.
find_library(SQLITE_ARCHIVE libsqlite3.a)
if(SQLITE_ARCHIVE AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
    add_executable(bench-import-queries queries.c)
    target_link_libraries(bench-import-queries PRIVATE ${SQLITE_ARCHIVE} m Threads::Threads
                                                       ${CMAKE_DL_LIBS})
    target_link_options(bench-import-queries PRIVATE -Wl,--build-id)
endif()
