# libkymo, static (kymo::kymo) and shared (kymo::shared). Each holds its own build of src/shm.
include(CMakePackageConfigHelpers)

file(GLOB sources CONFIGURE_DEPENDS *.c ../shm/*.c)
add_library(kymo_sdk STATIC ${sources})
add_library(kymo_sdk_shared SHARED ${sources})
add_library(kymo::kymo ALIAS kymo_sdk)
add_library(kymo::shared ALIAS kymo_sdk_shared)

foreach(target kymo_sdk kymo_sdk_shared)
    set_target_properties(${target} PROPERTIES
        OUTPUT_NAME kymo
        POSITION_INDEPENDENT_CODE ON
        C_VISIBILITY_PRESET hidden
        ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
    target_include_directories(${target} PRIVATE ..
        PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
               $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
    target_link_libraries(${target} PUBLIC -pthread)
endforeach()

set_target_properties(kymo_sdk PROPERTIES EXPORT_NAME kymo)
set_target_properties(kymo_sdk_shared PROPERTIES
    EXPORT_NAME shared VERSION ${PROJECT_VERSION} SOVERSION 0)
target_compile_definitions(kymo_sdk_shared PRIVATE KYMO_SHARED)
# Threads call into the library when they exit, so it is never unloaded. Binding at load keeps the
# dynamic linker out of signal handlers.
target_link_options(kymo_sdk_shared PRIVATE LINKER:-z,nodelete,-z,now
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/libkymo.map)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kymo)
file(RELATIVE_PATH pc_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
file(RELATIVE_PATH prefix_to_include ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(kymo.pc.in kymo.pc @ONLY)
write_basic_package_version_file(kymo-config-version.cmake COMPATIBILITY SameMinorVersion)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
install(TARGETS kymo_sdk kymo_sdk_shared EXPORT kymo)
install(FILES ${PROJECT_SOURCE_DIR}/include/kymo.h TYPE INCLUDE)
install(EXPORT kymo NAMESPACE kymo:: FILE kymo-config.cmake DESTINATION ${package_dir})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kymo-config-version.cmake DESTINATION ${package_dir})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kymo.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
