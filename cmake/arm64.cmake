# A toolchain file for arm64 on Debian, with programs run by qemu-user:
#
#   scripts/build build-arm64 --toolchain cmake/arm64.cmake -DCMAKE_SYSROOT="$(tests/tools/get-peer arm64)"
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
# qemu's -L would make the sysroot the program's "/" as well.
set(arm64_libraries ${CMAKE_SYSROOT}/lib/aarch64-linux-gnu)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 ${arm64_libraries}/ld-linux-aarch64.so.1
    --library-path ${arm64_libraries}:${CMAKE_SYSROOT}/usr/lib/aarch64-linux-gnu
    CACHE STRING "What runs the programs that are built")

set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
set(ENV{PKG_CONFIG_SYSROOT_DIR} ${CMAKE_SYSROOT})
set(ENV{PKG_CONFIG_LIBDIR}
    ${CMAKE_SYSROOT}/usr/lib/aarch64-linux-gnu/pkgconfig:${CMAKE_SYSROOT}/usr/share/pkgconfig)
