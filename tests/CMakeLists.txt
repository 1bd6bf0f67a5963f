# Each tests/FOLDER/test_NAME.c is a cmocka program, linked against src/FOLDER.
# A name that ends in _threads marks a concurrent test, which also runs under TSan.
pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET GLOBAL cmocka)

file(GLOB_RECURSE unit_tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.c)
foreach(source IN LISTS unit_tests)
    string(REGEX REPLACE "^(.*/)?([^/]+)/test_(.+)\\.c$" "\\2" folder ${source})
    string(REGEX REPLACE "^(.*/)?([^/]+)/test_(.+)\\.c$" "test_\\2_\\3" test ${source})
    add_executable(${test} ${source})
    target_include_directories(${test} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
    target_compile_definitions(${test} PRIVATE KYMO_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}"
                                               KYMO_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
    target_link_libraries(${test} PRIVATE kymo_${folder} kymo_base PkgConfig::cmocka)
    add_test(NAME ${test} COMMAND ${test})
    set_tests_properties(${test} PROPERTIES TIMEOUT 120)
    if("$ENV{CI}" STREQUAL "true")
        set_tests_properties(${test} PROPERTIES FAIL_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
    endif()
    if(test MATCHES "_threads$")
        set_tests_properties(${test} PROPERTIES LABELS concurrent)
    endif()
endforeach()

if(CMAKE_CROSSCOMPILING)
    return()
endif()

# The workloads that tests record.
enable_language(CXX)
include(Plain.cmake)
kymo_add_folders(programs/*)

add_subdirectory(fuzz)
